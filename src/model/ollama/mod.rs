//! Models in Ollama's store, which are used in place.
//!
//! The layout follows `manifest/` in Ollama's source, and the list of files that only Ollama can
//! load follows `llama/compat/`.

mod compatibility;
mod location;
mod manifest;
mod weights;

pub use compatibility::refuse_ollama_only;
pub use location::stores;
pub use manifest::OllamaManifest;
pub use weights::find;
