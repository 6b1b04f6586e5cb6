//! The `benchmark-result-1.0.0` format, which the Python harness in the GitHub repository
//! hugosmoreira/qwen38-27b-rtx4070ti-windows-benchmark writes. One JSON file holds several runs of one
//! request against llama-server, the telemetry of each run, and summaries over the runs.

mod keys;
pub(super) mod read;
mod runs;
mod summaries;
pub(super) mod write;
