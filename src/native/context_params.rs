//! Translates our settings into llama.cpp's parameters for a context.

use super::sys;
use super::tensor::TensorType;
use crate::error::{Error, Result};
use crate::record::{CacheType, Settings, Switch};
use crate::units::Tokens;

/// `capacity` is the number of tokens that each sequence must be able to hold.
pub fn context_params(settings: &Settings, capacity: Tokens) -> Result<sys::llama_context_params> {
    // `n_ctx` is for all sequences together. llama.cpp divides it among them, rounding down.
    let n_ctx = match capacity.0.checked_mul(settings.n_parallel) {
        Some(total) if total < (1 << 30) => total,
        _ => return Err(Error::Unsupported("a context must be under 2^30 tokens in all".into())),
    };
    let (type_k, type_v) = settings.cache_types();
    Ok(sys::llama_context_params {
        n_ctx,
        n_batch: settings.n_batch.0,
        n_ubatch: settings.n_ubatch.0,
        n_seq_max: settings.n_parallel,
        n_threads: settings.n_threads as i32,
        n_threads_batch: settings.n_threads as i32,
        type_k: ggml_type(type_k)?,
        type_v: ggml_type(type_v)?,
        flash_attn_type: match settings.flash_attn {
            Switch::On => sys::LLAMA_FLASH_ATTN_TYPE_ENABLED,
            Switch::Off => sys::LLAMA_FLASH_ATTN_TYPE_DISABLED,
            Switch::Auto => sys::LLAMA_FLASH_ATTN_TYPE_AUTO,
        },
        embeddings: settings.embeddings,
        offload_kqv: !settings.no_kv_offload,
        op_offload: !settings.no_op_offload,
        // By default the library gives sliding-window layers a cache as long as the whole context.
        // llama.cpp's own tools turn that off, and so do we.
        swa_full: false,
        kv_unified: false,
        // SAFETY: the function only returns plain data.
        ..unsafe { sys::llama_context_default_params() }
    })
}

fn ggml_type(cache_type: CacheType) -> Result<sys::ggml_type> {
    let tensor_type: TensorType = cache_type.to_string().parse()?;
    Ok(tensor_type.raw())
}
