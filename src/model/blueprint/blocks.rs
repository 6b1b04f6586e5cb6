//! The groups of tensors that most families share.

use super::{Draft, Role};

#[derive(Clone, Copy, Default)]
pub struct Attention {
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub head_norms: bool,
    pub interleaved: bool,
    /// The query projection also yields a gate, and so is twice as tall.
    pub gated: bool,
}

#[derive(Clone, Copy)]
pub struct Experts {
    pub count: u32,
    pub width: u32,
    pub hidden: u32,
    pub gated: bool,
    pub bias: bool,
}

impl Draft<'_> {
    /// Adds `NAME.weight`.
    pub(super) fn weight(
        &mut self,
        name: &str,
        source: &str,
        shape: &[u32],
        role: Role,
    ) -> &mut super::Part {
        let source = if source.is_empty() { String::new() } else { format!("{source}.weight") };
        self.add(&format!("{name}.weight"), &source, shape, role)
    }

    pub(super) fn norm(&mut self, name: &str, source: &str) {
        self.weight(name, source, &[self.width], Role::Norm);
    }

    fn linear(
        &mut self,
        name: &str,
        source: &str,
        shape: &[u32],
        role: Role,
        bias: bool,
        interleave_heads: Option<u32>,
    ) {
        self.weight(name, source, shape, role).interleave_heads = interleave_heads;
        if bias {
            let bias = self.add(
                &format!("{name}.bias"),
                &format!("{source}.bias"),
                &shape[1..],
                Role::Bias,
            );
            bias.interleave_heads = interleave_heads;
        }
    }

    pub(super) fn attention(&mut self, style: Attention) {
        let (width, head_width) = (self.width, self.head_width);
        let query_heads = self.heads * if style.gated { 2 } else { 1 };
        for (letter, heads) in [("q", query_heads), ("k", self.kv_heads), ("v", self.kv_heads)] {
            let (name, source) = (format!("attn_{letter}"), format!("self_attn.{letter}"));
            let is_rotated = letter != "v";
            let interleave = (style.interleaved && is_rotated).then_some(heads);
            self.linear(
                &name,
                &format!("{source}_proj"),
                &[width, heads * head_width],
                Role::Matrix,
                style.qkv_bias,
                interleave,
            );
            if style.head_norms && is_rotated {
                self.weight(
                    &format!("{name}_norm"),
                    &format!("{source}_norm"),
                    &[head_width],
                    Role::Norm,
                );
            }
        }
        let shape = [self.heads * head_width, width];
        self.linear(
            "attn_output",
            "self_attn.o_proj",
            &shape,
            Role::Output,
            style.output_bias,
            None,
        );
    }

    /// `suffix` tells a shared expert from a plain block.
    pub(super) fn feed_forward(&mut self, suffix: &str, hidden: u32, gated: bool) {
        let (width, bias) = (self.width, self.config.flag("mlp_bias"));
        if gated {
            self.linear(
                &format!("ffn_gate{suffix}"),
                "mlp.gate_proj",
                &[width, hidden],
                Role::Matrix,
                bias,
                None,
            );
        }
        self.linear(
            &format!("ffn_up{suffix}"),
            "mlp.up_proj",
            &[width, hidden],
            Role::Matrix,
            bias,
            None,
        );
        self.linear(
            &format!("ffn_down{suffix}"),
            "mlp.down_proj",
            &[hidden, width],
            Role::Output,
            bias,
            None,
        );
    }

    pub(super) fn experts(&mut self, Experts { count, width, hidden, gated, bias }: Experts) {
        self.linear("ffn_gate_inp", "", &[self.width, count], Role::Exact, bias, None);
        if gated {
            self.linear("ffn_gate_exps", "", &[width, hidden, count], Role::Matrix, bias, None);
        }
        self.linear("ffn_up_exps", "", &[width, hidden, count], Role::Matrix, bias, None);
        self.linear("ffn_down_exps", "", &[hidden, width, count], Role::Output, bias, None);
    }
}
