//! The names of the files and tensors in a checkpoint, which is a model in Hugging Face's format:
//! a folder with safetensors weights, a config and a tokenizer.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;

pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// Multimodal checkpoints kept their template here before there was [`CHAT_TEMPLATE`].
pub const CHAT_TEMPLATE_JSON: &str = "chat_template.json";
pub const SHARD_INDEX: &str = "model.safetensors.index.json";
/// The weights of a checkpoint that is not split into shards.
pub const SINGLE_FILE: &str = "model.safetensors";
/// The files that belong to a checkpoint besides its weights.
pub const COMPANIONS: [&str; 6] =
    [CONFIG, TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE, CHAT_TEMPLATE_JSON, SHARD_INDEX];

/// The tensor that turns the last hidden state into logits.
pub const OUTPUT_HEAD: &str = "lm_head.weight";

/// The content of [`SHARD_INDEX`].
#[derive(Deserialize)]
pub struct ShardIndex {
    /// For each tensor's name, the shard that holds the tensor.
    pub weight_map: BTreeMap<String, PathBuf>,
}

/// For a tensor of the language model within a multimodal checkpoint, the name that a text-only
/// checkpoint would give it. `transformers` has used two different prefixes over time.
fn text_only_name(stored_name: &str) -> Option<String> {
    if let Some(rest) = stored_name.strip_prefix("language_model.") {
        return Some(rest.to_owned());
    }
    let rest = stored_name.strip_prefix("model.language_model.")?;
    Some(format!("model.{rest}"))
}

/// Makes a multimodal checkpoint look like a text-only one. `tensors` pairs each stored name with
/// any value. The result has the language model's tensors alone, under their text-only names.
pub fn language_model_tensors<T>(tensors: Vec<(String, T)>) -> BTreeMap<String, T> {
    let is_multimodal = tensors.iter().any(|(name, _)| text_only_name(name).is_some());
    let mut by_name = BTreeMap::new();
    for (stored_name, value) in tensors {
        let name = match text_only_name(&stored_name) {
            Some(name) => name,
            // Newer multimodal checkpoints store the output head without a prefix.
            None if !is_multimodal || stored_name == OUTPUT_HEAD => stored_name,
            None => continue,
        };
        by_name.insert(name, value);
    }
    by_name
}
