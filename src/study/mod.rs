//! The studies, of which there is one for each command that measures. A study says what to measure
//! next and when to stop, and leaves loading, crashes and saving to the scheduler.
//!
//! docs/glossary.md defines the terms case, row, rig, group, turn, pass, slice and round. Where a
//! method takes a `command`, that is the command line to note in the record.

mod bisect;
mod compare;
mod gpu_check;
mod inventory;
mod logit_check;
mod memory;
mod pace;
mod paired;
mod preset;
mod profile;
mod quality;
mod repetition;
mod requests;
mod row_limit;
mod screening;
mod slicing;
mod stopping;
mod sweep;
mod tune;
mod tune_grid;
mod tune_work;
mod turns;
mod validation;
mod workloads;

pub use bisect::BisectStudy;
pub use compare::CompareStudy;
pub(crate) use gpu_check::GpuCheck;
pub(crate) use inventory::Inventory;
pub use memory::MemoryStudy;
pub(crate) use preset::RegistryPreset;
pub use profile::ProfileStudy;
pub use quality::QualityText;
pub use requests::RequestStudy;
pub use row_limit::MAX_ROWS;
pub(crate) use row_limit::check_row_count;
pub use sweep::{Event, PlannedCache, Sweep};
pub use tune::TuneStudy;
pub use workloads::built_in;

pub use crate::measure::respond::Prompt;
pub use crate::scheduler::{Case, Observer, Runner};
