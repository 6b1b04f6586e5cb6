//! Workers: each holds one model on one engine, and answers typed calls.
//!
//! A worker is usually a child process, so that an engine's abort costs a row and not the study.

pub(crate) mod calls;
mod child;
mod handle;
mod interrupt;
mod placement;
mod protocol;
mod serve;
mod stall;
mod state;

pub(crate) use handle::{Worker, inspect};
pub use interrupt::Interrupt;
pub use placement::{LoaderFactory, Placement};
pub use serve::serve;
pub(crate) use stall::StallLimit;
pub(crate) use state::{RigId, WorkerState};
