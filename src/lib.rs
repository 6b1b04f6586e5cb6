//! A benchmark for local LLM engines: prefill, decode and KV cache memory on llama.cpp and candle.
//!
//! A [`Store`] finds or downloads a [`Model`]. A [`Rig`] is an engine with that model loaded, and
//! times one [`Test`] at a time.
//!
//! The [`study`] module has a type for each measuring command. For example, [`study::Sweep`] does
//! what `bench` does. Each produces a [`record::Record`] with the raw samples, and
//! [`telemetry::warnings`] lists the reasons why a result in it may be unreliable.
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

pub mod builds;
#[doc(hidden)]
pub mod cli;
mod engine;
mod error;
mod files;
mod formats;
#[cfg(test)]
mod fuzzer;
mod measure;
pub mod model;
mod native;
mod progress;
pub mod record;
mod report;
mod scheduler;
pub mod stats;
pub mod study;
mod system;
pub mod telemetry;
pub mod units;
pub mod worker;

pub use error::{Error, Result};
pub use measure::Rig;
pub use model::{Model, Source, Store};
pub use native::allocations::CountingAllocator;
pub use progress::Progress;
pub use record::{EngineKind, Settings, Test};

/// Private items that this package's own tests and benches need. Any release may change them.
#[doc(hidden)]
pub mod internals {
    pub use crate::engine::fake::{Fake, Fault};
    pub use crate::engine::{Device, Engine, Loader, loader, set_thread_variables};
    pub use crate::files::list as list_files;
    pub use crate::formats::export::Export;
    pub use crate::formats::llama_bench::{csv, rows as bench_rows};
    pub use crate::formats::run_config::RunConfig;
    pub use crate::formats::suite::read as read_suite;
    pub use crate::formats::{Document, Fields};
    pub use crate::measure::matmul::Matmul;
    pub use crate::native::limits::explain_panics;
    pub use crate::native::scratch::fix_in_later_backends as fix_scratch_buffers;
    pub use crate::report::bench::table as bench_table;
    pub use crate::report::compare::live as compare_live;
    pub use crate::report::html::page;
    pub use crate::report::saved::compare as compare_saved;
    pub use crate::report::tune::{json as tune_json, text as tune_text};
    pub use crate::telemetry::peak::beyond_caches;
    pub use crate::telemetry::sampler::{Clock, Sampler, Subject};

    /// The modules that format the commands' results, for the snapshot tests.
    pub mod outputs {
        pub use crate::formats::{llama_bench, traces};
        pub use crate::report::{bench, compare, machine, memory, notes, profile, run, tune};
    }
}

// This makes `cargo test` compile the examples in docs/library.md.
#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct ManualExamples;
