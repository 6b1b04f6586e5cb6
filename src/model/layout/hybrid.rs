//! The layouts of the families that mix attention with recurrent layers: Qwen3.5 and Nemotron-H.
//!
//! llama.cpp prefixes the keys and tensors of recurrent layers with `ssm` (state-space model).
//! Both families may also have layers for MTP (multi-token prediction), which it calls `nextn`.

use super::blocks::{Attention, Experts, Gate};
use super::builder::Builder;
use super::description::{Layout, Role};
use crate::error::Result;
use crate::model::config::layers::LayerKind;
use crate::model::config::{Config, MAX_SIZE};
use crate::native::gguf::Value;

/// This is far more than any real model has.
const MAX_MTP_LAYERS: u32 = 16;

/// What a family's config calls the sizes of a recurrent layer.
struct RecurrentKeys {
    conv_kernel: &'static str,
    heads: &'static str,
    head_dim: &'static str,
    groups: &'static str,
    state_size: &'static str,
}

const QWEN35_KEYS: RecurrentKeys = RecurrentKeys {
    conv_kernel: "linear_conv_kernel_dim",
    heads: "linear_num_value_heads",
    head_dim: "linear_value_head_dim",
    groups: "linear_num_key_heads",
    state_size: "linear_key_head_dim",
};

const NEMOTRON_KEYS: RecurrentKeys = RecurrentKeys {
    conv_kernel: "conv_kernel",
    heads: "mamba_num_heads",
    head_dim: "mamba_head_dim",
    groups: "n_groups",
    state_size: "ssm_state_size",
};

/// The sizes of a recurrent layer.
#[derive(Clone, Copy)]
struct Recurrent {
    /// How many of the latest tokens the layer's convolution covers.
    conv_kernel: u32,
    /// How many values of each token go through that convolution.
    conv_channels: u32,
    heads: u32,
    /// The width of all heads together.
    inner_size: u32,
    /// The heads of a group share their keys and queries, as attention heads share a KV head.
    groups: u32,
}

impl Recurrent {
    /// Reads the sizes from the config, and copies them into the metadata.
    fn copy_sizes(builder: &mut Builder, keys: RecurrentKeys) -> Result<Self> {
        let conv_kernel = builder.copy_size("ssm.conv_kernel", keys.conv_kernel)?;
        // Despite its name, llama.cpp reads this key as the number of heads.
        let heads = builder.copy_size("ssm.time_step_rank", keys.heads)?;
        let groups = builder.copy_size("ssm.group_count", keys.groups)?;
        let state_size = builder.copy_size("ssm.state_size", keys.state_size)?;
        let inner_size = heads.saturating_mul(builder.config.size(keys.head_dim)?);
        let keys_and_queries = groups.saturating_mul(state_size).saturating_mul(2);
        let conv_channels = inner_size.saturating_add(keys_and_queries);
        if heads % groups != 0 || conv_channels > MAX_SIZE {
            return Err(builder.config.problem(format!(
                "no model has {heads} recurrent heads in {groups} groups with {conv_channels} channels"
            )));
        }
        builder.set("ssm.inner_size", Value::U32(inner_size));
        Ok(Self { conv_kernel, conv_channels, heads, inner_size, groups })
    }

    /// Adds Qwen3.5's recurrent block, a Gated DeltaNet.
    fn add_delta_net(self, builder: &mut Builder) {
        let hidden_size = builder.hidden_size;
        builder.add_weight("attn_qkv", &[hidden_size, self.conv_channels], Role::Matrix);
        builder.add_weight("attn_gate", &[hidden_size, self.inner_size], Role::Matrix);
        builder.add_weight("ssm_alpha", &[hidden_size, self.heads], Role::Matrix);
        builder.add_weight("ssm_beta", &[hidden_size, self.heads], Role::Matrix);
        builder.add_weight("ssm_norm", &[self.inner_size / self.heads], Role::Norm);
        self.add_common_tensors(builder, &[self.heads]);
    }

    /// Adds Nemotron-H's recurrent block, a Mamba-2.
    fn add_mamba2(self, builder: &mut Builder) {
        // One matrix yields a gate, the convolution's input, and each head's time step.
        let input_rows = self.inner_size + self.conv_channels + self.heads;
        builder.add_weight("ssm_in", &[builder.hidden_size, input_rows], Role::Matrix);
        builder.add_tensor("ssm_conv1d.bias", &[self.conv_channels], Role::Bias);
        // This scales each head's skip connection, so like a norm's weights it lies near 1.
        builder.add_tensor("ssm_d", &[1, self.heads], Role::Norm);
        builder.add_weight("ssm_norm", &[self.inner_size / self.groups, self.groups], Role::Norm);
        self.add_common_tensors(builder, &[1, self.heads]);
    }

    /// Adds the tensors that both kinds of recurrent block have.
    fn add_common_tensors(self, builder: &mut Builder, decay_shape: &[u32]) {
        builder.add_weight("ssm_conv1d", &[self.conv_kernel, self.conv_channels], Role::F32Matrix);
        builder.add_tensor("ssm_dt.bias", &[self.heads], Role::Bias);
        // Each head's rate of decay must be negative, or its state would grow without bound.
        builder.add_tensor("ssm_a", decay_shape, Role::Constant(vec![-1.0; self.heads as usize]));
        builder.add_weight("ssm_out", &[self.inner_size, builder.hidden_size], Role::OutputMatrix);
    }
}

/// Appends as many MTP layers as the config has under `count_key`. `add_blocks` adds the family's
/// own attention and feed-forward blocks to each.
fn add_mtp_layers(
    builder: &mut Builder,
    count_key: &str,
    add_blocks: impl Fn(&mut Builder),
) -> Result<()> {
    let Some(count) = builder.config.optional_size(count_key)? else { return Ok(()) };
    if count > MAX_MTP_LAYERS {
        return Err(builder
            .config
            .problem(format!("{count_key} must be at most {MAX_MTP_LAYERS}")));
    }
    let hidden_size = builder.hidden_size;
    let main_layers = builder.layer_count();
    builder.layout.shape.layers += count;
    builder.set("block_count", Value::U32(main_layers + count));
    builder.set("nextn_predict_layers", Value::U32(count));
    for layer in main_layers..main_layers + count {
        builder.start_layer(layer);
        // The layer's input joins a token's embedding (e) with the model's last hidden state (h).
        builder.add_weight("nextn.eh_proj", &[2 * hidden_size, hidden_size], Role::Matrix);
        builder.add_norm("nextn.enorm");
        builder.add_norm("nextn.hnorm");
        builder.add_weight("nextn.shared_head_norm", &[hidden_size], Role::FinalNorm);
        builder.add_norm("attn_norm");
        builder.add_norm("post_attention_norm");
        add_blocks(builder);
    }
    Ok(())
}

/// Qwen3.5's RoPE gives an image's tokens a position in time, in height and in width. These are the
/// numbers of frequencies for each of the three, and a fourth that llama.cpp expects.
fn rope_sections(config: &Config) -> Result<Vec<i32>> {
    let rope = config.get("rope_parameters").cloned().unwrap_or_default();
    match serde_json::from_value::<[i32; 3]>(rope["mrope_section"].clone()) {
        Ok([time, height, width]) => Ok(vec![time, height, width, 0]),
        Err(_) => Err(config.missing_key("rope_parameters.mrope_section")),
    }
}

/// Each layer of Qwen3.5 has either attention or a recurrent block, and then a feed-forward block.
pub fn qwen35(mut builder: Builder) -> Result<Layout> {
    let config = builder.config;
    let recurrent = Recurrent::copy_sizes(&mut builder, QWEN35_KEYS)?;
    builder.set("full_attention_interval", Value::U32(config.period()?));
    builder.add_rope()?;
    builder.set("rope.dimension_sections", Value::I32s(rope_sections(config)?));

    let attention = Attention { qk_norm: true, gated: true, ..Attention::default() };
    for (layer, kind) in (0..).zip(config.layer_kinds()?) {
        builder.start_layer(layer);
        builder.add_norm("attn_norm");
        if kind == LayerKind::FullAttention {
            builder.add_attention(attention);
        } else {
            recurrent.add_delta_net(&mut builder);
        }
        builder.add_norm("post_attention_norm");
        builder.add_feed_forward(Gate::Present);
    }
    add_mtp_layers(&mut builder, "mtp_num_hidden_layers", |builder| {
        builder.add_attention(attention);
        builder.add_feed_forward(Gate::Present);
    })?;
    Ok(builder.finish())
}

/// Nemotron-H's mixture of experts: those that the router picks from, and one that all tokens share.
#[derive(Clone, Copy)]
struct NemotronExperts {
    routed: Experts,
    shared_ffn_size: u32,
}

impl NemotronExperts {
    /// Reads the sizes from the config and copies them into the metadata, if the model has experts.
    fn copy_sizes(builder: &mut Builder) -> Result<Option<Self>> {
        let config = builder.config;
        if config.get("n_routed_experts").is_none() {
            return Ok(None);
        }
        let count = builder.copy_expert_counts("n_routed_experts")?;
        let ffn_size = builder.copy_size("expert_feed_forward_length", "moe_intermediate_size")?;
        let shared_ffn_size = builder.copy_size(
            "expert_shared_feed_forward_length",
            "moe_shared_expert_intermediate_size",
        )?;
        builder.copy_size("expert_shared_count", "n_shared_experts")?;
        builder.copy_float("expert_weights_scale", "routed_scaling_factor")?;
        builder.set("expert_weights_norm", Value::Bool(config.flag("norm_topk_prob")));
        // The routed experts may work on a narrower "latent" projection of the residual stream.
        let input_size = match config.optional_size("moe_latent_size")? {
            Some(_) => builder.copy_size("moe_latent_size", "moe_latent_size")?,
            None => builder.hidden_size,
        };
        let routed = Experts { count, input_size, ffn_size, gate: Gate::Absent, bias: false };
        Ok(Some(Self { routed, shared_ffn_size }))
    }

    fn add(self, builder: &mut Builder) {
        let Experts { count, input_size, .. } = self.routed;
        let hidden_size = builder.hidden_size;
        builder.add_experts(self.routed);
        // This bias is added to the router's scores. Zeros favour no expert.
        builder.add_tensor("exp_probs_b.bias", &[count], Role::Constant(vec![0.0; count as usize]));
        builder.add_shared_expert(self.shared_ffn_size, Gate::Absent);
        if input_size != hidden_size {
            builder.add_weight("ffn_latent_down", &[hidden_size, input_size], Role::Matrix);
            builder.add_weight("ffn_latent_up", &[input_size, hidden_size], Role::Matrix);
        }
    }
}

/// Each layer of Nemotron-H is a single block: attention, Mamba-2, feed-forward or experts.
pub fn nemotron(mut builder: Builder) -> Result<Layout> {
    let config = builder.config;
    let recurrent = Recurrent::copy_sizes(&mut builder, NEMOTRON_KEYS)?;
    let experts = NemotronExperts::copy_sizes(&mut builder)?;
    builder.copy_float("attention.layer_norm_epsilon", "rms_norm_eps")?;
    let kinds = config.layer_kinds()?;
    for (layer, kind) in (0..).zip(&kinds) {
        builder.start_layer(layer);
        builder.add_norm("attn_norm");
        match (kind, experts) {
            (LayerKind::FullAttention, _) => builder.add_attention(Attention::default()),
            (LayerKind::Recurrent, _) => recurrent.add_mamba2(&mut builder),
            (LayerKind::FeedForward, None) => builder.add_feed_forward(Gate::Absent),
            (LayerKind::Experts, Some(experts)) => experts.add(&mut builder),
            _ => {
                return Err(config.problem(
                    "llama.cpp runs Nemotron-H with either dense or expert layers, and no windows",
                ));
            }
        }
    }
    if let Some(experts) = experts {
        add_mtp_layers(&mut builder, "num_nextn_predict_layers", |builder| {
            builder.add_attention(Attention::default());
            experts.add(builder);
        })?;
    }
    set_sizes_by_layer(&mut builder, &kinds);
    Ok(builder.finish())
}

/// A GGUF of Nemotron-H has no list of its layers' kinds. It lists each layer's KV heads and
/// feed-forward width instead, and llama.cpp goes by which of the two are zero.
fn set_sizes_by_layer(builder: &mut Builder, kinds: &[LayerKind]) {
    let mut kv_heads = Vec::new();
    let mut ffn_sizes = Vec::new();
    for kind in kinds {
        let has_attention = *kind == LayerKind::FullAttention;
        let has_feed_forward = matches!(kind, LayerKind::FeedForward | LayerKind::Experts);
        kv_heads.push(if has_attention { builder.kv_heads as i32 } else { 0 });
        ffn_sizes.push(if has_feed_forward { builder.ffn_size as i32 } else { 0 });
    }
    // The remaining layers are those for MTP, which have both blocks.
    let all_layers = builder.layer_count() as usize;
    kv_heads.resize(all_layers, builder.kv_heads as i32);
    ffn_sizes.resize(all_layers, builder.ffn_size as i32);

    // llama.cpp's quantizer looks only at the first layer's count.
    builder.layout.shape.kv_heads = kv_heads[0] as u32;
    builder.set("attention.head_count_kv", Value::I32s(kv_heads));
    builder.set("feed_forward_length", Value::I32s(ffn_sizes));
}
