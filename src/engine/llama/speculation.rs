//! Takes back the tokens of a draft that were not accepted.

use super::running::{Llama, Mark};
use crate::engine::Speculative;
use crate::error::Result;
use crate::native::context::Entry;
use crate::units::Tokens;

#[derive(Default)]
pub(super) struct Checkpoint {
    position: Tokens,
    /// For a recurrent state that cannot be cut: its copy, and the tokens to feed again from there.
    replay: Option<(Mark, Vec<u32>)>,
}

impl Checkpoint {
    pub fn note(&mut self, tokens: &[u32]) {
        self.replay.iter_mut().for_each(|(_, fed)| fed.extend(tokens));
    }
}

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
        let must_replay =
            self.context.model().traits().recurrent && !self.context.keeps_recent_states();
        let replay = if must_replay { Some((self.take_mark()?, Vec::new())) } else { None };
        self.checkpoint = Checkpoint { position: self.position, replay };
        Ok(())
    }

    fn feed_draft(&mut self, tokens: &[u32]) -> Result<()> {
        let fed = self.context.decode(&mut entries(tokens, self.position, true))? as u32;
        self.position += Tokens(fed);
        self.outputs = Vec::from_iter(0..fed);
        self.checkpoint.note(tokens);
        Ok(())
    }

    fn cut(&mut self, length: Tokens) -> Result<()> {
        let Checkpoint { position, replay } = std::mem::take(&mut self.checkpoint);
        let kept = length - position;
        // The first of them was no guess.
        self.context.accept((kept - Tokens(1)).count())?;
        match replay {
            _ if length >= self.position => return Ok(()),
            None => self.context.truncate(0, length)?,
            Some((mark, fed)) => {
                self.go_back(&mark)?;
                self.context.decode_again(&mut entries(&fed[..kept.count()], position, false))?;
            }
        }
        self.position = length;
        Ok(())
    }

    fn draft_by_heads(&mut self, last: u32) -> Result<Vec<u32>> {
        self.context.draft(last, self.position)
    }
}
