//! The groups of tensors that most families share: attention, feed-forward blocks and experts.

use super::builder::Builder;
use super::description::Role;

/// The ways in which families' attention blocks differ.
#[derive(Clone, Copy, Default)]
pub struct Attention {
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// Each head's queries and keys go through a norm.
    pub qk_norm: bool,
    /// The rows of the query and key matrices are in another order than in a checkpoint.
    /// `TensorSpec::interleave_heads` says why.
    pub interleaved: bool,
    /// The query matrix also yields a gate for the block's output, and so has twice as many rows.
    pub gated: bool,
}

/// Whether a feed-forward block has a gate matrix, as in SwiGLU, besides its up and down matrices.
#[derive(Clone, Copy, PartialEq)]
pub enum Gate {
    Present,
    Absent,
}

/// One layer's mixture of experts. Each expert is a feed-forward block.
#[derive(Clone, Copy)]
pub struct Experts {
    pub count: u32,
    /// The width of an expert's input and output. In most families this is the hidden size.
    pub input_size: u32,
    /// The width inside an expert.
    pub ffn_size: u32,
    pub gate: Gate,
    pub bias: bool,
}

impl Builder<'_> {
    /// Adds a norm over the residual stream.
    pub fn add_norm(&mut self, name: &str) {
        self.add_weight(name, &[self.hidden_size], Role::Norm);
    }

    /// Adds a matrix and perhaps its bias. `shape` starts with the width of the matrix's input.
    fn add_linear(&mut self, name: &str, shape: &[u32], role: Role, has_bias: bool) {
        self.add_weight(name, shape, role);
        if has_bias {
            self.add_tensor(&format!("{name}.bias"), &shape[1..], Role::Bias);
        }
    }

    pub fn add_attention(&mut self, attention: Attention) {
        let query_heads = if attention.gated { 2 * self.heads } else { self.heads };
        self.add_query_or_key("attn_q", query_heads, attention);
        self.add_query_or_key("attn_k", self.kv_heads, attention);
        let value_shape = [self.hidden_size, self.kv_heads * self.head_dim];
        self.add_linear("attn_v", &value_shape, Role::Matrix, attention.qkv_bias);
        let output_shape = [self.heads * self.head_dim, self.hidden_size];
        self.add_linear("attn_output", &output_shape, Role::OutputMatrix, attention.output_bias);
    }

    fn add_query_or_key(&mut self, name: &str, heads: u32, attention: Attention) {
        let rows = heads * self.head_dim;
        let interleave_heads = if attention.interleaved { Some(heads) } else { None };
        let matrix = self.add_weight(name, &[self.hidden_size, rows], Role::Matrix);
        matrix.interleave_heads = interleave_heads;
        if attention.qkv_bias {
            let bias = self.add_tensor(&format!("{name}.bias"), &[rows], Role::Bias);
            bias.interleave_heads = interleave_heads;
        }
        if attention.qk_norm {
            self.add_weight(&format!("{name}_norm"), &[self.head_dim], Role::Norm);
        }
    }

    pub fn add_feed_forward(&mut self, gate: Gate) {
        self.add_feed_forward_with_suffix("", self.ffn_size, gate);
    }

    /// Adds the expert that every token goes through, whichever others the router picks.
    pub fn add_shared_expert(&mut self, ffn_size: u32, gate: Gate) {
        self.add_feed_forward_with_suffix("_shexp", ffn_size, gate);
    }

    fn add_feed_forward_with_suffix(&mut self, suffix: &str, ffn_size: u32, gate: Gate) {
        let has_bias = self.config.flag("mlp_bias");
        let up_shape = [self.hidden_size, ffn_size];
        let down_shape = [ffn_size, self.hidden_size];
        if gate == Gate::Present {
            self.add_linear(&format!("ffn_gate{suffix}"), &up_shape, Role::Matrix, has_bias);
        }
        self.add_linear(&format!("ffn_up{suffix}"), &up_shape, Role::Matrix, has_bias);
        self.add_linear(&format!("ffn_down{suffix}"), &down_shape, Role::OutputMatrix, has_bias);
    }

    /// Adds the router, `ffn_gate_inp`, and the experts. One tensor stacks a matrix of all experts.
    pub fn add_experts(&mut self, experts: Experts) {
        let Experts { count, input_size, ffn_size, gate, bias } = experts;
        let up_shape = [input_size, ffn_size, count];
        let down_shape = [ffn_size, input_size, count];
        self.add_linear("ffn_gate_inp", &[self.hidden_size, count], Role::F32Matrix, bias);
        if gate == Gate::Present {
            self.add_linear("ffn_gate_exps", &up_shape, Role::Matrix, bias);
        }
        self.add_linear("ffn_up_exps", &up_shape, Role::Matrix, bias);
        self.add_linear("ffn_down_exps", &down_shape, Role::OutputMatrix, bias);
    }
}
