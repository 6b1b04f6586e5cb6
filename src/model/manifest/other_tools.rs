//! Finds the files that other tools' manifests speak of. An error says what is wrong with a manifest.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;

use super::checksums;
use super::expected::Expected;
use crate::files;
use crate::model::ollama::{self, OllamaManifest};
use crate::units::{Bytes, Sha256};

/// The first of these places that has a file. If none has, the first is where it is missing.
fn first_existing(places: &[PathBuf]) -> &Path {
    places.iter().find(|path| path.is_file()).unwrap_or(&places[0])
}

/// The manifest's folder, and then each folder above it.
fn folders_upwards(manifest: &Path) -> Vec<PathBuf> {
    let folder = files::folder_of(manifest);
    let absolute = folder.canonicalize().unwrap_or_default();
    let mut folders = vec![folder.to_owned()];
    folders.extend(absolute.ancestors().skip(1).map(Path::to_owned));
    folders
}

/// The two places that `name` can mean below `folder`: a backslash in it is a separator if the
/// manifest was written on Windows, and otherwise part of a file's name.
fn places_of(name: &str, folder: &Path) -> [PathBuf; 2] {
    let folder = if folder == Path::new(".") { Path::new("") } else { folder };
    let join = |name: &str| folder.join(name.strip_prefix("./").unwrap_or(name));
    [join(&name.replace('\\', "/")), join(name)]
}

/// The record of one downloaded file.
#[derive(Deserialize)]
struct Download {
    filename: String,
    /// This path starts at the root of a Git repository, which is the manifest's folder or one above it.
    relative_local_path: Option<String>,
    sha256: Sha256,
    size_bytes: Option<Bytes>,
}

pub(super) fn from_download(json: Value, path: &Path) -> Result<Vec<Expected>, String> {
    let download: Download = serde_json::from_value(json).map_err(|cause| cause.to_string())?;
    let name = download.relative_local_path.as_ref().unwrap_or(&download.filename);
    let mut places = Vec::new();
    for folder in folders_upwards(path) {
        places.extend(places_of(name, &folder));
    }
    places.extend(places_of(&download.filename, files::folder_of(path)));
    Ok(vec![Expected::at(first_existing(&places), download.sha256, download.size_bytes)])
}

/// The blobs are in the store that holds the manifest. A copy of a manifest from elsewhere is
/// checked against the first of Ollama's usual stores that has any of its blobs.
pub(super) fn from_ollama(json: Value, path: &Path) -> Result<Vec<Expected>, String> {
    let manifest: OllamaManifest =
        serde_json::from_value(json).map_err(|cause| cause.to_string())?;
    let stores =
        match folders_upwards(path).into_iter().find(|folder| folder.join("blobs").is_dir()) {
            Some(own_store) => vec![own_store],
            None => ollama::stores(),
        };
    let mut in_each_store = Vec::new();
    for store in &stores {
        in_each_store.push(manifest.blobs(path, store).map_err(|error| error.to_string())?);
    }
    let found = in_each_store.iter().find(|blobs| blobs.iter().any(|blob| blob.path.exists()));
    let blobs = found.unwrap_or(&in_each_store[0]);
    Ok(blobs.iter().map(|blob| Expected::at(&blob.path, blob.sha256, blob.size)).collect())
}

pub(super) fn from_lfs_pointer(text: &str, path: &Path) -> Result<Vec<Expected>, String> {
    let field = |key: &str| text.lines().find_map(|line| line.trim().strip_prefix(key));
    let Some(sha256) = field("oid sha256:").and_then(|hex| hex.parse().ok()) else {
        return Err("the Git LFS pointer lacks a valid oid".into());
    };
    let Some(size) = field("size ").and_then(|size| size.parse().ok()) else {
        return Err("the Git LFS pointer lacks a valid size".into());
    };
    let mut places = Vec::from_iter(file_beside_pointer(path));
    places.push(lfs_object(path, sha256));
    Ok(vec![Expected::at(first_existing(&places), sha256, Some(Bytes(size)))])
}

/// `model.gguf`, for a pointer that was saved as `model.gguf.pointer`.
fn file_beside_pointer(pointer: &Path) -> Option<PathBuf> {
    let extension = pointer.extension()?;
    // This pointer has taken the place of the model itself.
    if extension == "gguf" || extension == "safetensors" {
        return None;
    }
    let file = pointer.with_extension("");
    (file.extension().is_some() || file.is_file()).then_some(file)
}

/// Where Git LFS keeps a file's content, in the repository that holds the pointer.
fn lfs_object(pointer: &Path, sha256: Sha256) -> PathBuf {
    let folders = folders_upwards(pointer);
    let repository =
        folders.iter().find(|folder| folder.join(".git").exists()).unwrap_or(&folders[0]);
    let hex = sha256.to_string();
    repository.join(format!(".git/lfs/objects/{}/{}/{hex}", &hex[..2], &hex[2..4]))
}

pub(super) fn from_checksums(text: &str, path: &Path) -> Result<Vec<Expected>, String> {
    let mut expected = Vec::new();
    for checksum in checksums::parse(text)? {
        if !checksum.name.is_empty() {
            let places = places_of(&checksum.name, files::folder_of(path));
            expected.push(Expected::at(first_existing(&places), checksum.sha256, checksum.size));
        } else if path.extension().is_some() {
            // A hash without a name in `model.gguf.sha256` is that of `model.gguf`.
            expected.push(Expected::at(&path.with_extension(""), checksum.sha256, None));
        } else {
            return Err(format!("the hash {} names no file", checksum.sha256));
        }
    }
    Ok(expected)
}
