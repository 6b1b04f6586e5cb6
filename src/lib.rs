//! A benchmark for local LLM engines: prefill, decode and KV cache memory on llama.cpp and candle.
//!
//! A [`Store`] gets a [`Model`], a [`Rig`] times it, and a [`study::Sweep`] runs a whole grid
//! into a [`record::Record`].
//!
//! ```no_run
//! use llm_dyno::{EngineKind, Rig, Settings, Store, Test};
//!
//! let model = Store::default().get(&"model.gguf".parse()?)?;
//! let test = Test::decode(128).at_depth(4096);
//! let mut rig = Rig::open(&model, &Settings::new(EngineKind::Llama), test.context())?;
//! println!("{test} took {:?}", rig.time(test)?);
//! # Ok::<(), llm_dyno::Error>(())
//! ```

#[doc(hidden)]
pub mod cli;
pub mod engine;
mod error;
pub mod files;
pub mod formats;
#[cfg(test)]
mod fuzzer;
mod measure;
pub mod model;
mod native;
mod progress;
pub mod record;
pub mod report;
pub mod stats;
pub mod study;
pub mod telemetry;
pub mod units;
pub mod worker;

pub use error::{Error, Result};
pub use measure::Rig;
pub use measure::product::{Product, ProductRig};
pub use model::{Model, Source, Store};
pub use native::allocations::CountingAllocator;
pub use progress::Progress;
pub use record::{EngineKind, Settings, Test};

#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct ManualExamples;
