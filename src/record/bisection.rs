//! What `bisect` stores: the commits in question, and each comparison that it made.

use serde::{Deserialize, Serialize};

use super::comparison::Rules;
use super::settings::{Settings, Test};

/// The search for the first slow commit. Where it stands follows from its steps alone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Bisection {
    /// The good commit, then each of its descendants in order, and last the bad commit.
    pub commits: Vec<Commit>,
    /// The settings of every row, without a build.
    pub settings: Settings,
    pub tests: Vec<Test>,
    /// The arguments with which CMake builds each commit, without personal names.
    pub cmake_arguments: Vec<String>,
    pub steps: Vec<BisectStep>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Commit {
    pub hash: String,
    /// The first line of its message.
    pub subject: String,
}

impl Commit {
    pub fn short_hash(&self) -> String {
        format!("{:.10}", self.hash)
    }
}

/// One comparison that is to be made. `commit` and `baseline` are indices into the commits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct BisectQuestion {
    pub stage: BisectStage,
    pub commit: usize,
    pub baseline: usize,
    pub test: Test,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum BisectStage {
    /// Is the bad commit really slower than the good one?
    Regression,
    /// Does a commit between them have that slowdown?
    Search,
    /// Is the commit that the search found really slower than its parent?
    Confirmation,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct BisectStep {
    pub question: BisectQuestion,
    pub answer: BisectAnswer,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum BisectAnswer {
    /// `row` and `baseline_row` are indices into the record's rows, which took turns.
    Timed { row: usize, baseline_row: usize, rules: Rules, is_slow: bool },
    /// The commit could not be built or run, for this reason.
    Skipped(String),
}
