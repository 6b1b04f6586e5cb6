//! Checks that candle computes the model that a config.json describes, and words it for candle.
//!
//! candle's models pass over the keys that they do not know. Every key that changes what
//! `transformers` computes for these families is either read by candle or checked here.

use serde_json::{Value, json};

use super::attention_shape::AttentionShape;
use crate::error::Result;
use crate::model::Config;
use crate::units::Tokens;

/// Fails with the name of the first key that candle would not follow.
pub fn check(config: &Config) -> Result<()> {
    let family = config.family();
    let model = format!("candle's {family}");
    config.require_plain_attention(&model)?;

    // candle's qwen3 reads `attention_bias`, and its qwen2 always has the biases.
    if ["llama", "mistral"].contains(&family) {
        config.require("attention_bias", false, &model)?;
    }
    config.require("mlp_bias", false, &model)?;
    if family == "llama" {
        config.require_usual_activation(&model)?;
    }
    if ["llama", "qwen2", "phi3"].contains(&family) {
        let head_width = config.size("hidden_size")? / config.size("num_attention_heads")?;
        config.require("head_dim", head_width, &model)?;
    }
    if family == "gemma3" {
        // With more, it fails as it writes a prompt to its cache.
        config.require("num_key_value_heads", 1, &model)?;
        config.require("query_pre_attn_scalar", config.size("head_dim")?, &model)?;
        config.require("tie_word_embeddings", true, &model)?;
    }
    rope_scaling(config).map(drop)
}

/// The value of `rope_scaling` that makes candle compute the config's.
fn rope_scaling(config: &Config) -> Result<Value> {
    let mut scaling = config.get("rope_scaling").cloned().unwrap_or_default();
    match (config.family(), config.rope_scaling_type()) {
        (_, "default") => Ok(Value::Null),
        ("llama", "llama3") => {
            scaling["rope_type"] = "llama3".into();
            Ok(scaling)
        }
        // Llama 3's rule divides the frequencies whose wavelength is beyond the original context.
        // With a context of 0 that is all of them, which is linear scaling.
        ("llama", "linear") => Ok(json!({
            "rope_type": "llama3", "factor": scaling["factor"],
            "original_max_position_embeddings": 0, "low_freq_factor": 1, "high_freq_factor": 2,
        })),
        // candle's phi3 reads longrope, but multiplies by the factors where it should divide, and
        // leaves out the scale of attention.
        (family, kind) => {
            Err(config.problem(format!("candle's {family} cannot apply a rope_scaling of {kind}")))
        }
    }
}

/// In the families whose attention keeps to one.
pub fn sliding_window(config: &Config) -> Option<Tokens> {
    if !["mistral", "phi3", "gemma3"].contains(&config.family()) {
        return None;
    }
    config.size("sliding_window").ok().map(Tokens)
}

pub fn attention_shape(config: &Config) -> Result<AttentionShape> {
    let mut full_layers = config.size("num_hidden_layers")?;
    // Only candle's gemma3 gives its sliding-window layers a smaller cache.
    if config.family() == "gemma3" {
        full_layers /= config.period()?;
    }
    Ok(AttentionShape {
        heads: config.size("num_attention_heads")?,
        kv_heads: config.size("num_key_value_heads")?,
        head_width: config.size("head_dim")?,
        full_layers,
    })
}

/// The config in the spelling that candle's structs want, with rotary tables for `capacity`.
pub fn for_candle(mut config: Config, capacity: Tokens) -> Result<Config> {
    let positions = config.size("max_position_embeddings")?.max(capacity.0);
    config.set("max_position_embeddings", positions);
    config.set("sliding_window_pattern", config.period()?);
    config.set("eos_token_id", ());
    config.set("use_flash_attn", false);
    config.assume(json!({ "max_window_layers": 0 }));
    if config.family() == "qwen2" {
        config.set("sliding_window", positions);
    }
    config.set("rope_scaling", rope_scaling(&config)?);
    Ok(config)
}
