//! A seeded simulation of a noisy machine, on which the tests check intervals and stopping rules.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

/// The share by which background load typically lengthens a sample.
const TYPICAL_LOAD: f64 = 0.15;
/// The standard deviation of the logarithm of that share.
const LOAD_SPREAD: f64 = 0.5;
/// The chance that a sample stalls, and the factor by which it then takes longer.
const STALL_CHANCE: f64 = 0.05;
const STALL_FACTOR: f64 = 1.5;

/// Makes up the slowdown of one sample after another. It comes from a background load that changes
/// gradually, and from an occasional stall.
pub struct Noise {
    rng: StdRng,
    /// How closely each sample's load follows that of the sample before, from 0 to 1.
    correlation: f64,
    /// The current load, in standard deviations from the typical one.
    load: f64,
}

impl Noise {
    pub fn new(correlation: f64, seed: u64) -> Self {
        let rng = StdRng::seed_from_u64(seed);
        Self { rng, correlation, load: 0.0 }
    }

    /// Starts a new run, whose load is unrelated to that of the last one.
    pub fn restart(&mut self) {
        self.load = self.rng.sample(StandardNormal);
    }

    /// Returns how many times longer the next sample takes than it would on an idle machine.
    pub fn slowdown(&mut self) -> f64 {
        // The new load is a mix of the old one and a fresh random value, which is an autoregressive
        // process, AR(1). These weights keep its standard deviation at 1.
        let fresh: f64 = self.rng.sample(StandardNormal);
        self.load = self.correlation * self.load + (1.0 - self.correlation.powi(2)).sqrt() * fresh;
        let stall = if self.rng.random_bool(STALL_CHANCE) { STALL_FACTOR } else { 1.0 };
        (1.0 + TYPICAL_LOAD * (LOAD_SPREAD * self.load).exp()) * stall
    }

    /// Returns the true mean speed, which is the mean of 1 / slowdown over very many samples.
    pub fn mean_speed(&mut self) -> f64 {
        const SAMPLES: usize = 2_000_000;
        (0..SAMPLES).map(|_| 1.0 / self.slowdown()).sum::<f64>() / SAMPLES as f64
    }
}
