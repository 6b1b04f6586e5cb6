//! What follows from a comparison: ratios of rates, verdicts, quality figures, and which variants
//! are beaten by another in every respect.

use crate::record::comparison::{Comparison, Quality, Rules, Variant};
use crate::record::row::Row;
use crate::record::top_level::Record;
use crate::stats::{self, Ratio, Verdict};
use crate::units::Bytes;

impl Rules {
    /// Returns the rate of `row` divided by that of `baseline`, from the rounds that both ran in.
    /// There is no ratio if either row failed, or if they have no round in common.
    pub fn ratio(&self, row: &Row, baseline: &Row) -> Option<Ratio> {
        if row.error().is_some() || baseline.error().is_some() {
            return None;
        }
        let typical = self.ratio_of_rounds(&typical_log_ratios(row, baseline))?;
        let total = self.ratio_of_rounds(&total_log_ratios(row, baseline))?;

        // The typical ratio leaves out stalls, which are usually the machine's noise. But if the
        // total times contradict it, one row stalls in round after round, and that must count.
        if let Some((typical_low, typical_high)) = typical.interval
            && let Some((total_low, total_high)) = total.interval
        {
            let intervals_overlap = total_low <= typical_high && typical_low <= total_high;
            if !intervals_overlap {
                return Some(total);
            }
        }
        Some(typical)
    }

    /// Says whether `row` is faster than `baseline`, slower, or the same within the margin.
    pub fn verdict(&self, row: &Row, baseline: &Row) -> Verdict {
        match self.ratio(row, baseline) {
            Some(ratio) => ratio.verdict(self.margin),
            None => Verdict::Inconclusive,
        }
    }

    /// Combines the rounds into one ratio with its interval. `log_ratios` has a value for each round.
    fn ratio_of_rounds(&self, log_ratios: &[f64]) -> Option<Ratio> {
        if self.stops_early {
            let is_last_round = self.last_round == Some(log_ratios.len());
            Ratio::of_sequential_test(log_ratios, self.risk, is_last_round)
        } else {
            Ratio::of_pairs(log_ratios, self.risk)
        }
    }
}

/// For each round, compares the two rows slice by slice, and takes the trimmed mean of the
/// logarithms of those ratios. A stall in a few slices does not move the result.
fn typical_log_ratios(row: &Row, baseline: &Row) -> Vec<f64> {
    let mut of_rounds = Vec::new();
    for (round, baseline_round) in row.passes.iter().zip(&baseline.passes) {
        let mut of_slices = Vec::new();
        let baseline_rates = baseline.slice_rates(baseline_round);
        for (rate, baseline_rate) in row.slice_rates(round).zip(baseline_rates) {
            of_slices.push((rate / baseline_rate).ln());
        }
        if let Some(typical) = stats::trimmed_mean(&of_slices) {
            of_rounds.push(typical);
        }
    }
    of_rounds
}

/// For each round, takes the logarithm of the ratio of the two rows' rates over the whole round,
/// stalls included.
fn total_log_ratios(row: &Row, baseline: &Row) -> Vec<f64> {
    let mut of_rounds = Vec::new();
    for (round, baseline_round) in row.passes.iter().zip(&baseline.passes) {
        if let Some(rate) = row.rate_of(round)
            && let Some(baseline_rate) = baseline.rate_of(baseline_round)
        {
            of_rounds.push((rate.0 / baseline_rate.0).ln());
        }
    }
    of_rounds
}

impl Quality {
    /// Returns the model's perplexity on the text.
    pub fn perplexity(&self) -> f64 {
        (self.surprise / self.tokens as f64).exp()
    }

    /// Returns the mean KL divergence per token from the first variant, in nats.
    pub fn kl_divergence(&self) -> f64 {
        self.divergence / self.tokens as f64
    }

    /// Returns the share of positions at which the likeliest token was also the first variant's.
    pub fn top_agreement(&self) -> f64 {
        self.agreements as f64 / self.tokens as f64
    }
}

/// The two figures of a variant for which lower is better.
#[derive(Clone, Copy, PartialEq)]
struct Drawbacks {
    memory: Bytes,
    kl_divergence: f64,
}

impl Variant {
    /// Returns the memory that the variant takes in its largest test, for weights, cache and
    /// compute buffers. It is `None` if that is unknown for any test.
    pub fn memory(&self, record: &Record) -> Option<Bytes> {
        let mut totals = Vec::new();
        for &row in &self.rows {
            totals.push(record.rows[row].memory.as_ref()?.total());
        }
        totals.into_iter().max()
    }

    fn drawbacks(&self, record: &Record) -> Option<Drawbacks> {
        let memory = self.memory(record)?;
        Some(Drawbacks { memory, kl_divergence: self.quality?.kl_divergence() })
    }
}

impl Comparison {
    /// Finds the first other variant that is no worse than this one in speed, memory and KL
    /// divergence, and better in at least one of them. Variants are given by their indices.
    pub fn beaten_by(&self, record: &Record, variant: usize) -> Option<usize> {
        let variant = &self.variants[variant];
        self.variants.iter().position(|rival| self.beats(record, rival, variant))
    }

    fn beats(&self, record: &Record, rival: &Variant, variant: &Variant) -> bool {
        let Some(of_variant) = variant.drawbacks(record) else { return false };
        let Some(of_rival) = rival.drawbacks(record) else { return false };

        let mut is_faster_in_a_test = false;
        for (test, rules) in self.rules.iter().enumerate() {
            match rules.verdict(&record.rows[rival.rows[test]], &record.rows[variant.rows[test]]) {
                Verdict::Faster => is_faster_in_a_test = true,
                Verdict::Same => {}
                Verdict::Slower | Verdict::Inconclusive => return false,
            }
        }
        let is_no_worse = of_rival.memory <= of_variant.memory
            && of_rival.kl_divergence <= of_variant.kl_divergence;
        is_no_worse && (is_faster_in_a_test || of_rival != of_variant)
    }
}
