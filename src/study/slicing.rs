//! Decides how long the turns of a comparison are, and how many of them make a round.
//!
//! A turn runs one slice: a few untimed steps, and then the timed tokens. The sizes follow from a
//! trial, which is a first short slice that shows how fast each row is.

use crate::measure::slice::Slice;
use crate::record::{Fill, Settings, Test};
use crate::units::Tokens;

/// A step or a prompt that takes longer than this many seconds needs no warm-up steps before it.
const LONG_STEP_SECONDS: f64 = 0.2;
/// Each row is timed for this many seconds in a round, or for as long as its loading took if that
/// is longer. Otherwise a round of a large model would be nearly all loading.
const ROUND_SECONDS: f64 = 0.1;
const MOST_TURNS_IN_ROUND: u32 = 64;
/// The tokens that a trial slice of a generation times.
const TRIAL_TOKENS: Tokens = Tokens(3);

/// About how long the two parts of a turn last for the fastest row, in seconds.
#[derive(Clone, Copy, Debug)]
pub struct SliceTiming {
    warm_up: f64,
    timed: f64,
}

impl SliceTiming {
    /// The shorter the turns, the better they cancel noise.
    const SHORT: Self = Self { warm_up: 0.002, timed: 0.01 };
    /// Rows that differ in engine, threads or placement need longer turns. Each finds the CPUs'
    /// caches and clocks as the previous row left them, and takes a while to reach its own rate.
    const LONG: Self = Self { warm_up: 0.03, timed: 0.05 };

    /// Chooses the timing for rows that have these settings and take turns with each other.
    pub fn for_settings(all: &[&Settings]) -> Self {
        if all.windows(2).all(|pair| use_cpus_alike(pair[0], pair[1])) {
            Self::SHORT
        } else {
            Self::LONG
        }
    }

    fn warm_up_steps(self, step_seconds: f64) -> u32 {
        if step_seconds < LONG_STEP_SECONDS {
            (self.warm_up / step_seconds).ceil() as u32
        } else {
            0
        }
    }
}

fn use_cpus_alike(a: &Settings, b: &Settings) -> bool {
    a.engine == b.engine
        && a.n_threads == b.n_threads
        && a.scheduling == b.scheduling
        && a.load.devices == b.load.devices
        && a.load.n_gpu_layers == b.load.n_gpu_layers
        && a.load.n_cpu_moe == b.load.n_cpu_moe
}

/// The turns of one round. They are the same for every row, so that all rows time the same tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RoundPlan {
    pub slice: Slice,
    /// The number of turns that each row gets.
    pub turns: u32,
}

impl RoundPlan {
    /// A slice that warms a rig up, and from whose time a plan can be made.
    pub fn trial(test: Test, fill: Option<Fill>) -> Slice {
        let warm_up_steps = u32::from(test.n_prompt == Tokens::ZERO && test.n_gen > Tokens(1));
        let stride = TRIAL_TOKENS.min(test.n_gen - Tokens(warm_up_steps));
        Slice { test, stride, warm_up_steps, fill }
    }

    /// Makes the plan from the results of a trial. `trial_seconds` holds each row's time for the
    /// trial. `load_seconds` is what loading and warming up cost for one row.
    pub fn after_trial(
        trial: Slice,
        trial_seconds: &[f64],
        load_seconds: f64,
        timing: SliceTiming,
    ) -> Self {
        let fastest = trial_seconds.iter().copied().fold(f64::MAX, f64::min);
        let mean = trial_seconds.iter().sum::<f64>() / trial_seconds.len() as f64;
        let turns_of = |turn_seconds: f64| {
            let turns = (ROUND_SECONDS.max(load_seconds) / turn_seconds).round() as u32;
            turns.clamp(1, MOST_TURNS_IN_ROUND)
        };
        let Test { n_prompt, n_gen, n_depth } = trial.test;
        if n_prompt > Tokens::ZERO {
            let slice = Slice { warm_up_steps: timing.warm_up_steps(fastest), ..trial };
            // `load_seconds` includes a whole prompt for the trial. Counting each turn twice keeps
            // that from doubling the length of the round.
            return Self { slice, turns: turns_of(2.0 * mean) };
        }

        let fastest_step = fastest / f64::from(trial.stride.0);
        let mean_step = mean / f64::from(trial.stride.0);
        let warm_up_steps = timing.warm_up_steps(fastest_step).min(n_gen.0 / 2);
        let stride =
            ((timing.timed / fastest_step).round() as u32).clamp(1, n_gen.0 - warm_up_steps);
        let turns = turns_of(mean_step * f64::from(stride + warm_up_steps));
        // A round needs only a part of the generation: the tokens of its turns, and those of the
        // trial with its one warm-up step. A step's time grows with its position, so that part is
        // taken from the middle, where it stands for the whole.
        let part = Tokens(turns * (stride + warm_up_steps) + TRIAL_TOKENS.0 + 1).min(n_gen);
        let test = Test { n_prompt, n_gen: part, n_depth: n_depth + Tokens((n_gen - part).0 / 2) };
        Self {
            slice: Slice { test, stride: Tokens(stride), warm_up_steps, fill: trial.fill },
            turns,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_of_decode_stay_in_the_middle_of_the_generation() {
        for (generation, step_seconds) in
            [(128, 0.005), (128, 0.2), (2048, 0.001), (2, 0.001), (1, 0.001)]
        {
            let trial = RoundPlan::trial(Test::decode(generation).at_depth(1000), None);
            let trial_seconds = step_seconds * f64::from(trial.stride.0);
            let RoundPlan { slice, turns } =
                RoundPlan::after_trial(trial, &[trial_seconds], 0.1, SliceTiming::LONG);
            let before = slice.test.n_depth.0 - 1000;
            let after = 1000 + generation - slice.test.context().0;
            assert!(before.abs_diff(after) <= 1 && turns >= 1, "{slice:?}");
            assert!(slice.stride > Tokens::ZERO);
            assert!(slice.stride + Tokens(slice.warm_up_steps) <= slice.test.n_gen);
        }
    }
}
