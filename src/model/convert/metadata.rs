//! The GGUF metadata of a checkpoint, through which llama.cpp can also load its tokenizer alone.

use std::path::PathBuf;

use super::vocabulary::Tokenizer;
use crate::error::Result;
use crate::files;
use crate::model::config::Config;
use crate::model::layout::Layout;
use crate::model::local::ModelFiles;
use crate::model::marks::{self, SYNTHETIC};
use crate::native::gguf::{Header, Value};
use crate::native::model::{self as native, Allocation};
use crate::native::quantizer::Quant;
use crate::native::vocabulary::Vocabulary;
use crate::record::{Format, LoadSettings};

/// All metadata for the converted file: the architecture's, the tokenizer's and our own marks.
pub(super) fn gguf_metadata(
    checkpoint: &ModelFiles,
    config: &Config,
    layout: &Layout,
    quant: Quant,
) -> Result<Vec<(String, Value)>> {
    let mut metadata = layout.metadata(quant);
    let tokenizer = Tokenizer::read(checkpoint)?;
    metadata.extend(tokenizer.metadata(config, layout.vocab_size)?);
    // No key turns this stripping on. llama.cpp does it for a model that has "phi3" in its name.
    if tokenizer.strips_whitespace_like_phi3() {
        metadata.push(("general.name".into(), Value::Text("phi3".into())));
    }
    if config.flag(SYNTHETIC) {
        metadata.extend(marks::as_gguf_metadata(config));
    }
    Ok(metadata)
}

fn load_vocabulary(gguf_shards: &[PathBuf]) -> Result<Vocabulary> {
    let settings = LoadSettings::cpu_only();
    let model = native::Model::load(gguf_shards, &settings, Allocation::VocabularyOnly)?;
    Vocabulary::of(model.into())
}

impl ModelFiles {
    /// Loads the model's tokenizer into llama.cpp, without any weights. For safetensors, it is first
    /// converted into a temporary GGUF that has no tensors.
    pub(crate) fn vocabulary(&self) -> Result<Vocabulary> {
        if self.format == Format::Gguf {
            return load_vocabulary(&self.weights);
        }
        let config = self.config()?;
        let file = files::temporary_in(&std::env::temp_dir())?;
        let metadata = gguf_metadata(self, &config, &Layout::of(&config)?, Quant::F16)?;
        Header::new(&metadata, &[])?.write(file.path(), |_, _| Ok(()))?;
        load_vocabulary(&[file.path().to_owned()])
    }
}
