//! The 95% confidence interval for the mean of one series of rates. docs/method.md has the formula.

use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::statistics::Statistics;

use super::summary::deviation;

/// A series is cut into at most this many batches of neighbouring values, and the interval comes
/// from the batches' means. A longer series has longer batches, which average out slower noise.
/// docs/method.md calls them blocks, since they have nothing to do with llama.cpp's batches.
const MOST_BATCHES: usize = 8;

/// The correlation that is assumed between neighbouring batches. A short series cannot reveal its
/// true correlation, nor the rare stalls that it happened to miss. With this value, the intervals
/// allow for both in the simulation in this file's tests.
const CORRELATION: f64 = 0.7;

/// A 95% interval of a normal distribution reaches this many standard deviations to each side.
const NORMAL_QUANTILE_95: f64 = 1.96;

/// The half-width of a 95% interval for the mean of a series of positive values. It is on a
/// logarithmic scale, so a margin of 0.02 means about 2% to each side.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Margin(pub f64);

impl Margin {
    /// `series` must be in the order in which it was measured. With fewer than two values there is
    /// no interval.
    pub fn of(series: &[f64]) -> Option<Self> {
        let log_means = log_means_of_batches(series);
        let spread = deviation(&log_means)?;
        let batches = log_means.len() as f64;

        // Correlation makes the mean less certain, and it also makes the batches look more alike
        // than they are. Both variances here are shares of a single batch's true variance. The
        // variance of a mean is the average covariance of all pairs of its values, which as such a
        // share is their average correlation. `spread` is measured around that mean, so it cannot
        // see the part by which the mean itself is off. `visible_variance` is the part that
        // remains, times the k / (k - 1) of a sample variance. Dividing by it recovers the true
        // variance.
        let variance_of_mean = mean_correlation(log_means.len());
        let visible_variance = (1.0 - variance_of_mean) * batches / (batches - 1.0);

        // A 95% interval leaves out 2.5% on each side.
        let quantile = StudentsT::new(0.0, 1.0, batches - 1.0).ok()?.inverse_cdf(0.975);
        Some(Self(quantile * spread * (variance_of_mean / visible_variance).sqrt()))
    }

    /// Converts the margin to a standard error, as a share of the mean. The conversion treats the
    /// interval as that of a normal distribution.
    pub(crate) fn relative_error(self) -> f64 {
        self.0 / NORMAL_QUANTILE_95
    }

    /// Returns the low and the high end of the interval around the mean `centre`.
    pub fn around(self, centre: f64) -> (f64, f64) {
        (centre * (-self.0).exp(), centre * self.0.exp())
    }
}

/// Cuts the series into batches of about equal length, and returns the logarithm of each one's mean.
fn log_means_of_batches(series: &[f64]) -> Vec<f64> {
    let batches = series.len().min(MOST_BATCHES);
    let mut log_means = Vec::new();
    for batch in 0..batches {
        let start = batch * series.len() / batches;
        let end = (batch + 1) * series.len() / batches;
        log_means.push(series[start..end].mean().ln());
    }
    log_means
}

/// Averages the assumed correlation over all pairs of batches, including each batch with itself.
/// Two batches that are n places apart have the correlation `CORRELATION` to the power of n.
fn mean_correlation(batches: usize) -> f64 {
    let mut sum = 0.0;
    for first in 0..batches {
        for second in 0..batches {
            sum += CORRELATION.powi(first.abs_diff(second) as i32);
        }
    }
    sum / (batches * batches) as f64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stats::simulation::Noise;
    use crate::stats::summary::mean;

    #[test]
    fn two_values_give_the_hand_calculation() {
        // Student's t for one degree of freedom is 12.706. The standard deviation of ln 100 and
        // ln 102 is 0.014003. The variance of the mean is 0.85, and the visible variance is 0.3.
        let Margin(margin) = Margin::of(&[100.0, 102.0]).unwrap();
        assert!((margin - 12.706 * 0.014003 * (0.85f64 / 0.3).sqrt()).abs() < 1e-4, "{margin}");
    }

    #[test]
    fn fewer_than_two_values_give_no_interval() {
        assert_eq!(Margin::of(&[]), None);
        assert_eq!(Margin::of(&[5.0]), None);
    }

    /// Simulates many series, and returns the share of them whose interval holds the true mean.
    fn coverage(length: usize, correlation: f64) -> f64 {
        const TRIALS: usize = 10_000;
        let mut noise = Noise::new(correlation, length as u64);
        let true_mean = noise.mean_speed();
        let mut covered = 0;
        for _ in 0..TRIALS {
            noise.restart();
            let speeds: Vec<f64> = (0..length).map(|_| 1.0 / noise.slowdown()).collect();
            let (low, high) = Margin::of(&speeds).unwrap().around(mean(&speeds).unwrap());
            if (low..=high).contains(&true_mean) {
                covered += 1;
            }
        }
        f64::from(covered) / TRIALS as f64
    }

    #[test]
    fn intervals_cover_the_truth_under_skewed_and_correlated_noise() {
        let check = |length: usize, correlation: f64| {
            let coverage = coverage(length, correlation);
            println!("{length} values, correlation {correlation}: {coverage:.3}");
            assert!(coverage >= 0.93, "{length} values at {correlation}: {coverage}");
        };
        for length in [2, 3, 4, 5, 8, 10] {
            check(length, 0.0);
            check(length, 0.5);
        }
        check(30, 0.5);
        check(30, 0.7);
        check(100, 0.9);
    }
}
