//! llama.cpp's drafter for multi-token prediction (MTP).
//!
//! MTP heads are extra layers of a model that guess the next few tokens for speculative decoding.
//! They run in a context of their own. The context of the main model is called the target.

use super::{log, sys};
use crate::error::{Error, Result};
use crate::units::Tokens;

pub(super) struct MtpDrafter {
    raw: *mut sys::llama_rs_mtp_speculative,
    /// The most tokens in one draft.
    longest_draft: usize,
    /// Whether a draft was made, and `accept` has not yet said how much of it was kept.
    has_pending_draft: bool,
}

impl MtpDrafter {
    /// # Safety
    /// Both contexts outlive the drafter.
    pub unsafe fn new(
        target: *mut sys::llama_context,
        heads: *mut sys::llama_context,
        longest_draft: Tokens,
    ) -> Result<Self> {
        // No draft is discarded for being too short or too unlikely.
        let shortest_draft = 0;
        let least_probability = 0.0;
        // SAFETY: the caller keeps both contexts alive.
        let (raw, log) = log::capture(|| unsafe {
            sys::llama_rs_mtp_speculative_init(
                target,
                heads,
                longest_draft.0 as i32,
                shortest_draft,
                least_probability,
            )
        });
        if raw.is_null() {
            return Err(Error::Engine(format!("the MTP heads cannot start: {}", log.reason())));
        }
        Ok(Self { raw, longest_draft: longest_draft.count(), has_pending_draft: false })
    }

    /// Runs a batch through the heads, so that their cache keeps up with the target's.
    ///
    /// # Safety
    /// `batch` is the one that the target has just decoded, and its arrays are unchanged.
    pub unsafe fn follow(&mut self, batch: &sys::llama_batch) -> Result<()> {
        // SAFETY: the caller guarantees that the batch is valid.
        checked("follow the model", || unsafe {
            sys::llama_rs_mtp_speculative_process(self.raw, batch)
        })
    }

    /// Guesses the tokens after `last_token`, which will stand at `position`.
    pub fn draft(&mut self, last_token: u32, position: Tokens) -> Result<Vec<u32>> {
        let mut draft = vec![0u32; self.longest_draft];
        let mut drafted = 0;
        // SAFETY: llama.cpp writes at most `draft.len()` tokens. The list of earlier tokens may be
        // null and empty, because the MTP drafter does not read it.
        checked("draft", || unsafe {
            sys::llama_rs_mtp_speculative_draft(
                self.raw,
                position.0 as i32,
                last_token as i32,
                std::ptr::null(),
                0,
                draft.as_mut_ptr().cast(),
                draft.len(),
                &mut drafted,
            )
        })?;
        draft.truncate(drafted);
        self.has_pending_draft = drafted > 0;
        Ok(draft)
    }

    /// Reports how many tokens of the last draft the target kept.
    pub fn accept(&mut self, count: usize) -> Result<()> {
        if !self.has_pending_draft {
            return Ok(());
        }
        self.has_pending_draft = false;
        // SAFETY: the drafter is alive, and llama.cpp checks the count.
        checked("go on", || unsafe { sys::llama_rs_mtp_speculative_accept(self.raw, count as u16) })
    }
}

impl Drop for MtpDrafter {
    fn drop(&mut self) {
        // SAFETY: nothing else holds the pointer, and both contexts are still alive.
        unsafe { sys::llama_rs_mtp_speculative_free(self.raw) }
    }
}

/// Runs `call`, and turns a failure into the error "the MTP heads cannot `action`".
fn checked(action: &str, call: impl FnOnce() -> sys::llama_rs_status) -> Result<()> {
    let (status, log) = log::capture(call);
    if status != sys::LLAMA_RS_STATUS_OK {
        return Err(Error::Engine(format!("the MTP heads cannot {action}: {}", log.reason())));
    }
    Ok(())
}
