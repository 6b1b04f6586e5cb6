//! Ollama's store: manifests that name blobs by their hash.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::error::{Error, Result};
use crate::files;
use crate::units::{Bytes, Sha256};

const WEIGHTS: &str = "application/vnd.ollama.image.model";

#[derive(Deserialize)]
pub struct OllamaManifest {
    pub config: Option<Layer>,
    pub layers: Vec<Layer>,
}

#[derive(Deserialize)]
pub struct Layer {
    #[serde(rename = "mediaType")]
    media_type: String,
    #[serde(deserialize_with = "digest")]
    pub digest: Sha256,
    pub size: Bytes,
}

fn digest<'de, D: serde::Deserializer<'de>>(source: D) -> Result<Sha256, D::Error> {
    let text = String::deserialize(source)?;
    let digest = text.strip_prefix("sha256:").and_then(|hex| hex.parse().ok());
    digest.ok_or_else(|| serde::de::Error::custom(format!("{text} is not a SHA-256 digest")))
}

impl Layer {
    pub fn path_in(&self, store: &Path) -> PathBuf {
        store.join("blobs").join(format!("sha256-{}", self.digest))
    }
}

/// A user's own store, then that of the Linux service.
pub fn stores() -> Vec<PathBuf> {
    match std::env::var_os("OLLAMA_MODELS").filter(|folder| !folder.is_empty()) {
        Some(folder) => vec![folder.into()],
        None => dirs::home_dir()
            .into_iter()
            .chain(["/usr/share/ollama".into()])
            .map(|home| home.join(".ollama/models"))
            .collect(),
    }
}

/// The weights of `[[HOST/]OWNER/]NAME[:TAG]`, and the hash that they should have.
pub fn find(model: &str) -> Result<(PathBuf, Sha256)> {
    let (name, tag) =
        model.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((model, "latest"));
    let implied = match name.matches('/').count() {
        0 => "registry.ollama.ai/library/",
        1 => "registry.ollama.ai/",
        _ => "",
    };
    let stores = stores();
    let manifest_in = |store: &PathBuf| store.join(format!("manifests/{implied}{name}/{tag}"));
    let store = stores.iter().find(|store| manifest_in(store).is_file());
    let store = store.ok_or_else(|| {
        Error::bad_file(
            &manifest_in(&stores[0]),
            format!("Ollama has no model {name}:{tag}; see `ollama list`"),
        )
    })?;
    let path = manifest_in(store);
    let manifest: OllamaManifest = files::read_json(&path)?;
    let weights = manifest.layers.iter().find(|layer| layer.media_type == WEIGHTS);
    let weights = weights
        .ok_or_else(|| Error::bad_file(&path, "the manifest has no layer with GGUF weights"))?;
    Ok((weights.path_in(store), weights.digest))
}
