//! The three ways in which speculative decoding guesses the next tokens for the model to verify.

use std::collections::HashMap;

use super::token_sampler::TokenSampler;
use crate::engine::{Speculative, Vocabulary};
use crate::error::Result;
use crate::record::Samplers;
use crate::units::Tokens;

pub trait Drafter {
    /// Forgets the last run of the request.
    fn clear(&mut self) -> Result<()> {
        Ok(())
    }

    /// Receives each part of the prompt, just after the main model has been fed that part.
    fn prefill(&mut self, _tokens: &[u32]) -> Result<()> {
        Ok(())
    }

    /// Guesses up to `max_length` tokens that follow `history`, which is the prompt and the reply so
    /// far. `main_model` has been fed all of `history` but its last token.
    fn draft(
        &mut self,
        main_model: &mut dyn Speculative,
        history: &[u32],
        max_length: usize,
    ) -> Result<Vec<u32>>;
}

/// An n-gram draft is made only if the last this many tokens have occurred before. With fewer, prose
/// would lose time on many drafts that are rejected.
const NGRAM_LENGTH: usize = 4;

/// Drafts for `--speculate ngram`. It finds the latest earlier occurrence of the last few tokens, and
/// guesses that the text goes on as it did there.
#[derive(Default)]
pub struct NgramLookup {
    /// For each n-gram, the index in the history of the token after its latest occurrence.
    continuations: HashMap<[u32; NGRAM_LENGTH], usize>,
    /// The length that the history had when `continuations` was last updated.
    indexed_length: usize,
}

impl NgramLookup {
    fn guess(&mut self, history: &[u32], max_length: usize) -> Option<Vec<u32>> {
        for index in self.indexed_length.max(NGRAM_LENGTH)..history.len() {
            let ngram_before = *history[..index].last_chunk()?;
            self.continuations.insert(ngram_before, index);
        }
        self.indexed_length = history.len();

        let last_ngram = history.last_chunk()?;
        let continuation = *self.continuations.get(last_ngram)?;
        // A longer match earns a longer draft: 3 tokens for a match of 4, 7 for one of 8, and so on.
        // With the sampled token before it, such a draft makes a batch of a multiple of 4 tokens,
        // which suits llama.cpp's CPU kernels.
        let longest_useful_match = max_length + NGRAM_LENGTH;
        let matched = common_suffix(&history[..continuation], history, longest_useful_match);
        let length = (matched / NGRAM_LENGTH * NGRAM_LENGTH - 1).min(max_length);
        // If the copied text reaches the end of the history, the reply is repeating itself, and the
        // draft repeats too.
        Some(history[continuation..].iter().copied().cycle().take(length).collect())
    }
}

/// Returns how many tokens at the ends of `a` and `b` are equal, up to `limit`.
fn common_suffix(a: &[u32], b: &[u32], limit: usize) -> usize {
    a.iter().rev().zip(b.iter().rev()).take(limit).take_while(|(a, b)| a == b).count()
}

/// Returns how many tokens at the starts of `a` and `b` are equal.
fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl Drafter for NgramLookup {
    fn clear(&mut self) -> Result<()> {
        *self = Self::default();
        Ok(())
    }

    fn draft(
        &mut self,
        _main_model: &mut dyn Speculative,
        history: &[u32],
        max_length: usize,
    ) -> Result<Vec<u32>> {
        Ok(self.guess(history, max_length).unwrap_or_default())
    }
}

/// Drafts for `--speculate draft`, by greedy sampling from a smaller model.
pub struct DraftModel {
    engine: Box<dyn Speculative>,
    sampler: TokenSampler,
    /// The two models can pad their vocabularies differently. Both know the tokens below this number.
    shared_vocabulary: u32,
    /// The tokens in the draft model's cache.
    cached: Vec<u32>,
    /// This many tokens at the start of `cached` come from the history. The rest are guesses.
    confirmed: usize,
}

impl DraftModel {
    /// `vocabulary` is that of the main model.
    pub fn new(engine: Box<dyn Speculative>, vocabulary: &Vocabulary) -> Self {
        // The default samplers are greedy, and so ignore the seed.
        let sampler = TokenSampler::new(vocabulary, &Samplers::default(), 0);
        let shared_vocabulary = engine.capabilities().vocabulary.min(vocabulary.size());
        Self { engine, sampler, shared_vocabulary, cached: Vec::new(), confirmed: 0 }
    }

    fn feed(&mut self, tokens: &[u32]) -> Result<()> {
        // A token that the draft model lacks is replaced by the last one that both models have.
        let last_shared = self.shared_vocabulary - 1;
        let known: Vec<u32> = tokens.iter().map(|&token| token.min(last_shared)).collect();
        self.engine.feed(&known)?;
        self.cached.extend(tokens);
        self.engine.synchronize()
    }

    /// Makes the cache hold exactly `history`: removes the rejected guesses, and feeds what is new.
    fn catch_up(&mut self, history: &[u32]) -> Result<()> {
        let guesses = &self.cached[self.confirmed..];
        // The last token is always fed, even if it was guessed, since its logits start the draft.
        let actual = &history[self.confirmed..history.len() - 1];
        let kept = self.confirmed + common_prefix(guesses, actual);
        self.engine.truncate(Tokens(kept as u32))?;
        self.cached.truncate(kept);
        self.feed(&history[kept..])?;
        self.confirmed = history.len();
        Ok(())
    }
}

impl Drafter for DraftModel {
    fn clear(&mut self) -> Result<()> {
        self.cached = Vec::new();
        self.confirmed = 0;
        self.engine.clear()
    }

    fn prefill(&mut self, tokens: &[u32]) -> Result<()> {
        self.confirmed += tokens.len();
        self.feed(tokens)
    }

    fn draft(
        &mut self,
        _main_model: &mut dyn Speculative,
        history: &[u32],
        max_length: usize,
    ) -> Result<Vec<u32>> {
        self.catch_up(history)?;
        self.engine.checkpoint()?;

        let mut draft = Vec::new();
        loop {
            let logits = &self.engine.logits()?[..self.shared_vocabulary as usize];
            let token = self.sampler.sample_without_grammar(logits)?;
            draft.push(token);
            if draft.len() == max_length {
                return Ok(draft);
            }
            self.feed(&[token])?;
        }
    }
}

/// Drafts for `--speculate mtp`, with the main model's own multi-token prediction (MTP) heads.
pub struct MtpHeads;

impl Drafter for MtpHeads {
    fn draft(
        &mut self,
        main_model: &mut dyn Speculative,
        history: &[u32],
        max_length: usize,
    ) -> Result<Vec<u32>> {
        let mut draft = main_model.draft_with_mtp(history[history.len() - 1])?;
        draft.truncate(max_length);
        Ok(draft)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_longer_match_earns_a_longer_draft() {
        // The history is the tokens 0 to 29, followed by a repeat of the first few of them.
        let draft_after_repeating = |repeated: u32| {
            let history: Vec<u32> = (0..30).chain(0..repeated).collect();
            NgramLookup::default().guess(&history, 15)
        };
        assert_eq!(draft_after_repeating(3), None);
        assert_eq!(draft_after_repeating(4).unwrap(), [4, 5, 6]);
        assert_eq!(draft_after_repeating(9).unwrap(), Vec::from_iter(9..16));
        assert_eq!(draft_after_repeating(20).unwrap().len(), 15);
    }
}
