//! Gets at the private RoPE tables (of cosines and sines) in candle's quantized llama.
//!
//! candle computes these tables from the base frequency alone, and ignores the `rope_freqs` tensor
//! with which Llama 3 scales them. We correct that by writing other numbers into the tables, which
//! changes neither the code that candle runs nor its speed.
//!
//! The structs below have the same field types, in the same order, as candle's private structs. The
//! compiler therefore gives them the same layout, although Rust does not promise that. So candle's
//! version is pinned, the sizes are compared at compile time, and `of_llama` checks two
//! values that it knows before it hands anything out.
#![expect(dead_code, reason = "most fields are only here to take up their space")]

use std::collections::HashMap;

use candle_core::Tensor;
use candle_nn::Embedding;
use candle_transformers::models::quantized_llama::ModelWeights;
use candle_transformers::models::with_tracing::QMatMul;
use candle_transformers::quantized_nn::RmsNorm;
use tracing::Span;

/// Mirrors candle's `ModelWeights`.
struct ModelLayout {
    embedding: Embedding,
    layers: Vec<LayerLayout>,
    norm: RmsNorm,
    head: QMatMul,
    masks: HashMap<(usize, usize), Tensor>,
    model_span: Span,
    head_span: Span,
}

/// Mirrors candle's `LayerWeights`.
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

/// Mirrors candle's `MlpOrMoe`.
enum FeedForwardLayout {
    Dense(DenseLayout),
    Experts { used: usize, router: QMatMul, experts: Vec<DenseLayout> },
}

/// Mirrors candle's `Mlp`.
struct DenseLayout {
    gate: QMatMul,
    down: QMatMul,
    up: QMatMul,
}

const _: () = assert!(size_of::<ModelLayout>() == size_of::<ModelWeights>());
const _: () = assert!(align_of::<ModelLayout>() == align_of::<ModelWeights>());

/// Each table has a row for each position, and a column for each pair of values in an attention
/// head. These tensors share their storage with the tables of every layer.
pub struct RopeTables {
    pub cos: Tensor,
    pub sin: Tensor,
}

/// Returns the model's tables. `layers` and `head_width` are the sizes that the model is known to
/// have. If the mirrored structs show other sizes, the layouts differ, and the result is `None`.
pub fn of_llama(model: &ModelWeights, layers: usize, head_width: usize) -> Option<RopeTables> {
    // SAFETY: the two types are laid out alike, as the head of this file explains.
    let layout = unsafe { &*std::ptr::from_ref(model).cast::<ModelLayout>() };
    if layout.layers.len() != layers {
        return None;
    }
    let first_layer = layout.layers.first()?;
    if first_layer.head_width != head_width {
        return None;
    }
    Some(RopeTables { cos: first_layer.cos.clone(), sin: first_layer.sin.clone() })
}
