//! The main memory that candle needs for a test. It keeps no account of its own, so this follows
//! from the model's shapes, and serves only to refuse what cannot fit.

use super::device::Target;
use super::limits::Limits;
use crate::record::{Format, ModelFacts, Settings, Test};
use crate::units::{Bytes, Tokens};

/// On the CPU, candle computes in f32 and keeps its cache in f32.
const BYTES_PER_NUMBER: f64 = 4.0;
/// Without flash attention, a batch's scores exist twice at once: before and after the softmax.
const COPIES_OF_SCORES: f64 = 2.0;

pub fn least_for(model: &ModelFacts, limits: Limits, settings: &Settings, test: Test) -> Bytes {
    if limits.target != Target::Cpu {
        return Bytes::ZERO;
    }
    let weights = match model.format {
        Format::Safetensors => model.n_params as f64 * BYTES_PER_NUMBER,
        Format::Gguf => model.weight_bytes().0 as f64,
    };

    // To rewind, most models keep the cache of their depth beside the one that grows from it.
    let kept_depth = if limits.family.refills_depth { Tokens::ZERO } else { test.n_depth };
    let cached_tokens = f64::from(test.context().0) + f64::from(kept_depth.0);
    let attention = limits.attention;
    let keys_and_values = 2.0 * f64::from(attention.kv_heads) * f64::from(attention.head_width);
    let cache = cached_tokens * f64::from(attention.full_layers) * keys_and_values;

    let mut scores = 0.0;
    if !limits.has_flash_attention() {
        let longest_prompt = test.n_prompt.max(test.n_depth);
        let batch = longest_prompt.min(settings.n_ubatch).min(settings.n_batch);
        let cells = test.n_depth + test.n_prompt;
        scores =
            COPIES_OF_SCORES * f64::from(attention.heads) * f64::from(batch.0) * f64::from(cells.0);
    }
    let for_each_sequence = (cache + scores) * BYTES_PER_NUMBER;
    Bytes((weights + for_each_sequence * f64::from(settings.n_parallel)) as u64)
}
