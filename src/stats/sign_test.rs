//! A sequential sign test, which decides whether something happens more often than not.

use super::ratio::Risk;

/// The test weighs even odds against each of these probabilities. A high one decides soon if the
/// outcomes are nearly unanimous, and a low one can find a slight majority.
const ALTERNATIVES: [f64; 3] = [0.6, 0.7, 0.85];

/// Returns whether true or false is the more probable outcome, or `None` if they cannot tell yet.
///
/// This may be asked again after every outcome. By Ville's inequality, the chance that a likelihood
/// ratio ever reaches 1 / `risk` on the wrong side is at most `risk`.
pub(crate) fn is_usually_true(
    outcomes: impl Iterator<Item = bool>,
    Risk(risk): Risk,
) -> Option<bool> {
    let (mut trues, mut falses) = (0, 0);
    for outcome in outcomes {
        if outcome { trues += 1 } else { falses += 1 }
    }
    let is_proven = |agreeing: i32, disagreeing: i32| {
        let likelihood_ratio = |p: f64| {
            (f64::from(agreeing) * (2.0 * p).ln() + f64::from(disagreeing) * (2.0 - 2.0 * p).ln())
                .exp()
        };
        let mean =
            ALTERNATIVES.map(likelihood_ratio).iter().sum::<f64>() / ALTERNATIVES.len() as f64;
        mean >= 1.0 / risk
    };
    is_proven(trues.max(falses), trues.min(falses)).then_some(trues > falses)
}
