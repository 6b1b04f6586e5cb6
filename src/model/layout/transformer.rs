//! The layouts of the families in which every layer is attention and then a feed-forward block.

use super::blocks::{Attention, Experts, Gate};
use super::builder::Builder;
use super::description::{Layout, Role};
use crate::error::Result;
use crate::native::gguf::Value;

/// Completes a layout with the usual layers: a norm, attention, another norm, and then the experts
/// if the model has any, or else a feed-forward block.
fn with_usual_layers(
    mut builder: Builder,
    attention: Attention,
    experts: Option<Experts>,
) -> Result<Layout> {
    builder.add_rope()?;
    for layer in 0..builder.layer_count() {
        builder.start_layer(layer);
        builder.add_norm("attn_norm");
        builder.add_attention(attention);
        builder.add_norm("ffn_norm");
        match experts {
            Some(experts) => builder.add_experts(experts),
            None => builder.add_feed_forward(Gate::Present),
        }
    }
    Ok(builder.finish())
}

/// Copies the experts' sizes into the metadata. Each family's config has its own keys for them.
fn copy_expert_sizes(
    builder: &mut Builder,
    count_key: &str,
    ffn_size_key: &str,
) -> Result<Experts> {
    let count = builder.copy_expert_counts(count_key)?;
    let ffn_size = builder.copy_size("expert_feed_forward_length", ffn_size_key)?;
    Ok(Experts {
        count,
        input_size: builder.hidden_size,
        ffn_size,
        gate: Gate::Present,
        bias: false,
    })
}

fn copy_sliding_window(builder: &mut Builder) -> Result<()> {
    let period = builder.config.period()?;
    builder.copy_size("attention.sliding_window", "sliding_window")?;
    builder.set("attention.sliding_window_pattern", Value::U32(period));
    Ok(())
}

/// llama.cpp runs Mistral and Mixtral as this architecture too.
pub fn llama(mut builder: Builder) -> Result<Layout> {
    let bias = builder.config.flag("attention_bias");
    let attention =
        Attention { qkv_bias: bias, output_bias: bias, interleaved: true, ..Attention::default() };
    let experts = match builder.config.family() {
        "mixtral" => {
            Some(copy_expert_sizes(&mut builder, "num_local_experts", "intermediate_size")?)
        }
        _ => None,
    };
    with_usual_layers(builder, attention, experts)
}

/// This covers Qwen2, and Qwen3 with or without experts.
pub fn qwen(mut builder: Builder) -> Result<Layout> {
    let config = builder.config;
    // Either key makes some layers use a plain feed-forward block in place of experts.
    let has_dense_layers =
        config.get("mlp_only_layers").is_some_and(|layers| layers.get(0).is_some())
            || config.optional_size("decoder_sparse_step")?.is_some_and(|step| step > 1);
    if config.flag("use_sliding_window") || has_dense_layers {
        return Err(config.problem(
            "llama.cpp runs Qwen with neither sliding windows nor dense layers among experts",
        ));
    }
    let is_qwen2 = config.family() == "qwen2";
    let attention = Attention { qkv_bias: is_qwen2, qk_norm: !is_qwen2, ..Attention::default() };
    let experts = match config.family() {
        "qwen3_moe" => {
            Some(copy_expert_sizes(&mut builder, "num_experts", "moe_intermediate_size")?)
        }
        _ => None,
    };
    with_usual_layers(builder, attention, experts)
}

/// Gemma 3 has a norm both before and after each block.
pub fn gemma3(mut builder: Builder) -> Result<Layout> {
    copy_sliding_window(&mut builder)?;
    builder.add_rope()?;
    builder.copy_float("rope.freq_base_swa", "rope_local_base_freq")?;
    if builder.config.get("final_logit_softcapping").is_some() {
        builder.copy_float("final_logit_softcapping", "final_logit_softcapping")?;
    }
    let hidden_size = builder.hidden_size;
    for layer in 0..builder.layer_count() {
        builder.start_layer(layer);
        builder.add_norm("attn_norm");
        builder.add_attention(Attention { qk_norm: true, ..Attention::default() });
        builder.add_weight("post_attention_norm", &[hidden_size], Role::OutputNorm);
        builder.add_norm("ffn_norm");
        builder.add_feed_forward(Gate::Present);
        builder.add_weight("post_ffw_norm", &[hidden_size], Role::OutputNorm);
    }
    Ok(builder.finish())
}

/// Phi-3 joins the query, key and value matrices into one, and likewise the gate and up matrices.
pub fn phi3(mut builder: Builder) -> Result<Layout> {
    let Builder { hidden_size, ffn_size, .. } = builder;
    let qkv_rows = (builder.heads + 2 * builder.kv_heads) * builder.head_dim;
    builder.add_rope()?;
    for layer in 0..builder.layer_count() {
        builder.start_layer(layer);
        builder.add_norm("attn_norm");
        builder.add_weight("attn_qkv", &[hidden_size, qkv_rows], Role::Matrix);
        builder.add_weight("attn_output", &[hidden_size, hidden_size], Role::OutputMatrix);
        builder.add_norm("ffn_norm");
        builder.add_weight("ffn_up", &[hidden_size, 2 * ffn_size], Role::Matrix);
        builder.add_weight("ffn_down", &[ffn_size, hidden_size], Role::OutputMatrix);
    }
    Ok(builder.finish())
}

pub fn gpt_oss(mut builder: Builder) -> Result<Layout> {
    let mut experts = copy_expert_sizes(&mut builder, "num_local_experts", "intermediate_size")?;
    experts.bias = true;
    copy_sliding_window(&mut builder)?;
    builder.add_rope()?;
    for layer in 0..builder.layer_count() {
        builder.start_layer(layer);
        builder.add_norm("attn_norm");
        builder.add_attention(Attention {
            qkv_bias: true,
            output_bias: true,
            ..Attention::default()
        });
        // A sink is a learned extra score in a head's softmax, which lets it attend to no token.
        builder.add_weight("attn_sinks", &[builder.heads], Role::Bias);
        builder.add_norm("post_attention_norm");
        builder.add_experts(experts);
    }
    Ok(builder.finish())
}
