//! Families whose every layer is attention and then a feed-forward block.

use super::blocks::{Attention, Experts};
use super::{Draft, Role};
use crate::error::Result;
use crate::native::gguf::Value;

/// The usual layer: a norm before each half, and gated experts if the model has any.
fn plain_layers(draft: &mut Draft, attention: Attention, experts: Option<Experts>) -> Result<()> {
    let hidden = draft.config.size("intermediate_size")?;
    draft.rope()?;
    draft.each_layer(|draft, _| {
        draft.norm("attn_norm", "input_layernorm");
        draft.attention(attention);
        draft.norm("ffn_norm", "post_attention_layernorm");
        match experts {
            Some(experts) => draft.experts(experts),
            None => draft.feed_forward("", hidden, true),
        }
        Ok(())
    })
}

fn gated_experts(draft: &mut Draft, count_key: &str, hidden_key: &str) -> Result<Experts> {
    let count = draft.declare_experts(count_key)?;
    let hidden = draft.copy_size("expert_feed_forward_length", hidden_key)?;
    Ok(Experts { count, width: draft.width, hidden, gated: true, bias: false })
}

pub fn llama(draft: &mut Draft) -> Result<()> {
    let bias = draft.config.flag("attention_bias");
    let attention =
        Attention { qkv_bias: bias, output_bias: bias, interleaved: true, ..Attention::default() };
    let experts = match draft.config.family() {
        "mixtral" => Some(gated_experts(draft, "num_local_experts", "intermediate_size")?),
        _ => None,
    };
    plain_layers(draft, attention, experts)
}

pub fn qwen(draft: &mut Draft) -> Result<()> {
    let config = draft.config;
    let has_dense_layers =
        config.get("mlp_only_layers").is_some_and(|layers| layers.get(0).is_some())
            || config.optional_size("decoder_sparse_step")? > Some(1);
    if config.flag("use_sliding_window") || has_dense_layers {
        return Err(config.problem(
            "llama.cpp runs Qwen with neither sliding windows nor dense layers among experts",
        ));
    }
    let is_qwen2 = config.family() == "qwen2";
    let experts = match config.family() {
        "qwen3_moe" => Some(gated_experts(draft, "num_experts", "moe_intermediate_size")?),
        _ => None,
    };
    plain_layers(
        draft,
        Attention { qkv_bias: is_qwen2, head_norms: !is_qwen2, ..Attention::default() },
        experts,
    )
}

fn sliding_windows(draft: &mut Draft) -> Result<()> {
    let period = draft.config.period()?;
    draft.copy_size("attention.sliding_window", "sliding_window")?;
    draft.set("attention.sliding_window_pattern", Value::U32(period));
    Ok(())
}

pub fn gemma3(draft: &mut Draft) -> Result<()> {
    let hidden = draft.config.size("intermediate_size")?;
    sliding_windows(draft)?;
    draft.rope()?;
    draft.copy_real("rope.freq_base_swa", "rope_local_base_freq")?;
    if draft.config.get("final_logit_softcapping").is_some() {
        draft.copy_real("final_logit_softcapping", "final_logit_softcapping")?;
    }
    draft.each_layer(|draft, _| {
        draft.norm("attn_norm", "input_layernorm");
        draft.attention(Attention { head_norms: true, ..Attention::default() });
        draft.weight(
            "post_attention_norm",
            "post_attention_layernorm",
            &[draft.width],
            Role::OutputNorm,
        );
        draft.norm("ffn_norm", "pre_feedforward_layernorm");
        draft.feed_forward("", hidden, true);
        draft.weight(
            "post_ffw_norm",
            "post_feedforward_layernorm",
            &[draft.width],
            Role::OutputNorm,
        );
        Ok(())
    })
}

pub fn phi3(draft: &mut Draft) -> Result<()> {
    let (width, hidden) = (draft.width, draft.config.size("intermediate_size")?);
    let fused = (draft.heads + 2 * draft.kv_heads) * draft.head_width;
    draft.rope()?;
    draft.each_layer(|draft, _| {
        draft.norm("attn_norm", "input_layernorm");
        draft.weight("attn_qkv", "self_attn.qkv_proj", &[width, fused], Role::Matrix);
        draft.weight("attn_output", "self_attn.o_proj", &[width, width], Role::Output);
        draft.norm("ffn_norm", "post_attention_layernorm");
        draft.weight("ffn_up", "mlp.gate_up_proj", &[width, 2 * hidden], Role::Matrix);
        draft.weight("ffn_down", "mlp.down_proj", &[hidden, width], Role::Output);
        Ok(())
    })
}

pub fn gpt_oss(draft: &mut Draft) -> Result<()> {
    let experts =
        Experts { bias: true, ..gated_experts(draft, "num_local_experts", "intermediate_size")? };
    sliding_windows(draft)?;
    draft.rope()?;
    draft.each_layer(|draft, _| {
        draft.norm("attn_norm", "");
        draft.attention(Attention { qkv_bias: true, output_bias: true, ..Attention::default() });
        draft.weight("attn_sinks", "", &[draft.heads], Role::Bias);
        draft.norm("post_attention_norm", "");
        draft.experts(experts);
        Ok(())
    })
}
