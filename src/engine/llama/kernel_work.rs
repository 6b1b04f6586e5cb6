//! Counts the bytes that a node of llama.cpp's graph must read, and the arithmetic that it must do.
//!
//! Only the bytes of weights and caches count, since activations stay in the CPU's caches. A
//! multiplication and an addition count as two operations. As everywhere in ggml, axis 0 of a tensor
//! is the length of a row.

use std::collections::HashSet;

use super::stored_tensor::StoredTensor;
use crate::native::graph::Node;
use crate::native::tensor::{TensorInfo, TensorType};
use crate::record::Work;
use crate::units::Bytes;

/// For each token, a recurrent layer decays, updates and reads out every element of its state.
/// These are the operations per element in Mamba's scan, and in the kinds of linear attention.
const MAMBA_OPERATIONS: u64 = 5;
const LINEAR_ATTENTION_OPERATIONS: u64 = 7;

pub fn work_of(node: &Node) -> Work {
    let is_matmul = node.op.starts_with("MUL_MAT") || node.op == "FLASH_ATTN_EXT";
    let reads_quantized = StoredTensor::read_by(node).any(|read| read.tensor.kind.is_quantized());
    let is_integer = is_matmul && reads_quantized;
    if node.result.tensor.elements() == 0 {
        return Work { bytes: Bytes::ZERO, operations: 0, is_integer };
    }
    Work { bytes: bytes_read(node), operations: operations(node), is_integer }
}

fn bytes_read(node: &Node) -> Bytes {
    let outputs = node.result.tensor.elements();
    let whole_tensors: Bytes = StoredTensor::read_by(node).map(|read| read.tensor.size()).sum();
    match node.op.as_str() {
        // A matmul with experts reads only the experts that the router chose. Source 0 holds all
        // experts, and source 2 holds each token's choices.
        "MUL_MAT_ID" => {
            let all_experts = axis_length(node, 0, 2);
            let chosen_experts = node.experts.unwrap_or(axis_length(node, 2, 0));
            Bytes(whole_tensors.0 / all_experts * chosen_experts)
        }
        // These two read one stored value for each output, and not the whole table.
        "GET_ROWS" => {
            StoredTensor::read_by(node).map(|table| table.tensor.kind.size_of(outputs)).sum()
        }
        "ADD_ID" => whole_tensors.min(TensorType::F32.size_of(outputs)),
        "FLASH_ATTN_EXT" => FlashAttention::of(node).bytes_read(),
        _ => whole_tensors,
    }
}

fn operations(node: &Node) -> u64 {
    let outputs = node.result.tensor.elements();
    match node.op.as_str() {
        // Each output is a dot product with one row of the weights, which are source 0.
        "MUL_MAT" | "MUL_MAT_ID" => 2 * axis_length(node, 0, 0) * outputs,
        // Each output is a dot product with a convolution filter, which is source 1.
        "SSM_CONV" => 2 * axis_length(node, 1, 0) * outputs,
        "FLASH_ATTN_EXT" => FlashAttention::of(node).operations(),
        // In these three, each input value has a row of the state, as long as a row of source 0.
        // They differ in which source holds the input values.
        "SSM_SCAN" => MAMBA_OPERATIONS * axis_length(node, 0, 0) * elements(node, 1),
        "GATED_DELTA_NET" => {
            LINEAR_ATTENTION_OPERATIONS * axis_length(node, 0, 0) * elements(node, 2)
        }
        "RWKV_WKV6" | "RWKV_WKV7" | "GATED_LINEAR_ATTN" => {
            LINEAR_ATTENTION_OPERATIONS * axis_length(node, 0, 0) * elements(node, 0)
        }
        // These only move data.
        "GET_ROWS" | "SET_ROWS" | "CPY" | "CONT" | "CONCAT" => 0,
        _ => outputs,
    }
}

/// A flash attention node, with how much of the KV cache its mask lets it see.
struct FlashAttention<'a> {
    node: &'a Node,
    /// The cache cells that the node is given, over all sequences. A cell holds one token.
    all_cells: u64,
    /// The cells that at least one token attends to.
    attended_cells: u64,
    /// The pairs of a token and a cell that the token attends to.
    attended_pairs: u64,
}

impl<'a> FlashAttention<'a> {
    // These are the node's sources. The axes of each are head width, tokens, heads and sequences.
    const QUERIES: usize = 0;
    const KEYS: usize = 1;
    const VALUES: usize = 2;

    fn of(node: &'a Node) -> Self {
        let tokens = axis_length(node, Self::QUERIES, 1);
        let all_cells = axis_length(node, Self::KEYS, 1) * axis_length(node, Self::KEYS, 3);
        // If the mask could not be read, every token is taken to attend to every cell.
        let (attended_pairs, attended_cells) =
            node.attended.unwrap_or((tokens * all_cells, all_cells));
        Self { node, all_cells, attended_cells, attended_pairs }
    }

    fn bytes_read(&self) -> Bytes {
        // In multi-head latent attention (MLA), V is a view of K, and that cache must count once.
        let mut counted = HashSet::new();
        let mut bytes = Bytes::ZERO;
        for read in StoredTensor::read_by(self.node) {
            if read.is_cache() && counted.insert(read.name) {
                bytes += Bytes(read.tensor.size().0 / self.all_cells * self.attended_cells);
            }
        }
        bytes
    }

    /// For each attended pair, each head multiplies a query by a key, and adds up a weighted value.
    fn operations(&self) -> u64 {
        let heads = axis_length(self.node, Self::QUERIES, 2);
        let key_width = axis_length(self.node, Self::KEYS, 0);
        let value_width = axis_length(self.node, Self::VALUES, 0);
        2 * self.attended_pairs * heads * (key_width + value_width)
    }
}

fn source_tensor(node: &Node, source: usize) -> Option<&TensorInfo> {
    let operand = node.sources.get(source)?.as_ref()?;
    Some(&operand.tensor)
}

/// Returns the length of one axis of one of the node's sources. It is at least 1, and so can divide.
fn axis_length(node: &Node, source: usize, axis: usize) -> u64 {
    source_tensor(node, source).map_or(1, |tensor| tensor.shape[axis].max(1))
}

fn elements(node: &Node, source: usize) -> u64 {
    source_tensor(node, source).map_or(0, TensorInfo::elements)
}
