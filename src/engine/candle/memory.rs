//! Estimates the main memory that candle needs for a test. candle reports no sizes, so the estimate
//! follows from the model's shapes. It is used only to refuse a test that cannot fit.

use super::device::Target;
use super::limits::Limits;
use crate::record::{Format, ModelFacts, Settings, Test};
use crate::units::{Bytes, Tokens};

/// On the CPU, candle computes in f32 and keeps its cache in f32.
const BYTES_PER_NUMBER: f64 = 4.0;
/// Without flash attention, a batch's attention scores exist twice: before and after the softmax.
const COPIES_OF_SCORES: f64 = 2.0;

/// Returns the least main memory that the test needs. On a GPU, that is taken to be zero.
pub fn lower_bound(model: &ModelFacts, limits: Limits, settings: &Settings, test: Test) -> Bytes {
    if limits.target != Target::Cpu {
        return Bytes::ZERO;
    }
    let weights = match model.format {
        Format::Safetensors => model.n_params as f64 * BYTES_PER_NUMBER,
        Format::Gguf => model.weight_bytes().0 as f64,
    };

    // So that it can rewind, a model with snapshots keeps a second cache that holds the test's depth.
    let kept_depth = if limits.family.refills_depth { Tokens::ZERO } else { test.n_depth };
    let cached_tokens = f64::from(test.context().0) + f64::from(kept_depth.0);
    let attention = limits.attention;
    let keys_and_values = 2.0 * f64::from(attention.kv_heads) * f64::from(attention.head_width);
    let cached_numbers = cached_tokens * f64::from(attention.full_layers) * keys_and_values;

    // Each head has a score for every pair of a token in the batch and a token in the cache.
    let mut scores = 0.0;
    if !limits.has_flash_attention() {
        let longest_prompt = test.n_prompt.max(test.n_depth);
        let batch = longest_prompt.min(settings.n_ubatch).min(settings.n_batch);
        let attended = test.n_depth + test.n_prompt;
        scores = COPIES_OF_SCORES
            * f64::from(attention.heads)
            * f64::from(batch.0)
            * f64::from(attended.0);
    }
    let for_each_sequence = (cached_numbers + scores) * BYTES_PER_NUMBER;
    Bytes((weights + for_each_sequence * f64::from(settings.n_parallel)) as u64)
}
