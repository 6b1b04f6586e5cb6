//! The verdicts of `compare`, whether it measured live or read saved results, and the check that
//! `--fail-if-slower` makes on them.

use serde::Serialize;
use serde_json::json;

use super::cells::{interval, or_absent};
use super::table::Table;
use crate::formats::{Fields, fields};
use crate::record::Status;
use crate::stats::{Ratio, Verdict};

/// How one rate compares with the baseline's.
pub struct Finding {
    pub label: String,
    /// The rate divided by the baseline's. This is `None` if either has no rate.
    pub ratio: Option<Ratio>,
    pub verdict: Verdict,
    /// Whether a side lacks some of its passes or rounds, because its run was stopped.
    pub is_interrupted: bool,
    /// The remaining fields of its JSON. Among them are both sides: the baseline `a`, and `b`.
    pub(super) details: Fields,
}

#[derive(Default)]
pub struct Findings {
    pub all: Vec<Finding>,
    /// The Markdown that `compare` prints.
    pub text: String,
    pub notes: Vec<String>,
    /// A message for each file that lacks some of the baseline's rows.
    pub(super) missing: Vec<String>,
}

/// The outcome of `--fail-if-slower` for one finding.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Gate {
    Passed,
    Failed,
    Undecided,
}

impl Finding {
    /// Decides by the whole interval, never by the ratio alone. `share` is the slowdown that is
    /// allowed, such as 0.03.
    fn gate(&self, share: f64) -> Gate {
        // Without a rate, the check could not be made, and that must not look like a pass.
        let Some(ratio) = self.ratio else { return Gate::Failed };
        match ratio.is_slower_by(share) {
            Some(true) => Gate::Failed,
            Some(false) if !self.is_interrupted => Gate::Passed,
            _ => Gate::Undecided,
        }
    }

    fn status(&self) -> &'static str {
        if self.is_interrupted {
            Status::INTERRUPTED
        } else if self.ratio.is_some() {
            "ok"
        } else {
            "failed"
        }
    }

    /// Returns the verdict as tables and sentences show it.
    pub(super) fn verdict_text(&self) -> String {
        mark_if_interrupted(&self.verdict.to_string(), self.is_interrupted)
    }

    /// Returns the ratio with its interval, such as `0.950 (0.900 to 1.003)`.
    fn ratio_text(&self) -> Option<String> {
        let ratio = self.ratio?;
        let range = interval(ratio).unwrap_or("no interval".into());
        Some(format!("{:.3} ({})", ratio.value, mark_if_interrupted(&range, self.is_interrupted)))
    }

    fn fields(&self, fail_if_slower: Option<f64>) -> Fields {
        let (low, high) = self.ratio.and_then(|ratio| ratio.interval).unzip();
        let mut all = fields(json!({
            "ratio": self.ratio.map(|ratio| ratio.value),
            "ratio_ci_low": low,
            "ratio_ci_high": high,
            "verdict": self.verdict,
            "gate": fail_if_slower.map(|share| self.gate(share)),
            "status": self.status(),
        }));
        all.extend(self.details.clone());
        all
    }
}

impl Findings {
    /// Returns a JSON object for each finding. `fail_if_slower` is that flag's value, if it was given.
    pub fn rows(&self, fail_if_slower: Option<f64>) -> Vec<Fields> {
        self.all.iter().map(|finding| finding.fields(fail_if_slower)).collect()
    }

    /// Returns a message for each rate that is known to be slower by more than `share`, or is missing.
    pub fn regressions(&self, share: f64) -> Vec<String> {
        let mut lines = Vec::new();
        for finding in self.with_gate(Gate::Failed, share) {
            let label = &finding.label;
            lines.push(match finding.ratio_text() {
                Some(ratio) => {
                    format!("{label} is more than {} slower: its ratio is {ratio}", percent(share))
                }
                None => format!("{label} has no rate to compare"),
            });
        }
        lines.extend(self.missing.clone());
        lines
    }

    /// Returns one message about all the rates that may or may not be slower by more than `share`.
    pub fn undecided(&self, share: f64) -> Option<String> {
        let undecided = self.with_gate(Gate::Undecided, share);
        let value = |finding: &Finding| finding.ratio.map_or(0.0, |ratio| ratio.value);
        let lowest = undecided.iter().min_by(|a, b| value(a).total_cmp(&value(b)))?;
        Some(format!(
            "these results cannot tell whether {} of {} rates are more than {} slower, so those do not fail the gate; the lowest is {}, with a ratio of {}",
            undecided.len(),
            self.all.len(),
            percent(share),
            lowest.label,
            lowest.ratio_text()?
        ))
    }

    fn with_gate(&self, gate: Gate, share: f64) -> Vec<&Finding> {
        self.all.iter().filter(|finding| finding.gate(share) == gate).collect()
    }
}

pub fn mark_if_interrupted(text: &str, is_interrupted: bool) -> String {
    if is_interrupted { format!("{text}, {}", Status::INTERRUPTED) } else { text.to_owned() }
}

/// Writes a share as a percentage with up to two decimals: 0.025 becomes `2.5%`.
pub fn percent(share: f64) -> String {
    format!("{}%", (1e4 * share).round() / 100.0)
}

/// Adds the two columns that show each line's ratio and its interval.
pub fn add_ratios(table: &mut Table, ratios: &[Option<Ratio>]) {
    let value = |ratio: Ratio| format!("{:.3}", ratio.value);
    table.right("ratio", ratios.iter().map(|ratio| or_absent(ratio.map(value))));
    table.right("interval", ratios.iter().map(|ratio| or_absent(ratio.and_then(interval))));
}
