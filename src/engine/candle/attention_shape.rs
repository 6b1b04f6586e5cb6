//! The sizes that decide how much memory a context takes.

#[derive(Clone, Copy)]
pub struct AttentionShape {
    pub heads: u32,
    pub kv_heads: u32,
    pub head_width: u32,
    /// The layers whose cache grows with the context, and is not bounded by a sliding window.
    pub full_layers: u32,
}
