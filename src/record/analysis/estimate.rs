//! The rates that follow from a row's samples. docs/method.md gives the formulas.

use crate::record::row::Row;
use crate::record::sample::{Pass, Phase, Sample};
use crate::record::top_level::{DriftProbe, Record};
use crate::stats::{self, Margin};
use crate::units::{Nanos, Rate, Tokens};

/// Fewer passes than this would give a very wide interval. A generation then gets its interval
/// from the rates of its slices, of which each pass has many.
const PASSES_FOR_INTERVAL: usize = 5;

/// A row's mean rate, for all its sequences together, with a 95% interval.
#[derive(Clone, Debug, PartialEq)]
pub struct Estimate {
    /// The mean of `pass_rates`.
    pub mean: Rate,
    /// The half-width of the interval. It is absent if there is only one timing to judge by.
    pub margin: Option<Margin>,
    /// The rate of each pass, in tokens per second.
    pub pass_rates: Vec<f64>,
}

impl Estimate {
    /// Returns the low and the high end of the 95% interval.
    pub fn interval(&self) -> Option<(Rate, Rate)> {
        let (low, high) = self.margin?.around(self.mean.0);
        Some((Rate(low), Rate(high)))
    }
}

impl Row {
    /// Returns the rate of these samples taken together: their tokens, in all of the row's
    /// sequences, divided by their time. Without a sample there is no rate.
    pub fn rate_of<'a>(&self, samples: impl IntoIterator<Item = &'a Sample>) -> Option<Rate> {
        let mut samples = samples.into_iter();
        let first = samples.next()?;
        let mut tokens: Tokens = first.tokens;
        let mut time: Nanos = first.time_ns;
        for sample in samples {
            tokens += sample.tokens;
            time += sample.time_ns;
        }
        Some(Rate::of(tokens, self.settings.n_parallel, time))
    }

    /// Returns the rate of each slice in one round of a comparison.
    pub(super) fn slice_rates<'a>(&'a self, round: &'a Pass) -> impl Iterator<Item = f64> + 'a {
        // If the test has both a prompt and a generation, a slice has a sample of each.
        let has_both = self.test.n_prompt > Tokens::ZERO && self.test.n_gen > Tokens::ZERO;
        let samples_per_slice = if has_both { 2 } else { 1 };
        round.chunks(samples_per_slice).filter_map(|slice| self.rate_of(slice)).map(|rate| rate.0)
    }

    /// Estimates the rate of one phase, or of whole passes if `phase` is `None`. There is no
    /// estimate if the row failed or has no such samples.
    pub fn estimate(&self, phase: Option<Phase>) -> Option<Estimate> {
        let is_wanted = |sample: &&Sample| phase.is_none_or(|phase| sample.phase == phase);
        let passes = self.trusted_passes();
        let mut pass_rates = Vec::new();
        for pass in passes {
            if let Some(rate) = self.rate_of(pass.iter().filter(is_wanted)) {
                pass_rates.push(rate.0);
            }
        }
        let mean = Rate(stats::mean(&pass_rates)?);

        let samples = || passes.iter().flatten().filter(is_wanted);
        let is_only_decode = samples().all(|sample| sample.phase == Phase::Decode);
        let margin = if is_only_decode && pass_rates.len() < PASSES_FOR_INTERVAL {
            let slice_rates = samples().filter_map(|slice| self.rate_of([slice]));
            Margin::of(&Vec::from_iter(slice_rates.map(|rate| rate.0)))
        } else {
            Margin::of(&pass_rates)
        };
        Some(Estimate { mean, margin, pass_rates })
    }

    /// Returns the mean rate of whole passes in tokens per second, without its interval.
    pub(super) fn mean_rate(&self) -> Option<f64> {
        Some(self.estimate(None)?.mean.0)
    }

    /// Counts the tokens that one pass timed. They are fewer than the test's if a slow generation
    /// was shortened to fit the time budget.
    pub fn timed_tokens(&self) -> Option<Tokens> {
        let pass = self.trusted_passes().first()?;
        Some(pass.iter().map(|sample| sample.tokens).sum())
    }

    /// Adds up the time of all passes.
    #[cfg(test)]
    pub(crate) fn measured_time(&self) -> Nanos {
        self.passes.iter().flatten().map(|sample| sample.time_ns).sum()
    }

    /// Returns the passes that count. A failed row has none, since its times cannot be trusted.
    fn trusted_passes(&self) -> &[Pass] {
        if self.error().is_some() { &[] } else { &self.passes }
    }
}

impl Record {
    /// Returns the rate of a drift probe divided by the mean rate of the row that it repeats.
    pub fn drift_ratio(&self, probe: &DriftProbe) -> Option<f64> {
        let row = self.rows.get(probe.row)?;
        Some(row.rate_of(&probe.pass)?.0 / row.mean_rate()?)
    }
}
