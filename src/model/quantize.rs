//! Makes a GGUF of any of llama.cpp's types from a GGUF or safetensors.

use std::path::{Path, PathBuf};

use super::manifest::{Detail, FileSet, Lineage};
use super::output::tool_version;
use super::{Made, ModelFiles, Output, Quant, QuantizeOptions, convert, imatrix};
use crate::error::{Error, Result};
use crate::files;
use crate::native::gguf::Header;
use crate::native::quantizer::{self, ModelShape};
use crate::native::tensor::TensorType;
use crate::progress::Progress;
use crate::record::Format;
use crate::system::default_threads;
use crate::units::Bytes;

/// How to quantize. A [`Quant`] converts into the usual one.
#[derive(Clone, Debug)]
pub struct Recipe {
    pub options: QuantizeOptions,
    pub imatrix: Option<PathBuf>,
    /// The result does not depend on it.
    pub threads: u32,
}

impl From<Quant> for Recipe {
    fn from(quant: Quant) -> Self {
        Self { options: quant.into(), imatrix: None, threads: default_threads() }
    }
}

impl Recipe {
    /// With paths as seen from `folder`.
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
            imatrix: self.imatrix.clone().map(|path| describe(&[path])).transpose()?,
            options: self.options.clone(),
        })
    }

    /// Writes `output`, and may leave an intermediate file beside it.
    pub(super) fn run(&self, source: &ModelFiles, output: &Path, progress: Progress) -> Result<()> {
        let quant = self.options.quant;
        if quant == Quant::NVFP4 {
            return Err(Error::Usage(
                "llama.cpp's quantizer cannot make NVFP4; `synth` can, with random weights".into(),
            ));
        }
        let importance = self.imatrix.as_deref().map(imatrix::read).transpose()?;
        let facts = source.facts()?;
        let mut gguf = source.weights.clone();
        if source.format == Format::Safetensors {
            if quant.float_type().is_some() && self.options == quant.into() {
                return convert::convert(source, quant, output, progress);
            }
            // A type that loses nothing, so that the weights are rounded only once.
            let lossless = if facts.tensor_types.len() == 1 {
                facts.quant.parse().unwrap_or(Quant::F32)
            } else {
                Quant::F32
            };
            gguf = vec![output.with_extension("unquantized")];
            convert::convert(source, lossless, &gguf[0], progress)?;
        }
        let blame = |error: Error| match error {
            Error::Engine(reason) | Error::Usage(reason) => {
                Error::bad_file(source.path(), format!("cannot quantize to {quant}: {reason}"))
            }
            other => other,
        };
        files::require_space(files::folder_of(output), plan(&gguf, &self.options).map_err(blame)?)?;
        let _spinner = progress.step(format!("quantizing to {quant}"), None);
        quantizer::quantize(&gguf[0], output, &self.options, importance.as_ref(), self.threads)
            .map_err(blame)
    }
}

/// Refuses a forced type that llama.cpp would abort on, and gives about the size of the result.
fn plan(shards: &[PathBuf], options: &QuantizeOptions) -> Result<Bytes> {
    let headers = shards.iter().map(|shard| Header::read(shard)).collect::<Result<Vec<_>>>()?;
    let architecture = headers[0].text("general.architecture").unwrap_or_default();
    let size = |key: &str| {
        headers[0].number(&format!("{architecture}.{key}")).unwrap_or(1).min(512) as u32
    };
    let shape = ModelShape {
        layers: size("block_count"),
        heads: size("attention.head_count"),
        kv_heads: size("attention.head_count_kv"),
        experts: size("expert_count"),
        architecture,
    };
    let tensors: Vec<_> =
        headers.iter().flat_map(Header::tensors).map(|(tensor, _)| tensor).collect();
    let width = tensors
        .iter()
        .find(|tensor| tensor.name == "token_embd.weight")
        .map(|table| table.shape[0]);
    for forced in options.output_tensor_type.iter().chain(&options.token_embedding_type) {
        let block = forced.parse::<TensorType>()?.block_length();
        if let Some(width) = width.filter(|width| !width.is_multiple_of(block)) {
            return Err(Error::Usage(format!(
                "{forced} needs rows that are multiples of {block}, not {width}"
            )));
        }
    }
    let kinds = quantizer::choose_types(&shape, options.quant, &tensors)?;
    Ok(tensors.iter().zip(kinds).map(|(tensor, kind)| kind.size_of(tensor.elements())).sum())
}

/// Writes a GGUF of the recipe's type, and beside it a manifest with its lineage.
pub fn quantize(
    source: &ModelFiles,
    recipe: &Recipe,
    output: &Output,
    progress: Progress,
) -> Result<Made> {
    let inputs = Vec::from_iter(source.all().into_iter().chain(recipe.imatrix.clone()));
    let lineage = recipe.lineage(source, output.folder(), progress)?;
    output.make(&inputs, lineage, progress, |path| recipe.run(source, path, progress))
}
