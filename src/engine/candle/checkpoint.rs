//! Checks that candle would compute the model that a safetensors checkpoint's config.json describes,
//! and rewrites that config into the form that candle reads.
//!
//! candle's models silently ignore the keys that they do not know. Every key that changes what
//! Hugging Face's `transformers` computes for these families is either read by candle or checked here.

use serde_json::{Value, json};

use super::attention_shape::AttentionShape;
use crate::error::Result;
use crate::model::Config;
use crate::units::Tokens;

/// Fails with the name of the first key that candle would not follow. Each `require` below refuses a
/// config in which the key has another value than the one that candle's model assumes.
pub fn check(config: &Config) -> Result<()> {
    let family = config.family();
    // The error messages use this as the name of what cannot follow the key.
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
        // With more than one KV head, candle's gemma3 fails when it writes a prompt to its cache.
        config.require("num_key_value_heads", 1, &model)?;
        config.require("query_pre_attn_scalar", config.size("head_dim")?, &model)?;
        config.require("tie_word_embeddings", true, &model)?;
    }
    rope_scaling(config)?;
    Ok(())
}

/// Returns the value of `rope_scaling` with which candle computes the scaling that the config asks
/// for. It fails if there is no such value.
fn rope_scaling(config: &Config) -> Result<Value> {
    let mut scaling = config.get("rope_scaling").cloned().unwrap_or_default();
    match (config.family(), config.rope_scaling_type()) {
        (_, "default") => Ok(Value::Null),
        ("llama", "llama3") => {
            scaling["rope_type"] = "llama3".into();
            Ok(scaling)
        }
        // candle knows only Llama 3's rule, which divides the frequencies whose wavelength is longer
        // than the original context. With an original context of 0 it divides all frequencies, and
        // that is linear scaling.
        ("llama", "linear") => Ok(json!({
            "rope_type": "llama3", "factor": scaling["factor"],
            "original_max_position_embeddings": 0, "low_freq_factor": 1, "high_freq_factor": 2,
        })),
        // This refuses LongRoPE too. candle's phi3 reads it, but multiplies by the factors where it
        // should divide, and leaves out the factor that scales attention.
        (family, kind) => {
            Err(config.problem(format!("candle's {family} cannot apply a rope_scaling of {kind}")))
        }
    }
}

/// Returns the model's sliding window. Other families than these three may have the key in their
/// config, but do not use it.
pub fn sliding_window(config: &Config) -> Option<Tokens> {
    if !["mistral", "phi3", "gemma3"].contains(&config.family()) {
        return None;
    }
    config.size("sliding_window").ok().map(Tokens)
}

pub fn attention_shape(config: &Config) -> Result<AttentionShape> {
    let mut full_layers = config.size("num_hidden_layers")?;
    // Only candle's gemma3 gives its sliding-window layers a smaller cache. One layer in every
    // `period` has full attention.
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

/// Rewrites the config into the form that candle's structs expect, for a context of `capacity` tokens.
pub fn for_candle(mut config: Config, capacity: Tokens) -> Result<Config> {
    // candle makes its RoPE tables this long, and cannot run a longer context.
    let positions = config.size("max_position_embeddings")?.max(capacity.0);
    config.set("max_position_embeddings", positions);
    config.set("sliding_window_pattern", config.period()?);
    // candle's structs differ in whether this may be a list. We never use it, so it becomes null.
    config.set("eos_token_id", ());
    config.set("use_flash_attn", false);
    // candle's Qwen structs require this key, so it gets a value if the config has none.
    config.assume(json!({ "max_window_layers": 0 }));
    if config.family() == "qwen2" {
        // candle's qwen2 always applies a window. One as long as the context hides no token.
        config.set("sliding_window", positions);
    }
    config.set("rope_scaling", rope_scaling(&config)?);
    Ok(config)
}
