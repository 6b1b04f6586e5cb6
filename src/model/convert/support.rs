//! Checks that llama.cpp, given our GGUF, computes the model that a config describes.

use serde_json::Value;

use crate::error::Result;
use crate::model::Config;
use crate::model::blueprint::CONVERTIBLE;

/// llama.cpp knows Gemma 3 27B, whose queries are scaled unlike the others', by its layers.
const GEMMA3_27B_LAYERS: u32 = 62;

/// Fails with the name of the first key that would be lost.
pub fn check(config: &Config) -> Result<()> {
    let family = config.family();
    if !CONVERTIBLE.contains(&family) {
        let known = CONVERTIBLE.join(", ");
        let problem = format!("cannot convert the architecture {family} to GGUF, only {known}");
        return Err(config.problem(problem));
    }
    let model = format!("llama.cpp's {family}");
    config.require_plain_attention(&model)?;
    config.require_usual_activation(&model)?;
    if family == "gemma3" {
        let scalar = match config.size("num_hidden_layers")? {
            GEMMA3_27B_LAYERS => {
                config.size("hidden_size")? / config.size("num_attention_heads")?
            }
            _ => config.size("head_dim")?,
        };
        config.require("query_pre_attn_scalar", scalar, &model)?;
    }
    check_rope_scaling(config, &model)
}

fn check_rope_scaling(config: &Config, model: &str) -> Result<()> {
    let Some(scaling) = config.get("rope_scaling") else { return Ok(()) };
    let kind = config.rope_scaling_type();
    // Some kinds are stored as tensors, which only one architecture reads. Some have options, which
    // llama.cpp keeps at their defaults.
    let (is_read, options): (bool, Vec<(&str, Value)>) = match kind {
        "llama3" => (["llama", "mistral"].contains(&config.family()), Vec::new()),
        "longrope" | "su" => (config.family() == "phi3", vec![("attention_factor", Value::Null)]),
        "yarn" => (
            true,
            vec![
                ("attention_factor", Value::Null),
                ("mscale_all_dim", Value::Null),
                ("beta_fast", 32.into()),
                ("beta_slow", 1.into()),
                ("truncate", true.into()),
            ],
        ),
        _ => (true, Vec::new()),
    };
    if !is_read {
        return Err(config.problem(format!("{model} cannot apply a rope_scaling of {kind}")));
    }
    for (option, default) in options {
        config.require_value(
            &format!("rope_scaling.{option}"),
            &scaling[option],
            default,
            model,
        )?;
    }
    Ok(())
}
