//! The speed sweeps of the local-ai-registry (GitHub: 0xSero/local-ai-registry), a public collection
//! to which people submit their measurements.
//!
//! A sweep is a JSON file about one "recipe", which is a model on some hardware and engine. Its `rows`
//! give rates by context size and concurrency, and its `metrics` give headline figures.

pub(super) mod read;
pub(super) mod write;
