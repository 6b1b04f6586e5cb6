//! Takes a model's logits for a fixed input, and measures how far two builds' are apart.

use serde::{Deserialize, Serialize};
use serde_with::base64::Base64;
use serde_with::serde_as;

use super::input::TokenSource;
use super::rig::Rig;
use crate::error::Result;
use crate::record::{Input, LogitCheck};
use crate::stats;
use crate::units::Tokens;

/// The prompt is long enough for the kernels that llama.cpp keeps for large batches.
const PROMPT_TOKENS: usize = 72;
/// The logits of this many tokens are kept from the end of the prompt, and as many from decode.
const KEPT_TOKENS: usize = 7;

/// Two sound builds differ by up to twice the baseline's own rounding. docs/performance.md has the figures.
const ROUNDING_FACTOR: f64 = 3.0;
const LEAST_LIMIT: f64 = 0.01;
/// Below this, the baseline's two kinds of kernel round alike, and so say nothing about another build's.
const NO_ROUNDING: f64 = 1e-4;
/// The limit in that case, and on GPUs, whose back ends differ in which numbers they quantize.
const LOOSE_LIMIT: f64 = 0.15;

/// Prefill and decode run on different kernels, so each has logits of its own.
#[derive(Serialize, Deserialize)]
pub struct LogitSample {
    prefill: Vec<TokenLogits>,
    decode: Vec<TokenLogits>,
    /// The logits of the same tokens as `decode`, but computed in one batch.
    batched: Vec<TokenLogits>,
    is_cpu_only: bool,
}

/// The bytes of one token's logits. As JSON numbers they would be far slower to send.
#[serde_as]
#[derive(Serialize, Deserialize)]
struct TokenLogits(#[serde_as(as = "Base64")] Vec<u8>);

impl TokenLogits {
    fn new(logits: &[f32]) -> Self {
        Self(bytemuck::cast_slice(logits).to_vec())
    }

    fn values(&self) -> Vec<f64> {
        let numbers = self.0.chunks_exact(size_of::<f32>());
        numbers.map(|bytes| bytemuck::pod_read_unaligned::<f32>(bytes).into()).collect()
    }

    /// Adding one number to all logits changes no probability, so standard deviations are compared.
    fn difference_from(&self, baseline: &Self) -> f64 {
        let baseline = baseline.values();
        let differences = Vec::from_iter(self.values().iter().zip(&baseline).map(|(a, b)| a - b));
        match (stats::deviation(&differences), stats::deviation(&baseline)) {
            (Some(0.0), _) => 0.0,
            (Some(error), Some(spread)) if (error / spread).is_finite() => error / spread,
            // Logits that are not finite have nothing in common with the baseline's.
            _ => 1.0,
        }
    }
}

impl LogitSample {
    /// The context size that `Rig::sample_logits` needs.
    pub const CAPACITY: Tokens = Tokens((PROMPT_TOKENS + KEPT_TOKENS) as u32);

    /// In a mixture of experts, rounding can send a single token to other experts. The median over
    /// the tokens leaves that out.
    pub fn compare_with(&self, baseline: &Self) -> LogitCheck {
        let median = |ours: &[TokenLogits], theirs: &[TokenLogits]| {
            let differences = ours.iter().zip(theirs).map(|(a, b)| a.difference_from(b));
            stats::median(&Vec::from_iter(differences)).expect("both have logits")
        };
        // Batches and single tokens run on kernels that round differently. So the baseline's
        // difference from itself shows how far rounding alone moves this model's logits.
        let rounding = median(&baseline.decode, &baseline.batched);
        let mut limit = (ROUNDING_FACTOR * rounding).max(LEAST_LIMIT);
        if rounding < NO_ROUNDING || !self.is_cpu_only || !baseline.is_cpu_only {
            limit = limit.max(LOOSE_LIMIT);
        }
        LogitCheck::Differences {
            prefill: median(&self.prefill, &baseline.prefill),
            decode: median(&self.decode, &baseline.decode),
            limit,
        }
    }
}

impl Rig {
    /// The rig must have one sequence and an empty cache.
    pub(crate) fn sample_logits(&mut self) -> Result<LogitSample> {
        // A model without a tokenizer gets random tokens, which are the same every time.
        let mut source = TokenSource::new(self.engine.as_ref(), Input::Text)
            .or_else(|_| TokenSource::new(self.engine.as_ref(), Input::Random))?;
        let mut tokens = Vec::new();
        source.draw(&mut tokens, Tokens::ZERO, LogitSample::CAPACITY, 1);
        let (prompt, rest) = tokens.split_at(PROMPT_TOKENS);

        let mut prefill = Vec::new();
        self.engine.score(&tokens, PROMPT_TOKENS - KEPT_TOKENS, &mut |logits| {
            prefill.push(TokenLogits::new(logits));
            Ok(())
        })?;
        let batched = prefill.split_off(KEPT_TOKENS);

        self.engine.clear()?;
        self.engine.feed(prompt)?;
        let mut decode = Vec::new();
        for &token in rest {
            self.engine.feed(&[token])?;
            decode.push(TokenLogits::new(self.engine.logits()?));
        }
        Ok(LogitSample { prefill, decode, batched, is_cpu_only: self.effective().is_cpu_only() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_difference_is_relative_to_the_spread_and_ignores_an_offset() {
        let baseline = TokenLogits::new(&[-2.0, 0.0, 2.0]);
        let difference = |logits: [f32; 3]| TokenLogits::new(&logits).difference_from(&baseline);
        assert_eq!(difference([3.0, 5.0, 7.0]), 0.0);
        assert_eq!(difference([-2.5, 0.0, 2.5]), 0.25);
        assert_eq!(difference([f32::NAN, 0.0, 2.0]), 1.0);
    }
}
