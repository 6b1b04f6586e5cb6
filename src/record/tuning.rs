//! What `tune` stores: the candidate settings for a test, and how far each one got.
//!
//! `tune` has two stages. Screening drops the clearly slower candidates. Then the best few and the
//! default settings are compared in the final, on fresh samples.

use serde::{Deserialize, Serialize};

use super::comparison::Rules;

/// The search for one test's fastest settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Tuning {
    /// The rules for comparing the rows of the final.
    pub rules: Rules,
    pub candidates: Vec<Candidate>,
    /// The index of the row in which the default settings ran in the final.
    pub defaults: usize,
}

impl Tuning {
    /// Lists the index of every row that belongs to this tuning, from both stages.
    pub(super) fn rows(&self) -> Vec<usize> {
        let mut rows = vec![self.defaults];
        for candidate in &self.candidates {
            rows.push(candidate.row);
            if let Fate::Finalist(row) = candidate.fate {
                rows.push(row);
            }
        }
        rows
    }
}

/// One set of settings that `tune` tried.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Candidate {
    /// The index of the row that has the candidate's settings, and its samples from screening.
    pub row: usize,
    pub fate: Fate,
}

/// The outcome of screening for one candidate.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    /// It went on to the final. The value is the index of the row with its samples from there.
    Finalist(usize),
    /// Screening did not show it to be slower than the finalists, but the final had no room for it.
    Close,
    /// It was dropped as slower. The value is its rate divided by that of the fastest candidate.
    /// There is no value if it was dropped after a short trial prompt, before the test itself.
    Slower(Option<f64>),
    /// It did not run, because in this test it does the same work as the candidate with this index.
    SameAs(usize),
    /// It failed, and its row has the reason.
    Failed,
}
