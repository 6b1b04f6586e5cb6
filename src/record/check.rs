//! The result of one check, as `gpu-check` and `run` store it.

use serde::{Deserialize, Serialize};

use super::choices::Outcome;

/// A condition that was tested, and whether it held.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Check {
    pub name: String,
    pub status: Outcome,
    /// What was observed, in words for the user.
    pub evidence: String,
}

impl Check {
    /// The name of the check that a reply is valid under the request's JSON schema.
    pub(crate) const SCHEMA: &str = "schema";

    pub(crate) fn new(name: impl Into<String>, has_passed: bool, evidence: String) -> Self {
        let status = if has_passed { Outcome::Ok } else { Outcome::Failed };
        Self { name: name.into(), status, evidence }
    }
}
