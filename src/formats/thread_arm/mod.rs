//! The `thread-arm` format: the JSON of a published experiment on Ollama's thread count. An "arm" is
//! one side of that experiment: several runs of one request at one thread count, and their summaries.
//!
//! The experiment's script has no published schema, so the fields were worked out from its output.
//! Its decode rate divides n tokens by the time in which n - 1 were generated. We write that rate,
//! but show rates over n - 1, as for every other format.

pub(super) mod read;
mod summaries;
pub(super) mod write;
