//! The output of `run`. A run is one real request, and a series is all the runs of one request with
//! one set-up and one mode of speculative decoding.

mod json;
mod messages;
mod metrics;
mod series;
mod tables;

pub use json::rows;
pub(super) use messages::{conclusions, label, notes};
pub use tables::text;
