//! What a model can do on candle, and the errors for settings that candle cannot follow.

use super::attention_shape::AttentionShape;
use super::device::{NumberType, Target};
use super::families::Family;
use crate::error::{Error, Result};
use crate::record::{LoadSettings, Scheduling, Settings, Switch};
use crate::units::Tokens;

/// What is known about a model and its device before the weights are loaded.
#[derive(Clone, Copy)]
pub struct Limits {
    pub family: &'static Family,
    pub target: Target,
    pub layers: u32,
    /// The number of tokens in the vocabulary.
    pub vocabulary: u32,
    pub attention: AttentionShape,
    /// The sliding window of a safetensors model. Attention must not look further back than this.
    pub window: Option<Tokens>,
    /// The sliding window that a GGUF names. candle ignores it, and so does llama.cpp for these
    /// architectures.
    pub ignored_window: Option<Tokens>,
    /// The longest context of a GGUF model, which is the length of candle's RoPE tables for it.
    pub max_positions: Option<Tokens>,
}

impl Limits {
    pub fn has_flash_attention(self) -> bool {
        self.family.has_cpu_flash_attention && self.target == Target::Cpu
    }

    /// The CPU always computes in f32, since it is slower in 16 bits.
    pub fn number_type(self) -> NumberType {
        if self.family.runs_in_bf16 && self.target != Target::Cpu {
            NumberType::Bf16
        } else {
            NumberType::F32
        }
    }

    /// Fails if candle would apply the sliding window wrongly while it fills the cache up to
    /// position `end`, with `ubatch` tokens in each forward call.
    pub fn refuse_past_window(self, end: Tokens, ubatch: Tokens) -> Result<()> {
        let Some(window) = self.window else { return Ok(()) };
        if end <= window {
            return Ok(());
        }
        let name = self.family.name;
        if !self.family.decodes_in_window {
            return Err(Error::Unsupported(format!(
                "candle's {name} ignores the sliding_window of {window} tokens, \
                 so it would compute another model at {end}"
            )));
        }
        if ubatch > Tokens(1) {
            return Err(Error::Unsupported(format!(
                "candle's {name} misplaces the sliding_window of {window} tokens in a prompt or \
                 depth that ends at {end}; past the window it is right only a token at a time (-ub 1)"
            )));
        }
        Ok(())
    }
}

/// Fails with the first setting that candle cannot follow, or if `context` is too long.
pub fn refuse_unsupported(settings: &Settings, limits: Limits, context: Tokens) -> Result<()> {
    check_context_settings(settings, limits)?;
    check_load_settings(&settings.load)?;
    if let Some(max_positions) = limits.max_positions
        && context > max_positions
    {
        return Err(Error::Unsupported(format!(
            "candle runs a {} GGUF up to {max_positions} positions, not {context}",
            limits.family.name
        )));
    }
    Ok(())
}

fn candle_has_no(feature: &str) -> Result<()> {
    Err(Error::Unsupported(format!("candle has no {feature}")))
}

fn check_context_settings(settings: &Settings, limits: Limits) -> Result<()> {
    // The model and the device decide whether flash attention is used. It cannot be switched.
    if settings.flash_attn == Switch::Off && limits.has_flash_attention() {
        return candle_has_no("-fa off for this model");
    }
    if settings.flash_attn == Switch::On && !limits.has_flash_attention() {
        return candle_has_no("flash attention (-fa on) for this model");
    }
    let cache_type = limits.number_type().cache_type();
    for asked in [settings.type_k, settings.type_v] {
        if asked.is_some_and(|asked| asked != cache_type) {
            return candle_has_no(&format!("cache type but {cache_type} (-ctk, -ctv)"));
        }
    }
    if settings.n_parallel > 1 && !limits.family.takes_several_sequences() {
        return candle_has_no("batches of sequences (-np) for this model");
    }
    if settings.embeddings {
        return candle_has_no("embeddings mode (-embd)");
    }
    if settings.no_kv_offload || settings.no_op_offload || settings.load.no_host {
        return candle_has_no("offload options (-nkvo, -nopo, --no-host)");
    }
    if settings.scheduling != Scheduling::default() {
        return candle_has_no("thread options (-C, --cpu-strict, --poll, --prio)");
    }
    Ok(())
}

fn check_load_settings(load: &LoadSettings) -> Result<()> {
    if !load.fields.is_empty() {
        return candle_has_no("parameters to set by name (--set)");
    }
    let default = LoadSettings::default();
    if load.load_mode != default.load_mode
        || load.lazy_mode != default.lazy_mode
        || load.repack != default.repack
        || load.numa != default.numa
    {
        return candle_has_no("load options (-lm, -mmp, -dio, -lzm, --repack, --numa)");
    }
    if load.n_cpu_moe > 0 || !load.tensor_overrides.is_empty() || load.asks_for_fit() {
        return candle_has_no("tensor placement (-ncmoe, -ot, -fitt, -fitc)");
    }
    if load.split_mode != default.split_mode
        || load.main_gpu != default.main_gpu
        || !load.tensor_split.is_empty()
    {
        return candle_has_no("splitting over GPUs (-sm, -mg, -ts)");
    }
    Ok(())
}
