//! Measuring two things as a pair, and summarizing many such pairs.

use std::time::Duration;

use anyhow::Result;
use llm_dyno::Test;
use statrs::distribution::{Binomial, DiscreteCDF};

/// A loaded model, as a function that runs a test once and returns how long it took.
pub type Timer = Box<dyn FnMut(Test) -> Result<Duration>>;

/// A result of the thing under test, and one of the thing that it is compared with.
pub struct Pair<T> {
    pub ours: T,
    pub baseline: T,
}

impl Pair<Duration> {
    /// Our rate divided by the baseline's, given that both did the same work.
    pub fn rate_ratio(&self) -> f64 {
        self.baseline.div_duration_f64(self.ours)
    }
}

/// Runs both functions in random order, so that neither gains from always going first.
pub fn run_pair<T>(
    mut ours: impl FnMut() -> Result<T>,
    mut baseline: impl FnMut() -> Result<T>,
) -> Result<Pair<T>> {
    // The fields are evaluated in the order in which they are written.
    if rand::random() {
        Ok(Pair { ours: ours()?, baseline: baseline()? })
    } else {
        Ok(Pair { baseline: baseline()?, ours: ours()? })
    }
}

/// Formats the median of the values with its 95% interval, which assumes no distribution. Fewer than
/// six values have no such interval, and their whole range is given instead.
pub fn summary(mut values: Vec<f64>) -> String {
    values.sort_by(f64::total_cmp);
    let count = values.len();
    let median = values[count / 2].midpoint(values[(count - 1) / 2]);
    // Each value lies below the true median with a probability of one half. The interval leaves out
    // as many values at each end as keeps the chance of missing the median there within 2.5%.
    let below_median = Binomial::new(0.5, count as u64).expect("a half is a probability");
    let left_out =
        (0..count).take_while(|&rank| below_median.cdf(rank as u64) <= 0.025).last().unwrap_or(0);
    format!("{median:.3} ({:.3} to {:.3})", values[left_out], values[count - 1 - left_out])
}
