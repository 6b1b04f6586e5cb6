//! Describes a synthetic model that is wanted, and makes it.

use std::path::PathBuf;

use indicatif::ProgressBar;
use serde_json::Value;

use super::writer::Writer;
use super::{cut, tokenizer};
use crate::error::Result;
use crate::model::config::Config;
use crate::model::hash;
use crate::model::layout::Layout;
use crate::model::manifest::stored::Lineage;
use crate::model::marks::{self, SYNTHETIC};
use crate::model::output::{Made, Output, tool_version};
use crate::native::quantizer::Quant;
use crate::progress::Progress;
use crate::record::Format;

/// A request for a model with random weights.
#[derive(Clone, Debug)]
pub struct Synthetic {
    /// The real model's Hugging Face config.json.
    pub config: PathBuf,
    pub quant: Quant,
    /// Safetensors are written as a folder, and their quant must be F32, F16 or BF16.
    pub format: Format,
    /// If set, the model gets only this many layers, and is marked as a cut of the real one.
    pub layers: Option<u32>,
    /// The same seed gives the same weights.
    pub seed: u64,
}

/// Writes the model, and beside it a manifest that says how it was made.
pub fn synthesize(request: &Synthetic, output: &Output, progress: Progress) -> Result<Made> {
    let Synthetic { quant, format, layers, seed, .. } = *request;
    let config = synthetic_config(request)?;
    let layout = Layout::of(&config)?;
    if layout.vocab_size < tokenizer::MIN_VOCAB_SIZE {
        let needed = tokenizer::MIN_VOCAB_SIZE;
        return Err(
            config.problem(format!("a byte-level tokenizer needs a vocab_size of {needed}"))
        );
    }
    let cut = marks::cut_in_config(&config);
    let lineage = Lineage::Synth {
        tool: tool_version(),
        config_sha256: hash::of_file(&request.config, &ProgressBar::hidden())?,
        quant,
        format,
        // A number of layers in a manifest is read as a cut, so a whole model's manifest has none.
        layers: if cut.is_some() { layers } else { None },
        cut,
        seed,
    };
    let writer = Writer { config, layout, quant, seed, progress };
    output.make(std::slice::from_ref(&request.config), lineage, progress, |path| match format {
        Format::Gguf => writer.write_gguf(path),
        Format::Safetensors => writer.write_checkpoint(path),
    })
}

/// The real model's config, changed to fit our weights and our tokenizer.
fn synthetic_config(request: &Synthetic) -> Result<Config> {
    let mut config = Config::read(&request.config)?;
    if let Some(layers) = request.layers {
        // If we cannot make this model at all, that error is more useful than one about its layers.
        Layout::of(&config)?;
        cut::shorten(&mut config, layers)?;
    }
    config.set(SYNTHETIC, true);
    config.set("quantization_config", Value::Null);
    config.set("bos_token_id", tokenizer::BOS);
    config.set("eos_token_id", tokenizer::EOS);
    config.set("pad_token_id", Value::Null);
    Ok(config)
}
