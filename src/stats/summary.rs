//! The plain description of a few values.

use serde::Serialize;
use statrs::statistics::{Data, Median, Statistics};

pub fn median(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| Data::new(values.to_vec()).median())
}

/// The mean without the lowest fifth and the highest, which stalls cannot move far.
pub fn trimmed_mean(values: &[f64]) -> Option<f64> {
    let (mut sorted, left_out) = (values.to_vec(), (values.len() + 2) / 5);
    sorted.sort_by(f64::total_cmp);
    super::mean(&sorted[left_out..values.len() - left_out])
}

/// By nearest rank: the least value that `percent` of them do not exceed.
pub fn percentile(values: &[f64], percent: usize) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get((percent * values.len()).div_ceil(100).max(1) - 1).copied()
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Summary {
    pub count: usize,
    pub mean: f64,
    /// With n - 1, and so absent for one value.
    pub sd: Option<f64>,
    pub cv_percent: Option<f64>,
    pub min: f64,
    pub median: f64,
    pub max: f64,
}

impl Summary {
    pub fn of(values: &[f64]) -> Option<Self> {
        let (mean, sd) = (super::mean(values)?, super::deviation(values));
        Some(Self {
            count: values.len(),
            mean,
            sd,
            cv_percent: sd.filter(|_| mean != 0.0).map(|sd| 100.0 * sd / mean),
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
        assert_eq!([50, 51, 99].map(|rank| percentile(&values, rank).unwrap()), [2.0, 4.0, 9.0]);
    }
}
