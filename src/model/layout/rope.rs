//! The metadata and tensors for RoPE (rotary position embedding), and for the ways of scaling it to
//! a longer context than the model was first trained on.
//!
//! RoPE rotates pairs of a head's values by an angle that grows with the token's position. Each pair
//! has its own frequency.

use std::f32::consts::TAU;

use serde_json::Value as Json;

use super::builder::Builder;
use super::description::Role;
use crate::error::{Error, Result};
use crate::model::config::Config;
use crate::native::gguf::Value;

/// The key for the context length that the model had before it was scaled.
const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

/// A config's `rope_scaling` object.
#[derive(Clone, Copy)]
struct Scaling<'a> {
    config: &'a Config,
    settings: &'a Json,
}

impl Scaling<'_> {
    /// Some configs have a setting at their top level, so that is searched too.
    fn number(self, key: &str) -> Result<f32> {
        match self.settings.get(key).or(self.config.get(key)).and_then(Json::as_f64) {
            Some(value) => Ok(value as f32),
            None => Err(self.missing(key)),
        }
    }

    fn list_of_numbers(self, key: &str, length: u32) -> Result<Vec<f32>> {
        match serde_json::from_value::<Vec<f32>>(self.settings[key].clone()) {
            Ok(list) if list.len() as u32 == length => Ok(list),
            _ => Err(self.missing(&format!("a {key} of {length} numbers"))),
        }
    }

    fn missing(self, what: &str) -> Error {
        self.config.problem(format!("rope_scaling lacks {what}"))
    }
}

impl Builder<'_> {
    /// This must be called before the first layer is started, since all layers share its tensors.
    pub fn add_rope(&mut self) -> Result<()> {
        let config = self.config;
        let rotated_share = config.float("partial_rotary_factor").unwrap_or(1.0).clamp(0.0, 1.0);
        let rotated_dims = (self.head_dim as f32 * rotated_share) as u32;
        let base = config.float("rope_theta")?;
        self.set("rope.dimension_count", Value::U32(rotated_dims));
        self.set("rope.freq_base", Value::F32(base));

        let Some(settings) = config.get("rope_scaling") else { return Ok(()) };
        let scaling = Scaling { config, settings };
        match config.rope_scaling_type() {
            "default" => Ok(()),
            kind @ ("linear" | "yarn") => self.add_scaling_by_factor(scaling, kind),
            "llama3" => self.add_llama3_scaling(scaling, base, rotated_dims),
            "longrope" | "su" => self.add_longrope_scaling(scaling, rotated_dims / 2),
            other => Err(config.problem(format!("llama.cpp has no rope scaling of type {other}"))),
        }
    }

    /// llama.cpp computes linear scaling and YaRN itself, so they need only metadata.
    fn add_scaling_by_factor(&mut self, scaling: Scaling, kind: &str) -> Result<()> {
        self.set("rope.scaling.type", Value::Text(kind.into()));
        self.set("rope.scaling.factor", Value::F32(scaling.number("factor")?));
        if let Ok(original_context) = scaling.number(ORIGINAL_CONTEXT) {
            self.set("rope.scaling.original_context_length", Value::U32(original_context as u32));
        }
        Ok(())
    }

    /// Llama 3 keeps the high frequencies, divides the low ones by a factor, and blends the two in
    /// between. llama.cpp reads the resulting divisor of each frequency from a tensor.
    fn add_llama3_scaling(&mut self, scaling: Scaling, base: f32, rotated_dims: u32) -> Result<()> {
        let factor = scaling.number("factor")?;
        let original_context = scaling.number(ORIGINAL_CONTEXT)?;
        // These two bounds count the full rotations that a pair makes over the original context.
        let low = scaling.number("low_freq_factor")?;
        let high = scaling.number("high_freq_factor")?;

        let pairs = rotated_dims / 2;
        let mut divisors = Vec::new();
        for pair in 0..pairs {
            let wavelength = TAU * base.powf(2.0 * pair as f32 / rotated_dims as f32);
            let rotations = original_context / wavelength;
            let unscaled_share =
                if rotations >= high { 1.0 } else { ((rotations - low) / (high - low)).max(0.0) };
            divisors.push(1.0 / ((1.0 - unscaled_share) / factor + unscaled_share));
        }
        self.add_weight("rope_freqs", &[pairs], Role::Constant(divisors));
        Ok(())
    }

    /// Phi-3's LongRoPE lists a divisor for each frequency, once for long contexts and once for short.
    fn add_longrope_scaling(&mut self, scaling: Scaling, pairs: u32) -> Result<()> {
        let original_context = scaling.number(ORIGINAL_CONTEXT)?;
        let context = self.config.size("max_position_embeddings")? as f32;
        // The formula is that of `transformers`, and of llama.cpp's converter.
        let extension = (context / original_context).max(1.0);
        let attention_factor = (1.0 + extension.ln() / original_context.ln()).sqrt();
        self.set("rope.scaling.original_context_length", Value::U32(original_context as u32));
        self.set("rope.scaling.attn_factor", Value::F32(attention_factor));

        let long = scaling.list_of_numbers("long_factor", pairs)?;
        let short = scaling.list_of_numbers("short_factor", pairs)?;
        self.add_weight("rope_factors_long", &[pairs], Role::Constant(long));
        self.add_weight("rope_factors_short", &[pairs], Role::Constant(short));
        Ok(())
    }
}
