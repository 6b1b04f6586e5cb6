//! Chooses tokens from logits with llama.cpp's samplers, on either engine.

use std::time::Instant;

use llama_cpp_2::sampling::LlamaSampler;
use llama_cpp_2::token::LlamaToken;
use llama_cpp_2::token::data::LlamaTokenData;
use llama_cpp_2::token::data_array::LlamaTokenDataArray;

use crate::engine::Vocabulary;
use crate::error::{Error, Result};
use crate::native::vocabulary::Grammar;
use crate::record::Samplers;
use crate::units::Nanos;

pub struct Picker {
    chain: LlamaSampler,
    candidates: LlamaTokenDataArray,
    suppressed: Vec<u32>,
    pub grammar: Option<Grammar>,
}

impl Picker {
    pub fn new(vocabulary: &Vocabulary, samplers: &Samplers, seed: u32) -> Self {
        let chain = if samplers.is_greedy() {
            LlamaSampler::greedy()
        } else {
            LlamaSampler::chain_simple([
                LlamaSampler::top_k(samplers.top_k.min(vocabulary.size()) as i32),
                LlamaSampler::top_p(samplers.top_p, 1),
                LlamaSampler::min_p(samplers.min_p, 1),
                LlamaSampler::temp(samplers.temperature),
                // llama.cpp takes the largest seed as a wish for a random one.
                LlamaSampler::dist(seed % u32::MAX),
            ])
        };
        let candidates = LlamaTokenDataArray::new(Vec::new(), false);
        Self { chain, candidates, suppressed: vocabulary.suppressed(), grammar: None }
    }

    fn offer(&mut self, logits: &[f32]) {
        let LlamaTokenDataArray { data, selected, sorted } = &mut self.candidates;
        (*selected, *sorted) = (None, false);
        data.clear();
        data.extend(
            logits
                .iter()
                .enumerate()
                .map(|(token, &logit)| LlamaTokenData::new(LlamaToken(token as i32), logit, 0.0)),
        );
        for &token in &self.suppressed {
            data.get_mut(token as usize).into_iter().for_each(|it| it.set_logit(f32::NEG_INFINITY));
        }
    }

    fn choose(&mut self) -> Result<u32> {
        self.chain.apply(&mut self.candidates);
        let token = self.candidates.selected_token().map(|token| token.0 as u32);
        token.ok_or_else(|| Error::Engine("the samplers chose no token".into()))
    }

    /// Without the grammar.
    pub fn pick_freely(&mut self, logits: &[f32]) -> Result<u32> {
        crate::measure::check_finite(logits)?;
        self.offer(logits);
        self.choose()
    }

    /// Also gives the time that the grammar took. As in llama.cpp's tools, the whole vocabulary
    /// goes through it only when the free choice is not allowed.
    pub fn pick(&mut self, logits: &[f32]) -> Result<(u32, Nanos)> {
        let mut token = self.pick_freely(logits)?;
        let Some(mut grammar) = self.grammar.take() else { return Ok((token, Nanos::ZERO)) };
        let clock = Instant::now();
        if !grammar.allows(token) {
            self.offer(logits);
            grammar.restrict(&mut self.candidates);
            self.candidates.data.retain(|candidate| candidate.logit().is_finite());
            if self.candidates.data.is_empty() {
                return Err(Error::Engine("the schema allows no token of this model here".into()));
            }
            token = self.choose()?;
        }
        grammar.accept(token)?;
        self.grammar = Some(grammar);
        Ok((token, clock.elapsed().into()))
    }
}
