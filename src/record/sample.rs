//! The raw timings that every rate is derived from.

use serde::{Deserialize, Serialize};

use crate::units::{Nanos, Tokens};

/// The two kinds of work that an engine does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// A prompt is processed in batches. llama-bench calls this pp.
    Prefill,
    /// Tokens are generated one at a time. llama-bench calls this tg.
    Decode,
}

/// One timing: of a prompt, or of a slice of a generation, which is a few tokens in a row.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Sample {
    pub phase: Phase,
    /// The number of tokens that each sequence was fed.
    pub tokens: Tokens,
    /// How long that took.
    pub time_ns: Nanos,
    /// When the sample ended, counted from the record's creation.
    pub at_ns: Nanos,
}

/// The samples of one run through a test: first the prompt, and then each slice of the generation.
/// Commands other than `bench` group their samples differently, as [`Row::passes`] explains.
///
/// [`Row::passes`]: crate::record::Row::passes
pub type Pass = Vec<Sample>;
