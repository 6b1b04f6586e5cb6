//! Scores a piece of text against a baseline's predictions, by llama-perplexity's method.

use std::fs::File;
use std::io::{Read, Write};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Rig;
use crate::error::{IoContext, Result};
use crate::record::Quality;

/// Only its second half is scored, so that each prediction has context.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Chunk {
    pub tokens: Vec<u32>,
    /// The file of the baseline's logarithms of probabilities, a row for each scored token.
    pub reference: PathBuf,
    /// Whether to write that file rather than read it.
    pub is_baseline: bool,
}

fn likeliest(values: &[f32]) -> Option<usize> {
    let largest = values.iter().copied().fold(f32::MIN, f32::max);
    values.iter().position(|&value| value == largest)
}

fn log_probabilities(logits: &[f32], logs: &mut Vec<f32>) {
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let sum: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
    logs.clear();
    logs.extend(logits.iter().map(|logit| logit - largest - sum.ln() as f32));
}

fn score(ours: &[f32], baseline: &[f32], next: u32) -> Quality {
    let terms = baseline.iter().zip(ours).map(|(p, q)| f64::from(p.exp()) * f64::from(p - q));
    Quality {
        tokens: 1,
        surprise: -f64::from(ours[next as usize]),
        divergence: terms.sum(),
        agreements: (likeliest(ours) == likeliest(baseline)).into(),
    }
}

impl Rig {
    pub(crate) fn score(&mut self, chunk: Chunk) -> Result<Quality> {
        let Chunk { tokens, reference: path, is_baseline } = chunk;
        let (mut fed, first) = (tokens.clone(), tokens.len() / 2);
        if let Some(start) = self.engine.capabilities().first_token {
            fed[0] = start;
        }
        let file = if is_baseline { File::create(&path) } else { File::open(&path) };
        let mut file = file.cannot("use", &path)?;
        let (mut ours, mut theirs, mut total) = (Vec::new(), Vec::new(), Quality::default());
        let mut following = tokens[first + 1..].iter();

        self.engine.clear()?;
        self.engine.score(&fed, first, &mut |logits| {
            let Some(&next) = following.next() else { return Ok(()) };
            super::check_finite(logits)?;
            log_probabilities(logits, &mut ours);
            if is_baseline {
                theirs.clone_from(&ours);
                file.write_all(bytemuck::cast_slice(&ours)).cannot("write", &path)?;
            } else {
                theirs.resize(ours.len(), 0.0);
                file.read_exact(bytemuck::cast_slice_mut(&mut theirs)).cannot("read", &path)?;
            }
            total += score(&ours, &theirs, next);
            Ok(())
        })?;
        Ok(total)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_small_distributions_give_the_hand_calculation() {
        let logs = |weights: [f32; 2]| {
            let mut logs = Vec::new();
            log_probabilities(&weights.map(|weight| weight.ln() + 30.0), &mut logs);
            logs
        };
        let found = score(&logs([1.0, 3.0]), &logs([4.0, 1.0]), 0);
        let expected = 0.8 * (0.8f64 / 0.25).ln() + 0.2 * (0.2f64 / 0.75).ln();
        assert!((found.kl_divergence() - expected).abs() < 1e-5);
        assert!((found.perplexity() - 4.0).abs() < 1e-4 && found.agreements == 0);
    }
}
