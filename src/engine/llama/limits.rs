//! Refuses work that llama.cpp cannot do, before llama.cpp aborts the process or ignores a setting.

use crate::engine::backends;
use crate::error::{Error, Result};
use crate::native::context::Context;
use crate::native::{backend, threads};
use crate::record::Settings;
use crate::units::Tokens;

/// This is llama.cpp's `LLAMA_MAX_SEQ`.
const MAX_SEQUENCES: u32 = 256;

/// Fails for settings that this build or this machine cannot follow.
pub fn check_settings(settings: &Settings) -> Result<()> {
    if backend::is_bundled() {
        check_bundled(settings)?;
    }
    threads::check(settings)?;

    // A step of decode puts one token of every sequence in the same batch.
    let max_sequences = MAX_SEQUENCES.min(settings.n_batch.0).min(settings.n_ubatch.0);
    if settings.n_parallel > max_sequences {
        return Err(Error::Unsupported(format!(
            "llama.cpp takes at most {max_sequences} sequences with these batch sizes"
        )));
    }
    Ok(())
}

/// The bundled build has the back ends of this program's Cargo features.
fn check_bundled(settings: &Settings) -> Result<()> {
    if let Some(build) = &settings.llama_cpp {
        return Err(Error::Usage(format!(
            "the settings name the build {}, but this process runs the bundled llama.cpp",
            build.label
        )));
    }
    for device in settings.load.devices.iter().flatten() {
        // On a Mac, llama.cpp has Metal whether the Cargo feature is on or not.
        let is_always_built = cfg!(target_os = "macos") && device.starts_with("MTL");
        if !is_always_built {
            backends::require_feature(device)?;
        }
    }
    backends::refuse_silent_fallback(&settings.load)
}

/// Fails if llama.cpp would abort when each sequence is fed `count` tokens at `position`.
pub fn check_room(context: &Context, position: Tokens, count: Tokens) -> Result<()> {
    if context.has_cache() {
        return context.model().check_context(position + count);
    }
    // A model without a cache cannot split a batch into micro-batches.
    let batch = context.batch_size().min(count.count() * context.sequences() as usize);
    if batch > context.ubatch().count() {
        return Err(Error::Unsupported(format!(
            "an encoder or a diffusion model computes a batch at once, so {batch} tokens need \
             -ub {batch}, or -b {}",
            context.ubatch()
        )));
    }
    // Each batch starts at position 0, so the model never sees a longer text than one batch.
    context.model().check_context(count.min(Tokens(batch as u32)))
}
