//! candle's models, which share no trait, and what each can do.

use std::fs::File;
use std::io::BufReader;

use candle_core::quantized::gguf_file::Content;
use candle_core::{Device, Result, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::{
    gemma3, llama, mistral, phi3, quantized_gemma3, quantized_llama, quantized_phi3,
    quantized_qwen2, quantized_qwen3, qwen2, qwen3,
};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// A model together with its cache.
pub trait Network {
    fn forward(&mut self, tokens: &Tensor, position: usize) -> Result<Tensor>;

    /// A copy that shares the weights, and whose cache is its own from here on.
    fn snapshot(&self) -> Option<Box<dyn Network>>;

    /// Empties the cache of a model that has no snapshots. The others go back to their first.
    fn reset(&mut self);

    /// A copy of a model that keeps its cache allocated when it is reset, so that it can be counted.
    fn preallocation(&self) -> Option<Box<dyn Network>>;
}

/// Whether a prompt can be fed on top of a cache that is not empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chunks {
    Always,
    /// Its mask stops matching its cache past the sliding window.
    WithinWindow,
    /// On the CPU, single steps go to a cache that later chunks do not read.
    BeforeSteps,
    /// Its mask is of another type than a 16-bit cache.
    InF32,
    Never,
}

type Loaded = Result<Box<dyn Network>>;

pub enum Load {
    Safetensors(fn(Value, VarBuilder) -> Loaded),
    Gguf(fn(Content, &mut BufReader<File>, &Device) -> Loaded),
}

pub struct Family {
    pub name: &'static str,
    pub load: Load,
    pub chunks: Chunks,
    /// Whether it takes prompts of several sequences at once.
    pub batches: bool,
    /// Whether it takes prompts in a model with more than one KV head.
    pub several_kv_heads: bool,
    /// On the CPU.
    pub flash_attention: bool,
    /// Whether decoding keeps to the model's sliding window.
    pub honours_window: bool,
    pub max_positions: Option<u32>,
}

const fn family(name: &'static str, load: Load) -> Family {
    Family {
        name,
        // The quantized output head rejects the strided rows that a batch of prompts leaves.
        batches: matches!(load, Load::Safetensors(_)),
        load,
        chunks: Chunks::Always,
        several_kv_heads: true,
        flash_attention: false,
        honours_window: false,
        max_positions: None,
    }
}

/// `copied` models are rewound by snapshot, and `refilled` ones by feeding the depth again.
pub static FAMILIES: [Family; 11] = [
    family(
        "llama",
        Load::Safetensors(|config, weights| {
            let config = parse::<llama::LlamaConfig>(config)?.into_config(false);
            let cache = llama::Cache::new(true, weights.dtype(), &config, weights.device())?;
            let pair = (llama::Llama::load(weights, &config)?, cache);
            copied(pair, |(model, cache), tokens, position| model.forward(tokens, position, cache))
        }),
    ),
    family(
        "mistral",
        Load::Safetensors(|config, weights| {
            copied(mistral::Model::new(&parse(config)?, weights)?, mistral::Model::forward)
        }),
    ),
    Family {
        chunks: Chunks::InF32,
        ..family(
            "qwen2",
            Load::Safetensors(|config, weights| {
                copied(
                    qwen2::ModelForCausalLM::new(&parse(config)?, weights)?,
                    qwen2::ModelForCausalLM::forward,
                )
            }),
        )
    },
    Family {
        flash_attention: true,
        ..family(
            "qwen3",
            Load::Safetensors(|config, weights| {
                copied(
                    qwen3::ModelForCausalLM::new(&parse(config)?, weights)?,
                    qwen3::ModelForCausalLM::forward,
                )
            }),
        )
    },
    Family {
        chunks: Chunks::WithinWindow,
        honours_window: true,
        several_kv_heads: false,
        ..family(
            "gemma3",
            Load::Safetensors(|config, weights| {
                let model = gemma3::Model::new(false, &parse(config)?, weights)?;
                refilled(model, gemma3::Model::forward, gemma3::Model::clear_kv_cache, None)
            }),
        )
    },
    family(
        "phi3",
        Load::Safetensors(|config, weights| {
            copied(phi3::Model::new(&parse(config)?, weights)?, phi3::Model::forward)
        }),
    ),
    Family {
        max_positions: Some(quantized_llama::MAX_SEQ_LEN as u32),
        ..family(
            "llama",
            Load::Gguf(|content, file, device| {
                use quantized_llama::ModelWeights as Model;
                copied(Model::from_gguf(content, file, device)?, Model::forward)
            }),
        )
    },
    family(
        "qwen2",
        Load::Gguf(|content, file, device| {
            use quantized_qwen2::ModelWeights as Model;
            refilled(
                Model::from_gguf(content, file, device)?,
                Model::forward,
                Model::clear_kv_cache,
                None,
            )
        }),
    ),
    Family {
        chunks: Chunks::BeforeSteps,
        flash_attention: true,
        ..family(
            "qwen3",
            Load::Gguf(|content, file, device| {
                use quantized_qwen3::ModelWeights as Model;
                refilled(
                    Model::from_gguf(content, file, device)?,
                    Model::forward,
                    Model::clear_kv_cache,
                    Some(Model::clone),
                )
            }),
        )
    },
    Family {
        chunks: Chunks::Never,
        max_positions: Some(quantized_gemma3::MAX_SEQ_LEN as u32),
        ..family(
            "gemma3",
            Load::Gguf(|content, file, device| {
                use quantized_gemma3::ModelWeights as Model;
                copied(Model::from_gguf(content, file, device)?, Model::forward)
            }),
        )
    },
    family(
        "phi3",
        Load::Gguf(|content, file, device| {
            use quantized_phi3::ModelWeights as Model;
            copied(Model::from_gguf(false, content, file, device)?, Model::forward)
        }),
    ),
];

fn parse<T: DeserializeOwned>(config: Value) -> Result<T> {
    serde_json::from_value(config)
        .map_err(|cause| candle_core::Error::Msg(format!("config.json: {cause}")))
}

type Forward<M> = fn(&mut M, &Tensor, usize) -> Result<Tensor>;

struct Adapter<M> {
    model: M,
    forward: Forward<M>,
    /// Given for a model without snapshots.
    reset: Option<fn(&mut M)>,
    copy: Option<fn(&M) -> M>,
}

fn copied<M: Clone + 'static>(model: M, forward: Forward<M>) -> Loaded {
    Ok(Box::new(Adapter { model, forward, reset: None, copy: Some(M::clone) }))
}

fn refilled<M: 'static>(
    model: M,
    forward: Forward<M>,
    reset: fn(&mut M),
    copy: Option<fn(&M) -> M>,
) -> Loaded {
    Ok(Box::new(Adapter { model, forward, reset: Some(reset), copy }))
}

impl<M: 'static> Adapter<M> {
    fn copy(&self) -> Option<Box<dyn Network>> {
        Some(Box::new(Self { model: self.copy?(&self.model), ..*self }))
    }
}

impl<M: 'static> Network for Adapter<M> {
    fn forward(&mut self, tokens: &Tensor, position: usize) -> Result<Tensor> {
        (self.forward)(&mut self.model, tokens, position)
    }

    fn snapshot(&self) -> Option<Box<dyn Network>> {
        self.reset.is_none().then(|| self.copy())?
    }

    fn reset(&mut self) {
        self.reset.inspect(|reset| reset(&mut self.model));
    }

    fn preallocation(&self) -> Option<Box<dyn Network>> {
        self.reset.and_then(|_| self.copy())
    }
}
