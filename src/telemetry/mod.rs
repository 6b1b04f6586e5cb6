//! The conditions of a measurement: sampling them, summing them up, and judging them.

pub mod ceiling;
mod conditions;
#[cfg(feature = "cuda")]
pub mod cuda;
mod energy;
mod sampler;
mod sensors;
mod trust;

pub use conditions::{Conditions, UnifiedMemory};
pub use energy::Energy;
pub use sampler::{Clock, Sampler, Subject};
pub use trust::{Concern, Warning, warnings};
