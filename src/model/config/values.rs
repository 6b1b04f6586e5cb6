//! Reads a config.json, fills in the keys that it leaves out, and gives checked access to its values.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use crate::error::{Error, Result};
use crate::files;

/// The limit for any size in a config. It is far above every real one, and low enough that
/// multiplying two sizes cannot overflow.
pub const MAX_SIZE: u32 = 1 << 24;

/// The keys and values of a config.json. Where `transformers` has had several names for one setting,
/// the value can always be found under the same one of them.
#[derive(Clone, Debug)]
pub struct Config {
    path: PathBuf,
    values: Map<String, Value>,
}

/// The type of RoPE scaling that a group of RoPE settings names. Older configs call the key `type`.
pub(super) fn rope_type(settings: &Value) -> &str {
    settings["rope_type"].as_str().or(settings["type"].as_str()).unwrap_or("default")
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        // The file is parsed as JSON5, because Python writes a bare `Infinity`, which JSON forbids.
        let values = json5::from_str(&files::read_text(path)?)
            .map_err(|cause| Error::bad_file(path, format!("not a JSON object ({cause})")))?;
        let mut config = Self { path: path.to_owned(), values };
        // A multimodal model nests the settings of its language model.
        if let Some(Value::Object(text_config)) = config.values.remove("text_config") {
            config.values.extend(text_config);
        }
        if config.get("model_type").and_then(Value::as_str).is_none() {
            return Err(config.missing_key("model_type"));
        }
        config.unify_key_names();
        config.fill_defaults();
        Ok(config)
    }

    /// Copies the values that have several possible names to the name that our code reads.
    fn unify_key_names(&mut self) {
        // Newer configs gather all RoPE settings in one object, or in one for each kind of layer.
        let rope = self.get("rope_parameters").cloned().unwrap_or_default();
        let full_attention_rope = rope.get("full_attention").unwrap_or(&rope);
        let is_scaled = rope_type(full_attention_rope) != "default";
        self.assume(json!({
            "rope_theta": full_attention_rope["rope_theta"],
            "rope_scaling": is_scaled.then_some(full_attention_rope),
            "rope_local_base_freq": rope["sliding_attention"]["rope_theta"],
            "partial_rotary_factor": full_attention_rope["partial_rotary_factor"],
            "head_dim": self.get("attention_head_dim"),
            "rms_norm_eps": self.get("layer_norm_epsilon"),
            "sliding_window": self.get("sliding_window_attention_size"),
        }));
    }

    /// Gives absent keys the values that `transformers` assumes for them.
    fn fill_defaults(&mut self) {
        match self.family() {
            "gemma3" => self.assume(json!({
                "vocab_size": 262_208,
                "num_attention_heads": 8,
                "num_key_value_heads": 4,
                "head_dim": 256,
                "max_position_embeddings": 131_072,
                "rope_theta": 1e6,
                "rope_local_base_freq": 1e4,
                "query_pre_attn_scalar": 256,
                "sliding_window": 4096,
                "tie_word_embeddings": true,
                "hidden_activation": "gelu_pytorch_tanh",
            })),
            "qwen3" => self.assume(json!({ "head_dim": 128 })),
            _ => {}
        }
        if let Ok(heads) = self.size("num_attention_heads") {
            self.assume(json!({ "num_key_value_heads": heads }));
            if let Ok(hidden_size) = self.size("hidden_size") {
                self.assume(json!({ "head_dim": hidden_size / heads }));
            }
        }
        self.assume(json!({
            "rope_theta": 1e4,
            "rms_norm_eps": 1e-6,
            "hidden_act": "silu",
            "attention_bias": false,
            "tie_word_embeddings": false,
            "use_sliding_window": false,
        }));
    }

    /// Copies each entry of the JSON object `defaults` into the config, unless the config already
    /// has a value for that key.
    pub fn assume(&mut self, defaults: Value) {
        let Value::Object(defaults) = defaults else { return };
        for (key, value) in defaults {
            if self.get(&key).is_none() && !value.is_null() {
                self.set(&key, value);
            }
        }
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.values.insert(key.to_owned(), value.into());
    }

    pub fn to_json(&self) -> Value {
        Value::Object(self.values.clone())
    }

    /// An error that names the config's file.
    pub fn problem(&self, problem: impl Display) -> Error {
        Error::bad_file(&self.path, problem)
    }

    pub fn missing_key(&self, key: &str) -> Error {
        self.problem(format!("the config lacks {key}"))
    }

    /// The model's family, such as `llama`. This is the config's `model_type`, without the `_text`
    /// that marks the language model within a multimodal one.
    pub fn family(&self) -> &str {
        let name = self.get("model_type").and_then(Value::as_str).unwrap_or_default();
        name.strip_suffix("_text").unwrap_or(name)
    }

    /// The value of a key. A null counts as absent.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    /// Whether a key is present and true.
    pub fn flag(&self, key: &str) -> bool {
        self.get(key).and_then(Value::as_bool).unwrap_or(false)
    }

    /// A count or a dimension, which must be present and positive.
    pub fn size(&self, key: &str) -> Result<u32> {
        let value = self.get(key).ok_or_else(|| self.missing_key(key))?;
        match value.as_u64() {
            Some(size) if (1..=MAX_SIZE.into()).contains(&size) => Ok(size as u32),
            _ => Err(self.problem(format!("{key} must be from 1 to {MAX_SIZE}, not {value}"))),
        }
    }

    /// As [`Self::size`], but an absent key or a zero gives `None`.
    pub fn optional_size(&self, key: &str) -> Result<Option<u32>> {
        match self.get(key) {
            Some(value) if *value != 0 => Ok(Some(self.size(key)?)),
            _ => Ok(None),
        }
    }

    pub fn float(&self, key: &str) -> Result<f32> {
        match self.get(key).and_then(Value::as_f64) {
            Some(value) => Ok(value as f32),
            None => Err(self.missing_key(key)),
        }
    }

    /// The type of RoPE scaling, such as "yarn", or "default" for a model that has none.
    pub fn rope_scaling_type(&self) -> &str {
        rope_type(self.get("rope_scaling").unwrap_or(&Value::Null))
    }
}
