//! Measures how well a model predicts a text, and how far its predictions are from a baseline
//! model's. The method is that of llama-perplexity with `--kl-divergence`.

use std::fs::File;
use std::io::{Read, Write};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::checks::check_finite;
use super::rig::Rig;
use crate::error::{IoContext, Result};
use crate::record::Quality;

/// A piece of the text that fills one context. Only the second half of its tokens is scored, so that
/// every prediction has enough text before it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Chunk {
    pub tokens: Vec<u32>,
    /// The file that holds the baseline's log-probabilities. For each scored token, it has one f32
    /// for every token of the vocabulary.
    pub reference: PathBuf,
    /// Whether this rig runs the baseline. The baseline writes the file, and other rigs read it.
    pub is_baseline: bool,
}

/// Returns the index of the largest value, or of the first such value if there is a tie.
fn argmax(values: &[f32]) -> Option<usize> {
    let largest = values.iter().copied().fold(f32::MIN, f32::max);
    values.iter().position(|&value| value == largest)
}

/// Replaces the contents of `log_probabilities` with the log-softmax of `logits`.
fn log_softmax(logits: &[f32], log_probabilities: &mut Vec<f32>) {
    // Subtracting the largest logit keeps `exp` from overflowing.
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let sum: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
    let log_sum = sum.ln() as f32;
    log_probabilities.clear();
    log_probabilities.extend(logits.iter().map(|logit| logit - largest - log_sum));
}

/// Scores one prediction. `ours` and `baseline` are log-probabilities over the vocabulary, and
/// `next_token` is the token that really follows in the text.
fn score_prediction(ours: &[f32], baseline: &[f32], next_token: u32) -> Quality {
    // The KL divergence is the sum of p (log p - log q), where p is the baseline's probability.
    let mut kl_divergence = 0.0;
    for (log_p, log_q) in baseline.iter().zip(ours) {
        kl_divergence += f64::from(log_p.exp()) * f64::from(log_p - log_q);
    }
    let negative_log_likelihood = -f64::from(ours[next_token as usize]);
    let has_same_top_token = argmax(ours) == argmax(baseline);
    Quality {
        tokens: 1,
        surprise: negative_log_likelihood,
        divergence: kl_divergence,
        agreements: has_same_top_token.into(),
    }
}

impl Rig {
    /// Feeds the chunk to an empty cache, and returns the sum of its predictions' scores.
    pub(crate) fn score(&mut self, chunk: Chunk) -> Result<Quality> {
        let Chunk { tokens, reference: path, is_baseline } = chunk;
        // As in llama-perplexity, the BOS token replaces the chunk's first token.
        let mut fed = tokens.clone();
        if let Some(first_token) = self.engine.capabilities().first_token {
            fed[0] = first_token;
        }
        let file = if is_baseline { File::create(&path) } else { File::open(&path) };
        let mut file = file.cannot("use", &path)?;

        let first_scored = tokens.len() / 2;
        let mut next_tokens = tokens[first_scored + 1..].iter();
        let mut ours = Vec::new();
        let mut baseline = Vec::new();
        let mut total = Quality::default();
        self.engine.clear()?;
        self.engine.score(&fed, first_scored, &mut |logits| {
            // The chunk's last token is followed by nothing to compare its prediction with.
            let Some(&next_token) = next_tokens.next() else { return Ok(()) };
            check_finite(logits)?;
            log_softmax(logits, &mut ours);
            if is_baseline {
                baseline.clone_from(&ours);
                file.write_all(bytemuck::cast_slice(&ours)).cannot("write", &path)?;
            } else {
                baseline.resize(ours.len(), 0.0);
                file.read_exact(bytemuck::cast_slice_mut(&mut baseline)).cannot("read", &path)?;
            }
            total += score_prediction(&ours, &baseline, next_token);
            Ok(())
        })?;
        Ok(total)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the log-probabilities of two tokens with these odds.
    fn with_odds(odds: [f32; 2]) -> Vec<f32> {
        // Adding a constant to all logits must change nothing.
        let logits = odds.map(|weight| weight.ln() + 30.0);
        let mut log_probabilities = Vec::new();
        log_softmax(&logits, &mut log_probabilities);
        log_probabilities
    }

    #[test]
    fn two_small_distributions_give_the_hand_calculation() {
        let found = score_prediction(&with_odds([1.0, 3.0]), &with_odds([4.0, 1.0]), 0);
        let expected = 0.8 * (0.8f64 / 0.25).ln() + 0.2 * (0.2f64 / 0.75).ln();
        assert!((found.kl_divergence() - expected).abs() < 1e-5);
        assert!((found.perplexity() - 4.0).abs() < 1e-4);
        assert_eq!(found.agreements, 0);
    }
}
