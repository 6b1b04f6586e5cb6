//! Rotary position embedding, and the ways of stretching it.

use std::f32::consts::TAU;

use super::{Draft, Role};
use crate::error::Result;
use crate::native::gguf::Value;

impl Draft<'_> {
    pub(super) fn rope(&mut self) -> Result<()> {
        let config = self.config;
        let share = config.real("partial_rotary_factor").unwrap_or(1.0);
        let rotated = (self.head_width as f32 * share.clamp(0.0, 1.0)) as u32;
        let base = config.real("rope_theta")?;
        self.set("rope.dimension_count", Value::U32(rotated));
        self.set("rope.freq_base", Value::F32(base));

        let Some(scaling) = config.get("rope_scaling") else { return Ok(()) };
        let lacks = |key: &str| config.problem(format!("rope_scaling lacks {key}"));
        let number = |key: &str| {
            let value = scaling.get(key).or(config.get(key)).and_then(serde_json::Value::as_f64);
            value.map(|value| value as f32).ok_or_else(|| lacks(key))
        };
        let original = || number("original_max_position_embeddings");
        match config.rope_scaling_type() {
            "default" => {}
            kind @ ("linear" | "yarn") => {
                self.set("rope.scaling.type", Value::Text(kind.into()));
                self.set("rope.scaling.factor", Value::F32(number("factor")?));
                if let Ok(original) = original() {
                    self.set("rope.scaling.original_context_length", Value::U32(original as u32));
                }
            }
            // Fast rotations stay, slow ones are divided by the factor, and those between blend.
            "llama3" => {
                let (factor, original) = (number("factor")?, original()?);
                let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
                let divisor = |pair: u32| {
                    let turns = original / (TAU * base.powf(2.0 * pair as f32 / rotated as f32));
                    let kept =
                        if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
                    1.0 / ((1.0 - kept) / factor + kept)
                };
                self.weight(
                    "rope_freqs",
                    "",
                    &[rotated / 2],
                    Role::Constant((0..rotated / 2).map(divisor).collect()),
                );
            }
            "longrope" | "su" => {
                let original = original()?;
                let stretch = (config.size("max_position_embeddings")? as f32 / original).max(1.0);
                self.set("rope.scaling.original_context_length", Value::U32(original as u32));
                self.set(
                    "rope.scaling.attn_factor",
                    Value::F32((1.0 + stretch.ln() / original.ln()).sqrt()),
                );
                for range in ["long", "short"] {
                    let key = format!("{range}_factor");
                    let factors = serde_json::from_value::<Vec<f32>>(scaling[&key].clone()).ok();
                    let factors = factors.filter(|factors| factors.len() as u32 == rotated / 2);
                    let factors = factors
                        .ok_or_else(|| lacks(&format!("a {key} of {} numbers", rotated / 2)))?;
                    self.weight(
                        &format!("rope_factors_{range}"),
                        "",
                        &[rotated / 2],
                        Role::Constant(factors),
                    );
                }
            }
            other => {
                return Err(
                    config.problem(format!("llama.cpp has no rope scaling of type {other}"))
                );
            }
        }
        Ok(())
    }
}
