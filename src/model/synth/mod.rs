//! Makes synthetic models, which have a real model's shapes and tensor types but random weights.

pub(super) mod cut;
#[cfg(test)]
mod fuzz;
mod request;
mod tokenizer;
mod weights;
mod writer;

pub use request::{Synthetic, synthesize};
