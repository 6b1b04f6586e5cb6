//! candle's models, which share no trait, and what each can do.

use std::fs::File;
use std::io::BufReader;

use candle_core::quantized::gguf_file::{self, Content, TensorInfo};
use candle_core::{Device, Result, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::{
    gemma3, llama, mistral, phi3, quantized_llama, quantized_phi3, quantized_qwen2,
    quantized_qwen3, qwen2, qwen3,
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::gguf::{EMBEDDING, HEAD};
use super::rope;
use crate::units::Tokens;

/// A model together with its cache.
pub trait Network {
    fn forward(&mut self, tokens: &Tensor, position: usize) -> Result<Tensor>;

    /// A copy that shares the weights, and whose cached tokens stay as they are now.
    fn snapshot(&self) -> Option<Box<dyn Network>>;

    /// Empties the cache of a model that has no snapshots. The others go back to their first.
    fn reset(&mut self);

    /// A copy of a model that keeps its cache allocated when it is reset, so that it can be counted.
    fn preallocation(&self) -> Option<Box<dyn Network>>;
}

type Loaded = Result<Box<dyn Network>>;

pub enum Load {
    Safetensors(fn(Value, VarBuilder) -> Loaded),
    Gguf(fn(Content, &mut BufReader<File>, &Device) -> Loaded),
}

pub struct Family {
    pub name: &'static str,
    pub load: Load,
    /// Whether it takes prompts of several sequences at once.
    pub batches: bool,
    /// Whether its cache cannot be copied, so that a depth is computed again before each pass.
    pub refills_depth: bool,
    /// On the CPU.
    pub flash_attention: bool,
    /// On the CPU, single steps go to a cache of their own, which later prompts do not read. It is
    /// allocated for this many positions at loading, doubles when it is full, and never shrinks.
    pub step_cache: Option<Tokens>,
    /// Whether single steps keep to the model's sliding window. No family's prompts do.
    pub decodes_in_window: bool,
    /// Quantized models know only f32. candle's qwen2, gemma3 and phi3 would compute the rope's
    /// angles in bf16 too, which cannot tell position 256 from 257.
    pub runs_in_bf16: bool,
    pub max_positions: Option<Tokens>,
}

const fn family(name: &'static str, load: Load) -> Family {
    Family {
        name,
        // The quantized output head rejects the strided rows that a batch of prompts leaves.
        batches: matches!(load, Load::Safetensors(_)),
        load,
        refills_depth: false,
        flash_attention: false,
        step_cache: None,
        decodes_in_window: false,
        runs_in_bf16: false,
        max_positions: None,
    }
}

/// `copied` models are rewound by snapshot, and `refilled` ones by feeding the depth again.
pub static FAMILIES: [Family; 10] = [
    Family {
        runs_in_bf16: true,
        ..family(
            "llama",
            Load::Safetensors(|config, weights| {
                let config = parse::<llama::LlamaConfig>(config)?.into_config(false);
                let cache = llama::Cache::new(true, weights.dtype(), &config, weights.device())?;
                let pair = (llama::Llama::load(weights, &config)?, cache);
                copied(pair, |(model, cache), tokens, position| {
                    model.forward(tokens, position, cache)
                })
            }),
        )
    },
    Family {
        runs_in_bf16: true,
        ..family(
            "mistral",
            Load::Safetensors(|config, weights| {
                copied(mistral::Model::new(&parse(config)?, weights)?, mistral::Model::forward)
            }),
        )
    },
    family(
        "qwen2",
        Load::Safetensors(|config, weights| {
            copied(
                qwen2::ModelForCausalLM::new(&parse(config)?, weights)?,
                qwen2::ModelForCausalLM::forward,
            )
        }),
    ),
    Family {
        flash_attention: true,
        runs_in_bf16: true,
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
        decodes_in_window: true,
        refills_depth: true,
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
        max_positions: Some(Tokens(quantized_llama::MAX_SEQ_LEN as u32)),
        ..family(
            "llama",
            Load::Gguf(|content, file, device| {
                copied(
                    rope::load_llama(content, file, device)?,
                    quantized_llama::ModelWeights::forward,
                )
            }),
        )
    },
    Family {
        refills_depth: true,
        ..family(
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
        )
    },
    Family {
        flash_attention: true,
        step_cache: Some(Tokens(4096)),
        refills_depth: true,
        ..family(
            "qwen3",
            Load::Gguf(|mut content, file, device| {
                use quantized_qwen3::ModelWeights as Model;
                // This asks for the rope's angles in f32. In candle's default of f16 they are off
                // by up to half a radian at position 1,024, and by more after it.
                content.metadata.insert("general.dtype".into(), gguf_file::Value::U32(0));
                refilled(
                    Model::from_gguf(content, file, device)?,
                    Model::forward,
                    Model::clear_kv_cache,
                    Some(Model::clone),
                )
            }),
        )
    },
    family(
        "phi3",
        Load::Gguf(|mut content, file, device| {
            use quantized_phi3::ModelWeights as Model;
            // This model does not know of tied heads.
            let embedding = &content.tensor_infos[EMBEDDING];
            let tied_head = TensorInfo { shape: embedding.shape.clone(), ..*embedding };
            content.tensor_infos.entry(HEAD.into()).or_insert(tied_head);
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
