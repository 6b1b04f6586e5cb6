//! A model's layout: the GGUF metadata and the list of tensors that its config.json implies.
//!
//! Conversion fills the tensors with a checkpoint's weights, and `synth` with random ones.

mod blocks;
mod builder;
mod checkpoint_names;
mod description;
mod families;
mod hybrid;
mod rope;
mod transformer;

pub use checkpoint_names::CONVERTIBLE;
pub use description::{Layout, Role, TensorSpec};
