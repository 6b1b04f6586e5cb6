//! The sizes of a model's attention layers, which decide how much memory a context takes.

#[derive(Clone, Copy)]
pub struct AttentionShape {
    /// The number of query heads.
    pub heads: u32,
    /// The number of key and value heads, which is smaller with grouped-query attention.
    pub kv_heads: u32,
    /// The number of values in one head's key (`head_dim`).
    pub head_width: u32,
    /// The number of layers whose cache grows with the context, unbounded by a sliding window.
    pub full_layers: u32,
}
