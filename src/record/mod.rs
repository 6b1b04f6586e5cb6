//! The stored result: raw samples, and everything needed to judge and repeat them.
//!
//! Start at [`Record`]. No rate, interval or ranking is stored. Methods such as [`Row::estimate`]
//! work them out from the samples.

mod analysis;
mod bisection;
mod build;
mod check;
mod choices;
mod comparison;
mod effective;
mod engine_kind;
mod fill_check;
mod machine;
mod memory;
mod model;
mod profile;
mod read;
mod redact;
mod request;
mod row;
mod run;
mod sample;
mod save;
#[cfg(test)]
mod schema;
mod settings;
mod telemetry;
mod top_level;
mod tuning;

pub use analysis::{BisectState, Breakdown, Estimate, Required, Total};
pub(crate) use analysis::{Rank, Ranked};
pub use bisection::*;
pub use build::*;
pub use check::Check;
pub use choices::*;
pub use comparison::*;
pub use effective::*;
pub use fill_check::FillCheck;
pub use machine::Machine;
pub use memory::*;
pub use model::*;
pub use profile::*;
pub(crate) use redact::Redactor;
pub use request::*;
pub use row::*;
pub use run::*;
pub use sample::*;
pub use save::RecordFile;
pub use settings::*;
pub use telemetry::*;
pub use top_level::{DriftProbe, MemoryRow, Record};
pub use tuning::*;

pub use crate::system::default_threads;
