//! A model's config.json, which describes its architecture to Hugging Face's `transformers`.

pub(super) mod layers;
mod requirements;
mod values;

pub use values::Config;
pub(super) use values::MAX_SIZE;
