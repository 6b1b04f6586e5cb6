//! The figures that are derived from a record. Most are methods of the stored types.

mod bisection;
mod breakdown;
mod comparison;
mod estimate;
mod ranking;
mod recommendation;
mod request_figures;
mod required_memory;

pub use bisection::BisectState;
pub use breakdown::{Breakdown, Total};
pub use estimate::Estimate;
pub(crate) use ranking::{Rank, Ranked};
pub use required_memory::Required;
