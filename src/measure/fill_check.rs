//! Finds out whether a fast fill changes this rig's rates, on a device where that is not known.
//!
//! What a cache holds could matter: it decides which experts a token takes, and how much power a GPU
//! draws. So a computed cache and a fast-filled one are put into the same rig in turns, and timed.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::rig::Rig;
use crate::error::Result;
use crate::files::{self, Existing};
use crate::record::{FillCheck, Phase};
use crate::stats::{self, Risk};
use crate::units::Tokens;

/// Both ratios must be known to lie within this share of 1.
const MARGIN: f64 = 0.02;
/// Below this context size, computing every depth is about as quick as the check.
const LEAST_CAPACITY: Tokens = Tokens(4096);
/// The check runs at an eighth of the context size, within these limits.
const LEAST_DEPTH: Tokens = Tokens(1024);
const MOST_DEPTH: Tokens = Tokens(4096);
/// The timed prompt is as long as the depth divided by this. That makes at least 32 tokens, below
/// which llama.cpp would not send a batch to a GPU if the weights are in main memory.
const DEPTH_PER_PROMPT_TOKEN: u32 = 32;
const DECODE_TOKENS: Tokens = Tokens(2);
/// So many pairs are timed whatever the budget.
const LEAST_PAIRS: usize = 24;
/// A device that is still undecided after so many pairs is not checked again.
const MOST_PAIRS: usize = 2000;
/// The check may always take this long, since its result is kept for later runs.
const LEAST_BUDGET: Duration = Duration::from_secs(2);

/// Says whether the median of the ratios is within the margin, or `None` if they cannot tell yet.
///
/// A stall makes single ratios stray far. So this only counts the ratios on either side of each limit.
pub(crate) fn is_within_margin(ratios: &[f64]) -> Option<bool> {
    let not_too_high =
        stats::is_usually_true(ratios.iter().map(|&ratio| ratio < 1.0 + MARGIN), Risk::USUAL);
    let not_too_low =
        stats::is_usually_true(ratios.iter().map(|&ratio| ratio > 1.0 - MARGIN), Risk::USUAL);
    match (not_too_high, not_too_low) {
        (Some(true), Some(true)) => Some(true),
        (Some(false), _) | (_, Some(false)) => Some(false),
        _ => None,
    }
}

/// The pairs that have been timed so far. They are kept in a file, so that a later run needs no
/// check, or goes on with one that the noise has left undecided.
#[derive(Default, Serialize, Deserialize)]
struct Pairs {
    depth: Tokens,
    /// For prefill and for decode, each pair's rate after a fast fill over that after computing.
    ratios: [Vec<f64>; 2],
}

impl Pairs {
    /// Whether both phases have passed, or `None` if that is still open.
    fn verdict(&self) -> Option<bool> {
        match self.ratios.each_ref().map(|ratios| is_within_margin(ratios)) {
            [Some(true), Some(true)] => Some(true),
            [Some(false), _] | [_, Some(false)] => Some(false),
            _ if self.ratios.iter().any(|ratios| ratios.len() >= MOST_PAIRS) => Some(false),
            _ => None,
        }
    }

    /// Times pairs until there is a verdict, or `is_out_of_time`. `time_pair` takes a phase's index.
    fn extend(
        &mut self,
        mut time_pair: impl FnMut(usize) -> Result<f64>,
        mut is_out_of_time: impl FnMut() -> bool,
    ) -> Result<()> {
        for round in 0.. {
            if self.verdict().is_some() || (round >= LEAST_PAIRS && is_out_of_time()) {
                break;
            }
            for (phase, ratios) in self.ratios.iter_mut().enumerate() {
                if is_within_margin(ratios).is_none() {
                    ratios.push(time_pair(phase)?);
                }
            }
        }
        Ok(())
    }

    fn result(&self) -> Option<FillCheck> {
        Some(FillCheck {
            depth: self.depth,
            prefill: stats::median(&self.ratios[0])?,
            decode: stats::median(&self.ratios[1])?,
            is_passed: self.verdict() == Some(true),
        })
    }
}

impl Rig {
    /// Returns the result of an earlier check, or else makes one if that is worth its time. The check
    /// leaves the cache empty.
    pub(super) fn check_fast_fill(&mut self) -> Result<Option<FillCheck>> {
        let capacity = self.effective().n_ctx.unwrap_or_default();
        let depth = Tokens(capacity.0 / 8).clamp(LEAST_DEPTH, MOST_DEPTH);
        let path = files::cache_folder().join("fill").join(self.engine.identity().to_string());
        let mut pairs: Pairs = files::read_json(&path).unwrap_or_default();
        // At a smaller depth, attention was a smaller part of the work, and a difference could hide.
        if pairs.depth >= depth && pairs.verdict().is_some() {
            return Ok(pairs.result());
        }
        if capacity < LEAST_CAPACITY {
            return Ok(None);
        }
        if pairs.depth != depth {
            pairs = Pairs { depth, ..Pairs::default() };
        }
        self.time_pairs(&mut pairs, capacity)?;
        // If the file cannot be written, the only cost is that the next run checks again.
        let _ = files::write_json_lazily(&path, &pairs, Existing::Replace);
        Ok(pairs.result())
    }

    fn time_pairs(&mut self, pairs: &mut Pairs, capacity: Tokens) -> Result<()> {
        let depth = pairs.depth;
        self.forget_depth()?;
        self.fill_fast(depth)?;
        let fast = self.engine.copy_cache()?;
        self.engine.clear()?;
        let computing = self.sample(Phase::Prefill, depth)?;
        let computed = self.engine.copy_cache()?;
        // The check must not take longer than computing the deepest row would, which is at least this.
        let budget = (computing * (capacity.0 / depth.0)).max(LEAST_BUDGET);

        let work = [
            (Phase::Prefill, Tokens(depth.0 / DEPTH_PER_PROMPT_TOKEN)),
            (Phase::Decode, DECODE_TOKENS),
        ];
        let start = Instant::now();
        let time_pair = |phase: usize| {
            let (phase, tokens) = work[phase];
            let source = self.source.clone();
            let mut seconds = [0.0; 2];
            let first = usize::from(rand::random::<bool>());
            for side in [first, 1 - first] {
                self.engine.restore_cache([&fast, &computed][side])?;
                // Both sides get the same tokens, which choose the experts.
                self.source = source.clone();
                // The first step after a change of shape has to build a new graph.
                if phase == Phase::Decode {
                    self.sample(phase, Tokens(1))?;
                }
                seconds[side] = self.sample(phase, tokens)?.as_secs_f64();
            }
            Ok(seconds[1] / seconds[0])
        };
        pairs.extend(time_pair, || start.elapsed() > budget)?;
        self.engine.clear()
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand_distr::{Distribution, Normal};

    use super::*;

    /// Checks 100 simulated devices whose ratios have 3% of noise. Returns how many pass. Each check
    /// is spread over several runs, which all end as early as they may.
    fn passes(true_ratios: [f64; 2]) -> usize {
        let mut rng = rand::rngs::SmallRng::seed_from_u64(1);
        let noise = Normal::new(0.0, 0.03f64).unwrap();
        let mut passed = 0;
        for _ in 0..100 {
            let mut pairs = Pairs::default();
            while pairs.verdict().is_none() {
                let time_pair =
                    |phase: usize| Ok(true_ratios[phase] * noise.sample(&mut rng).exp());
                pairs.extend(time_pair, || true).unwrap();
            }
            passed += usize::from(pairs.result().unwrap().is_passed);
        }
        passed
    }

    #[test]
    fn equal_rates_pass_and_a_difference_of_5_percent_never_does() {
        assert!(passes([1.0, 1.0]) >= 95);
        for ratios in [[1.05, 1.0], [1.0, 1.05], [0.95, 1.0], [1.0, 0.95]] {
            assert_eq!(passes(ratios), 0, "{ratios:?}");
        }
    }
}
