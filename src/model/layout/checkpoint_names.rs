//! What a safetensors checkpoint calls each tensor of a GGUF.

/// The families whose checkpoints we can read and write.
pub const CONVERTIBLE: [&str; 6] = ["llama", "mistral", "qwen2", "qwen3", "gemma3", "phi3"];

/// The checkpoint's name for a tensor, or `None` if it has no such tensor or the family is not
/// convertible. `gguf_name` comes without the layer's prefix, as in `attn_q.weight`.
pub(super) fn checkpoint_name(family: &str, layer: Option<u32>, gguf_name: &str) -> Option<String> {
    if !CONVERTIBLE.contains(&family) {
        return None;
    }
    let (stem, weight_or_bias) = gguf_name.rsplit_once('.')?;
    let module = match stem {
        "token_embd" => "model.embed_tokens",
        "output_norm" => "model.norm",
        "output" => "lm_head",

        "attn_norm" => "input_layernorm",
        "attn_qkv" => "self_attn.qkv_proj",
        "attn_q" => "self_attn.q_proj",
        "attn_k" => "self_attn.k_proj",
        "attn_v" => "self_attn.v_proj",
        "attn_q_norm" => "self_attn.q_norm",
        "attn_k_norm" => "self_attn.k_norm",
        "attn_output" => "self_attn.o_proj",
        "post_attention_norm" => "post_attention_layernorm",

        // Gemma 3 has two norms between attention and the feed-forward block. The others have one.
        "ffn_norm" if family == "gemma3" => "pre_feedforward_layernorm",
        "ffn_norm" => "post_attention_layernorm",
        "ffn_gate" => "mlp.gate_proj",
        "ffn_up" if family == "phi3" => "mlp.gate_up_proj",
        "ffn_up" => "mlp.up_proj",
        "ffn_down" => "mlp.down_proj",
        "post_ffw_norm" => "post_feedforward_layernorm",
        _ => return None,
    };
    Some(match layer {
        Some(layer) => format!("model.layers.{layer}.{module}.{weight_or_bias}"),
        None => format!("{module}.{weight_or_bias}"),
    })
}
