//! The architectures that we run on candle: how each one is loaded, and what it can do.

use std::fs::File;
use std::io::BufReader;

use candle_core::quantized::gguf_file::{self, Content, TensorInfo};
use candle_core::{Device, Result};
use candle_nn::VarBuilder;
use candle_transformers::models::{
    gemma3, llama, mistral, phi3, quantized_llama, quantized_phi3, quantized_qwen2,
    quantized_qwen3, qwen2, qwen3,
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::gguf::{EMBEDDING, OUTPUT_HEAD};
use super::network::{Network, with_preallocated_cache, with_reset, with_snapshots};
use super::rope;
use crate::record::Format;
use crate::units::Tokens;

type Loaded = Result<Box<dyn Network>>;

/// Loads a model from its config.json and its weights. A `VarBuilder` hands out tensors by name.
pub type LoadSafetensors = fn(Value, VarBuilder) -> Loaded;

/// Loads a model from a GGUF's parsed header and the open file.
type LoadGguf = fn(Content, &mut BufReader<File>, &Device) -> Loaded;

pub enum Load {
    Safetensors(LoadSafetensors),
    Gguf(LoadGguf),
}

/// candle's implementation of one architecture for one file format. candle has separate code for
/// safetensors and for GGUF, and calls the latter its quantized models.
pub struct Family {
    /// The architecture's name.
    pub name: &'static str,
    pub load: Load,
    /// Whether the model has no snapshots of its cache, so that a test's depth must be computed again
    /// before each pass.
    pub refills_depth: bool,
    /// Whether the model uses flash attention on the CPU. None uses it on a GPU.
    pub has_cpu_flash_attention: bool,
    /// This is `Some` if, on the CPU, single tokens go to a separate cache that later prompts do not
    /// read. That cache is allocated for this many positions when the model is loaded, doubles when
    /// it is full, and never shrinks.
    pub step_cache: Option<Tokens>,
    /// Whether the model applies its sliding window correctly when it is fed one token at a time. No
    /// family does so for longer batches.
    pub decodes_in_window: bool,
    /// Whether the model can compute in bf16 on a GPU. The GGUF models know only f32. candle's qwen2,
    /// gemma3 and phi3 would compute RoPE's angles in bf16 too, which cannot tell position 256 from 257.
    pub runs_in_bf16: bool,
    /// The length of the model's RoPE tables, if candle fixes that length.
    pub max_positions: Option<Tokens>,
}

impl Family {
    /// Returns a family that has none of the special cases.
    const fn plain(name: &'static str, load: Load) -> Self {
        Self {
            name,
            load,
            refills_depth: false,
            has_cpu_flash_attention: false,
            step_cache: None,
            decodes_in_window: false,
            runs_in_bf16: false,
            max_positions: None,
        }
    }

    pub fn format(&self) -> Format {
        match self.load {
            Load::Safetensors(_) => Format::Safetensors,
            Load::Gguf(_) => Format::Gguf,
        }
    }

    /// Whether the model can run with `-np` above 1. A GGUF model cannot: the last tokens of several
    /// prompts are not contiguous in memory, and its quantized output head rejects such input.
    pub fn takes_several_sequences(&self) -> bool {
        self.format() == Format::Safetensors
    }
}

pub static FAMILIES: [Family; 10] = [
    Family { runs_in_bf16: true, ..Family::plain("llama", Load::Safetensors(load_llama)) },
    Family { runs_in_bf16: true, ..Family::plain("mistral", Load::Safetensors(load_mistral)) },
    Family::plain("qwen2", Load::Safetensors(load_qwen2)),
    Family {
        has_cpu_flash_attention: true,
        runs_in_bf16: true,
        ..Family::plain("qwen3", Load::Safetensors(load_qwen3))
    },
    Family {
        decodes_in_window: true,
        refills_depth: true,
        ..Family::plain("gemma3", Load::Safetensors(load_gemma3))
    },
    Family::plain("phi3", Load::Safetensors(load_phi3)),
    Family {
        max_positions: Some(Tokens(quantized_llama::MAX_SEQ_LEN as u32)),
        ..Family::plain("llama", Load::Gguf(load_llama_gguf))
    },
    Family { refills_depth: true, ..Family::plain("qwen2", Load::Gguf(load_qwen2_gguf)) },
    Family {
        has_cpu_flash_attention: true,
        step_cache: Some(Tokens(4096)),
        refills_depth: true,
        ..Family::plain("qwen3", Load::Gguf(load_qwen3_gguf))
    },
    Family::plain("phi3", Load::Gguf(load_phi3_gguf)),
];

/// Some constructors ask whether to use the flash attention of a CUDA crate that we do not build.
const CUDA_FLASH_ATTENTION: bool = false;

/// Reads config.json into the struct that one of candle's models has for it.
fn parse<T: DeserializeOwned>(config: Value) -> Result<T> {
    serde_json::from_value(config)
        .map_err(|cause| candle_core::Error::Msg(format!("config.json: {cause}")))
}

fn load_llama(config: Value, weights: VarBuilder) -> Loaded {
    let config = parse::<llama::LlamaConfig>(config)?.into_config(CUDA_FLASH_ATTENTION);
    let use_kv_cache = true;
    let cache = llama::Cache::new(use_kv_cache, weights.dtype(), &config, weights.device())?;
    let model = llama::Llama::load(weights, &config)?;
    // Unlike the other models, this one takes its cache as an argument.
    Ok(with_snapshots((model, cache), |(model, cache), tokens, position| {
        model.forward(tokens, position, cache)
    }))
}

fn load_mistral(config: Value, weights: VarBuilder) -> Loaded {
    let model = mistral::Model::new(&parse(config)?, weights)?;
    Ok(with_snapshots(model, mistral::Model::forward))
}

fn load_qwen2(config: Value, weights: VarBuilder) -> Loaded {
    let model = qwen2::ModelForCausalLM::new(&parse(config)?, weights)?;
    Ok(with_snapshots(model, qwen2::ModelForCausalLM::forward))
}

fn load_qwen3(config: Value, weights: VarBuilder) -> Loaded {
    let model = qwen3::ModelForCausalLM::new(&parse(config)?, weights)?;
    Ok(with_snapshots(model, qwen3::ModelForCausalLM::forward))
}

fn load_gemma3(config: Value, weights: VarBuilder) -> Loaded {
    let model = gemma3::Model::new(CUDA_FLASH_ATTENTION, &parse(config)?, weights)?;
    Ok(with_reset(model, gemma3::Model::forward, gemma3::Model::clear_kv_cache))
}

fn load_phi3(config: Value, weights: VarBuilder) -> Loaded {
    let model = phi3::Model::new(&parse(config)?, weights)?;
    Ok(with_snapshots(model, phi3::Model::forward))
}

fn load_llama_gguf(content: Content, file: &mut BufReader<File>, device: &Device) -> Loaded {
    let model = rope::load_llama(content, file, device)?;
    Ok(with_snapshots(model, quantized_llama::ModelWeights::forward))
}

fn load_qwen2_gguf(content: Content, file: &mut BufReader<File>, device: &Device) -> Loaded {
    use quantized_qwen2::ModelWeights;
    let model = ModelWeights::from_gguf(content, file, device)?;
    Ok(with_reset(model, ModelWeights::forward, ModelWeights::clear_kv_cache))
}

fn load_qwen3_gguf(mut content: Content, file: &mut BufReader<File>, device: &Device) -> Loaded {
    use quantized_qwen3::ModelWeights;
    // A `general.dtype` of 0 makes candle compute RoPE's angles in f32. In its default of f16 they
    // are off by up to half a radian at position 1,024, and by more after that.
    content.metadata.insert("general.dtype".into(), gguf_file::Value::U32(0));
    let model = ModelWeights::from_gguf(content, file, device)?;
    Ok(with_preallocated_cache(model, ModelWeights::forward, ModelWeights::clear_kv_cache))
}

fn load_phi3_gguf(mut content: Content, file: &mut BufReader<File>, device: &Device) -> Loaded {
    use quantized_phi3::ModelWeights;
    // This model always asks for an output head. If the file ties the head to the embedding table,
    // we add an entry for the head that points at the table's data.
    let embedding = &content.tensor_infos[EMBEDDING];
    let tied_head = TensorInfo { shape: embedding.shape.clone(), ..*embedding };
    content.tensor_infos.entry(OUTPUT_HEAD.into()).or_insert(tied_head);
    let model = ModelWeights::from_gguf(CUDA_FLASH_ATTENTION, content, file, device)?;
    Ok(with_snapshots(model, ModelWeights::forward))
}
