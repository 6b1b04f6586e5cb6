//! Reads a new context's settings back from llama.cpp, and compares them with those that we passed.
//! This is the last guard against a wrong layout, and against a build that changes a setting.

use super::api::{Params, api};
use super::{log, sys};
use crate::error::{Error, Result};
use crate::record::{Settings, Switch};

fn changed(flag: &str, asked: impl ToString, used: impl ToString) -> Error {
    let (asked, used) = (asked.to_string(), used.to_string());
    Error::Unsupported(format!("this llama.cpp build was given {flag} {asked}, and uses {used}"))
}

/// `log` is what llama.cpp logged while it created the context from `params`.
///
/// # Safety
/// `context` is alive.
pub unsafe fn check(
    context: *mut sys::llama_context,
    params: &Params,
    settings: &Settings,
    log: &str,
) -> Result<()> {
    let api = api();
    // SAFETY: the context is alive.
    let (n_ctx, n_batch, n_ubatch, n_seq_max, threads) = unsafe {
        (
            (api.llama_n_ctx)(context),
            (api.llama_n_batch)(context),
            (api.llama_n_ubatch)(context),
            (api.llama_n_seq_max)(context),
            [(api.llama_n_threads)(context), (api.llama_n_threads_batch)(context)],
        )
    };
    // llama.cpp rounds the context size up, and cuts the batch sizes down to it.
    let asked_n_ctx = params.get("n_ctx").unwrap_or(0) as u32;
    if n_ctx < asked_n_ctx {
        return Err(changed("a context of", asked_n_ctx, n_ctx));
    }
    let asked_batch = settings.n_batch.0;
    if !(asked_batch.min(asked_n_ctx)..=asked_batch).contains(&n_batch) {
        return Err(changed("-b", asked_batch, n_batch));
    }
    if n_ubatch != settings.n_ubatch.0.min(n_batch) {
        return Err(changed("-ub", settings.n_ubatch, n_ubatch));
    }
    // ik_llama.cpp's function returns the size of the cache instead.
    let tells_sequences = api.llama_get_memory.is_some();
    if tells_sequences && n_seq_max != settings.n_parallel {
        return Err(changed("-np", settings.n_parallel, n_seq_max));
    }
    if let Some(other) = threads.iter().find(|&&count| count != settings.n_threads as i32) {
        return Err(changed("-t", settings.n_threads, other));
    }
    check_log(settings, log)
}

/// No function returns the cache types or the flash attention switch, but the log has them.
fn check_log(settings: &Settings, log: &str) -> Result<()> {
    let (type_k, type_v) = settings.cache_types();
    for (flag, prefix, asked) in [("-ctk", ", K (", type_k), ("-ctv", ", V (", type_v)] {
        // The line ends like `, K (f16):   45.00 MiB, V (f16):   45.00 MiB`.
        if let Some((_, rest)) = log.split_once(prefix)
            && let Some((used, _)) = rest.split_once(')')
            && used != asked.to_string()
        {
            return Err(changed(flag, asked, used));
        }
    }
    if settings.flash_attn == Switch::Off && uses_flash_attention(log) {
        return Err(changed("-fa", "off", "flash attention"));
    }
    Ok(())
}

/// Whether the context with this log uses flash attention. llama.cpp turns it off where it is not
/// supported, and says so only there.
pub fn uses_flash_attention(log: &str) -> bool {
    // Older builds write 0 or 1.
    let setting = log::value_of("flash_attn", log);
    let turned_off = log.contains("forcing off")
        || log.contains("Flash Attention not supported")
        || log.contains("Flash Attention was auto, set to disabled");
    matches!(setting, Some("1" | "enabled" | "auto")) && !turned_off
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{CacheType, EngineKind};

    #[test]
    fn a_cache_type_or_flash_attention_that_was_not_asked_for_is_refused() {
        let log = "llama_context: flash_attn    = 1
llama_kv_cache: size = 9.00 MiB ( 256 cells), K (q8_0):    3.00 MiB, V (f16):    6.00 MiB";
        let mut settings = Settings::new(EngineKind::Llama);
        let problem = |settings: &Settings| check_log(settings, log).unwrap_err().to_string();
        assert!(problem(&settings).ends_with("was given -ctk f16, and uses q8_0"));
        settings.type_k = Some(CacheType::Q8_0);
        check_log(&settings, log).unwrap();
        settings.flash_attn = Switch::Off;
        assert!(problem(&settings).contains("-fa off"));
    }
}
