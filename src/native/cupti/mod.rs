//! Times CUDA kernels by the GPU's own clock, through CUPTI, NVIDIA's profiling library.
//!
//! `records` needs no CUDA toolkit, so its tests run in every build.

mod records;
#[cfg(feature = "cupti")]
mod session;

#[cfg(feature = "cupti")]
#[cfg(feature = "cupti")]
pub use session::Session;
