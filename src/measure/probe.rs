//! A rig whose steps can be watched, kernel by kernel.

use std::ops::Range;
use std::time::Instant;

use rand::seq::SliceRandom;
use serde::{Deserialize, Serialize};

use super::Rig;
use crate::engine::Observer;
use crate::error::{Error, Result};
use crate::record::{Fill, Listing, Phase, Test};
use crate::units::{Nanos, Tokens};

/// A step of decode is one of this many of each kind, after one that is not timed.
const DECODE_STEPS: u32 = 4;

/// What a profile times.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Step {
    pub phase: Phase,
    pub tokens: Tokens,
    pub depth: Tokens,
    pub fill: Option<Fill>,
}

impl Step {
    /// Of each kind, in one burst.
    pub fn count(&self) -> u32 {
        if self.phase == Phase::Decode { DECODE_STEPS } else { 1 }
    }

    /// `steps` of these as one test.
    pub fn test(&self, steps: u32) -> Test {
        let test = if self.phase == Phase::Decode {
            Test::decode(steps)
        } else {
            Test::prefill(self.tokens.0)
        };
        test.at_depth(self.depth.0)
    }

    /// The most that a burst feeds.
    pub fn extent(&self) -> Test {
        self.test(1 + 2 * self.count())
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Burst {
    /// Of all unobserved steps.
    pub plain_ns: Nanos,
    /// For each kernel, in all observed steps.
    pub kernels_ns: Vec<Nanos>,
}

pub struct Probe {
    rig: Rig,
    observer: Box<dyn Observer>,
    step: Step,
    kernels: usize,
}

impl Probe {
    pub fn new(rig: Rig, observer: Box<dyn Observer>, step: Step) -> Self {
        Self { rig, observer, step, kernels: 0 }
    }

    fn rewind(&mut self) -> Result<Fill> {
        self.rig.reach(self.step.depth, self.step.fill)
    }

    fn span(&mut self) -> Result<Range<Instant>> {
        self.rig.span(self.step.phase, self.step.tokens)
    }

    /// Warms up, and lists the kernels of a step from the middle of a burst.
    pub fn list(&mut self) -> Result<(Listing, Fill)> {
        // An observer may need the first step for itself.
        self.list_once()?;
        self.list_once()
    }

    fn list_once(&mut self) -> Result<(Listing, Fill)> {
        let fill = self.rewind()?;
        if self.step.phase == Phase::Decode {
            (0..=DECODE_STEPS).try_for_each(|_| self.span().map(drop))?;
        }
        let start = self.rig.engine().position()?;
        self.observer.start_listing()?;
        self.span()?;
        let listing = self.observer.listing(start..start + self.step.tokens)?;
        self.kernels = listing.kernels.len();
        Ok((listing, fill))
    }

    /// Observed and unobserved steps in pairs, each in random order.
    pub fn burst(&mut self) -> Result<Burst> {
        let mut burst =
            Burst { plain_ns: Nanos::ZERO, kernels_ns: vec![Nanos::ZERO; self.kernels] };
        if self.step.phase == Phase::Decode {
            self.rewind()?;
            self.span()?;
        }
        for _ in 0..self.step.count() {
            let mut order = [true, false];
            order.shuffle(&mut rand::rng());
            for is_observed in order {
                if self.step.phase == Phase::Prefill {
                    self.rewind()?;
                }
                if is_observed {
                    self.observe(&mut burst.kernels_ns)?;
                } else {
                    self.observer.stand_aside();
                    burst.plain_ns += self.span().map(|span| span.end - span.start)?.into();
                }
            }
        }
        Ok(burst)
    }

    fn observe(&mut self, totals: &mut [Nanos]) -> Result<()> {
        self.observer.start_timing(self.kernels)?;
        let span = self.span()?;
        let boundaries = self.observer.boundaries()?;
        if boundaries.len() + 1 != self.kernels {
            let (listed, timed) = (self.kernels, boundaries.len() + 1);
            return Err(Error::Check(format!("a step has {listed} parts, and {timed} were timed")));
        }
        let mut last = span.start;
        for (total, boundary) in totals.iter_mut().zip(boundaries.into_iter().chain([span.end])) {
            // Kernels that overlap on a GPU count once.
            let end = boundary.clamp(last, span.end);
            *total += (end - last).into();
            last = end;
        }
        Ok(())
    }
}
