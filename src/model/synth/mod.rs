//! Models with a real one's shapes and types, and random weights.

pub(super) mod cut;
#[cfg(test)]
mod fuzz;
mod tokenizer;
mod weights;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use serde_json::json;

use super::blueprint::{Blueprint, CONVERTIBLE, Part, Role};
use super::convert::synthetic_marks;
use super::convert::vocabulary::Tokenizer;
use super::local::{CONFIG, SINGLE_FILE, SYNTHETIC, TOKENIZER, TOKENIZER_CONFIG};
use super::manifest::Lineage;
use super::output::tool_version;
use super::{Config, Made, Output, Quant, hash};
use crate::error::{Error, IoContext, Result};
use crate::files::{self, Existing};
use crate::native::gguf::{Header, Value};
use crate::native::quantizer;
use crate::native::tensor::{TensorInfo, TensorType};
use crate::progress::Progress;
use crate::record::Format;
use crate::units::Bytes;
use weights::RandomWeights;

/// A model with random weights, to be made.
#[derive(Clone, Debug)]
pub struct Synthetic {
    /// A Hugging Face config.json.
    pub config: PathBuf,
    pub quant: Quant,
    /// Safetensors make a folder, and take F32, F16 or BF16.
    pub format: Format,
    /// Keeps only this many. The file is then marked as a cut.
    pub layers: Option<u32>,
    pub seed: u64,
}

/// Writes the model, and beside it a manifest with its lineage.
pub fn synthesize(request: &Synthetic, output: &Output, progress: Progress) -> Result<Made> {
    let Synthetic { quant, format, layers, seed, .. } = *request;
    let mut config = Config::read(&request.config)?;
    if let Some(layers) = layers {
        // A family that we lack is the first thing to say.
        Blueprint::of(&config)?;
        cut::shorten(&mut config, layers)?;
    }
    config.set(SYNTHETIC, true);
    config.set("quantization_config", ());
    config.set("bos_token_id", tokenizer::BOS);
    config.set("eos_token_id", tokenizer::EOS);
    config.set("pad_token_id", ());
    let blueprint = Blueprint::of(&config)?;
    if blueprint.vocabulary < tokenizer::SMALLEST {
        return Err(config.problem(format!(
            "a byte-level tokenizer needs a vocab_size of {}",
            tokenizer::SMALLEST
        )));
    }

    let config_sha256 = hash::of_file(&request.config, &indicatif::ProgressBar::hidden())?;
    let lineage = Lineage::Synth {
        tool: tool_version(),
        config_sha256,
        quant,
        format,
        layers,
        cut: cut::of_config(&config),
        seed,
    };
    let mut writer = Writer {
        config,
        weights: RandomWeights::new(seed, blueprint.shape.layers),
        blueprint,
        quant,
        progress,
    };
    output.make(std::slice::from_ref(&request.config), lineage, progress, |path| match format {
        Format::Gguf => writer.gguf(path),
        Format::Safetensors => writer.safetensors(path),
    })
}

struct Writer {
    config: Config,
    blueprint: Blueprint,
    quant: Quant,
    weights: RandomWeights,
    progress: Progress,
}

impl Writer {
    /// The types that llama.cpp's quantizer would give the real model.
    fn typed_tensors(&self) -> Result<Vec<TensorInfo>> {
        let Blueprint { parts, shape, .. } = &self.blueprint;
        let mut tensors: Vec<_> = parts
            .iter()
            .map(|part| part.stored_as(self.quant.float_type().unwrap_or(TensorType::F16)))
            .collect();
        if self.quant.float_type().is_some() {
            return Ok(tensors);
        }
        // The quantizer makes neither of these, so the layers get the type and the tables Q8_0.
        let four_bit_float = match self.quant {
            Quant::NVFP4 => Some(TensorType::NVFP4),
            Quant::MXFP4 if shape.experts == 0 => Some(TensorType::MXFP4),
            _ => None,
        };
        let is_matrix = |tensor: &TensorInfo| tensor.kind == TensorType::F16;
        let kinds = match four_bit_float {
            Some(kind) => {
                let choose = |part: &Part| {
                    let wanted = if part.role == Role::Embedding { TensorType::Q8_0 } else { kind };
                    let fitting = [wanted, TensorType::Q8_0]
                        .into_iter()
                        .find(|kind| part.shape[0].is_multiple_of(kind.block_length()));
                    fitting.unwrap_or(TensorType::F16)
                };
                parts.iter().filter(|part| part.is_matrix()).map(choose).collect()
            }
            None => quantizer::choose_types(
                shape,
                self.quant,
                &Vec::from_iter(tensors.iter().filter(|tensor| is_matrix(tensor)).cloned()),
            )?,
        };
        for (tensor, kind) in tensors.iter_mut().filter(|tensor| is_matrix(tensor)).zip(kinds) {
            tensor.kind = kind;
        }
        Ok(tensors)
    }

    fn start(&self, path: &Path, size: Bytes) -> Result<indicatif::ProgressBar> {
        files::require_space(files::folder_of(path), size)?;
        Ok(self.progress.step(format!("writing {size} of random weights"), Some(size)))
    }

    fn gguf(&mut self, path: &Path) -> Result<()> {
        let size = self.blueprint.vocabulary;
        let definition =
            serde_json::from_value(tokenizer::definition(size)).expect("we write what we read");
        let tokenizer =
            Tokenizer { path: path.to_owned(), definition, settings: tokenizer::settings() };
        let mut metadata = self.blueprint.metadata(self.quant);
        let name = match cut::of_config(&self.config) {
            Some(cut) => format!("synthetic (random weights, {cut})"),
            None => "synthetic (random weights)".to_owned(),
        };
        metadata.push(("general.name".into(), Value::Text(name)));
        metadata.extend(synthetic_marks(&self.config));
        metadata.extend(tokenizer.metadata(&self.config, size)?);
        let tensors = self.typed_tensors()?;
        let header = Header::new(&metadata, &tensors)?;
        let bar = self.start(path, header.file_size())?;
        header.write(path, |index, sink| {
            self.weights.write(
                &self.blueprint.parts[index],
                tensors[index].kind,
                0.0,
                &mut bar.wrap_write(sink),
            )
        })
    }

    fn safetensors(&mut self, folder: &Path) -> Result<()> {
        if !self.blueprint.has_sources {
            return Err(self
                .config
                .problem(format!("safetensors can be made only for {}", CONVERTIBLE.join(", "))));
        }
        let kind = self
            .quant
            .float_type()
            .ok_or_else(|| Error::Usage("safetensors hold F32, F16 or BF16".into()))?;
        let parts: Vec<_> = self
            .blueprint
            .parts
            .iter()
            .filter_map(|part| Some((part.source.clone()?, part)))
            .collect();
        let mut header = json!({ "__metadata__": { "format": "pt", SYNTHETIC: "true" } });
        let mut size = Bytes::ZERO;
        for (name, part) in &parts {
            let start = size;
            size += kind.size_of(
                part.shape.iter().fold(1, |product, &length| length.saturating_mul(product)),
            );
            let shape = Vec::from_iter(part.shape.iter().rev());
            header[name] = json!({ "dtype": self.quant.to_string(), "shape": shape, "data_offsets": [start, size] });
        }
        // Spaces after the header keep the data aligned.
        let mut header = header.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');

        let bar = self.start(folder, size)?;
        if self.config.family() == "gemma3" {
            self.config.set("model_type", "gemma3_text");
        }
        files::write_json(&folder.join(CONFIG), &self.config.to_json(), Existing::Keep)?;
        files::write_json(
            &folder.join(TOKENIZER),
            &tokenizer::definition(self.blueprint.vocabulary),
            Existing::Keep,
        )?;
        files::write_json(&folder.join(TOKENIZER_CONFIG), &tokenizer::settings(), Existing::Keep)?;
        let path = folder.join(SINGLE_FILE);
        let mut write = || {
            let mut file = bar.wrap_write(BufWriter::new(File::create(&path)?));
            file.write_all(&(header.len() as u64).to_le_bytes())?;
            file.write_all(&header)?;
            parts
                .iter()
                .try_for_each(|(_, part)| self.weights.write(part, kind, part.offset, &mut file))?;
            file.flush()
        };
        write().cannot("write", &path)
    }
}
