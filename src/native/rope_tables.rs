//! Reaches the tables of cosines and sines in candle's quantized llama.
//!
//! That model computes them from the base frequency alone and keeps them private, so it has no way
//! to follow Llama 3's `rope_freqs`. Writing other numbers into them changes neither the code that
//! candle runs nor its speed.
//!
//! The structs below have the same fields, in the same order, as candle's private ones, and so the
//! compiler lays them out alike. Rust does not promise that. Hence candle's version is pinned, the
//! sizes are compared when compiling, and what is found is checked before it is handed out.
#![expect(dead_code, reason = "most fields are only here to take up their space")]

use std::collections::HashMap;

use candle_core::Tensor;
use candle_nn::Embedding;
use candle_transformers::models::quantized_llama::ModelWeights;
use candle_transformers::models::with_tracing::QMatMul;
use candle_transformers::quantized_nn::RmsNorm;
use tracing::Span;

struct ModelLayout {
    embedding: Embedding,
    layers: Vec<LayerLayout>,
    norm: RmsNorm,
    head: QMatMul,
    masks: HashMap<(usize, usize), Tensor>,
    model_span: Span,
    head_span: Span,
}

struct LayerLayout {
    query: QMatMul,
    key: QMatMul,
    value: QMatMul,
    output: QMatMul,
    attention_norm: RmsNorm,
    feed_forward: FeedForwardLayout,
    feed_forward_norm: RmsNorm,
    heads: usize,
    kv_heads: usize,
    head_width: usize,
    rotates_halves: bool,
    cos: Tensor,
    sin: Tensor,
    mask_value: Tensor,
    cache: Option<(Tensor, Tensor)>,
    attention_span: Span,
    rope_span: Span,
    feed_forward_span: Span,
}

enum FeedForwardLayout {
    Dense(DenseLayout),
    Experts { used: usize, router: QMatMul, experts: Vec<DenseLayout> },
}

struct DenseLayout {
    gate: QMatMul,
    down: QMatMul,
    up: QMatMul,
}

const _: () = assert!(size_of::<ModelLayout>() == size_of::<ModelWeights>());
const _: () = assert!(align_of::<ModelLayout>() == align_of::<ModelWeights>());

/// A row for each position, and a column for each pair of values in a head. All layers share them.
pub struct RopeTables {
    pub cos: Tensor,
    pub sin: Tensor,
}

/// `None` if the model's known sizes are not where they are expected.
pub fn of_llama(model: &ModelWeights, layers: usize, head_width: usize) -> Option<RopeTables> {
    // SAFETY: the two types are laid out alike, as the head of this file explains.
    let layout = unsafe { &*std::ptr::from_ref(model).cast::<ModelLayout>() };
    if layout.layers.len() != layers {
        return None;
    }
    let first = layout.layers.first()?;
    if first.head_width != head_width {
        return None;
    }
    Some(RopeTables { cos: first.cos.clone(), sin: first.sin.clone() })
}
