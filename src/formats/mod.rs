//! Reads and writes the results and configs of other tools.
//!
//! Every reader turns a result file into the entries of a [`Document`], and `readers.rs` lists the
//! readers. Every writer turns a record into the files of an export, and `writers.rs` lists them.

pub mod audit;
mod batched_bench;
mod benchmark_result;
mod document;
pub mod entry;
pub mod export;
pub mod flags;
#[cfg(test)]
mod fuzz;
mod json;
pub mod llama_bench;
mod markdown;
pub mod matching;
mod own;
mod readers;
mod registry;
pub mod run_config;
pub mod setup;
pub mod suite;
mod thread_arm;
pub mod traces;
mod writers;

pub use document::Document;
pub use json::Fields;
pub(crate) use json::{fields, merged};
