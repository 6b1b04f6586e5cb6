//! Turns readings of power into energy, for a GPU without an energy counter.

use crate::units::{Joules, Nanos};

#[derive(Default)]
pub struct PowerIntegrator {
    last_watts: Option<f64>,
}

impl PowerIntegrator {
    /// Takes the power at the end of an interval, and returns the interval's energy. The mean of the
    /// power at its two ends stands for the whole interval, so both must be known.
    pub fn advance(&mut self, watts: Option<f64>, interval: Nanos) -> Option<Joules> {
        let before = std::mem::replace(&mut self.last_watts, watts)?;
        Some(Joules(watts?.midpoint(before) * interval.seconds()))
    }
}
