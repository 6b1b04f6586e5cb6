//! A seeded model of a noisy machine.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

/// Slowdowns with a log-normal AR(1) load, and an occasional stall on top.
pub struct Noise {
    rng: StdRng,
    correlation: f64,
    load: f64,
}

impl Noise {
    pub fn new(correlation: f64, seed: u64) -> Self {
        let rng = StdRng::seed_from_u64(seed);
        Self { rng, correlation, load: 0.0 }
    }

    /// Starts an unrelated run.
    pub fn restart(&mut self) {
        self.load = self.rng.sample(StandardNormal);
    }

    pub fn slowdown(&mut self) -> f64 {
        let shock: f64 = self.rng.sample(StandardNormal);
        self.load = self.correlation * self.load + (1.0 - self.correlation.powi(2)).sqrt() * shock;
        let stall = if self.rng.random_bool(0.05) { 1.5 } else { 1.0 };
        (1.0 + 0.15 * (0.5 * self.load).exp()) * stall
    }

    /// The long-run mean of 1 / slowdown.
    pub fn mean_speed(&mut self) -> f64 {
        const DRAWS: usize = 2_000_000;
        (0..DRAWS).map(|_| 1.0 / self.slowdown()).sum::<f64>() / DRAWS as f64
    }
}
