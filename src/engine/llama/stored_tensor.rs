//! Recognises weights and caches among the operands of a graph, by llama.cpp's names for them.

use crate::native::graph::{Node, Operand};
use crate::native::tensor::TensorInfo;
use crate::record::Role;

/// A tensor that outlives a step: weights or a cache, as opposed to an activation or an input.
pub struct StoredTensor<'a> {
    pub tensor: &'a TensorInfo,
    /// The name without the layer: `attn_q` for `blk.3.attn_q.weight`, `cache_k` for `cache_k_l3`.
    pub name: &'a str,
    pub layer: Option<u32>,
}

impl<'a> StoredTensor<'a> {
    /// Returns `None` if the operand is neither weights nor a cache.
    fn from_operand(operand: &'a Operand) -> Option<Self> {
        if !operand.is_leaf {
            return None;
        }
        let tensor = &operand.tensor;
        let full_name = tensor.name.strip_suffix(".weight").unwrap_or(&tensor.name);

        // A layer's weights are named like `blk.3.attn_q`.
        if let Some(rest) = full_name.strip_prefix("blk.") {
            let (layer, name) = rest.split_once('.')?;
            return Some(Self { tensor, name, layer: layer.parse().ok() });
        }
        // A layer's cache is named like `cache_k_l3`.
        if let Some((name, layer)) = full_name.rsplit_once("_l")
            && name.starts_with("cache_")
        {
            return Some(Self { tensor, name, layer: layer.parse().ok() });
        }
        // Weights outside the layers are named like `token_embd.weight`.
        if tensor.name.ends_with(".weight") || tensor.name.ends_with(".bias") {
            return Some(Self { tensor, name: full_name, layer: None });
        }
        None
    }

    /// Returns the weights and caches that `node` reads.
    pub fn read_by(node: &'a Node) -> impl Iterator<Item = Self> {
        // A copy reads only its first source. ggml lists the destination among the sources too.
        let is_copy = node.op == "SET_ROWS" || node.op == "CPY";
        let sources_read = if is_copy { 1 } else { node.sources.len() };
        node.sources.iter().take(sources_read).flatten().filter_map(Self::from_operand)
    }

    /// Returns the first weights or cache that `node` reads or writes.
    pub fn first_used_by(node: &'a Node) -> Option<Self> {
        node.sources.iter().flatten().find_map(Self::from_operand)
    }

    pub fn is_cache(&self) -> bool {
        self.name.starts_with("cache_")
    }

    /// Returns the part of the model that `node` belongs to, given that it uses this tensor. The
    /// result is `None` if the tensor's name does not tell.
    pub fn role(&self, node: &Node) -> Option<Role> {
        let name = self.name;
        let starts_with_any =
            |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));

        if name == "token_embd" && node.op == "GET_ROWS" {
            return Some(Role::Embedding);
        }
        // A model with tied weights uses its embedding table as its output head too.
        if starts_with_any(&["token_embd", "output"]) && self.layer.is_none() {
            return Some(Role::OutputHead);
        }
        // These are the weights of Mamba, LFM2 and RWKV, and the two caches of a recurrent state.
        if starts_with_any(&["ssm_", "shortconv", "time_mix", "cache_r", "cache_s"]) {
            return Some(Role::Recurrent);
        }
        // `shexp` marks a shared expert, which every token uses as a plain feed-forward block.
        let is_router = name.starts_with("ffn_gate_inp") && !name.contains("shexp");
        if is_router || name.contains("_exps") || name.starts_with("exp_probs") {
            return Some(Role::Experts);
        }
        // `channel_mix` is RWKV's name for its feed-forward block.
        if starts_with_any(&["ffn_", "channel_mix"]) {
            return Some(Role::FeedForward);
        }
        if starts_with_any(&["attn_", "cache_"]) {
            return Some(Role::Attention);
        }
        None
    }
}
