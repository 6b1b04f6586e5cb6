//! Means and intervals for timings, which are skewed and resemble their neighbours.

mod ratio;
mod summary;

pub use ratio::{DEFAULT_DRIFT, DEFAULT_MARGIN, Ratio, Risk, Verdict};
pub(crate) use summary::{Summary, median, percentile, trimmed_mean};

use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::statistics::Statistics;

/// Values are averaged into this many batches, so that a longer series tolerates slower noise.
const BATCHES: usize = 8;

/// The correlation assumed between neighbouring batches. A short series cannot reveal its own,
/// nor the rare stalls that it missed; this value covers both in the simulation below.
const CORRELATION: f64 = 0.7;

/// `None` for no values.
pub fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.mean())
}

/// The sample standard deviation (n - 1).
pub fn deviation(values: &[f64]) -> Option<f64> {
    (values.len() > 1).then(|| values.std_dev())
}

/// The standard error of a mean of `count` values, as a share of it. Tools print a deviation of zero
/// for a single value, so that gives none.
pub(crate) fn relative_error(mean: f64, deviation: f64, count: usize) -> Option<f64> {
    let error = deviation / mean / (count as f64).sqrt();
    (error.is_finite() && error > 0.0).then_some(error)
}

/// The half-width of a 95% interval for the mean of a positive series, on a logarithmic scale.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Margin(pub f64);

impl Margin {
    /// `series` is in the order measured. One value gives no interval.
    pub fn of(series: &[f64]) -> Option<Self> {
        let count = series.len().min(BATCHES);
        let edge = |batch: usize| batch * series.len() / count;
        let batches: Vec<f64> =
            (0..count).map(|batch| series[edge(batch)..edge(batch + 1)].mean().ln()).collect();
        let spread = deviation(&batches)?;

        // Correlation both raises the variance of the mean and hides spread from the sample.
        let k = count as f64;
        let pairs = (0..count).flat_map(|i| (0..count).map(move |j| i.abs_diff(j) as i32));
        let of_mean = pairs.map(|lag| CORRELATION.powi(lag)).sum::<f64>() / (k * k);
        let visible = (1.0 - of_mean) * k / (k - 1.0);
        let quantile = StudentsT::new(0.0, 1.0, k - 1.0).ok()?.inverse_cdf(0.975);
        Some(Self(quantile * spread * (of_mean / visible).sqrt()))
    }

    /// The standard error, as a share of the mean, that would give this margin to many independent values.
    pub(crate) fn relative_error(self) -> f64 {
        self.0 / 1.96
    }

    /// The interval's low and high end.
    pub fn around(self, centre: f64) -> (f64, f64) {
        (centre * (-self.0).exp(), centre * self.0.exp())
    }
}

#[cfg(test)]
pub(crate) mod simulation;

#[cfg(test)]
mod tests {
    use super::simulation::Noise;
    use super::*;

    #[test]
    fn two_values_give_the_hand_calculation() {
        // t(1) = 12.706; the spread of ln 100 and ln 102 is 0.014003; 0.85 / 0.3 for correlation.
        let Margin(margin) = Margin::of(&[100.0, 102.0]).unwrap();
        assert!((margin - 12.706 * 0.014003 * (0.85f64 / 0.3).sqrt()).abs() < 1e-4, "{margin}");
    }

    #[test]
    fn fewer_than_two_values_give_no_interval() {
        assert_eq!(Margin::of(&[]), None);
        assert_eq!(Margin::of(&[5.0]), None);
    }

    #[test]
    fn intervals_cover_the_truth_under_skewed_and_correlated_noise() {
        const TRIALS: usize = 10_000;
        let short = [2, 3, 4, 5, 8, 10].into_iter().flat_map(|n| [(n, 0.0), (n, 0.5)]);
        for (length, correlation) in short.chain([(30, 0.5), (30, 0.7), (100, 0.9)]) {
            let mut noise = Noise::new(correlation, length as u64);
            let truth = noise.mean_speed();
            let covers = |_: &usize| {
                noise.restart();
                let speeds: Vec<f64> = (0..length).map(|_| 1.0 / noise.slowdown()).collect();
                let (low, high) = Margin::of(&speeds).unwrap().around(mean(&speeds).unwrap());
                (low..=high).contains(&truth)
            };
            let coverage = (0..TRIALS).filter(covers).count() as f64 / TRIALS as f64;
            println!("{length} values, correlation {correlation}: {coverage:.3}");
            assert!(coverage >= 0.93, "{length} values at {correlation}: {coverage}");
        }
    }
}
