//! The GGUF metadata and tensors that a config implies. Conversion fills them with a
//! checkpoint's weights, and `synth` with random ones.

mod blocks;
mod hybrid;
mod rope;
mod transformer;

use super::Config;
use crate::error::Result;
use crate::native::gguf::Value;
use crate::native::quantizer::{ModelShape, Quant};
use crate::native::tensor::{TensorInfo, TensorType};

/// llama.cpp's `LLAMA_MAX_EXPERTS`.
const MAX_EXPERTS: u32 = 512;

/// What a tensor does, which decides its type and the spread of random values.
#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    Embedding,
    Matrix,
    /// A matrix whose result is added to the residual stream.
    Output,
    /// A matrix that stays in f32: a router or a convolution.
    Exact,
    Norm,
    /// A norm whose result is added to the residual stream.
    OutputNorm,
    FinalNorm,
    Bias,
    /// Follows from the config alone.
    Constant(Vec<f32>),
}

#[derive(Clone, Debug)]
pub struct Part {
    pub name: String,
    /// The row length first.
    pub shape: Vec<u64>,
    pub role: Role,
    /// Its name in a checkpoint, for the families that we convert.
    pub source: Option<String>,
    /// Rows must be reordered within this many heads, from rotated halves to rotated pairs.
    pub interleave_heads: Option<u32>,
    /// What llama.cpp's value is above the checkpoint's.
    pub offset: f32,
}

impl Part {
    pub fn is_matrix(&self) -> bool {
        matches!(self.role, Role::Embedding | Role::Matrix | Role::Output)
    }

    /// Only matrices take the given type.
    pub fn stored_as(&self, kind: TensorType) -> TensorInfo {
        let kind = if self.is_matrix() { kind } else { TensorType::F32 };
        TensorInfo { name: self.name.clone(), shape: self.shape.clone(), kind }
    }
}

pub struct Blueprint {
    pub shape: ModelShape,
    pub vocabulary: u32,
    /// In the order in which llama.cpp's quantizer visits them.
    pub parts: Vec<Part>,
    /// Whether checkpoints of this family can be read and written.
    pub has_sources: bool,
    metadata: Vec<(String, Value)>,
}

pub const CONVERTIBLE: [&str; 6] = ["llama", "mistral", "qwen2", "qwen3", "gemma3", "phi3"];
const SYNTHETIC_ONLY: [&str; 5] = ["mixtral", "qwen3_moe", "gpt_oss", "qwen3_5", "nemotron_h"];

impl Blueprint {
    pub fn of(config: &Config) -> Result<Self> {
        let (architecture, draw): (_, fn(&mut Draft) -> Result<()>) = match config.family() {
            "llama" | "mistral" | "mixtral" => ("llama", transformer::llama),
            "qwen2" => ("qwen2", transformer::qwen),
            "qwen3" => ("qwen3", transformer::qwen),
            "qwen3_moe" => ("qwen3moe", transformer::qwen),
            "gemma3" => ("gemma3", transformer::gemma3),
            "phi3" => ("phi3", transformer::phi3),
            "gpt_oss" => ("gpt-oss", transformer::gpt_oss),
            "qwen3_5" => ("qwen35", hybrid::qwen35),
            "nemotron_h" if config.get("n_routed_experts").is_some() => {
                ("nemotron_h_moe", hybrid::nemotron)
            }
            "nemotron_h" => ("nemotron_h", hybrid::nemotron),
            other => {
                let known = [CONVERTIBLE.as_slice(), &SYNTHETIC_ONLY].concat().join(", ");
                return Err(config.problem(format!(
                    "llm-dyno lacks the tensor layout of {other}; it has those of {known}"
                )));
            }
        };
        let mut draft = Draft::new(config, architecture)?;
        draw(&mut draft)?;
        let mut blueprint = draft.blueprint;
        let layer =
            |part: &Part| part.name.strip_prefix("blk.")?.split('.').next()?.parse::<u32>().ok();
        blueprint.parts.sort_by_cached_key(|part| (layer(part), part.name.clone()));
        Ok(blueprint)
    }

    pub fn metadata(&self, quant: Quant) -> Vec<(String, Value)> {
        let general = [
            ("architecture", Value::Text(self.shape.architecture.clone())),
            ("file_type", Value::U32(quant.file_type())),
            ("quantization_version", Value::U32(2)),
        ];
        let general = general.map(|(key, value)| (format!("general.{key}"), value));
        general.into_iter().chain(self.metadata.iter().cloned()).collect()
    }
}

/// A blueprint being drawn.
struct Draft<'a> {
    config: &'a Config,
    blueprint: Blueprint,
    width: u32,
    heads: u32,
    kv_heads: u32,
    head_width: u32,
    /// The layer that new parts go to.
    layer: Option<u32>,
    norm_offset: f32,
}

impl<'a> Draft<'a> {
    fn new(config: &'a Config, architecture: &str) -> Result<Self> {
        let (heads, kv_heads) =
            (config.size("num_attention_heads")?, config.size("num_key_value_heads")?);
        let (width, head_width) = (config.size("hidden_size")?, config.size("head_dim")?);
        if heads % kv_heads != 0
            || head_width % 2 != 0
            || heads.checked_mul(head_width).is_none_or(|all| all > 1 << 24)
        {
            return Err(config.problem(format!(
                "no model has {heads} heads of width {head_width} over {kv_heads} KV heads"
            )));
        }
        let layers = config.layers()?.len() as u32;
        let vocabulary = config.size("vocab_size")?;
        let blueprint = Blueprint {
            shape: ModelShape {
                architecture: architecture.to_owned(),
                layers,
                heads,
                kv_heads,
                experts: 0,
            },
            vocabulary,
            parts: Vec::new(),
            has_sources: CONVERTIBLE.contains(&config.family()),
            metadata: Vec::new(),
        };
        let norm_offset = if architecture == "gemma3" { 1.0 } else { 0.0 };
        let mut draft = Self {
            config,
            blueprint,
            width,
            heads,
            kv_heads,
            head_width,
            layer: None,
            norm_offset,
        };
        for (key, value) in [
            ("block_count", layers),
            ("context_length", config.size("max_position_embeddings")?),
            ("embedding_length", width),
            ("feed_forward_length", config.size("intermediate_size")?),
            ("vocab_size", vocabulary),
            ("attention.head_count", heads),
            ("attention.head_count_kv", kv_heads),
            ("attention.key_length", head_width),
            ("attention.value_length", head_width),
        ] {
            draft.set(key, Value::U32(value));
        }
        draft.copy_real("attention.layer_norm_rms_epsilon", "rms_norm_eps")?;
        draft.add(
            "token_embd.weight",
            "model.embed_tokens.weight",
            &[width, vocabulary],
            Role::Embedding,
        );
        draft.add("output_norm.weight", "model.norm.weight", &[width], Role::FinalNorm);
        if !config.flag("tie_word_embeddings") {
            draft.add("output.weight", "lm_head.weight", &[width, vocabulary], Role::Embedding);
        }
        Ok(draft)
    }

    /// Sets or replaces one of the architecture's keys.
    fn set(&mut self, key: &str, value: Value) {
        let key = format!("{}.{key}", self.blueprint.shape.architecture);
        self.blueprint.metadata.retain(|(known, _)| *known != key);
        self.blueprint.metadata.push((key, value));
    }

    fn copy_size(&mut self, key: &str, from: &str) -> Result<u32> {
        let size = self.config.size(from)?;
        self.set(key, Value::U32(size));
        Ok(size)
    }

    fn copy_real(&mut self, key: &str, from: &str) -> Result<()> {
        self.set(key, Value::F32(self.config.real(from)?));
        Ok(())
    }

    /// Declares the number of experts, which the config has under `from`.
    fn declare_experts(&mut self, from: &str) -> Result<u32> {
        let experts = self.copy_size("expert_count", from)?;
        let used = self.copy_size("expert_used_count", "num_experts_per_tok")?;
        if used > experts || experts > MAX_EXPERTS {
            return Err(self
                .config
                .problem(format!("llama.cpp cannot route to {used} of {experts} experts")));
        }
        self.blueprint.shape.experts = experts;
        Ok(experts)
    }

    /// An empty `source` means that we read no checkpoint that has this part.
    fn add(&mut self, name: &str, source: &str, shape: &[u32], role: Role) -> &mut Part {
        let (name, full_source) = match self.layer {
            Some(layer) => {
                (format!("blk.{layer}.{name}"), format!("model.layers.{layer}.{source}"))
            }
            None => (name.to_owned(), source.to_owned()),
        };
        let is_norm = matches!(role, Role::Norm | Role::OutputNorm | Role::FinalNorm);
        self.blueprint.parts.push_mut(Part {
            name,
            shape: shape.iter().map(|&length| length.into()).collect(),
            role,
            source: (!source.is_empty()).then_some(full_source),
            interleave_heads: None,
            offset: if is_norm { self.norm_offset } else { 0.0 },
        })
    }

    /// Draws each layer with `draw`.
    fn each_layer(
        &mut self,
        mut draw: impl FnMut(&mut Self, super::config::LayerKind) -> Result<()>,
    ) -> Result<()> {
        for (kind, layer) in self.config.layers()?.into_iter().zip(0..) {
            self.layer = Some(layer);
            draw(self, kind)?;
        }
        Ok(())
    }
}
