//! Damage to what a GGUF's header is made from.

use serde_json::json;

use super::{Blueprint, Config, Quant, Tokenizer, tokenizer};
use crate::fuzzer::survives;
use crate::native::gguf::Header;
use crate::native::tensor::TensorType;

#[allow(dead_code, reason = "the product's tests use the rest")]
#[path = "../../../tests/product/tiny.rs"]
mod tiny;

#[test]
fn configs() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let families = tiny::CANDLE_FAMILIES.iter().chain(&tiny::OTHER_FAMILIES);
    let scaling = json!({ "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64 });
    let stretched = tiny::merged(tiny::config("llama"), json!({ "rope_scaling": scaling }));
    let seeds =
        families.map(|family| tiny::config(family)).chain([stretched]).map(|it| it.to_string());
    let header = || {
        let mut config = Config::read(file.path())?;
        let blueprint = Blueprint::of(&config)?;
        drop(config.shorten(2).and_then(|()| Blueprint::of(&config)));
        let tensors =
            Vec::from_iter(blueprint.parts.iter().map(|it| it.stored_as(TensorType::F16)));
        Header::new(&blueprint.metadata(Quant::F16), &tensors).map(|header| header.file_size())
    };
    survives(file.path(), &Vec::from_iter(seeds), || header().is_ok());
}

#[test]
fn tokenizers() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), tiny::config("llama").to_string()).unwrap();
    let config = Config::read(file.path()).unwrap();
    let pieces = json!({
        "model": { "vocab": { "<unk>": 0, "<0x41>": 1, "a": 2, "aa": 3 }, "merges": [["a", "a"]], "byte_fallback": true, "unk_token": "<unk>" },
        "normalizer": { "normalizers": [{ "type": "Prepend" }] },
        "post_processor": { "single": [{ "SpecialToken": { "id": "a" } }] },
    });
    let metadata = || {
        let (path, settings) = (file.path().to_owned(), tokenizer::settings());
        let tokenizer = Tokenizer { definition: crate::files::read_json(&path)?, path, settings };
        Header::new(&tokenizer.metadata(&config, 300)?, &[])
    };
    let seeds = [tokenizer::definition(270), pieces].map(|it| it.to_string());
    survives(file.path(), &seeds, || metadata().is_ok());
}
