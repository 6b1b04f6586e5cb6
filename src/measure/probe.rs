//! Times an engine's steps kernel by kernel, for `profile`.
//!
//! Observing a step slows it down a little. So steps are timed in bursts, each of which has the
//! same number of observed and unobserved steps. The unobserved steps give the true total.

use std::ops::Range;
use std::time::Instant;

use rand::seq::SliceRandom;
use serde::{Deserialize, Serialize};

use super::rig::Rig;
use crate::engine::Observer;
use crate::error::{Error, Result};
use crate::record::{Fill, Listing, Phase, Test};
use crate::units::{Nanos, Tokens};

/// A burst of decode has this many pairs of an observed and an unobserved step. A burst of
/// prefill has one pair.
const DECODE_PAIRS: u32 = 4;
/// A burst of decode starts with this many untimed steps.
const DECODE_WARM_UP_STEPS: u32 = 1;

/// The work that a profile times: a whole prompt, or one token of decode.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Step {
    pub phase: Phase,
    /// The tokens that the step feeds to each sequence.
    pub tokens: Tokens,
    /// The tokens that the cache holds before a burst.
    pub depth: Tokens,
    /// How the cache is filled to `depth`. With `None`, the rig chooses.
    pub fill: Option<Fill>,
}

impl Step {
    /// Returns the number of observed steps in a burst, which has as many unobserved ones.
    pub fn count(&self) -> u32 {
        match self.phase {
            Phase::Decode => DECODE_PAIRS,
            Phase::Prefill => 1,
        }
    }

    /// Returns the test that feeds the cache as far as this many `steps` do. Prefill rewinds before
    /// every step, so its test is always one prompt.
    pub fn test(&self, steps: u32) -> Test {
        let test = match self.phase {
            Phase::Decode => Test::decode(steps),
            Phase::Prefill => Test::prefill(self.tokens.0),
        };
        test.at_depth(self.depth.0)
    }

    /// Returns the test that feeds the cache as far as a whole burst does. The context must have
    /// room for that test.
    pub fn extent(&self) -> Test {
        self.test(DECODE_WARM_UP_STEPS + 2 * self.count())
    }
}

/// The times of one burst.
#[derive(Debug, Serialize, Deserialize)]
pub struct BurstTimes {
    /// The total time of the unobserved steps.
    pub plain_ns: Nanos,
    /// For each entry of the kernel list, its total time in the observed steps.
    pub kernels_ns: Vec<Nanos>,
}

/// A rig together with the observer that sees its kernels.
pub struct Probe {
    rig: Rig,
    observer: Box<dyn Observer>,
    step: Step,
    /// The length of the kernel list, which is 0 until `list_kernels` has run.
    kernel_count: usize,
}

impl Probe {
    pub fn new(rig: Rig, observer: Box<dyn Observer>, step: Step) -> Self {
        Self { rig, observer, step, kernel_count: 0 }
    }

    fn rewind(&mut self) -> Result<Fill> {
        self.rig.reach(self.step.depth, self.step.fill)
    }

    /// Every step must run the same kernels. In a cache that grows by one token at a time, as
    /// candle's does, each position has other shapes, and a GPU's library picks its kernels by those.
    fn rewinds_before_each_step(&self) -> bool {
        let effective = self.rig.effective();
        self.step.phase == Phase::Prefill || (effective.n_ctx.is_none() && !effective.is_cpu_only())
    }

    /// Runs one step, and returns when it started and ended.
    fn run_step(&mut self) -> Result<Range<Instant>> {
        self.rig.timed_span(self.step.phase, self.step.tokens)
    }

    fn run_untimed_steps(&mut self, count: u32) -> Result<()> {
        for _ in 0..count {
            self.run_step()?;
        }
        Ok(())
    }

    /// Returns the kernel list of a step, and how the cache was filled to the step's depth.
    pub fn list_kernels(&mut self) -> Result<(Listing, Fill)> {
        // The first list is discarded. It warms the engine up, and the observer for CUDA needs it
        // to learn how many bytes a step reads.
        self.list_kernels_once()?;
        self.list_kernels_once()
    }

    fn list_kernels_once(&mut self) -> Result<(Listing, Fill)> {
        let fill = self.rewind()?;
        if !self.rewinds_before_each_step() {
            // Attention's work grows with the position, so the listed step is one from the middle
            // of a burst.
            self.run_untimed_steps(DECODE_WARM_UP_STEPS + DECODE_PAIRS)?;
        }
        let start = self.rig.engine.position()?;
        self.observer.start_kernel_list()?;
        self.run_step()?;
        let list = self.observer.finish_kernel_list(start..start + self.step.tokens)?;
        self.kernel_count = list.kernels.len();
        Ok((list, fill))
    }

    /// Times pairs of an observed and an unobserved step. Within a pair the order is random, so that
    /// neither kind of step gains from always coming second.
    pub fn time_burst(&mut self) -> Result<BurstTimes> {
        let mut burst =
            BurstTimes { plain_ns: Nanos::ZERO, kernels_ns: vec![Nanos::ZERO; self.kernel_count] };
        if !self.rewinds_before_each_step() {
            self.rewind()?;
            self.run_untimed_steps(DECODE_WARM_UP_STEPS)?;
        }
        for _ in 0..self.step.count() {
            let mut order = [true, false];
            order.shuffle(&mut rand::rng());
            for is_observed in order {
                if self.rewinds_before_each_step() {
                    self.rewind()?;
                }
                if is_observed {
                    self.run_observed_step(&mut burst.kernels_ns)?;
                } else {
                    self.observer.detach();
                    let span = self.run_step()?;
                    burst.plain_ns += Nanos::from(span.end - span.start);
                }
            }
        }
        Ok(burst)
    }

    /// Runs one step, and adds the time of each kernel to that kernel's entry in `totals`.
    fn run_observed_step(&mut self, totals: &mut [Nanos]) -> Result<()> {
        self.observer.start_timing(self.kernel_count)?;
        let span = self.run_step()?;
        let mut kernel_ends = self.observer.finish_timing()?;
        kernel_ends.push(span.end);
        if kernel_ends.len() != self.kernel_count {
            return Err(Error::Check(format!(
                "a step has {} parts, and {} were timed",
                self.kernel_count,
                kernel_ends.len()
            )));
        }
        let mut previous_end = span.start;
        for (total, end) in totals.iter_mut().zip(kernel_ends) {
            // Kernels can overlap on a GPU. Clamping counts the shared time once.
            let end = end.clamp(previous_end, span.end);
            *total += Nanos::from(end - previous_end);
            previous_end = end;
        }
        Ok(())
    }
}
