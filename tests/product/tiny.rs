//! Hugging Face configs of tiny models, one for each family of architectures.

use serde_json::{Value, json};

/// The families that both candle and llama.cpp run.
pub const CANDLE_FAMILIES: [&str; 6] = ["llama", "mistral", "qwen2", "qwen3", "gemma3", "phi3"];
/// The families that only llama.cpp runs.
pub const OTHER_FAMILIES: [&str; 6] =
    ["mixtral", "qwen3_moe", "gpt_oss", "qwen3_5", "nemotron_h", "nemotron_h_moe"];
/// The length of the sliding window, in the models that have one.
pub const WINDOW: u32 = 48;

/// Adds the keys of the JSON object `more` to `base`, replacing any that it already has.
pub fn merged(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

pub fn config(family: &str) -> Value {
    let base = json!({
        "model_type": family, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 512,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048, "rope_theta": 10000.0,
    });
    // In a layer pattern, M is a Mamba layer, * attention, - feed-forward and E experts.
    let nemotron = json!({
        "model_type": "nemotron_h", "num_hidden_layers": 4, "conv_kernel": 4, "mamba_num_heads": 8, "mamba_head_dim": 32,
        "n_groups": 2, "ssm_state_size": 32, "hybrid_override_pattern": "M-*-",
    });
    let specific = match family {
        "llama" => json!({ "tie_word_embeddings": true }),
        "qwen3" => json!({ "head_dim": 64, "tie_word_embeddings": true }),
        "gemma3" => {
            json!({ "head_dim": 32, "num_key_value_heads": 1, "query_pre_attn_scalar": 32, "sliding_window": WINDOW, "sliding_window_pattern": 2 })
        }
        "mixtral" => json!({ "num_local_experts": 4, "num_experts_per_tok": 2 }),
        "qwen3_moe" => {
            json!({ "head_dim": 32, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64 })
        }
        "gpt_oss" => {
            json!({ "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": WINDOW })
        }
        "qwen3_5" => json!({
            "head_dim": 64, "full_attention_interval": 2, "mtp_num_hidden_layers": 1, "linear_conv_kernel_dim": 4,
            "linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
            "rope_parameters": { "mrope_section": [3, 3, 2], "partial_rotary_factor": 0.25 },
        }),
        "nemotron_h" => nemotron,
        "nemotron_h_moe" => merged(
            nemotron,
            json!({
                "hybrid_override_pattern": "ME*E", "n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1,
                "moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 128, "routed_scaling_factor": 2.5,
                "norm_topk_prob": true, "num_nextn_predict_layers": 1,
            }),
        ),
        _ => json!({}),
    };
    merged(base, specific)
}
