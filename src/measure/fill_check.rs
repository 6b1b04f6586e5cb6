//! Finds out whether a fast fill changes this rig's rates, on a device where that is not known.
//!
//! What a cache holds could matter: it decides which experts a token takes, and how much power a GPU
//! draws. So a computed cache and a fast-filled one are put into the same rig in turns, and timed.

use std::time::{Duration, Instant};

use super::rig::Rig;
use crate::error::Result;
use crate::files::{self, Existing};
use crate::record::{FillCheck, Phase};
use crate::stats::{self, Ratio, Risk, Verdict};
use crate::units::Tokens;

/// Both ratios must be known to lie within this share of 1.
const MARGIN: f64 = 0.02;
/// Below this context size, computing every depth is about as quick as the check.
const LEAST_CAPACITY: Tokens = Tokens(4096);
/// The check runs at an eighth of the context size, within these limits.
const LEAST_DEPTH: Tokens = Tokens(1024);
const MOST_DEPTH: Tokens = Tokens(4096);
/// A turn of prefill times one token for this many of the depth. That makes at least 32, below which
/// llama.cpp would not send a batch to a GPU whose weights are in main memory.
const DEPTH_PER_PROMPT_TOKEN: u32 = 32;
const DECODE_TOKENS: Tokens = Tokens(2);
/// The median of this many pairs gives one value for the interval, which leaves out stalls.
const PAIRS_PER_VALUE: usize = 3;
const LEAST_VALUES: usize = 8;
/// The check may always take this long, since its result is kept for later runs.
const LEAST_BUDGET: Duration = Duration::from_secs(2);

/// The ratios of one phase so far.
#[derive(Default)]
struct Ratios {
    logarithms: Vec<f64>,
    verdict: Option<Verdict>,
}

/// Times pairs until both phases have a verdict, one has failed, or `is_out_of_time`. For a phase's
/// index, `time_pair` gives the rate after a fast fill over that after computing.
///
/// Returns each phase's ratio, and whether they pass. That is `None` if the time ran out first.
fn judge(
    mut time_pair: impl FnMut(usize) -> Result<f64>,
    mut is_out_of_time: impl FnMut() -> bool,
) -> Result<([f64; 2], Option<bool>)> {
    let mut phases: [Ratios; 2] = Default::default();
    loop {
        let is_last = phases[0].logarithms.len().max(phases[1].logarithms.len()) >= LEAST_VALUES
            && is_out_of_time();
        for (index, phase) in phases.iter_mut().enumerate().filter(|(_, it)| it.verdict.is_none()) {
            let pairs =
                (0..PAIRS_PER_VALUE).map(|_| time_pair(index)).collect::<Result<Vec<_>>>()?;
            phase.logarithms.extend(stats::median(&pairs).map(f64::ln));
            let ratio = Ratio::of_sequential_test(&phase.logarithms, Risk::USUAL, is_last);
            phase.verdict = ratio.and_then(|ratio| match ratio.verdict(MARGIN) {
                Verdict::Same => Some(Verdict::Same),
                // Enough pairs make even a difference of 1% count as faster or slower. That fails the
                // check only if it exceeds the margin, since more pairs may still show it to be within.
                verdict if verdict != Verdict::Inconclusive && ratio.value.ln().abs() > MARGIN => {
                    Some(verdict)
                }
                _ => None,
            });
        }
        let verdicts = phases.each_ref().map(|phase| phase.verdict);
        let has_failed = verdicts.iter().flatten().any(|&verdict| verdict != Verdict::Same);
        let has_passed = verdicts == [Some(Verdict::Same); 2];
        if has_failed || has_passed || is_last {
            let ratios = phases.map(|phase| stats::mean(&phase.logarithms).unwrap_or(0.0).exp());
            return Ok((ratios, (has_failed || has_passed).then_some(has_passed)));
        }
    }
}

impl Rig {
    /// Returns the result of an earlier check, or else makes one if that is worth its time. The check
    /// leaves the cache empty.
    pub(super) fn check_fast_fill(&mut self) -> Result<Option<FillCheck>> {
        let capacity = self.effective().n_ctx.unwrap_or_default();
        let depth = Tokens(capacity.0 / 8).clamp(LEAST_DEPTH, MOST_DEPTH);
        let path = files::cache_folder().join("fill").join(self.engine.identity().to_string());
        // At a smaller depth, attention was a smaller part of the work, and a difference could hide.
        if let Ok(earlier) = files::read_json::<FillCheck>(&path)
            && earlier.depth >= depth
        {
            return Ok(Some(earlier));
        }
        if capacity < LEAST_CAPACITY {
            return Ok(None);
        }
        let work = [
            (Phase::Prefill, Tokens(depth.0 / DEPTH_PER_PROMPT_TOKEN)),
            (Phase::Decode, DECODE_TOKENS),
        ];

        self.forget_depth()?;
        self.fill_fast(depth)?;
        let fast = self.engine.copy_cache()?;
        self.engine.clear()?;
        let computing = self.sample(Phase::Prefill, depth)?;
        let computed = self.engine.copy_cache()?;
        // The check must not take longer than computing the deepest row would, which is at least this.
        let budget = (computing * (capacity.0 / depth.0)).max(LEAST_BUDGET);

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
                self.sample(phase, if phase == Phase::Decode { Tokens(1) } else { Tokens::ZERO })?;
                seconds[side] = self.sample(phase, tokens)?.as_secs_f64();
            }
            Ok(seconds[1] / seconds[0])
        };
        let ([prefill, decode], is_passed) = judge(time_pair, || start.elapsed() > budget)?;
        self.engine.clear()?;

        let check = FillCheck { depth, prefill, decode, is_passed: is_passed == Some(true) };
        if is_passed.is_some() {
            // If the file cannot be written, the only cost is that the next run checks again.
            let _ = files::write_json_lazily(&path, &check, Existing::Replace);
        }
        Ok(Some(check))
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand_distr::{Distribution, Normal};

    use super::*;

    /// Judges 100 simulated devices whose ratios have 3% of noise. Returns how many pass.
    fn passes(true_ratios: [f64; 2]) -> usize {
        let mut rng = rand::rngs::SmallRng::seed_from_u64(1);
        let noise = Normal::new(0.0, 0.03f64).unwrap();
        let mut passed = 0;
        for _ in 0..100 {
            let mut values = 0;
            let time_pair = |phase: usize| Ok(true_ratios[phase] * noise.sample(&mut rng).exp());
            let is_out_of_time = || {
                values += 1;
                values > 60
            };
            passed += usize::from(judge(time_pair, is_out_of_time).unwrap().1 == Some(true));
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
