//! What a model is wanted for. A checkpoint's small files often show that it cannot serve that
//! purpose, which saves downloading its weights.

use super::checkpoint::{SHARD_INDEX, ShardIndex, language_model_tensors};
use super::convert::vocabulary::Tokenizer;
use super::convert::{support, tensors};
use super::layout::{CONVERTIBLE, Layout, Role};
use super::local::ModelFiles;
use crate::error::{Error, Result};
use crate::files;
use crate::native::quantizer::{self, Quant};
use crate::native::tensor::TensorType;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Purpose {
    /// The model is only downloaded or hashed, which works for any model.
    Keep,
    /// The model is run as it is, which for safetensors means on candle.
    Run,
    /// The model is needed as a GGUF, so safetensors will be converted.
    Convert,
    /// The model's name asks for this quant, so safetensors will be converted and quantized.
    Quantize(String),
}

impl Purpose {
    /// Fails if the checkpoint cannot serve this purpose. This reads only the config, the tokenizer
    /// and the index of the shards, so the weights need not be there yet.
    pub fn check_checkpoint(&self, checkpoint: &ModelFiles) -> Result<()> {
        if *self == Self::Keep {
            return Ok(());
        }
        let config = checkpoint.config()?;
        // The architectures whose safetensors candle runs are those that we convert.
        if !CONVERTIBLE.contains(&config.family()) {
            let family = config.family();
            let known = CONVERTIBLE.join(", ");
            return Err(config.problem(format!(
                "cannot run or convert safetensors of the architecture {family}, only {known}; \
                 use a repository with a GGUF of this model"
            )));
        }
        let layout = Layout::of(&config)?;
        check_shard_index(checkpoint, &layout)?;
        if *self == Self::Run {
            return Ok(());
        }
        support::check(&config)?;
        Tokenizer::read(checkpoint)?.metadata(&config, layout.vocab_size)?;
        if let Self::Quantize(quant) = self {
            check_quant(quant.parse()?, &layout)?;
        }
        Ok(())
    }
}

/// A checkpoint in shards has an index, which shows whether its tensors are those of its config.
fn check_shard_index(checkpoint: &ModelFiles, layout: &Layout) -> Result<()> {
    let path = checkpoint.beside(SHARD_INDEX);
    let Ok(index) = files::read_json::<ShardIndex>(&path) else {
        return Ok(());
    };
    // A repository often keeps the stale index of the model that its own was made from.
    if !index.weight_map.values().any(|shard| checkpoint.path().ends_with(shard)) {
        return Ok(());
    }
    let stored = language_model_tensors(index.weight_map.into_iter().collect());
    tensors::check_names(layout, &stored).map_err(|problem| Error::bad_file(&path, problem))
}

/// Fails if llama.cpp's quantizer cannot make `quant` of this model from the weights alone.
fn check_quant(quant: Quant, layout: &Layout) -> Result<()> {
    if quant.float_type().is_some() {
        return Ok(());
    }
    if quant == Quant::NVFP4 {
        return Err(Error::Usage("llama.cpp's quantizer cannot make NVFP4".into()));
    }
    let unquantized = layout.tensor_infos(TensorType::F32);
    let types = quantizer::choose_types(&layout.shape, quant, &unquantized)?;
    for (tensor, tensor_type) in layout.tensors.iter().zip(types) {
        // llama.cpp needs no importance matrix for the embedding table or the output head.
        if tensor.role != Role::Embedding && needs_imatrix(tensor_type, quant) {
            return Err(Error::Usage(format!(
                "{quant} needs an importance matrix; use `llm-dyno quantize --imatrix FILE`"
            )));
        }
    }
    Ok(())
}

/// This follows `tensor_requires_imatrix` in llama.cpp's quantizer.
fn needs_imatrix(tensor_type: TensorType, quant: Quant) -> bool {
    match tensor_type.to_string().to_lowercase().as_str() {
        "iq1_s" | "iq1_m" | "iq2_xxs" | "iq2_xs" | "iq2_s" | "iq3_xxs" => true,
        "q2_k" => quant.to_string() == "Q2_K_S",
        _ => false,
    }
}
