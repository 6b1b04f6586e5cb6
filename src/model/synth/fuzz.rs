//! Fuzzes the two files from which a GGUF's header is made: config.json and tokenizer.json.

use std::path::Path;

use serde_json::json;

use super::tokenizer;
use crate::error::Result;
use crate::fuzzer::survives;
use crate::model::config::Config;
use crate::model::convert::vocabulary::Tokenizer;
use crate::model::layout::Layout;
use crate::native::gguf::Header;
use crate::native::quantizer::Quant;
use crate::native::tensor::TensorType;
use crate::units::Bytes;

#[allow(dead_code, reason = "the integration tests use the rest")]
#[path = "../../../tests/product/tiny.rs"]
mod tiny;

/// Does with a config all that `synth` does before it writes any weights.
fn size_of_gguf(config_path: &Path) -> Result<Bytes> {
    let mut config = Config::read(config_path)?;
    let layout = Layout::of(&config)?;
    // Cutting the model may fail, but it must not panic.
    if config.keep_layers(2).is_ok() {
        let _ = Layout::of(&config);
    }
    let header = Header::new(&layout.metadata(Quant::F16), &layout.tensor_infos(TensorType::F16))?;
    Ok(header.file_size())
}

#[test]
fn configs() {
    let mut seeds = Vec::new();
    for family in tiny::CANDLE_FAMILIES.iter().chain(&tiny::OTHER_FAMILIES) {
        seeds.push(tiny::config(family).to_string());
    }
    let scaling = json!({
        "rope_type": "llama3",
        "factor": 8,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "original_max_position_embeddings": 64,
    });
    seeds.push(tiny::merged(tiny::config("llama"), json!({ "rope_scaling": scaling })).to_string());

    let file = tempfile::NamedTempFile::new().unwrap();
    survives(file.path(), &seeds, || size_of_gguf(file.path()).is_ok());
}

#[test]
fn tokenizers() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), tiny::config("llama").to_string()).unwrap();
    let config = Config::read(file.path()).unwrap();

    let byte_level = tokenizer::definition(270);
    let sentencepiece = json!({
        "model": {
            "vocab": { "<unk>": 0, "<0x41>": 1, "a": 2, "aa": 3 },
            "merges": [["a", "a"]],
            "byte_fallback": true,
            "unk_token": "<unk>",
        },
        "normalizer": { "normalizers": [{ "type": "Prepend" }] },
        "post_processor": { "single": [{ "SpecialToken": { "id": "a" } }] },
    });
    let make_header = || {
        let tokenizer = Tokenizer {
            path: file.path().to_owned(),
            definition: crate::files::read_json(file.path())?,
            settings: tokenizer::settings(),
        };
        // The embedding table is larger than either vocabulary, so that padding is exercised too.
        Header::new(&tokenizer.metadata(&config, 300)?, &[])
    };
    let seeds = [byte_level.to_string(), sentencepiece.to_string()];
    survives(file.path(), &seeds, || make_header().is_ok());
}
