//! Picks the code that knows the layout of a config's family.

use super::builder::Builder;
use super::checkpoint_names::CONVERTIBLE;
use super::description::Layout;
use super::{hybrid, transformer};
use crate::error::Result;
use crate::model::config::Config;

/// The families that `synth` can make, but whose checkpoints we cannot convert.
const SYNTHETIC_ONLY: [&str; 5] = ["mixtral", "qwen3_moe", "gpt_oss", "qwen3_5", "nemotron_h"];

impl Layout {
    pub fn of(config: &Config) -> Result<Self> {
        // Each builder starts with llama.cpp's name for the family's architecture.
        let start = |architecture| Builder::new(config, architecture);
        match config.family() {
            "llama" | "mistral" | "mixtral" => transformer::llama(start("llama")?),
            "qwen2" => transformer::qwen(start("qwen2")?),
            "qwen3" => transformer::qwen(start("qwen3")?),
            "qwen3_moe" => transformer::qwen(start("qwen3moe")?),
            "gemma3" => transformer::gemma3(start("gemma3")?),
            "phi3" => transformer::phi3(start("phi3")?),
            "gpt_oss" => transformer::gpt_oss(start("gpt-oss")?),
            "qwen3_5" => hybrid::qwen35(start("qwen35")?),
            "nemotron_h" if config.get("n_routed_experts").is_some() => {
                hybrid::nemotron(start("nemotron_h_moe")?)
            }
            "nemotron_h" => hybrid::nemotron(start("nemotron_h")?),
            other => {
                let known = [CONVERTIBLE.as_slice(), &SYNTHETIC_ONLY].concat().join(", ");
                Err(config.problem(format!(
                    "llm-dyno lacks the tensor layout of {other}; it has those of {known}"
                )))
            }
        }
    }
}
