//! Finds the blobs that hold the weights of a named Ollama model.

use std::path::Path;

use serde_json::Value;

use super::compatibility::only_ollama_can_load;
use super::location::{Location, locate};
use super::manifest::{Digest, OllamaManifest, wrong_hash};
use crate::error::{Error, Result};
use crate::files;
use crate::model::local::ModelFiles;
use crate::model::{hash, headers};
use crate::native::gguf::Header;
use crate::progress::Progress;
use crate::record::Format;
use crate::units::Sha256;

const GGUF_LAYER: &str = "application/vnd.ollama.image.model";
/// A model for Ollama's MLX runner has many layers of this type, and no GGUF.
const TENSOR_LAYER: &str = "application/vnd.ollama.image.tensor";
const ADAPTER_LAYER: &str = "application/vnd.ollama.image.adapter";

pub struct Weights {
    pub files: ModelFiles,
    /// The model's hash, as it follows from the names of its blobs.
    sha256: Sha256,
}

impl Weights {
    /// Fails unless `found`, the hash of the files as they are, is what the manifest says.
    pub fn require_hash(&self, found: Sha256) -> Result<()> {
        if found == self.sha256 { Ok(()) } else { Err(wrong_hash(self.files.path())) }
    }

    /// A header that llama.cpp cannot read usually means a damaged file. In an intact blob it means
    /// one of Ollama's own extensions, such as the tensor type that it first gave to MXFP4.
    pub fn explain(&self, error: Error, progress: Progress) -> Error {
        let path = self.files.path();
        if Header::read(path).is_ok() {
            return error;
        }
        match hash::remembered(&self.files.weights, progress) {
            Ok(hashes) if hash::of_shards(&hashes) == self.sha256 => only_ollama_can_load(
                path,
                "the blob is intact, but llama.cpp cannot read its header",
            ),
            Ok(_) => wrong_hash(path),
            Err(error) => error,
        }
    }
}

/// Finds `[[HOST/]NAMESPACE/]MODEL[:TAG]`.
pub fn find(name: &str, progress: Progress) -> Result<Weights> {
    let Location { store, manifest: path } = locate(name)?;
    let Some(manifest) = OllamaManifest::read(&path, &store)?.best_variant(&store)? else {
        let problem = format!("none of the model's variants is here; run `ollama pull {name}`");
        return Err(Error::bad_file(&path, problem));
    };
    let layers = manifest.layers().iter().filter(|layer| layer.media_type == GGUF_LAYER);
    let mut shards: Vec<Digest> = layers.map(|layer| layer.digest).collect();
    if shards.is_empty() {
        return Err(Error::bad_file(&path, why_no_gguf(&manifest, &store)));
    }
    for shard in &shards {
        let blob = shard.path_in(&store);
        if headers::detect_format(&blob)? != Format::Gguf {
            return Err(Error::bad_file(&blob, "the blob is not a GGUF"));
        }
    }
    if shards.len() > 1 {
        // A blob's name does not show its place among the shards, as a file's name would.
        shards.sort_by_cached_key(|shard| {
            Header::read(&shard.path_in(&store)).ok().and_then(|header| header.number("split.no"))
        });
    }
    if has_layer(&manifest, ADAPTER_LAYER) {
        progress.note(format!("note: ollama:{name} has a LoRA adapter, which is not loaded"));
    }
    let weights = shards.iter().map(|shard| shard.path_in(&store)).collect();
    let hashes: Vec<Sha256> = shards.iter().map(|shard| shard.0).collect();
    Ok(Weights {
        files: ModelFiles { format: Format::Gguf, weights },
        sha256: hash::of_shards(&hashes),
    })
}

fn has_layer(manifest: &OllamaManifest, media_type: &str) -> bool {
    manifest.layers().iter().any(|layer| layer.media_type == media_type)
}

fn why_no_gguf(manifest: &OllamaManifest, store: &Path) -> &'static str {
    if has_layer(manifest, TENSOR_LAYER) {
        return "only Ollama can load this model: it is stored as separate tensors for Ollama's \
                MLX runner, and not as a GGUF. Pull a GGUF tag of it, or use -hf";
    }
    let config: Value = match &manifest.config {
        Some(layer) => files::read_json(&layer.digest.path_in(store)).unwrap_or_default(),
        None => Value::Null,
    };
    if config["remote_host"].is_string() {
        return "this model runs in Ollama's cloud, and has no weights on this machine";
    }
    "the manifest has no layer with GGUF weights"
}
