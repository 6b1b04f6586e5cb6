//! What a model is wanted for, and whether a checkpoint's small files already rule that out.

use super::blueprint::{Blueprint, CONVERTIBLE, Role};
use super::convert::vocabulary::Tokenizer;
use super::local::{SHARD_INDEX, ShardIndex, by_text_name};
use super::{ModelFiles, Quant, convert};
use crate::error::{Error, Result};
use crate::files;
use crate::native::quantizer;
use crate::native::tensor::TensorType;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Purpose {
    /// Only downloaded or hashed, which any model can be.
    Keep,
    /// Run as it is, which for safetensors means on candle.
    Run,
    /// Needed as a GGUF, so safetensors will be converted.
    Convert,
    /// Named with this quant, so safetensors will be converted and quantized.
    Quantize(String),
}

impl Purpose {
    /// Reads only the config, the tokenizer and the shards' index, so the weights need not be there yet.
    pub fn check_checkpoint(&self, checkpoint: &ModelFiles) -> Result<()> {
        if *self == Self::Keep {
            return Ok(());
        }
        let config = checkpoint.config()?;
        // The architectures whose safetensors candle runs are those that we convert.
        if !CONVERTIBLE.contains(&config.family()) {
            let (family, known) = (config.family(), CONVERTIBLE.join(", "));
            return Err(config.problem(format!(
                "cannot run or convert safetensors of the architecture {family}, only {known}; \
                 use a repository with a GGUF of this model"
            )));
        }
        let blueprint = Blueprint::of(&config)?;
        check_shard_index(checkpoint, &blueprint)?;
        if *self == Self::Run {
            return Ok(());
        }
        convert::support::check(&config)?;
        Tokenizer::read(checkpoint)?.metadata(&config, blueprint.vocabulary)?;
        if let Self::Quantize(quant) = self {
            check_quant(quant.parse()?, &blueprint)?;
        }
        Ok(())
    }
}

/// A checkpoint in shards has an index, which shows whether its tensors are those of its config.
fn check_shard_index(checkpoint: &ModelFiles, blueprint: &Blueprint) -> Result<()> {
    let path = checkpoint.beside(SHARD_INDEX);
    let Ok(index) = files::read_json::<ShardIndex>(&path) else {
        return Ok(());
    };
    // Repositories often keep the index of other weights, from which theirs were made.
    if !index.weight_map.values().any(|shard| checkpoint.path().ends_with(shard)) {
        return Ok(());
    }
    let tensors = by_text_name(index.weight_map.into_iter().collect());
    convert::check_names(blueprint, &tensors).map_err(|problem| Error::bad_file(&path, problem))
}

/// Fails if llama.cpp's quantizer cannot make `quant` of this model from the weights alone.
fn check_quant(quant: Quant, blueprint: &Blueprint) -> Result<()> {
    if quant.float_type().is_some() {
        return Ok(());
    }
    if quant == Quant::NVFP4 {
        return Err(Error::Usage("llama.cpp's quantizer cannot make NVFP4".into()));
    }
    let tensors: Vec<_> =
        blueprint.parts.iter().map(|part| part.stored_as(TensorType::F32)).collect();
    let types = quantizer::choose_types(&blueprint.shape, quant, &tensors)?;
    for (part, tensor_type) in blueprint.parts.iter().zip(types) {
        if part.role != Role::Embedding && needs_imatrix(tensor_type, quant) {
            return Err(Error::Usage(format!(
                "{quant} needs an importance matrix; use `llm-dyno quantize --imatrix FILE`"
            )));
        }
    }
    Ok(())
}

/// The rule of `tensor_requires_imatrix` in llama.cpp's quantizer.
fn needs_imatrix(tensor_type: TensorType, quant: Quant) -> bool {
    match tensor_type.to_string().to_lowercase().as_str() {
        "iq1_s" | "iq1_m" | "iq2_xxs" | "iq2_xs" | "iq2_s" | "iq3_xxs" => true,
        "q2_k" => quant.to_string() == "Q2_K_S",
        _ => false,
    }
}
