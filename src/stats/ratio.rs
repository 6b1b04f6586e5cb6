//! The ratio of two rates, its interval, and the one verdict rule.

use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};

use super::{deviation, mean};

/// The chance that an interval misses the truth.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Risk(pub f64);

impl Risk {
    pub const USUAL: Self = Self(0.05);

    /// Each interval's, so that all `count` hold together.
    pub fn shared_by(self, count: usize) -> Self {
        Self(self.0 / count.max(1) as f64)
    }
}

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

fn quantile(freedom: f64, Risk(risk): Risk) -> Option<f64> {
    Some(StudentsT::new(0.0, 1.0, freedom).ok()?.inverse_cdf(1.0 - risk / 2.0))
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
    use super::*;

    #[test]
    fn three_pairs_give_the_hand_calculation() {
        // t(2) = 4.303, and the spread is 0.01.
        let ratio = Ratio::of_pairs(&[0.09, 0.1, 0.11], Risk::USUAL).unwrap();
        let (low, _) = ratio.interval.unwrap();
        assert!((low.ln() - (0.1 - 4.303 * 0.01 / 3f64.sqrt())).abs() < 1e-5);
        assert_eq!(Ratio::of_pairs(&[0.1], Risk::USUAL).unwrap().interval, None);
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
