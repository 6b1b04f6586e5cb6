//! Families that mix attention with recurrent layers, and their multi-token prediction heads.

use super::blocks::{Attention, Experts};
use super::{Draft, Role};
use crate::error::Result;
use crate::model::config::LayerKind;
use crate::native::gguf::Value;

/// The sizes of a recurrent layer.
#[derive(Clone, Copy)]
struct StateSpace {
    kernel: u32,
    inner: u32,
    heads: u32,
    groups: u32,
    /// The channels that are convolved.
    channels: u32,
}

impl StateSpace {
    /// The keys name the kernel length, head count, head width, group count and state size.
    fn declare(
        draft: &mut Draft,
        [kernel, heads, head_width, groups, state]: [&str; 5],
    ) -> Result<Self> {
        let kernel = draft.copy_size("ssm.conv_kernel", kernel)?;
        let heads = draft.copy_size("ssm.time_step_rank", heads)?;
        let groups = draft.copy_size("ssm.group_count", groups)?;
        let state = draft.copy_size("ssm.state_size", state)?;
        let inner = heads.saturating_mul(draft.config.size(head_width)?);
        let channels = inner.saturating_add(groups.saturating_mul(state).saturating_mul(2));
        if heads % groups != 0 || channels > 1 << 24 {
            return Err(draft.config.problem(format!(
                "no model has {heads} recurrent heads in {groups} groups with {channels} channels"
            )));
        }
        draft.set("ssm.inner_size", Value::U32(inner));
        Ok(Self { kernel, inner, heads, groups, channels })
    }

    fn draw_shared_parts(self, draft: &mut Draft, decay_shape: &[u32]) {
        draft.weight("ssm_conv1d", "", &[self.kernel, self.channels], Role::Exact);
        draft.add("ssm_dt.bias", "", &[self.heads], Role::Bias);
        // Negative, so that the state decays.
        draft.add("ssm_a", "", decay_shape, Role::Constant(vec![-1.0; self.heads as usize]));
        draft.weight("ssm_out", "", &[self.inner, draft.width], Role::Output);
    }
}

/// Appends the prediction heads as further layers, and returns how many there are.
fn prediction_heads(draft: &mut Draft, key: &str, block: impl Fn(&mut Draft)) -> Result<u32> {
    let Some(count) = draft.config.optional_size(key)? else { return Ok(0) };
    if count > 16 {
        return Err(draft.config.problem(format!("{key} must be at most 16")));
    }
    let trunk = draft.blueprint.shape.layers;
    draft.blueprint.shape.layers += count;
    draft.set("block_count", Value::U32(trunk + count));
    draft.set("nextn_predict_layers", Value::U32(count));
    for layer in trunk..trunk + count {
        draft.layer = Some(layer);
        draft.weight("nextn.eh_proj", "", &[2 * draft.width, draft.width], Role::Matrix);
        draft.norm("nextn.enorm", "");
        draft.norm("nextn.hnorm", "");
        draft.weight("nextn.shared_head_norm", "", &[draft.width], Role::FinalNorm);
        draft.norm("attn_norm", "");
        draft.norm("post_attention_norm", "");
        block(draft);
    }
    Ok(count)
}

pub fn qwen35(draft: &mut Draft) -> Result<()> {
    let config = draft.config;
    let (width, hidden) = (draft.width, config.size("intermediate_size")?);
    let state = StateSpace::declare(
        draft,
        [
            "linear_conv_kernel_dim",
            "linear_num_value_heads",
            "linear_value_head_dim",
            "linear_num_key_heads",
            "linear_key_head_dim",
        ],
    )?;
    draft.set("full_attention_interval", Value::U32(config.period()?));
    draft.rope()?;
    let sections = config.get("rope_parameters").map(|rope| rope["mrope_section"].clone());
    let sections = sections.and_then(|sections| serde_json::from_value::<[i32; 3]>(sections).ok());
    let [time, height, across] =
        sections.ok_or_else(|| config.problem("the config lacks rope_parameters.mrope_section"))?;
    draft.set("rope.dimension_sections", Value::I32s(vec![time, height, across, 0]));

    let attention = Attention { head_norms: true, gated: true, ..Attention::default() };
    draft.each_layer(|draft, kind| {
        draft.norm("attn_norm", "");
        if kind == LayerKind::Full {
            draft.attention(attention);
        } else {
            draft.weight("attn_qkv", "", &[width, state.channels], Role::Matrix);
            draft.weight("attn_gate", "", &[width, state.inner], Role::Matrix);
            draft.weight("ssm_alpha", "", &[width, state.heads], Role::Matrix);
            draft.weight("ssm_beta", "", &[width, state.heads], Role::Matrix);
            draft.weight("ssm_norm", "", &[state.inner / state.heads], Role::Norm);
            state.draw_shared_parts(draft, &[state.heads]);
        }
        draft.norm("post_attention_norm", "");
        draft.feed_forward("", hidden, true);
        Ok(())
    })?;
    prediction_heads(draft, "mtp_num_hidden_layers", |draft| {
        draft.attention(attention);
        draft.feed_forward("", hidden, true);
    })?;
    Ok(())
}

/// Nemotron's routed experts, which may work in a narrower space, and its shared one.
#[derive(Clone, Copy)]
struct Mixture {
    routed: Experts,
    shared: u32,
}

impl Mixture {
    fn declare(draft: &mut Draft) -> Result<Option<Self>> {
        let config = draft.config;
        if config.get("n_routed_experts").is_none() {
            return Ok(None);
        }
        let count = draft.declare_experts("n_routed_experts")?;
        let hidden = draft.copy_size("expert_feed_forward_length", "moe_intermediate_size")?;
        let shared = draft.copy_size(
            "expert_shared_feed_forward_length",
            "moe_shared_expert_intermediate_size",
        )?;
        draft.copy_size("expert_shared_count", "n_shared_experts")?;
        draft.copy_real("expert_weights_scale", "routed_scaling_factor")?;
        draft.set("expert_weights_norm", Value::Bool(config.flag("norm_topk_prob")));
        let width = match config.optional_size("moe_latent_size")? {
            Some(_) => draft.copy_size("moe_latent_size", "moe_latent_size")?,
            None => draft.width,
        };
        Ok(Some(Self {
            routed: Experts { count, width, hidden, gated: false, bias: false },
            shared,
        }))
    }

    fn draw(self, draft: &mut Draft) {
        let Experts { count, width, .. } = self.routed;
        draft.experts(self.routed);
        draft.add("exp_probs_b.bias", "", &[count], Role::Constant(vec![0.0; count as usize]));
        draft.feed_forward("_shexp", self.shared, false);
        if width != draft.width {
            draft.weight("ffn_latent_down", "", &[draft.width, width], Role::Matrix);
            draft.weight("ffn_latent_up", "", &[width, draft.width], Role::Matrix);
        }
    }
}

pub fn nemotron(draft: &mut Draft) -> Result<()> {
    let config = draft.config;
    let (width, hidden) = (draft.width, config.size("intermediate_size")?);
    let state = StateSpace::declare(
        draft,
        ["conv_kernel", "mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size"],
    )?;
    let mixture = Mixture::declare(draft)?;
    draft.copy_real("attention.layer_norm_epsilon", "rms_norm_eps")?;
    draft.each_layer(|draft, kind| {
        draft.norm("attn_norm", "");
        match (kind, mixture) {
            (LayerKind::Full, _) => draft.attention(Attention::default()),
            (LayerKind::Dense, None) => draft.feed_forward("", hidden, false),
            (LayerKind::Experts, Some(mixture)) => mixture.draw(draft),
            (LayerKind::Recurrent, _) => {
                draft.weight(
                    "ssm_in",
                    "",
                    &[width, state.inner + state.channels + state.heads],
                    Role::Matrix,
                );
                draft.add("ssm_conv1d.bias", "", &[state.channels], Role::Bias);
                draft.add("ssm_d", "", &[1, state.heads], Role::Norm);
                draft.weight(
                    "ssm_norm",
                    "",
                    &[state.inner / state.groups, state.groups],
                    Role::Norm,
                );
                state.draw_shared_parts(draft, &[1, state.heads]);
            }
            _ => {
                return Err(config.problem(
                    "llama.cpp runs Nemotron-H with either dense or expert layers, and no windows",
                ));
            }
        }
        Ok(())
    })?;
    let heads = match mixture {
        None => 0,
        Some(mixture) => prediction_heads(draft, "num_nextn_predict_layers", |draft| {
            draft.attention(Attention::default());
            mixture.draw(draft);
        })?,
    };

    // llama.cpp tells the kinds of layer apart by which of these two sizes are zero.
    let layers = config.layers()?;
    let by_layer = |size: u32, kinds: &[LayerKind]| {
        let present =
            layers.iter().map(|kind| kinds.contains(kind)).chain((0..heads).map(|_| true));
        present.map(|present| if present { size as i32 } else { 0 }).collect::<Vec<_>>()
    };
    let kv_heads = by_layer(draft.kv_heads, &[LayerKind::Full]);
    draft.blueprint.shape.kv_heads = kv_heads[0] as u32;
    draft.set("attention.head_count_kv", Value::I32s(kv_heads));
    draft.set(
        "feed_forward_length",
        Value::I32s(by_layer(hidden, &[LayerKind::Dense, LayerKind::Experts])),
    );
    Ok(())
}
