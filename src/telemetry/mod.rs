//! The conditions of a measurement: sampling them, summing them up, and judging them.

pub(crate) mod ceiling;
mod conditions;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod energy;
pub(crate) mod sampler;
mod sensors;
mod trust;

pub use conditions::{Conditions, UnifiedMemory};
pub use energy::Energy;
pub(crate) use sampler::{Clock, Sampler, Subject};
pub use trust::{Concern, Warning, warnings};
