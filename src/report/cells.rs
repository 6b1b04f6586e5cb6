//! Formats the values that appear in the tables and sentences of several commands.

use crate::record::ModelInfo;
use crate::stats::Ratio;
use crate::units::Rate;

/// A table shows this in place of a value that is missing.
pub const ABSENT: &str = "-";

pub fn or_absent(value: Option<impl ToString>) -> String {
    match value {
        Some(value) => value.to_string(),
        None => ABSENT.to_owned(),
    }
}

/// Returns `12.34 ± 0.56`, or only the mean if there is no standard deviation.
pub fn mean_and_deviation(mean: f64, deviation: Option<f64>) -> String {
    match deviation {
        Some(deviation) => format!("{} ± {deviation:.2}", Rate(mean)),
        None => Rate(mean).to_string(),
    }
}

/// Returns the confidence interval of a ratio, such as `0.950 to 1.003`.
pub fn interval(ratio: Ratio) -> Option<String> {
    let (low, high) = ratio.interval?;
    // After very few rounds, an interval's end can have dozens of digits.
    let end = |end: f64| if end < 1000.0 { format!("{end:.3}") } else { "over 1000".into() };
    Some(format!("{} to {}", end(low), end(high)))
}

/// Returns ` (0.950 to 1.003)` for use in a sentence, or nothing if the ratio has no interval.
pub fn interval_in_parentheses(ratio: Ratio) -> String {
    match interval(ratio) {
        Some(interval) => format!(" ({interval})"),
        None => String::new(),
    }
}

/// Writes a ratio as a change in percent, with its interval: `+5.0% (+3.1% to +6.9%)`.
pub fn percent_change(ratio: Ratio) -> String {
    let change = |ratio: f64| format!("{:+.1}%", 100.0 * (ratio - 1.0));
    match ratio.interval {
        Some((low, high)) => {
            format!("{} ({} to {})", change(ratio.value), change(low), change(high))
        }
        None => change(ratio.value),
    }
}

/// Names the model at `index` by the last part of its path, or by the whole path if another model's
/// ends the same. A synthetic model is marked as such.
pub fn model_label(models: &[ModelInfo], index: usize) -> String {
    let model = &models[index];
    let is_ambiguous = models
        .iter()
        .any(|other| other.name != model.name && other.short_name() == model.short_name());
    let name = if is_ambiguous { &model.name } else { model.short_name() };
    model.facts.marked(name)
}
