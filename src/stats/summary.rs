//! Descriptive statistics: means, medians, percentiles and the standard deviation.

use serde::Serialize;
use statrs::statistics::{Data, Median, Statistics};

/// Returns the arithmetic mean, or `None` if there are no values.
pub fn mean(values: &[f64]) -> Option<f64> {
    if values.is_empty() { None } else { Some(values.mean()) }
}

/// Returns the sample standard deviation, which divides by n - 1 and so needs at least two values.
pub fn deviation(values: &[f64]) -> Option<f64> {
    if values.len() < 2 { None } else { Some(values.std_dev()) }
}

/// Returns the standard error of a mean of `count` values, as a share of that mean. A deviation of
/// zero gives `None`, since that is what other tools print when they took only one value.
pub fn relative_error(mean: f64, deviation: f64, count: usize) -> Option<f64> {
    let error = deviation / mean / (count as f64).sqrt();
    if error.is_finite() && error > 0.0 { Some(error) } else { None }
}

pub fn median(values: &[f64]) -> Option<f64> {
    if values.is_empty() { None } else { Some(Data::new(values.to_vec()).median()) }
}

/// Returns the mean without the lowest fifth and the highest fifth of the values, so that a few
/// stalls cannot move it far.
pub fn trimmed_mean(values: &[f64]) -> Option<f64> {
    // Adding 2 rounds the fifth to the nearest whole number.
    let fifth = (values.len() + 2) / 5;
    mean(&sorted(values)[fifth..values.len() - fifth])
}

/// Returns a percentile by the nearest-rank method: the lowest of the values that at least
/// `percent` percent of them do not exceed.
pub fn percentile(values: &[f64], percent: usize) -> Option<f64> {
    let rank = (percent * values.len()).div_ceil(100).max(1);
    sorted(values).get(rank - 1).copied()
}

fn sorted(values: &[f64]) -> Vec<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted
}

/// The usual statistics of some values, in the form that JSON outputs give them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Summary {
    pub count: usize,
    pub mean: f64,
    /// The sample standard deviation. A single value has none.
    pub sd: Option<f64>,
    /// The coefficient of variation, which is the standard deviation in percent of the mean.
    pub cv_percent: Option<f64>,
    pub min: f64,
    pub median: f64,
    pub max: f64,
}

impl Summary {
    /// Returns `None` if there are no values.
    pub fn of(values: &[f64]) -> Option<Self> {
        let mean = mean(values)?;
        let sd = deviation(values);
        let cv_percent = match sd {
            Some(sd) if mean != 0.0 => Some(100.0 * sd / mean),
            _ => None,
        };
        Some(Self {
            count: values.len(),
            mean,
            sd,
            cv_percent,
            min: values.min(),
            median: median(values)?,
            max: values.max(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn four_values_give_the_hand_calculation() {
        let values = [4.0, 1.0, 9.0, 2.0];
        let Summary { mean, sd, min, median, max, .. } = Summary::of(&values).unwrap();
        assert_eq!((mean as f32, min, median, max), (4.0, 1.0, 3.0, 9.0));
        assert!((sd.unwrap() - (38f64 / 3.0).sqrt()).abs() < 1e-12);
        assert_eq!(
            [50, 51, 99].map(|percent| percentile(&values, percent).unwrap()),
            [2.0, 4.0, 9.0]
        );
    }
}
