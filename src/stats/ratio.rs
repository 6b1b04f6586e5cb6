//! The ratio of two rates, its confidence interval, and the verdict that follows from the interval.
//! docs/compare.md explains the method.

use serde::{Deserialize, Serialize};
use statrs::distribution::{ContinuousCDF, Normal, StudentsT};

use super::summary::{deviation, mean};

/// By default, two rates count as the same if they differ by less than this share.
pub const DEFAULT_MARGIN: f64 = 0.02;

/// The share by which one run may be slower than another of the very same thing, because the
/// machine's speed changed in between. Shared and virtual machines drift this much, and the samples
/// within a run do not show it.
pub const DEFAULT_DRIFT: f64 = 0.3;

/// The relative standard error that is assumed for a rate from a file that gives no deviation. It
/// is about that of a single pass on a noisy machine.
const ASSUMED_ERROR: f64 = 0.1;

/// A comparison that may stop early divides its risk. This share goes to the intervals after all
/// the earlier rounds together, and the rest to the interval after the last round.
const EARLY_RISK_SHARE: f64 = 0.3;

/// The chance that a confidence interval misses the true value. Statisticians call it alpha.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(try_from = "f64")]
pub struct Risk(pub f64);

impl TryFrom<f64> for Risk {
    type Error = String;

    fn try_from(chance: f64) -> Result<Self, String> {
        if chance > 0.0 && chance < 1.0 {
            Ok(Self(chance))
        } else {
            Err(format!("a risk of {chance} is not between 0 and 1"))
        }
    }
}

impl Risk {
    /// The risk of a 95% interval.
    pub const USUAL: Self = Self(0.05);

    /// Divides the risk among `count` intervals, so that the chance that any of them misses is
    /// still at most this risk. This is the Bonferroni correction.
    pub(crate) fn shared_by(self, count: usize) -> Self {
        Self(self.0 / count.max(1) as f64)
    }

    /// Returns the probability below an interval's high end. Half of the risk lies on each side.
    fn upper_probability(self) -> f64 {
        1.0 - self.0 / 2.0
    }
}

/// What a ratio's interval says about a rate, compared with the baseline's rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Faster,
    Slower,
    /// Any difference is too small to matter.
    Same,
    /// The interval is too wide for any of the other verdicts, or there is none.
    Inconclusive,
}

impl std::fmt::Display for Verdict {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // serde can write a variant's name to a formatter, so text and JSON spell it the same way.
        self.serialize(f)
    }
}

/// A rate divided by the baseline's rate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ratio {
    pub value: f64,
    /// The low and the high end of the confidence interval. With too few samples there is none.
    pub interval: Option<(f64, f64)>,
}

impl Ratio {
    /// Makes a ratio from its logarithm, and from the interval's half-width on that same scale.
    fn from_log_scale(log_ratio: f64, half_width: Option<f64>) -> Self {
        let interval = half_width
            .map(|half_width| ((log_ratio - half_width).exp(), (log_ratio + half_width).exp()));
        Self { value: log_ratio.exp(), interval }
    }

    /// Estimates the ratio from independent pairs of measurements, with Student's t interval.
    /// `log_ratios` has the natural logarithm of each pair's ratio. The number of pairs must not
    /// have depended on their results.
    pub fn of_pairs(log_ratios: &[f64], risk: Risk) -> Option<Self> {
        Some(Self::from_log_scale(mean(log_ratios)?, t_half_width(log_ratios, risk)))
    }

    /// Like [`Self::of_pairs`], for a comparison that looks at the interval after every round and
    /// may then stop. `risk` is the chance that any of all those intervals misses.
    ///
    /// Which round is the last must not depend on the ratios. The time budget decides it.
    pub(crate) fn of_sequential_test(
        log_ratios: &[f64],
        Risk(risk): Risk,
        is_last_round: bool,
    ) -> Option<Self> {
        let half_width = if is_last_round {
            t_half_width(log_ratios, Risk((1.0 - EARLY_RISK_SHARE) * risk))
        } else {
            any_time_half_width(log_ratios, Risk(EARLY_RISK_SHARE * risk))
        };
        Some(Self::from_log_scale(mean(log_ratios)?, half_width))
    }

    /// Estimates the ratio from two runs that did not take turns. Each is given as its mean rate
    /// and, if that is known, its standard error as a share of the mean.
    ///
    /// The interval allows for the noise within each run, and for the `drift` of the machine's speed
    /// between the runs. Drift moves all rows of a run alike, so its part does not grow when `risk`
    /// is divided among many rows.
    pub(crate) fn of_separate_runs(
        (rate, error): (f64, Option<f64>),
        (baseline_rate, baseline_error): (f64, Option<f64>),
        drift: f64,
        risk: Risk,
    ) -> Self {
        // Independent errors add up as the root of the sum of their squares, which is `hypot`.
        let error_of_ratio =
            error.unwrap_or(ASSUMED_ERROR).hypot(baseline_error.unwrap_or(ASSUMED_ERROR));
        // The normal quantile is enough even for a run of two passes. Student's would be far wider,
        // but most of the interval comes from the drift, which is given and not estimated.
        let from_noise = Normal::standard().inverse_cdf(risk.upper_probability()) * error_of_ratio;
        let from_drift = (1.0 - drift).ln();
        Self::from_log_scale((rate / baseline_rate).ln(), Some(from_noise.hypot(from_drift)))
    }

    /// Whether the rate is lower than the baseline's by more than `share`. The answer is `None` if
    /// the interval allows both, or if there is no interval.
    pub fn is_slower_by(&self, share: f64) -> Option<bool> {
        let (low, high) = self.interval?;
        let limit = 1.0 - share;
        if high < limit {
            Some(true)
        } else if low >= limit {
            Some(false)
        } else {
            None
        }
    }

    /// The verdict is `Same` if the whole interval lies within `margin` of 1, where a margin of 0.02
    /// means 2%. Otherwise it is `Faster` or `Slower` if the whole interval is above or below 1.
    pub fn verdict(&self, margin: f64) -> Verdict {
        let Some((low, high)) = self.interval else { return Verdict::Inconclusive };
        if low >= 1.0 / (1.0 + margin) && high <= 1.0 + margin {
            Verdict::Same
        } else if low > 1.0 {
            Verdict::Faster
        } else if high < 1.0 {
            Verdict::Slower
        } else {
            Verdict::Inconclusive
        }
    }
}

/// Returns the half-width of Student's t interval for the mean of at least two values.
fn t_half_width(values: &[f64], risk: Risk) -> Option<f64> {
    let count = values.len() as f64;
    let distribution = StudentsT::new(0.0, 1.0, count - 1.0).ok()?;
    let quantile = distribution.inverse_cdf(risk.upper_probability());
    Some(quantile * deviation(values)? / count.sqrt())
}

/// Returns the half-width of an interval for the mean that stays valid however often it is looked
/// at while values are added. The first few values give no interval.
///
/// This is the confidence sequence for the t-test by Wang and Ramdas (arXiv:2310.03722), where the
/// formula is derived.
fn any_time_half_width(values: &[f64], Risk(risk): Risk) -> Option<f64> {
    /// The method's one free parameter. This value gives the narrowest intervals for 10 to 30 values.
    const PRIOR_PRECISION: f64 = 0.25;

    let count = values.len() as f64;
    let posterior_precision = count + PRIOR_PRECISION;
    let threshold = (risk * risk * PRIOR_PRECISION / posterior_precision).powf(count.recip());
    let numerator = (count - 1.0) / count * posterior_precision * (1.0 - threshold);
    let denominator = threshold * posterior_precision - PRIOR_PRECISION;
    if denominator > 0.0 {
        Some((numerator / denominator).sqrt() * deviation(values)?)
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};
    use rand_distr::StandardNormal;

    use super::*;
    use crate::stats::simulation::Noise;
    use crate::stats::summary::{relative_error, trimmed_mean};

    /// The number of simulated comparisons from which a rate of false alarms is counted.
    const TRIALS: usize = 4000;

    #[test]
    fn three_pairs_give_the_hand_calculation() {
        // Student's t for two degrees of freedom is 4.303, and the standard deviation is 0.01.
        let ratio = Ratio::of_pairs(&[0.09, 0.1, 0.11], Risk::USUAL).unwrap();
        let (low, _) = ratio.interval.unwrap();
        assert!((low.ln() - (0.1 - 4.303 * 0.01 / 3f64.sqrt())).abs() < 1e-5);
        assert_eq!(Ratio::of_pairs(&[0.1], Risk::USUAL).unwrap().interval, None);
    }

    /// A simulated machine on which a baseline and a variant take turns. Its times are logarithms,
    /// so that each cause of slowness is a term that is added.
    struct NoisyMachine<'a> {
        rng: &'a mut StdRng,
        noise: Noise,
        /// The standard deviation of the speed between two loads of the same model.
        load_spread: f64,
        /// How much slower the machine has become since the comparison began.
        drift: f64,
    }

    impl NoisyMachine<'_> {
        /// Draws how much slower than usual one load of a model is. One in twenty is far slower.
        fn slowness_of_load(&mut self) -> f64 {
            let usual = self.load_spread * self.rng.sample::<f64, _>(StandardNormal);
            if self.rng.random_bool(0.05) { usual + 3.0 * self.load_spread } else { usual }
        }

        /// Runs a round of eight turns for each side, and returns its log ratio.
        fn round(&mut self, true_ratio: f64) -> f64 {
            const BASELINE: usize = 0;
            const VARIANT: usize = 1;
            let slowness = [self.slowness_of_load(), self.slowness_of_load() - true_ratio.ln()];
            // Another program is busy during these of the 16 turns. Mostly the range is empty.
            let disturbed_turns = self.rng.random_range(0..60)..self.rng.random_range(0..24);

            let mut log_ratios = Vec::new();
            let mut turn: usize = 0;
            for _ in 0..8 {
                let mut times = [0.0; 2];
                let first: usize = self.rng.random_range(0..2);
                for side in [first, 1 - first] {
                    self.drift += 0.002 * self.rng.sample::<f64, _>(StandardNormal) + 0.0005;
                    let disturbance = if disturbed_turns.contains(&turn) { 1.0 } else { 0.0 };
                    times[side] =
                        slowness[side] + self.drift + self.noise.slowdown().ln() + disturbance;
                    turn += 1;
                }
                log_ratios.push(times[BASELINE] - times[VARIANT]);
            }
            trimmed_mean(&log_ratios).unwrap()
        }

        /// Runs rounds until there is a verdict. The variant is really `true_ratio` times as fast.
        fn compare(&mut self, true_ratio: f64, risk: Risk) -> Verdict {
            const MOST_ROUNDS: usize = 40;
            self.drift = 0.0;
            let mut log_ratios = Vec::new();
            for round in 1..=MOST_ROUNDS {
                log_ratios.push(self.round(true_ratio));
                let ratio = Ratio::of_sequential_test(&log_ratios, risk, round == MOST_ROUNDS);
                let verdict = ratio.unwrap().verdict(DEFAULT_MARGIN);
                if verdict != Verdict::Inconclusive {
                    return verdict;
                }
            }
            Verdict::Inconclusive
        }

        /// Compares `rows` rows that are really equal, and says whether any seemed to differ.
        fn raises_false_alarm(&mut self, rows: usize) -> bool {
            let risk = Risk(0.01).shared_by(rows);
            (0..rows).any(|_| matches!(self.compare(1.0, risk), Verdict::Faster | Verdict::Slower))
        }
    }

    #[test]
    fn looking_after_every_round_raises_few_false_alarms_and_finds_real_changes() {
        let rng = &mut StdRng::seed_from_u64(8);
        for (correlation, load_spread, rows) in
            [(0.0, 0.0, 1), (0.9, 0.01, 1), (0.99, 0.05, 1), (0.9, 0.02, 5)]
        {
            let noise = Noise::new(correlation, 1);
            let mut machine = NoisyMachine { rng, noise, load_spread, drift: 0.0 };
            let alarms = (0..TRIALS).filter(|_| machine.raises_false_alarm(rows)).count();
            println!(
                "correlation {correlation}, spread {load_spread}, {rows} rows: {alarms} of {TRIALS}"
            );
            assert!(alarms <= TRIALS / 100, "{alarms} false alarms");
        }

        let noise = Noise::new(0.9, 2);
        let mut machine = NoisyMachine { rng, noise, load_spread: 0.01, drift: 0.0 };
        let found = (0..100).filter(|_| machine.compare(0.95, Risk(0.01)) == Verdict::Slower);
        assert!(found.count() >= 90);
    }

    /// Simulates benchmark runs that were made at different times and saved.
    struct SeparateRuns {
        rng: StdRng,
        noise: Noise,
    }

    impl SeparateRuns {
        /// Returns the mean rate of one run, and its relative standard error.
        fn run(&mut self, true_rate: f64, passes: usize) -> (f64, Option<f64>) {
            self.noise.restart();
            // Each run finds the machine at another speed, the fastest 30% above the slowest.
            let speed = true_rate * self.rng.random_range(1.0..1.3);
            let rates = Vec::from_iter((0..passes).map(|_| speed / self.noise.slowdown()));
            let rate = mean(&rates).unwrap();
            (rate, relative_error(rate, deviation(&rates).unwrap(), passes))
        }

        /// Whether `--fail-if-slower 3%` would fail on a comparison of two rows.
        fn fails_as_slower(&mut self, true_ratio: f64, passes: usize) -> bool {
            const ROWS: usize = 2;
            let risk = Risk::USUAL.shared_by(ROWS);
            let mut fails = false;
            for _ in 0..ROWS {
                let variant = self.run(true_ratio, passes);
                let baseline = self.run(1.0, passes);
                let ratio = Ratio::of_separate_runs(variant, baseline, DEFAULT_DRIFT, risk);
                fails |= ratio.is_slower_by(0.03) == Some(true);
            }
            fails
        }
    }

    #[test]
    fn separate_runs_on_a_drifting_machine_seldom_differ_and_a_halved_rate_does() {
        let mut runs = SeparateRuns { rng: StdRng::seed_from_u64(3), noise: Noise::new(0.5, 3) };
        for passes in [2, 3, 5] {
            let alarms = (0..TRIALS).filter(|_| runs.fails_as_slower(1.0, passes)).count();
            let caught = (0..TRIALS).filter(|_| runs.fails_as_slower(0.5, passes)).count();
            println!("{passes} passes: {alarms} false alarms and {caught} caught, of {TRIALS}");
            assert!(alarms <= TRIALS / 100 && caught >= TRIALS * 95 / 100, "{alarms}, {caught}");
        }
    }

    #[test]
    fn each_interval_has_one_verdict() {
        let verdict = |low, high| Ratio { value: 1.0, interval: Some((low, high)) }.verdict(0.02);
        assert_eq!(verdict(1.001, 1.019), Verdict::Same);
        assert_eq!(verdict(1.001, 1.021), Verdict::Faster);
        assert_eq!(verdict(0.9, 0.999), Verdict::Slower);
        assert_eq!(verdict(0.9, 1.001), Verdict::Inconclusive);
    }
}
