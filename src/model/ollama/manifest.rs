//! Ollama's manifests, which name blobs by their hash.
//!
//! A plain manifest lists a model's layers: its weights, template, licence and so on. A manifest
//! list holds a variant of the model for each of Ollama's runners (`llamacpp`, `ggml` and `mlx`).
//! A variant is written out in the list, or is the digest of a blob that holds its manifest.

use std::path::{Path, PathBuf};

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::error::{Error, Result};
use crate::files;
use crate::units::{Bytes, Sha256};

/// `sha256:HEX` in a manifest, and `sha256-HEX` as the name of a blob.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Digest(pub Sha256);

impl TryFrom<String> for Digest {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let hex = text.strip_prefix("sha256:").or(text.strip_prefix("sha256-"));
        match hex.and_then(|hex| hex.parse().ok()) {
            Some(sha256) => Ok(Self(sha256)),
            None => Err(format!("{text} is not a SHA-256 digest")),
        }
    }
}

impl Digest {
    pub fn path_in(self, store: &Path) -> PathBuf {
        store.join("blobs").join(format!("sha256-{}", self.0))
    }

    /// The blob that a name in `manifests-v2` links to. Without symbolic links, the name is a copy.
    fn of_link(path: &Path) -> Option<Self> {
        files::name_of(&path.read_link().ok()?).try_into().ok()
    }

    /// Whether the blob, which must be small, has the hash in its name.
    fn is_intact_in(self, store: &Path) -> bool {
        files::read_text(&self.path_in(store)).is_ok_and(|text| Sha256::of(text) == self.0)
    }

    fn read_manifest(self, store: &Path) -> Result<OllamaManifest> {
        let path = self.path_in(store);
        if path.exists() && !self.is_intact_in(store) {
            return Err(wrong_hash(&path));
        }
        files::read_json(&path)
    }
}

pub(super) fn wrong_hash(blob: &Path) -> Error {
    Error::bad_file(blob, "the blob does not have the hash in its name; pull the model again")
}

#[derive(Clone, Deserialize)]
pub(super) struct Layer {
    #[serde(rename = "mediaType")]
    pub media_type: String,
    pub digest: Digest,
    pub size: Bytes,
}

/// A plain manifest, a manifest list, or one entry of such a list.
#[derive(Clone, Deserialize)]
pub struct OllamaManifest {
    #[serde(default, deserialize_with = "optional_layer")]
    pub(super) config: Option<Layer>,
    /// This is null for a model that runs in Ollama's cloud.
    layers: Option<Vec<Layer>>,
    #[serde(default)]
    runner: String,
    /// The entries, if this is a list.
    manifests: Option<Vec<OllamaManifest>>,
    /// The blob that holds the manifest, if this entry of a list only refers to one.
    digest: Option<Digest>,
}

/// Ollama writes a layer with an empty digest where a manifest has no config.
fn optional_layer<'de, D: Deserializer<'de>>(source: D) -> Result<Option<Layer>, D::Error> {
    let json = Value::deserialize(source)?;
    if json.is_null() || json["digest"] == "" {
        return Ok(None);
    }
    serde_json::from_value(json).map(Some).map_err(D::Error::custom)
}

/// A file of the store, and what its manifest says of it.
pub struct Blob {
    pub path: PathBuf,
    pub sha256: Sha256,
    pub size: Option<Bytes>,
}

impl OllamaManifest {
    pub(super) fn read(path: &Path, store: &Path) -> Result<Self> {
        match Digest::of_link(path) {
            Some(digest) => digest.read_manifest(store),
            None => files::read_json(path),
        }
    }

    pub(super) fn layers(&self) -> &[Layer] {
        self.layers.as_deref().unwrap_or_default()
    }

    /// The blob that this entry of a list refers to, unless the entry is written out.
    fn reference(&self) -> Option<Digest> {
        let is_written_out = self.config.is_some() || !self.layers().is_empty();
        if is_written_out { None } else { self.digest }
    }

    /// Whether this entry of a list has been pulled. Ollama pulls only the variant that it will run.
    fn is_in(&self, store: &Path) -> bool {
        self.reference().is_none_or(|digest| digest.path_in(store).exists())
    }

    /// This manifest, or from a list the pulled variant that suits llama.cpp best.
    pub(super) fn best_variant(self, store: &Path) -> Result<Option<Self>> {
        let Some(entries) = &self.manifests else {
            return Ok(Some(self));
        };
        let rank = |entry: &&Self| match entry.runner.trim().to_lowercase().as_str() {
            "llamacpp" => 0,
            "ggml" => 1,
            "mlx" => 3,
            _ => 2,
        };
        let Some(best) = entries.iter().filter(|entry| entry.is_in(store)).min_by_key(rank) else {
            return Ok(None);
        };
        match best.reference() {
            Some(digest) => digest.read_manifest(store).map(Some),
            None => Ok(Some(best.clone())),
        }
    }

    /// Every blob that the manifest at `path` needs in `store`, each once.
    pub fn blobs(&self, path: &Path, store: &Path) -> Result<Vec<Blob>> {
        let mut blobs: Vec<Blob> = Vec::new();
        let mut add = |digest: Digest, size| {
            if !blobs.iter().any(|blob| blob.sha256 == digest.0 && blob.size == size) {
                blobs.push(Blob { path: digest.path_in(store), sha256: digest.0, size });
            }
        };
        let entries = self.manifests.as_deref().unwrap_or(std::slice::from_ref(self));
        let any_is_pulled = entries.iter().any(|entry| entry.is_in(store));
        for entry in entries {
            // If no variant has been pulled, all are listed, so that they are reported as missing.
            if any_is_pulled && !entry.is_in(store) {
                continue;
            }
            let variant = match entry.reference() {
                None => entry.clone(),
                Some(digest) => {
                    add(digest, None);
                    // A damaged manifest is reported itself, and what it lists cannot be trusted.
                    if !digest.is_intact_in(store) {
                        continue;
                    }
                    digest.read_manifest(store)?
                }
            };
            for layer in variant.layers().iter().chain(&variant.config) {
                add(layer.digest, Some(layer.size));
            }
        }
        if let Some(own) = Digest::of_link(path) {
            add(own, None);
        }
        Ok(blobs)
    }
}
