//! The ratio of two rates, its interval, and the one verdict rule.

use serde::{Deserialize, Serialize};
use statrs::distribution::{ContinuousCDF, Normal, StudentsT};

use super::{deviation, mean};

/// The chance that an interval misses the truth.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(try_from = "f64")]
pub struct Risk(pub f64);

impl TryFrom<f64> for Risk {
    type Error = String;

    fn try_from(chance: f64) -> Result<Self, String> {
        let is_valid = chance > 0.0 && chance < 1.0;
        is_valid.then_some(Self(chance)).ok_or(format!("a risk of {chance} is not between 0 and 1"))
    }
}

impl Risk {
    /// That of a 95% interval.
    pub const USUAL: Self = Self(0.05);

    /// Each interval's, so that all `count` hold together.
    pub(crate) fn shared_by(self, count: usize) -> Self {
        Self(self.0 / count.max(1) as f64)
    }
}

/// What an interval says of B against A.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Faster,
    Slower,
    Same,
    Inconclusive,
}

impl std::fmt::Display for Verdict {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// B's rate over A's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ratio {
    pub value: f64,
    /// Absent while there are too few samples.
    pub interval: Option<(f64, f64)>,
}

/// Differences within this share count as none.
pub const DEFAULT_MARGIN: f64 = 0.02;

/// The share by which one run may be slower than another of the very same thing, because the machine's
/// speed changed in between. Shared and virtual machines drift this much, and no run's own samples show it.
pub const DEFAULT_DRIFT: f64 = 0.3;

/// The standard error assumed for a rate whose file gives no spread: that of one pass on a noisy machine.
const UNKNOWN_NOISE: f64 = 0.1;

/// The part of a race's risk that is spent on stopping early.
const EARLY_SHARE: f64 = 0.3;

fn quantile(freedom: f64, Risk(risk): Risk) -> Option<f64> {
    let level = 1.0 - risk / 2.0;
    if freedom.is_infinite() {
        return Some(Normal::standard().inverse_cdf(level));
    }
    Some(StudentsT::new(0.0, 1.0, freedom).ok()?.inverse_cdf(level))
}

/// The radius, in sample deviations, of Wang and Ramdas's confidence sequence for the t-test
/// (arXiv:2310.03722). It has none for the first few values.
fn deviations_at_any_time(count: usize, Risk(risk): Risk) -> Option<f64> {
    /// Of the prior. This one is narrowest from ten to thirty values.
    const PRECISION: f64 = 0.25;
    let (count, weight) = (count as f64, count as f64 + PRECISION);
    let threshold = (risk * risk * PRECISION / weight).powf(count.recip());
    let room = threshold * weight - PRECISION;
    (room > 0.0).then(|| ((count - 1.0) / count * weight * (1.0 - threshold) / room).sqrt())
}

impl Ratio {
    fn of_logarithms(centre: f64, radius: Option<f64>) -> Self {
        let interval = radius.map(|radius| ((centre - radius).exp(), (centre + radius).exp()));
        Self { value: centre.exp(), interval }
    }

    /// From the logarithms of independent pairs' ratios, whose number was fixed beforehand.
    pub fn of_pairs(logs: &[f64], risk: Risk) -> Option<Self> {
        let count = logs.len() as f64;
        let radius = || Some(quantile(count - 1.0, risk)? * deviation(logs)? / count.sqrt());
        Some(Self::of_logarithms(mean(logs)?, radius()))
    }

    /// As `of_pairs`, for a race that is looked at after every pair: the chance that any look misses
    /// is `risk`. Most of that is kept for the last, whose moment must not depend on the ratios.
    pub(crate) fn in_race(logs: &[f64], Risk(risk): Risk, is_last_look: bool) -> Option<Self> {
        if is_last_look {
            return Self::of_pairs(logs, Risk((1.0 - EARLY_SHARE) * risk));
        }
        let radius = || {
            Some(deviations_at_any_time(logs.len(), Risk(EARLY_SHARE * risk))? * deviation(logs)?)
        };
        Some(Self::of_logarithms(mean(logs)?, radius()))
    }

    /// From two runs that did not take turns, each a mean with its standard error as a share of it.
    ///
    /// The interval joins the noise within each run and the `drift` between them. Drift is the larger
    /// part and is given, not estimated, so a run of two passes does not need Student's wide quantile.
    /// It moves all rows of a run alike, so it does not grow as `risk` is shared among them.
    pub(crate) fn of_separate_runs(
        ours: (f64, Option<f64>),
        baseline: (f64, Option<f64>),
        drift: f64,
        risk: Risk,
    ) -> Self {
        let noise = ours.1.unwrap_or(UNKNOWN_NOISE).hypot(baseline.1.unwrap_or(UNKNOWN_NOISE));
        let radius =
            quantile(f64::INFINITY, risk).map(|errors| (errors * noise).hypot((1.0 - drift).ln()));
        Self::of_logarithms((ours.0 / baseline.0).ln(), radius)
    }

    /// Whether the rate is lower than the baseline's by more than `share`. `None` if the interval
    /// allows both.
    pub fn is_slower_by(&self, share: f64) -> Option<bool> {
        let ((low, high), limit) = (self.interval?, 1.0 - share);
        if high < limit {
            Some(true)
        } else if low >= limit {
            Some(false)
        } else {
            None
        }
    }

    /// `Same` if the interval lies within `margin`, a share; otherwise by its side of 1.
    pub fn verdict(&self, margin: f64) -> Verdict {
        match self.interval {
            Some((low, high)) if low >= 1.0 / (1.0 + margin) && high <= 1.0 + margin => {
                Verdict::Same
            }
            Some((low, _)) if low > 1.0 => Verdict::Faster,
            Some((_, high)) if high < 1.0 => Verdict::Slower,
            _ => Verdict::Inconclusive,
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};
    use rand_distr::StandardNormal;

    use super::super::simulation::Noise;
    use super::super::trimmed_mean;
    use super::*;

    #[test]
    fn three_pairs_give_the_hand_calculation() {
        // t(2) = 4.303, and the spread is 0.01.
        let ratio = Ratio::of_pairs(&[0.09, 0.1, 0.11], Risk::USUAL).unwrap();
        let (low, _) = ratio.interval.unwrap();
        assert!((low.ln() - (0.1 - 4.303 * 0.01 / 3f64.sqrt())).abs() < 1e-5);
        assert_eq!(Ratio::of_pairs(&[0.1], Risk::USUAL).unwrap().interval, None);
    }

    /// The verdict that a race of up to 40 rounds ends with, when B's true rate is `truth` times A's.
    fn race(rng: &mut StdRng, noise: &mut Noise, truth: f64, offset: f64, risk: Risk) -> Verdict {
        let (mut rounds, mut drift) = (Vec::new(), 0.0);
        for _ in 0..40 {
            // One process in twenty is far slower than its like.
            let mut process = || {
                offset * rng.sample::<f64, _>(StandardNormal)
                    + if rng.random_bool(0.05) { 3.0 * offset } else { 0.0 }
            };
            let offsets = [process(), process() - truth.ln()];
            let burst = rng.random_range(0..60)..rng.random_range(0..24);
            let cycle = |cycle: usize| {
                let (mut times, first) = ([0.0; 2], rng.random_range(0..2));
                for (turn, side) in [first, 1 - first].into_iter().enumerate() {
                    drift += 0.002 * rng.sample::<f64, _>(StandardNormal) + 0.0005;
                    let is_hit = burst.contains(&(2 * cycle + turn));
                    times[side] =
                        offsets[side] + drift + noise.slowdown().ln() + f64::from(u8::from(is_hit));
                }
                times[0] - times[1]
            };
            rounds.extend(trimmed_mean(&Vec::from_iter((0..8).map(cycle))));
            match Ratio::in_race(&rounds, risk, rounds.len() == 40).unwrap().verdict(DEFAULT_MARGIN)
            {
                Verdict::Inconclusive => {}
                known => return known,
            }
        }
        Verdict::Inconclusive
    }

    #[test]
    fn looking_after_every_round_raises_few_false_alarms_and_finds_real_changes() {
        const TRIALS: usize = 4000;
        let mut rng = StdRng::seed_from_u64(8);
        for (correlation, offset, rows) in
            [(0.0, 0.0, 1), (0.9, 0.01, 1), (0.99, 0.05, 1), (0.9, 0.02, 5)]
        {
            let (mut noise, risk) = (Noise::new(correlation, 1), Risk(0.01).shared_by(rows));
            let mut alarm = || {
                matches!(
                    race(&mut rng, &mut noise, 1.0, offset, risk),
                    Verdict::Faster | Verdict::Slower
                )
            };
            let alarms = (0..TRIALS).filter(|_| (0..rows).any(|_| alarm())).count();
            println!(
                "correlation {correlation}, offset {offset}, {rows} rows: {alarms} of {TRIALS}"
            );
            assert!(alarms <= TRIALS / 100, "{alarms} false alarms");
        }
        let mut noise = Noise::new(0.9, 2);
        let found = (0..100)
            .filter(|_| race(&mut rng, &mut noise, 0.95, 0.01, Risk(0.01)) == Verdict::Slower);
        assert!(found.count() >= 90);
    }

    #[test]
    fn separate_runs_on_a_drifting_machine_seldom_differ_and_a_halved_rate_does() {
        const TRIALS: usize = 4000;
        let (mut rng, mut noise) = (StdRng::seed_from_u64(3), Noise::new(0.5, 3));
        for passes in [2, 3, 5] {
            // Each run meets the machine at a speed of its own, the fastest 30% above the slowest.
            let mut run = |truth: f64| {
                noise.restart();
                let speed = truth * rng.random_range(1.0..1.3);
                let rates = Vec::from_iter((0..passes).map(|_| speed / noise.slowdown()));
                let rate = mean(&rates).unwrap();
                (rate, super::super::relative_error(rate, deviation(&rates).unwrap(), passes))
            };
            // The gate fails if either of two rows does.
            let mut fails = |truth: f64| {
                let risk = Risk::USUAL.shared_by(2);
                let rows = [(); 2]
                    .map(|()| Ratio::of_separate_runs(run(truth), run(1.0), DEFAULT_DRIFT, risk));
                rows.iter().any(|ratio| ratio.is_slower_by(0.03) == Some(true))
            };
            let alarms = (0..TRIALS).filter(|_| fails(1.0)).count();
            let caught = (0..TRIALS).filter(|_| fails(0.5)).count();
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
