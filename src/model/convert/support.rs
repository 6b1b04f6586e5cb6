//! Checks that llama.cpp, given our GGUF, would compute the model that a config describes.

use serde_json::Value;

use crate::error::Result;
use crate::model::config::Config;
use crate::model::layout::CONVERTIBLE;

/// llama.cpp recognizes Gemma 3 27B by this number of layers.
const GEMMA3_27B_LAYERS: u32 = 62;

/// Fails if the config has a setting that the conversion would lose, and names that setting.
pub fn check(config: &Config) -> Result<()> {
    let family = config.family();
    if !CONVERTIBLE.contains(&family) {
        let known = CONVERTIBLE.join(", ");
        let problem = format!("cannot convert the architecture {family} to GGUF, only {known}");
        return Err(config.problem(problem));
    }
    let implementation = format!("llama.cpp's {family}");
    config.require_plain_attention(&implementation)?;
    config.require_usual_activation(&implementation)?;
    if family == "gemma3" {
        config.require("query_pre_attn_scalar", gemma3_query_scalar(config)?, &implementation)?;
    }
    check_rope_scaling(config, &implementation)
}

/// Gemma 3 divides its queries by the square root of this. A GGUF has no key for the number, so
/// llama.cpp derives it from the model's sizes.
fn gemma3_query_scalar(config: &Config) -> Result<u32> {
    if config.size("num_hidden_layers")? == GEMMA3_27B_LAYERS {
        Ok(config.size("hidden_size")? / config.size("num_attention_heads")?)
    } else {
        config.size("head_dim")
    }
}

fn check_rope_scaling(config: &Config, implementation: &str) -> Result<()> {
    let Some(scaling) = config.get("rope_scaling") else { return Ok(()) };
    let kind = config.rope_scaling_type();
    // These kinds of scaling are stored as tensors, which only one architecture of llama.cpp reads.
    let is_applied = match kind {
        "llama3" => ["llama", "mistral"].contains(&config.family()),
        "longrope" | "su" => config.family() == "phi3",
        _ => true,
    };
    if !is_applied {
        return Err(
            config.problem(format!("{implementation} cannot apply a rope_scaling of {kind}"))
        );
    }
    // Our GGUF does not hold these options, so llama.cpp runs with their defaults.
    let defaults = match kind {
        "longrope" | "su" => vec![("attention_factor", Value::Null)],
        "yarn" => vec![
            ("attention_factor", Value::Null),
            ("mscale_all_dim", Value::Null),
            ("beta_fast", 32.into()),
            ("beta_slow", 1.into()),
            ("truncate", true.into()),
        ],
        _ => Vec::new(),
    };
    for (option, default) in defaults {
        let key = format!("rope_scaling.{option}");
        config.require_value(&key, &scaling[option], default, implementation)?;
    }
    Ok(())
}
