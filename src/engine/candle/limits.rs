//! What a model can be asked to do on candle.

use candle_core::DType;

use super::attention_shape::AttentionShape;
use super::device::Target;
use super::families::Family;
use crate::error::{Error, Result};
use crate::record::{CacheType, LoadSettings, Scheduling, Settings, Switch};
use crate::units::Tokens;

#[derive(Clone, Copy)]
pub struct Limits {
    pub family: &'static Family,
    pub target: Target,
    pub number_type: (DType, CacheType),
    pub layers: u32,
    pub vocabulary: u32,
    pub attention: AttentionShape,
    /// The sliding window that a checkpoint's attention must keep to.
    pub window: Option<Tokens>,
    /// A GGUF's sliding window, which llama.cpp ignores as well.
    pub ignored_window: Option<Tokens>,
    /// The length of a quantized model's rotary tables.
    pub max_positions: Option<Tokens>,
}

impl Limits {
    pub fn has_flash_attention(self) -> bool {
        self.family.flash_attention && self.target == Target::Cpu
    }

    /// Refuses tokens that end at `end`, fed `chunk` at a time, if they would see past the window.
    pub fn refuse_past_window(self, end: Tokens, chunk: Tokens) -> Result<()> {
        let Some(window) = self.window.filter(|&window| end > window) else { return Ok(()) };
        let name = self.family.name;
        if !self.family.decodes_in_window {
            return Err(Error::Unsupported(format!(
                "candle's {name} ignores the sliding_window of {window} tokens, \
                 so it would compute another model at {end}"
            )));
        }
        if chunk > Tokens(1) {
            return Err(Error::Unsupported(format!(
                "candle's {name} misplaces the sliding_window of {window} tokens in a prompt or \
                 depth that ends at {end}; past the window it is right only a token at a time (-ub 1)"
            )));
        }
        Ok(())
    }
}

/// Names the first setting that candle has no way to follow.
pub fn refuse_unsupported(settings: &Settings, limits: Limits, context: Tokens) -> Result<()> {
    let (family, load, plain) = (limits.family, &settings.load, LoadSettings::default());
    let cache_types = format!("cache type but {} (-ctk, -ctv)", limits.number_type.1);
    let fixed_attention = if limits.has_flash_attention() {
        "-fa off for this model"
    } else {
        "flash attention (-fa on) for this model"
    };
    let refusals = [
        (
            settings.flash_attn
                == if limits.has_flash_attention() { Switch::Off } else { Switch::On },
            fixed_attention,
        ),
        (
            [settings.type_k, settings.type_v]
                .iter()
                .flatten()
                .any(|kind| *kind != limits.number_type.1),
            &cache_types,
        ),
        (settings.n_parallel > 1 && !family.batches, "batches of sequences (-np) for this model"),
        (settings.embeddings, "embeddings mode (-embd)"),
        (
            settings.no_kv_offload || settings.no_op_offload || load.no_host,
            "offload options (-nkvo, -nopo, --no-host)",
        ),
        (
            settings.scheduling != Scheduling::default(),
            "thread options (-C, --cpu-strict, --poll, --prio)",
        ),
        (
            (load.load_mode, load.lazy_mode, load.repack, load.numa)
                != (plain.load_mode, plain.lazy_mode, plain.repack, plain.numa),
            "load options (-lm, -mmp, -dio, -lzm, --repack, --numa)",
        ),
        (
            load.n_cpu_moe > 0 || !load.tensor_overrides.is_empty() || load.fits_placement(),
            "tensor placement (-ncmoe, -ot, -fitt, -fitc)",
        ),
        (
            (load.split_mode, load.main_gpu) != (plain.split_mode, plain.main_gpu)
                || !load.tensor_split.is_empty(),
            "splitting over GPUs (-sm, -mg, -ts)",
        ),
    ];
    if let Some((_, feature)) = refusals.iter().find(|(is_asked, _)| *is_asked) {
        return Err(Error::Unsupported(format!("candle has no {feature}")));
    }
    match limits.max_positions {
        Some(most) if context > most => Err(Error::Unsupported(format!(
            "candle runs a {} GGUF up to {most} positions, not {context}",
            family.name
        ))),
        _ => Ok(()),
    }
}
