//! Samples tokens from logits. Both engines use llama.cpp's samplers, so that sampling costs the same.

use std::time::Instant;

use llama_cpp_2::sampling::LlamaSampler;
use llama_cpp_2::token::LlamaToken;
use llama_cpp_2::token::data::LlamaTokenData;
use llama_cpp_2::token::data_array::LlamaTokenDataArray;

use crate::engine::Vocabulary;
use crate::error::{Error, Result};
use crate::measure::checks::check_finite;
use crate::native::grammar::Grammar;
use crate::record::Samplers;
use crate::units::Nanos;

/// The top-p and min-p samplers leave at least this many candidates.
const MIN_KEEP: usize = 1;

pub struct TokenSampler {
    chain: LlamaSampler,
    /// The tokens that the chain chooses from. The array is kept so that its memory is reused.
    candidates: LlamaTokenDataArray,
    /// The tokens that the model's metadata forbids to sample.
    suppressed: Vec<u32>,
    /// The grammar of the request's JSON schema. The caller sets it only once the model has ended
    /// its reasoning, because the schema applies to the answer alone.
    pub grammar: Option<Grammar>,
}

impl TokenSampler {
    pub fn new(vocabulary: &Vocabulary, samplers: &Samplers, seed: u32) -> Self {
        let chain = if samplers.is_greedy() {
            LlamaSampler::greedy()
        } else {
            LlamaSampler::chain_simple([
                LlamaSampler::top_k(samplers.top_k.min(vocabulary.size()) as i32),
                LlamaSampler::top_p(samplers.top_p, MIN_KEEP),
                LlamaSampler::min_p(samplers.min_p, MIN_KEEP),
                LlamaSampler::temp(samplers.temperature),
                // To llama.cpp, a seed of `u32::MAX` means a random seed. The `%` turns it into 0.
                LlamaSampler::dist(seed % u32::MAX),
            ])
        };
        let candidates = LlamaTokenDataArray::new(Vec::new(), false);
        Self { chain, candidates, suppressed: vocabulary.suppressed(), grammar: None }
    }

    /// Makes every token of the vocabulary a candidate again, with these logits.
    fn reset_candidates(&mut self, logits: &[f32]) {
        self.candidates.selected = None;
        self.candidates.sorted = false;
        let data = &mut self.candidates.data;
        data.clear();
        // The last argument is the token's probability, which the samplers compute later.
        data.extend(
            logits
                .iter()
                .enumerate()
                .map(|(token, &logit)| LlamaTokenData::new(LlamaToken(token as i32), logit, 0.0)),
        );
        for &token in &self.suppressed {
            if let Some(candidate) = data.get_mut(token as usize) {
                candidate.set_logit(f32::NEG_INFINITY);
            }
        }
    }

    fn choose_candidate(&mut self) -> Result<u32> {
        self.chain.apply(&mut self.candidates);
        match self.candidates.selected_token() {
            Some(LlamaToken(token)) => Ok(token as u32),
            None => Err(Error::Engine("the samplers chose no token".into())),
        }
    }

    pub fn sample_without_grammar(&mut self, logits: &[f32]) -> Result<u32> {
        check_finite(logits)?;
        self.reset_candidates(logits);
        self.choose_candidate()
    }

    /// Returns a token that the grammar allows, and the time that the grammar added.
    ///
    /// Checking the whole vocabulary against a grammar is slow. So, as in llama.cpp's tools, a token
    /// is first sampled without the grammar, and all are checked only if the grammar rejects that one.
    pub fn sample(&mut self, logits: &[f32]) -> Result<(u32, Nanos)> {
        let mut token = self.sample_without_grammar(logits)?;
        // The grammar is moved out and back, because the methods below borrow all of `self`.
        let Some(mut grammar) = self.grammar.take() else { return Ok((token, Nanos::ZERO)) };
        let clock = Instant::now();
        if !grammar.allows(token) {
            self.reset_candidates(logits);
            // This gives every token that the grammar forbids a logit of minus infinity.
            grammar.restrict(&mut self.candidates.data);
            self.candidates.data.retain(|candidate| candidate.logit().is_finite());
            if self.candidates.data.is_empty() {
                return Err(Error::Engine("the schema allows no token of this model here".into()));
            }
            token = self.choose_candidate()?;
        }
        grammar.accept(token)?;
        self.grammar = Some(grammar);
        Ok((token, clock.elapsed().into()))
    }
}
