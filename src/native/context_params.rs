//! Translates our settings into llama.cpp's parameters for a context.

use super::api::{Params, api};
use super::tensor::TensorType;
use crate::error::{Error, Result};
use crate::record::{CacheType, Settings, Switch};
use crate::units::Tokens;

/// `capacity` is the number of tokens that each sequence must be able to hold.
pub fn context_params(settings: &Settings, capacity: Tokens) -> Result<Params> {
    // `n_ctx` is for all sequences together. llama.cpp divides it among them, rounding down.
    let n_ctx = match capacity.0.checked_mul(settings.n_parallel) {
        Some(total) if total < (1 << 30) => total,
        _ => return Err(Error::Unsupported("a context must be under 2^30 tokens in all".into())),
    };
    let (type_k, type_v) = settings.cache_types();
    let mut params = api().context_params();
    params.set("context size", "n_ctx", n_ctx)?;
    params.set("-b", "n_batch", settings.n_batch.0)?;
    params.set("-ub", "n_ubatch", settings.n_ubatch.0)?;
    params.set("-np", "n_seq_max", settings.n_parallel)?;
    params.set("-t", "n_threads", settings.n_threads)?;
    params.set("-t", "n_threads_batch", settings.n_threads)?;
    params.set("-ctk", "type_k", ggml_type(type_k)?)?;
    params.set("-ctv", "type_v", ggml_type(type_v)?)?;
    params.set("-embd", "embeddings", settings.embeddings)?;
    params.set("-nkvo", "offload_kqv", !settings.no_kv_offload)?;
    if settings.no_op_offload {
        params.set("-nopo", "op_offload", false)?;
    }
    set_flash_attention(&mut params, settings.flash_attn)?;
    // By default the library gives sliding-window layers a cache as long as the whole context.
    // llama.cpp's own tools turn that off, and so do we.
    params.set_if_present("swa_full", false);
    params.set_if_present("kv_unified", false);
    for (field, value) in &settings.load.fields {
        params.set_from_text(field, value)?;
    }
    Ok(params)
}

/// Older builds have only a switch. On those, `auto` leaves it at the build's default.
fn set_flash_attention(params: &mut Params, asked: Switch) -> Result<()> {
    let constant = match asked {
        Switch::Auto => return Ok(()),
        Switch::On => "LLAMA_FLASH_ATTN_TYPE_ENABLED",
        Switch::Off => "LLAMA_FLASH_ATTN_TYPE_DISABLED",
    };
    if params.set_if_present("flash_attn", asked == Switch::On) {
        return Ok(());
    }
    params.set_constant("-fa", "flash_attn_type", constant)
}

/// ggml never renumbers its types, so the bundled one's numbers hold for every build.
fn ggml_type(cache_type: CacheType) -> Result<i64> {
    let tensor_type: TensorType = cache_type.to_string().parse()?;
    Ok(tensor_type.raw().into())
}
