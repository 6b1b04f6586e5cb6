//! What the machine was doing during a measurement.
//!
//! A background thread reads the sensors while rows run. From a row's readings follow its
//! [`Conditions`], its [`Energy`], and the [`warnings()`] that say why its rate may be wrong.

mod conditions;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod energy;
mod gpu_warnings;
pub(crate) mod peak;
pub(crate) mod sampler;
mod sensors;
mod subject;
mod warnings;

pub use conditions::{Conditions, UnifiedMemory};
pub use energy::Energy;
pub(crate) use sampler::{Clock, Sampler};
pub(crate) use subject::{GpuId, Subject};
pub use warnings::{Concern, Warning, warnings};
