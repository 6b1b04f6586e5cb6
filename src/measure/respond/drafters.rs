//! Three ways to guess the next tokens, for the model to verify.

use std::collections::HashMap;

use super::picker::Picker;
use crate::engine::{Speculative, Vocabulary};
use crate::error::Result;
use crate::record::Samplers;
use crate::units::Tokens;

pub trait Drafter {
    /// Forgets the last request.
    fn clear(&mut self) -> Result<()> {
        Ok(())
    }

    /// Takes in more of the prompt, as the model does.
    fn prefill(&mut self, _tokens: &[u32]) -> Result<()> {
        Ok(())
    }

    /// Up to `most` tokens to follow `history`, whose last token the model has not been fed.
    fn draft(
        &mut self,
        model: &mut dyn Speculative,
        history: &[u32],
        most: usize,
    ) -> Result<Vec<u32>>;
}

/// The last tokens that must have occurred before. Fewer make prose pay for drafts that fail.
const MATCH: usize = 4;

/// Continues the latest earlier occurrence of the last tokens: the further, the longer it matches.
#[derive(Default)]
pub struct Lookup {
    /// Where the token after each run stands.
    followers: HashMap<[u32; MATCH], usize>,
    indexed: usize,
}

impl Lookup {
    fn continuation(&mut self, history: &[u32], most: usize) -> Option<Vec<u32>> {
        for next in self.indexed.max(MATCH)..history.len() {
            self.followers.insert(*history[..next].last_chunk()?, next);
        }
        self.indexed = history.len();
        let next = *self.followers.get(history.last_chunk()?)?;
        let pairs = history[..next].iter().rev().zip(history.iter().rev());
        let matched = pairs.take(most + MATCH).take_while(|(then, now)| then == now).count();
        let length = (matched / MATCH * MATCH - 1).min(most);
        // A match that runs into the present is a loop.
        Some(history[next..].iter().copied().cycle().take(length).collect())
    }
}

impl Drafter for Lookup {
    fn clear(&mut self) -> Result<()> {
        *self = Self::default();
        Ok(())
    }

    fn draft(&mut self, _: &mut dyn Speculative, history: &[u32], most: usize) -> Result<Vec<u32>> {
        Ok(self.continuation(history, most).unwrap_or_default())
    }
}

/// A smaller model's greedy tokens.
pub struct DraftModel {
    engine: Box<dyn Speculative>,
    picker: Picker,
    /// Embedding tables are padded differently, so only tokens below this are known to both.
    shared_tokens: u32,
    /// What its cache holds, of which the first `settled` are known to be the history's.
    fed: Vec<u32>,
    settled: usize,
}

impl DraftModel {
    pub fn new(engine: Box<dyn Speculative>, vocabulary: &Vocabulary) -> Self {
        Self {
            shared_tokens: engine.capabilities().vocabulary.min(vocabulary.size()),
            engine,
            picker: Picker::new(vocabulary, &Samplers::default(), 0),
            fed: Vec::new(),
            settled: 0,
        }
    }

    fn feed(&mut self, tokens: &[u32]) -> Result<()> {
        let known = tokens.iter().map(|&token| token.min(self.shared_tokens - 1));
        self.engine.feed(&Vec::from_iter(known))?;
        self.fed.extend(tokens);
        self.engine.synchronize()
    }
}

impl Drafter for DraftModel {
    fn clear(&mut self) -> Result<()> {
        (self.fed, self.settled) = (Vec::new(), 0);
        self.engine.clear()
    }

    fn prefill(&mut self, tokens: &[u32]) -> Result<()> {
        self.settled += tokens.len();
        self.feed(tokens)
    }

    fn draft(&mut self, _: &mut dyn Speculative, history: &[u32], most: usize) -> Result<Vec<u32>> {
        let guessed =
            self.fed[self.settled..].iter().zip(&history[self.settled..history.len() - 1]);
        let kept = self.settled + guessed.take_while(|(guess, truth)| guess == truth).count();
        self.engine.cut(Tokens(kept as u32))?;
        self.fed.truncate(kept);
        self.feed(&history[kept..])?;
        self.settled = history.len();
        self.engine.checkpoint()?;

        let mut draft = Vec::new();
        loop {
            let logits = &self.engine.logits()?[..self.shared_tokens as usize];
            let token = self.picker.pick_freely(logits)?;
            draft.push(token);
            if draft.len() == most {
                return Ok(draft);
            }
            self.feed(&[token])?;
        }
    }
}

/// The model's own MTP heads.
pub struct OwnHeads;

impl Drafter for OwnHeads {
    fn draft(
        &mut self,
        model: &mut dyn Speculative,
        history: &[u32],
        most: usize,
    ) -> Result<Vec<u32>> {
        let mut draft = model.draft_by_heads(history[history.len() - 1])?;
        draft.truncate(most);
        Ok(draft)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_longer_match_earns_a_longer_draft() {
        let text = Vec::from_iter(0..30);
        let draft = |copied: usize| {
            Lookup::default().continuation(&[&text[..], &text[..copied]].concat(), 15)
        };
        assert_eq!(draft(3), None);
        assert_eq!(draft(4).unwrap(), [4, 5, 6]);
        assert_eq!(draft(9).unwrap(), Vec::from_iter(9..16));
        assert_eq!(draft(20).unwrap().len(), 15);
    }
}
