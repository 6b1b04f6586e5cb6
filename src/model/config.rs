//! A Hugging Face config.json, with its older and newer spellings brought to one.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use crate::error::{Error, Result};
use crate::files;

/// llama.cpp's `LLAMA_MAX_LAYERS`.
const MAX_LAYERS: u32 = 512;
/// Far above any real width, and low enough for products of sizes to fit.
const MAX_SIZE: u64 = 1 << 24;

#[derive(Clone, Debug)]
pub struct Config {
    path: PathBuf,
    values: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LayerKind {
    Full,
    Sliding,
    Recurrent,
    /// In Nemotron-H a feed-forward block is a layer of its own.
    Dense,
    Experts,
}

impl LayerKind {
    /// The first name of each kind is the one that we write.
    const NAMES: [(Self, &[&str]); 5] = [
        (Self::Full, &["full_attention", "attention", "*"]),
        (Self::Sliding, &["sliding_attention"]),
        (Self::Recurrent, &["linear_attention", "mamba", "M"]),
        (Self::Dense, &["mlp", "-"]),
        (Self::Experts, &["moe", "E"]),
    ];

    fn named(name: &str) -> Option<Self> {
        Self::NAMES.iter().find(|(_, names)| names.contains(&name)).map(|(kind, _)| *kind)
    }

    fn name(self) -> &'static str {
        Self::NAMES[self as usize].1[0]
    }
}

/// Older configs call the key `type`.
fn rope_type(scaling: &Value) -> &str {
    scaling["rope_type"].as_str().or(scaling["type"].as_str()).unwrap_or("default")
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        // JSON5, since Python writes a bare `Infinity`.
        let values = json5::from_str(&files::read_text(path)?);
        let values = values
            .map_err(|cause| Error::bad_file(path, format!("not a JSON object ({cause})")))?;
        let mut config = Self { path: path.to_owned(), values };
        if let Some(Value::Object(text)) = config.values.remove("text_config") {
            config.values.extend(text);
        }
        config
            .get("model_type")
            .and_then(Value::as_str)
            .ok_or_else(|| config.lacks("model_type"))?;
        config.fill_defaults();
        Ok(config)
    }

    pub(super) fn of_plain_floats(self) -> Result<Self> {
        match self.get("quantization_config") {
            Some(_) => Err(self.problem(
                "quantized safetensors run on neither engine; use a GGUF or the original weights",
            )),
            None => Ok(self),
        }
    }

    /// What transformers assumes for keys that a config leaves out.
    fn fill_defaults(&mut self) {
        let rope = self.get("rope_parameters").cloned().unwrap_or_default();
        let global_rope = rope.get("full_attention").unwrap_or(&rope);
        let is_scaled = rope_type(global_rope) != "default";
        self.assume(json!({
            "rope_theta": global_rope["rope_theta"],
            "rope_scaling": is_scaled.then_some(global_rope),
            "rope_local_base_freq": rope["sliding_attention"]["rope_theta"],
            "partial_rotary_factor": global_rope["partial_rotary_factor"],
            "head_dim": self.get("attention_head_dim"),
            "rms_norm_eps": self.get("layer_norm_epsilon"),
            "sliding_window": self.get("sliding_window_attention_size"),
        }));
        match self.family() {
            "gemma3" => self.assume(json!({
                "vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                "max_position_embeddings": 131_072, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
                "query_pre_attn_scalar": 256, "sliding_window": 4096, "tie_word_embeddings": true,
                "hidden_activation": "gelu_pytorch_tanh",
            })),
            "qwen3" => self.assume(json!({ "head_dim": 128 })),
            _ => {}
        }
        let heads = self.size("num_attention_heads").ok();
        self.assume(json!({
            "num_key_value_heads": heads,
            "head_dim": self.size("hidden_size").ok().zip(heads).map(|(width, heads)| width / heads),
            "rope_theta": 1e4, "rms_norm_eps": 1e-6, "hidden_act": "silu",
            "attention_bias": false, "tie_word_embeddings": false, "use_sliding_window": false,
        }));
    }

    /// Sets those of the object's keys that have no value yet.
    pub fn assume(&mut self, defaults: Value) {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            if self.get(key).is_none() && !value.is_null() {
                self.set(key, value.clone());
            }
        }
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.values.insert(key.to_owned(), value.into());
    }

    pub fn to_json(&self) -> Value {
        Value::Object(self.values.clone())
    }

    pub fn problem(&self, problem: impl Display) -> Error {
        Error::bad_file(&self.path, problem)
    }

    fn lacks(&self, key: &str) -> Error {
        self.problem(format!("the config lacks {key}"))
    }

    /// The `model_type`, without the suffix that the text half of a multimodal model has.
    pub fn family(&self) -> &str {
        let name = self.get("model_type").and_then(Value::as_str).unwrap_or_default();
        name.strip_suffix("_text").unwrap_or(name)
    }

    /// A null counts as absent.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    pub fn flag(&self, key: &str) -> bool {
        self.get(key).and_then(Value::as_bool).unwrap_or(false)
    }

    pub fn size(&self, key: &str) -> Result<u32> {
        let value = self.get(key).ok_or_else(|| self.lacks(key))?;
        let size = value.as_u64().filter(|size| (1..=MAX_SIZE).contains(size));
        size.map(|size| size as u32)
            .ok_or_else(|| self.problem(format!("{key} must be from 1 to {MAX_SIZE}, not {value}")))
    }

    /// A size that may be absent or zero.
    pub(super) fn optional_size(&self, key: &str) -> Result<Option<u32>> {
        self.get(key).filter(|value| **value != 0).map(|_| self.size(key)).transpose()
    }

    pub(super) fn real(&self, key: &str) -> Result<f32> {
        self.get(key)
            .and_then(Value::as_f64)
            .map(|value| value as f32)
            .ok_or_else(|| self.lacks(key))
    }

    /// It is "default" for a rope that is not scaled.
    pub fn rope_scaling_type(&self) -> &str {
        rope_type(self.get("rope_scaling").unwrap_or(&Value::Null))
    }

    /// Refuses any value of `key` but the one that `model`, such as "candle's llama", computes with.
    pub fn require(&self, key: &str, computed: impl Into<Value>, model: &str) -> Result<()> {
        self.require_value(key, self.get(key).unwrap_or(&Value::Null), computed.into(), model)
    }

    /// Likewise for a value that lies deeper in the config. A null counts as absent.
    pub(super) fn require_value(
        &self,
        key: &str,
        found: &Value,
        computed: Value,
        model: &str,
    ) -> Result<()> {
        // To JSON's reader, 1 and 1.0 differ.
        let is_same_number = found.is_number() && found.as_f64() == computed.as_f64();
        if found.is_null() || *found == computed || is_same_number {
            return Ok(());
        }
        Err(self.problem(format!("{key} is {found}, and {model} always takes {computed}")))
    }

    /// For a `model` that has its family's activation built in.
    pub fn require_usual_activation(&self, model: &str) -> Result<()> {
        if self.family() == "gemma3" {
            return self.require("hidden_activation", "gelu_pytorch_tanh", model);
        }
        // Swish is another name for SiLU.
        self.require("hidden_act", "swish", model)
            .or_else(|_| self.require("hidden_act", "silu", model))
    }

    /// Refuses the variants of attention that neither engine has in the families that we convert.
    pub fn require_plain_attention(&self, model: &str) -> Result<()> {
        self.require("is_causal", true, model)?;
        self.require("use_bidirectional_attention", false, model)?;
        self.require("attn_logit_softcapping", Value::Null, model)?;
        if self.family() != "phi3" {
            self.require("partial_rotary_factor", 1, model)?;
        }
        let local_rope = self.get("rope_parameters").map(|rope| &rope["sliding_attention"]);
        if local_rope.is_some_and(|rope| rope_type(rope) != "default") {
            let problem = format!("{model} cannot scale rope_parameters.sliding_attention");
            return Err(self.problem(problem));
        }
        Ok(())
    }

    pub(super) fn layers(&self) -> Result<Vec<LayerKind>> {
        let listed =
            self.get("layer_types").or(self.get("layers_block_type")).and_then(Value::as_array);
        let names: Vec<String> =
            match (listed, self.get("hybrid_override_pattern").and_then(Value::as_str)) {
                (Some(list), _) => {
                    list.iter().map(|name| name.as_str().unwrap_or_default().to_owned()).collect()
                }
                (None, Some(pattern)) => pattern.chars().map(String::from).collect(),
                (None, None) => self.implied_layers()?.map(|kind| kind.name().to_owned()).collect(),
            };
        let count = self.optional_size("num_hidden_layers")?.unwrap_or(names.len() as u32);
        if !(1..=MAX_LAYERS).contains(&count) || count as usize != names.len() {
            let listed = names.len();
            return Err(self.problem(format!(
                "{count} layers, {listed} of them listed; both must agree, from 1 to {MAX_LAYERS}"
            )));
        }
        let kind = |name: &String| {
            LayerKind::named(name)
                .ok_or_else(|| self.problem(format!("unknown layer kind {name:?}")))
        };
        names.iter().map(kind).collect()
    }

    fn implied_layers(&self) -> Result<impl Iterator<Item = LayerKind>> {
        let (between, period) = match self.family() {
            "gemma3" => {
                (LayerKind::Sliding, self.optional_size("sliding_window_pattern")?.unwrap_or(6))
            }
            "gpt_oss" => (LayerKind::Sliding, 2),
            "qwen3_5" => {
                (LayerKind::Recurrent, self.optional_size("full_attention_interval")?.unwrap_or(4))
            }
            "nemotron_h" => return Err(self.lacks("hybrid_override_pattern")),
            _ => (LayerKind::Full, 1),
        };
        let layers = 1..=self.size("num_hidden_layers")?.min(MAX_LAYERS + 1);
        Ok(layers.map(move |layer| if layer % period == 0 { LayerKind::Full } else { between }))
    }

    /// Every so many layers, one has full attention.
    pub fn period(&self) -> Result<u32> {
        let layers = self.layers()?;
        let is_full = |kind: &LayerKind| *kind == LayerKind::Full;
        let period = layers.iter().position(is_full).unwrap_or(layers.len()) + 1;
        let is_regular =
            layers.iter().zip(1..).all(|(kind, layer)| is_full(kind) == (layer % period == 0));
        is_regular
            .then_some(period as u32)
            .ok_or_else(|| self.problem("full attention layers must come at even steps"))
    }

    /// Keeps the first `count` layers. A kind that would be lost takes the place of a repeated one.
    pub(super) fn shorten(&mut self, count: u32) -> Result<()> {
        let all = self.layers()?;
        let kept = all.get(..count as usize).filter(|kept| !kept.is_empty());
        let mut kept = kept
            .ok_or_else(|| {
                Error::Usage(format!("--layers must be from 1 to this model's {}", all.len()))
            })?
            .to_vec();
        for kind in &all {
            if !kept.contains(kind) {
                let repeated = (0..kept.len()).rfind(|&layer| kept[..layer].contains(&kept[layer]));
                kept.remove(repeated.ok_or_else(|| {
                    Error::Usage(format!(
                        "{count} layers cannot hold every kind that this model has"
                    ))
                })?);
                kept.push(*kind);
            }
        }
        self.set("num_hidden_layers", count);
        self.set("layer_types", Vec::from_iter(kept.iter().map(|kind| kind.name())));
        Ok(())
    }
}
