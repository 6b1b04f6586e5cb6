//! Speculative decoding on llama.cpp: feeds a draft, and removes the tokens that were rejected.

use super::rollback::{Checkpoint, Replay};
use super::running::Llama;
use crate::engine::traits::Speculative;
use crate::error::Result;
use crate::native::context::Entry;
use crate::units::Tokens;

/// Turns `tokens` into batch entries for sequence 0, at the positions from `start` on.
fn entries(tokens: &[u32], start: Tokens, wants_logits: bool) -> impl Iterator<Item = Entry> {
    tokens.iter().zip(start.0..).map(move |(&token, position)| Entry {
        token,
        sequence: 0,
        position: Tokens(position),
        wants_logits,
    })
}

impl Speculative for Llama {
    fn checkpoint(&mut self) -> Result<()> {
        // For some recurrent models llama.cpp keeps the state after each recent token, and can then
        // remove tokens by itself. For the others, we need a copy of the state.
        let is_recurrent = self.context.model().traits().recurrent;
        let mut replay = None;
        if is_recurrent && !self.context.keeps_recent_states() {
            replay = Some(Replay { mark: self.save_mark()?, fed: Vec::new() });
        }
        self.checkpoint = Checkpoint { position: self.position, replay };
        Ok(())
    }

    fn feed_draft(&mut self, tokens: &[u32]) -> Result<()> {
        let fed = self.context.decode(&mut entries(tokens, self.position, true))? as u32;
        self.position += Tokens(fed);
        self.logit_rows = (0..fed).collect();
        self.checkpoint.remember(tokens);
        Ok(())
    }

    fn truncate(&mut self, length: Tokens) -> Result<()> {
        let checkpoint = std::mem::take(&mut self.checkpoint);
        let kept = length - checkpoint.position;
        // The multi-token prediction (MTP) heads must hear how much of their draft was accepted.
        // The first token after the checkpoint was sampled and not drafted, so it does not count.
        self.context.accept((kept - Tokens(1)).count())?;
        if length >= self.position {
            return Ok(());
        }
        match checkpoint.replay {
            None => self.context.truncate(0, length)?,
            Some(replay) => {
                self.restore_mark(&replay.mark)?;
                let kept_tokens = &replay.fed[..kept.count()];
                self.context.decode_again(&mut entries(kept_tokens, checkpoint.position, false))?;
            }
        }
        self.position = length;
        Ok(())
    }

    fn draft_with_mtp(&mut self, last: u32) -> Result<Vec<u32>> {
        self.context.draft(last, self.position)
    }
}
