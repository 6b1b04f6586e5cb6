//! A model's multi-token prediction (MTP) heads, driven by llama.cpp's own drafter.

use super::context::Context;
use super::{log, sys};
use crate::error::{Error, Result};
use crate::record::Settings;
use crate::units::Tokens;

/// Owned by the context that it follows, and dropped before it.
pub(super) struct Heads {
    raw: *mut sys::llama_rs_mtp_speculative,
    context: Context,
    most: usize,
    awaits_verdict: bool,
}

fn call(action: &str, work: impl FnOnce() -> sys::llama_rs_status) -> Result<()> {
    match log::capture(work) {
        (sys::LLAMA_RS_STATUS_OK, _) => Ok(()),
        (_, log) => Err(Error::Engine(format!("the MTP heads cannot {action}: {}", log.reason()))),
    }
}

impl Heads {
    pub fn new(target: &Context, settings: &Settings, most: Tokens) -> Result<Self> {
        // As in llama.cpp's server, their cache is f16 whatever the model's is.
        let settings = Settings { type_k: None, type_v: None, ..settings.clone() };
        let context =
            Context::adjusted(target.shared_model(), &settings, target.capacity(), |params| {
                (params.ctx_type, params.ctx_other) = (sys::LLAMA_CONTEXT_TYPE_MTP, target.raw());
            })?;
        // SAFETY: both contexts outlive it.
        let (raw, log) = log::capture(|| unsafe {
            sys::llama_rs_mtp_speculative_init(target.raw(), context.raw(), most.0 as i32, 0, 0.0)
        });
        if raw.is_null() {
            return Err(Error::Engine(format!("the MTP heads cannot start: {}", log.reason())));
        }
        Ok(Self { raw, context, most: most.count(), awaits_verdict: false })
    }

    /// # Safety
    /// `batch` is the one that the target has just decoded, and starts at `start`.
    pub unsafe fn follow(&mut self, batch: &sys::llama_batch, start: Tokens) -> Result<()> {
        // Drafting and rejected tokens leave cells behind.
        self.context.truncate(0, start)?;
        // SAFETY: the caller's promise.
        call("follow the model", || unsafe {
            sys::llama_rs_mtp_speculative_process(self.raw, batch)
        })
    }

    /// Guesses at what follows `last`, which will stand at `position`.
    pub fn draft(&mut self, last: u32, position: Tokens) -> Result<Vec<u32>> {
        self.context.truncate(0, position)?;
        let (mut draft, mut count) = (vec![0u32; self.most], 0);
        // SAFETY: it writes at most `len` ids, and this drafter reads no history.
        call("draft", || unsafe {
            sys::llama_rs_mtp_speculative_draft(
                self.raw,
                position.0 as i32,
                last as i32,
                std::ptr::null(),
                0,
                draft.as_mut_ptr().cast(),
                draft.len(),
                &mut count,
            )
        })?;
        draft.truncate(count);
        self.awaits_verdict = count > 0;
        Ok(draft)
    }

    pub fn accept(&mut self, count: usize) -> Result<()> {
        if !std::mem::take(&mut self.awaits_verdict) {
            return Ok(());
        }
        // SAFETY: it checks the count.
        call("go on", || unsafe { sys::llama_rs_mtp_speculative_accept(self.raw, count as u16) })
    }
}

impl Drop for Heads {
    fn drop(&mut self) {
        // SAFETY: it is ours alone, and its contexts are still alive.
        unsafe { sys::llama_rs_mtp_speculative_free(self.raw) }
    }
}
