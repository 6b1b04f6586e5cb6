//! Makes a GGUF of any of llama.cpp's quants from a GGUF or from safetensors.

use std::path::{Path, PathBuf};

use super::local::ModelFiles;
use super::manifest::describe::Detail;
use super::manifest::stored::{FileSet, Lineage};
use super::output::{Made, Output, tool_version};
use super::{convert, imatrix};
use crate::error::{Error, Result};
use crate::files;
use crate::native::gguf::Header;
use crate::native::quantizer::{self, ModelShape, Quant, QuantizeOptions};
use crate::native::tensor::{TensorInfo, TensorType};
use crate::progress::Progress;
use crate::record::{Format, ModelFacts};
use crate::system::default_threads;
use crate::units::Bytes;

/// Counts of layers, heads and experts are capped at this, since llama.cpp keeps arrays of this
/// length for the layers and a corrupt header may claim any number.
const MAX_COUNT: u64 = 512;

/// How to quantize a model. `Recipe::from(quant)` gives the default options.
#[derive(Clone, Debug)]
pub struct Recipe {
    pub options: QuantizeOptions,
    /// An importance matrix, as llama-imatrix writes it.
    pub imatrix: Option<PathBuf>,
    /// The number of threads has no effect on the bytes of the result.
    pub threads: u32,
}

impl From<Quant> for Recipe {
    fn from(quant: Quant) -> Self {
        Self { options: quant.into(), imatrix: None, threads: default_threads() }
    }
}

/// Writes a GGUF of the recipe's quant, and beside it a manifest that says how it was made.
pub fn quantize(
    source: &ModelFiles,
    recipe: &Recipe,
    output: &Output,
    progress: Progress,
) -> Result<Made> {
    let mut inputs = source.all();
    if let Some(imatrix) = &recipe.imatrix {
        inputs.push(imatrix.clone());
    }
    let lineage = recipe.lineage(source, output.folder(), progress)?;
    output.make(&inputs, lineage, progress, |path| recipe.run(source, path, progress))
}

impl Recipe {
    /// Describes the inputs and options for a manifest that will be saved in `folder`.
    pub(super) fn lineage(
        &self,
        source: &ModelFiles,
        folder: &Path,
        progress: Progress,
    ) -> Result<Lineage> {
        let describe =
            |paths: &[PathBuf]| FileSet::describe(paths, folder, Detail::Remembered, progress);
        Ok(Lineage::Quantize {
            tool: tool_version(),
            source: describe(&source.all())?,
            imatrix: match &self.imatrix {
                Some(path) => Some(describe(std::slice::from_ref(path))?),
                None => None,
            },
            options: self.options.clone(),
        })
    }

    /// Writes the quantized model. An intermediate file may stay beside it, so `output` should lie
    /// in a staging folder.
    pub(super) fn run(&self, source: &ModelFiles, output: &Path, progress: Progress) -> Result<()> {
        let quant = self.options.quant;
        if quant == Quant::NVFP4 {
            return Err(Error::Usage(
                "llama.cpp's quantizer cannot make NVFP4; `synth` can, with random weights".into(),
            ));
        }
        let importance = self.imatrix.as_deref().map(imatrix::read).transpose()?;
        let facts = source.facts()?;

        // llama.cpp's quantizer reads only GGUF files.
        let mut gguf = source.clone();
        if source.format == Format::Safetensors {
            let has_default_options = self.options == QuantizeOptions::from(quant);
            if quant.float_type().is_some() && has_default_options {
                return convert::to_gguf(source, quant, output, progress);
            }
            let intermediate = output.with_extension("unquantized");
            convert::to_gguf(source, lossless_quant(&facts), &intermediate, progress)?;
            gguf = ModelFiles { format: Format::Gguf, weights: vec![intermediate] };
        }

        let name_the_source = |error: Error| match error {
            Error::Engine(reason) | Error::Usage(reason) => {
                Error::bad_file(source.path(), format!("cannot quantize to {quant}: {reason}"))
            }
            other => other,
        };
        let size = check_and_estimate_size(&gguf, &self.options).map_err(name_the_source)?;
        files::require_space(files::folder_of(output), size)?;
        let _spinner = progress.step(format!("quantizing to {quant}"), None);
        quantizer::quantize(gguf.path(), output, &self.options, importance.as_ref(), self.threads)
            .map_err(name_the_source)
    }
}

/// A float type that holds a checkpoint's weights exactly, so that only the quantizer rounds them.
fn lossless_quant(checkpoint: &ModelFacts) -> Quant {
    if checkpoint.tensor_types.len() == 1 {
        checkpoint.quant.parse().unwrap_or(Quant::F32)
    } else {
        Quant::F32
    }
}

/// Checks that the options suit the model, and returns roughly the size of the quantized file.
fn check_and_estimate_size(gguf: &ModelFiles, options: &QuantizeOptions) -> Result<Bytes> {
    let headers = gguf.gguf_headers()?;
    let tensors =
        Vec::from_iter(headers.iter().flat_map(Header::tensors).map(|(tensor, _)| tensor));
    check_forced_types(&tensors, options)?;
    let types = quantizer::choose_types(&model_shape(&headers[0]), options.quant, &tensors)?;
    Ok(tensors.iter().zip(types).map(|(tensor, kind)| kind.size_of(tensor.elements())).sum())
}

fn model_shape(header: &Header) -> ModelShape {
    let architecture = header.text("general.architecture").unwrap_or_default();
    let count = |key: &str| {
        header.number(&format!("{architecture}.{key}")).unwrap_or(1).min(MAX_COUNT) as u32
    };
    ModelShape {
        layers: count("block_count"),
        heads: count("attention.head_count"),
        kv_heads: count("attention.head_count_kv"),
        experts: count("expert_count"),
        architecture,
    }
}

/// The user may force a type on the output head and on the embedding table. llama.cpp aborts the
/// process if their rows are not a whole number of that type's blocks, so we refuse this first.
fn check_forced_types(tensors: &[TensorInfo], options: &QuantizeOptions) -> Result<()> {
    let embeddings = tensors.iter().find(|tensor| tensor.name == "token_embd.weight");
    let row_length = embeddings.map(|table| table.shape[0]);
    for forced in [&options.output_tensor_type, &options.token_embedding_type] {
        let Some(forced) = forced else { continue };
        let block_length = forced.parse::<TensorType>()?.block_length();
        if let Some(row_length) = row_length
            && !row_length.is_multiple_of(block_length)
        {
            return Err(Error::Usage(format!(
                "{forced} needs rows that are multiples of {block_length}, not {row_length}"
            )));
        }
    }
    Ok(())
}
