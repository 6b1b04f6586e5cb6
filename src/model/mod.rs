//! Finds, downloads, converts and makes models, and identifies each by the hash of its files.

mod checkpoint;
mod config;
mod convert;
mod facts;
pub(crate) mod hash;
mod headers;
mod hub;
mod identity;
mod imatrix;
mod layout;
mod local;
pub mod manifest;
mod marks;
mod matrices;
mod ollama;
mod output;
mod purpose;
mod quantize;
mod source;
mod store;
mod synth;

pub(crate) use config::Config;
pub use hub::{HubAccess, HubModel};
pub use identity::Model;
pub use local::ModelFiles;
pub(crate) use matrices::Matrix;
pub use output::{Made, Output};
pub use quantize::{Recipe, quantize};
pub use source::Source;
pub use store::Store;
pub use synth::{Synthetic, synthesize};

pub use crate::files::Existing;
pub use crate::native::quantizer::{Quant, QuantizeOptions};
