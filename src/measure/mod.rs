//! Takes measurements on a loaded engine, in the process that holds the engine.
//!
//! A [`Rig`] times prefill and decode. `slice`, `probe` and `quality` build on a rig, `respond` runs
//! whole requests with real text, and `matmul` times a single kernel without any model.

mod checks;
pub(crate) mod fill_check;
mod input;
pub mod logits;
pub mod matmul;
pub mod probe;
pub mod quality;
pub mod respond;
mod rig;
pub mod slice;

pub use input::TEXT;
pub use rig::Rig;
