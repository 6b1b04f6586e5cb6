//! Collects a layout's metadata and tensors, starting with what all families have in common.

use super::checkpoint_names::checkpoint_name;
use super::description::{Layout, Role, TensorSpec};
use crate::error::Result;
use crate::model::config::{Config, MAX_SIZE};
use crate::native::gguf::Value;
use crate::native::quantizer::ModelShape;

/// llama.cpp's `LLAMA_MAX_EXPERTS`.
const MAX_EXPERTS: u32 = 512;

/// A layout under construction, with the config's most used sizes at hand.
pub struct Builder<'a> {
    pub config: &'a Config,
    pub layout: Layout,
    /// The width of the residual stream, which llama.cpp calls `n_embd`.
    pub hidden_size: u32,
    /// The width inside a feed-forward block, which llama.cpp calls `n_ff`.
    pub ffn_size: u32,
    pub heads: u32,
    pub kv_heads: u32,
    pub head_dim: u32,
    /// The layer that new tensors belong to. It is `None` until the first layer is started.
    current_layer: Option<u32>,
}

impl<'a> Builder<'a> {
    /// Starts a layout with the basic sizes, the embedding table, the final norm and the output head.
    pub fn new(config: &'a Config, architecture: &str) -> Result<Self> {
        let heads = config.size("num_attention_heads")?;
        let kv_heads = config.size("num_key_value_heads")?;
        let hidden_size = config.size("hidden_size")?;
        let head_dim = config.size("head_dim")?;
        // Each KV head serves a whole number of heads, and RoPE rotates a head's values in pairs.
        if heads % kv_heads != 0 || head_dim % 2 != 0 || heads.saturating_mul(head_dim) > MAX_SIZE {
            return Err(config.problem(format!(
                "no model has {heads} heads of width {head_dim} over {kv_heads} KV heads"
            )));
        }
        let layers = config.layer_kinds()?.len() as u32;
        let vocab_size = config.size("vocab_size")?;
        let context_length = config.size("max_position_embeddings")?;
        let ffn_size = config.size("intermediate_size")?;

        let architecture = architecture.to_owned();
        let layout = Layout {
            shape: ModelShape { architecture, layers, heads, kv_heads, experts: 0 },
            vocab_size,
            tensors: Vec::new(),
            architecture_metadata: Vec::new(),
        };
        let mut builder = Self {
            config,
            layout,
            hidden_size,
            ffn_size,
            heads,
            kv_heads,
            head_dim,
            current_layer: None,
        };
        for (key, value) in [
            ("block_count", layers),
            ("context_length", context_length),
            ("embedding_length", hidden_size),
            ("feed_forward_length", ffn_size),
            ("vocab_size", vocab_size),
            ("attention.head_count", heads),
            ("attention.head_count_kv", kv_heads),
            ("attention.key_length", head_dim),
            ("attention.value_length", head_dim),
        ] {
            builder.set(key, Value::U32(value));
        }
        builder.copy_float("attention.layer_norm_rms_epsilon", "rms_norm_eps")?;

        builder.add_weight("token_embd", &[hidden_size, vocab_size], Role::Embedding);
        builder.add_weight("output_norm", &[hidden_size], Role::FinalNorm);
        // A model with tied embeddings uses its embedding table as the output head too.
        if !config.flag("tie_word_embeddings") {
            builder.add_weight("output", &[hidden_size, vocab_size], Role::Embedding);
        }
        Ok(builder)
    }

    /// Sets or replaces the metadata key `ARCHITECTURE.KEY`.
    pub fn set(&mut self, key: &str, value: Value) {
        let key = format!("{}.{key}", self.layout.shape.architecture);
        self.layout.architecture_metadata.retain(|(known, _)| *known != key);
        self.layout.architecture_metadata.push((key, value));
    }

    /// Copies a size from the config into the metadata, and returns it.
    pub fn copy_size(&mut self, gguf_key: &str, config_key: &str) -> Result<u32> {
        let size = self.config.size(config_key)?;
        self.set(gguf_key, Value::U32(size));
        Ok(size)
    }

    pub fn copy_float(&mut self, gguf_key: &str, config_key: &str) -> Result<()> {
        self.set(gguf_key, Value::F32(self.config.float(config_key)?));
        Ok(())
    }

    /// Copies into the metadata how many experts a layer has, and how many of them a token uses.
    /// Returns the first number, which the config has under `count_key`.
    pub fn copy_expert_counts(&mut self, count_key: &str) -> Result<u32> {
        let experts = self.copy_size("expert_count", count_key)?;
        let used = self.copy_size("expert_used_count", "num_experts_per_tok")?;
        if used > experts || experts > MAX_EXPERTS {
            let problem = format!("llama.cpp cannot route to {used} of {experts} experts");
            return Err(self.config.problem(problem));
        }
        self.layout.shape.experts = experts;
        Ok(experts)
    }

    pub fn layer_count(&self) -> u32 {
        self.layout.shape.layers
    }

    /// Puts all tensors that are added from now on into this layer.
    pub fn start_layer(&mut self, layer: u32) {
        self.current_layer = Some(layer);
    }

    /// Adds a tensor. Within a layer, its name gets the prefix `blk.LAYER.`.
    pub fn add_tensor(&mut self, name: &str, shape: &[u32], role: Role) -> &mut TensorSpec {
        let layer = self.current_layer;
        let family = self.config.family();
        // Gemma's norms multiply by one plus their weight, and llama.cpp expects that sum in the file.
        let is_norm = matches!(role, Role::Norm | Role::OutputNorm | Role::FinalNorm);
        let offset = if is_norm && family == "gemma3" { 1.0 } else { 0.0 };
        self.layout.tensors.push_mut(TensorSpec {
            name: match layer {
                Some(layer) => format!("blk.{layer}.{name}"),
                None => name.to_owned(),
            },
            layer,
            shape: shape.iter().map(|&length| length.into()).collect(),
            role,
            checkpoint_name: checkpoint_name(family, layer, name),
            interleave_heads: None,
            offset,
        })
    }

    /// Adds the tensor `NAME.weight`.
    pub fn add_weight(&mut self, name: &str, shape: &[u32], role: Role) -> &mut TensorSpec {
        self.add_tensor(&format!("{name}.weight"), shape, role)
    }

    pub fn finish(mut self) -> Layout {
        // llama.cpp's quantizer goes by layer and then by name. The order matters, because it picks
        // a tensor's type by how many tensors of that kind it has seen before.
        self.layout.tensors.sort_by_cached_key(|tensor| (tensor.layer, tensor.name.clone()));
        self.layout
    }
}
