//! Finds out which settings a llama.cpp context really uses, as opposed to those it was asked for.

use super::memory;
use crate::native::context::Context;
use crate::native::threads;
use crate::record::{Effective, Settings};
use crate::units::Bytes;

/// `weights_in_file` is the size of the weights in the GGUF.
pub fn effective_settings(
    context: &Context,
    asked: &Settings,
    weights_in_file: Bytes,
) -> Effective {
    let model = context.model();
    let mut unapplied = threads::unapplied(asked);
    // The load mode is recorded only if llama.cpp fell back from the one that was asked for.
    let mut load_mode = None;
    if let Some((fallback_mode, reason)) = model.fallback() {
        load_mode = Some(*fallback_mode);
        unapplied.push(reason.clone());
    }
    let (type_k, type_v) = asked.cache_types();
    Effective {
        description: Some(model.description()),
        n_ctx: Some(context.capacity()),
        n_ubatch: Some(context.ubatch()),
        n_threads: threads::granted(context.threads()),
        flash_attn: context.uses_flash_attention(),
        type_k,
        type_v,
        compute_type: "f32".into(),
        placement: memory::placement(context, weights_in_file),
        graph_parts: context.graph_parts(),
        ignored_window: None,
        scratch_offset_bytes: context.scratch_offset(),
        keeps_no_cache: !context.has_cache() || model.traits().encoder_only,
        load_mode,
        unapplied,
    }
}
