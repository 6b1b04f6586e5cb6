//! Reads a stored record, and refuses one whose indices point at nothing.

use std::path::Path;

use serde_json::Value;

use super::bisection::{BisectAnswer, Bisection};
use super::comparison::Comparison;
use super::top_level::{FORMAT, Record, VERSION};
use super::tuning::{Fate, Tuning};
use crate::error::{Error, Result};
use crate::files;

impl Record {
    /// Opens a record of this release or an earlier one.
    pub fn read(path: &Path) -> Result<Self> {
        // Text that is not JSON gets the same message as JSON that is not a record.
        let json = serde_json::from_str(&files::read_text(path)?).unwrap_or(Value::Null);
        Self::from_json(json).map_err(|problem| Error::bad_file(path, problem))
    }

    /// The error says what is wrong with the JSON, and the caller adds the file's name.
    pub(crate) fn from_json(json: Value) -> Result<Self, String> {
        let version = match json["version"].as_u64() {
            Some(version) if json["format"] == FORMAT => version,
            _ => return Err("not an llm-dyno record".to_owned()),
        };
        if version != u64::from(VERSION) {
            return Err(format!("record version {version} needs a newer llm-dyno"));
        }
        let record: Self = serde_json::from_value(json).map_err(|cause| cause.to_string())?;
        if !record.has_valid_indices() {
            return Err("it refers to a model or a row that it lacks".to_owned());
        }
        Ok(record)
    }

    /// Tables and exports use these indices without checking them, so a bad one would be a panic.
    fn has_valid_indices(&self) -> bool {
        self.model_indices().iter().all(|&model| model < self.models.len())
            && self.row_indices().iter().all(|&row| row < self.rows.len())
            && self.comparison.as_ref().is_none_or(is_complete)
            && self.tunings.iter().all(has_original_of_each_repeat)
            && self.bisection.as_ref().is_none_or(has_all_its_commits)
    }

    fn model_indices(&self) -> Vec<usize> {
        let mut indices = Vec::new();
        indices.extend(self.rows.iter().map(|row| row.model));
        indices.extend(self.memory.iter().map(|row| row.model));
        indices.extend(self.series.iter().filter_map(|series| series.draft_model));
        indices
    }

    fn row_indices(&self) -> Vec<usize> {
        let mut indices = Vec::new();
        for series in &self.series {
            indices.extend(series.runs.iter().map(|run| run.row));
        }
        if let Some(comparison) = &self.comparison {
            for variant in &comparison.variants {
                indices.extend(&variant.rows);
            }
        }
        for tuning in &self.tunings {
            indices.extend(tuning.rows());
        }
        for step in self.bisection.iter().flat_map(|bisection| &bisection.steps) {
            if let BisectAnswer::Timed { row, baseline_row, .. } = step.answer {
                indices.extend([row, baseline_row]);
            }
        }
        indices
    }
}

/// Whether there are tests and variants, each variant has a row for every test, and each baseline
/// is one of the variants.
fn is_complete(comparison: &Comparison) -> bool {
    let tests = comparison.rules.len();
    let variants = comparison.variants.len();
    if tests == 0 || variants == 0 {
        return false;
    }
    comparison.variants.iter().all(|variant| {
        variant.rows.len() == tests && variant.baseline.is_none_or(|baseline| baseline < variants)
    })
}

/// Whether there is a good and a bad commit, and each step compares a commit with an earlier one.
fn has_all_its_commits(bisection: &Bisection) -> bool {
    let count = bisection.commits.len();
    let mut questions = bisection.steps.iter().map(|step| step.question);
    count >= 2 && questions.all(|it| it.baseline < it.commit && it.commit < count)
}

/// Whether each [`Fate::SameAs`] points at a candidate that really ran. Ranking follows these
/// links, and would never end if they formed a loop.
fn has_original_of_each_repeat(tuning: &Tuning) -> bool {
    for candidate in &tuning.candidates {
        let Fate::SameAs(index) = candidate.fate else { continue };
        let Some(original) = tuning.candidates.get(index) else { return false };
        if matches!(original.fate, Fate::SameAs(_)) {
            return false;
        }
    }
    true
}
