//! Reads any kind of manifest into the files that it expects, telling the kinds apart by content.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;

use super::{FileEntry, FileSet, Lineage, Manifest, Root, TensorEntry, checksums};
use crate::error::{Error, Result};
use crate::files;
use crate::model::Model;
use crate::model::hub::cache::Snapshot;
use crate::model::local::{COMPANIONS, LFS_POINTER};
use crate::model::ollama::{self, OllamaManifest};
use crate::units::{Bytes, Sha256};

/// A file, and what a manifest says of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Expected {
    pub path: PathBuf,
    pub sha256: Sha256,
    pub size: Option<Bytes>,
    pub tensors: Vec<TensorEntry>,
}

/// The files that a manifest of any kind expects.
#[derive(Clone, Debug)]
pub struct Listing {
    pub path: PathBuf,
    pub files: Vec<Expected>,
    pub lineage: Option<Lineage>,
}

/// Expects the first of `places` that exists, or else the first.
fn expect(
    places: impl IntoIterator<Item = PathBuf>,
    sha256: Sha256,
    size: Option<Bytes>,
) -> Expected {
    let mut places: Vec<_> = places.into_iter().collect();
    let found = places.iter().position(|path| path.is_file()).unwrap_or(0);
    Expected {
        path: places.swap_remove(found).components().collect(),
        sha256,
        size,
        tensors: Vec::new(),
    }
}

/// The manifest's folder and those above it.
fn folders_around(manifest: &Path) -> Vec<PathBuf> {
    let folder = files::folder_of(manifest);
    let above = folder.canonicalize().unwrap_or_default();
    std::iter::once(folder).chain(above.ancestors().skip(1)).map(Path::to_owned).collect()
}

/// Where a name that another tool wrote can be, from `folder`. It may have Windows' separators.
fn spellings(folder: &Path, name: &str) -> [PathBuf; 2] {
    let folder = if folder == Path::new(".") { Path::new("") } else { folder };
    [name.replace('\\', "/").as_str(), name]
        .map(|name| folder.join(name.strip_prefix("./").unwrap_or(name)))
}

impl FileSet {
    pub(super) fn expected(&self, manifest: &Path) -> Vec<Expected> {
        // A copy of the weights beside the manifest is what it then speaks of, whole or not.
        let is_copied = |file: &FileEntry| {
            !COMPANIONS.contains(&files::name_of(file.path.as_ref()).as_str())
                && manifest.with_file_name(&file.path).is_file()
        };
        let cached = self
            .origin
            .as_ref()
            .filter(|_| self.root == Root::HubCache && !self.files.iter().any(is_copied));
        let files = self.files.iter().map(|file| {
            let path = cached.map_or_else(
                || manifest.with_file_name(&file.path),
                |origin| Snapshot::locate(origin, &self.files[0].path).path_of(&file.path),
            );
            Expected {
                tensors: file.tensors.clone(),
                ..expect([path], file.sha256, Some(file.size_bytes))
            }
        });
        files.collect()
    }
}

impl Listing {
    /// Reads our manifests, checksum files, download manifests, Git LFS pointers and Ollama's manifests.
    pub fn read(path: &Path) -> Result<Self> {
        if crate::model::local::sniff(path).is_ok() {
            return Err(Error::bad_file(
                path,
                "this is a model; give its manifest or checksum file",
            ));
        }
        let text = files::read_text(path)?;
        let mut lineage = None;
        let files = match text.trim_start() {
            json if json.starts_with('{') => from_json(json, path, &mut lineage),
            pointer if pointer.starts_with(LFS_POINTER) => from_lfs_pointer(pointer, path),
            lines => from_checksums(lines, path),
        };
        match files {
            Ok(files) if files.is_empty() => {
                Err(Error::bad_file(path, "the manifest lists no files"))
            }
            Ok(files) => Ok(Self { path: path.to_owned(), files, lineage }),
            Err(problem) => Err(Error::bad_file(path, problem)),
        }
    }

    /// Fails unless the weights that were given are all listed, under whatever name. So must a
    /// config or a tokenizer be, if a file of its name is.
    pub fn require(listings: &[Self], model: &Model) -> Result<()> {
        let files = || listings.iter().flat_map(|listing| &listing.files);
        let is_listed = |sha256: &Sha256| files().any(|file| file.sha256 == *sha256);
        let matters = |name: &str| match COMPANIONS.contains(&name) {
            true => files().any(|file| file.path.ends_with(name)),
            false => !is_listed(&model.info.sha256),
        };
        match (
            listings.first(),
            model.given.iter().find(|(name, sha256)| matters(name) && !is_listed(sha256)),
        ) {
            (Some(listing), Some((file, sha256))) => {
                let (name, manifest) = (&model.info.name, listing.path.display());
                Err(Error::Usage(format!(
                    "{name} does not match {manifest}: no file there has the sha256 of {file}, {sha256}"
                )))
            }
            _ => Ok(()),
        }
    }
}

fn from_json(
    text: &str,
    path: &Path,
    lineage: &mut Option<Lineage>,
) -> Result<Vec<Expected>, String> {
    #[derive(Deserialize)]
    struct Download {
        filename: String,
        relative_local_path: Option<String>,
        sha256: Sha256,
        size_bytes: Option<Bytes>,
    }
    let invalid = |cause: serde_json::Error| cause.to_string();
    let json: Value = serde_json::from_str(text).map_err(invalid)?;
    let around = folders_around(path);
    if json.get("format").is_some() && json.get("files").is_some() {
        let manifest = Manifest::from_json(json)?;
        *lineage = manifest.lineage;
        Ok(manifest.contents.expected(path))
    } else if json.get("layers").is_some() || json.get("manifests").is_some() {
        from_ollama(&serde_json::from_value(json).map_err(invalid)?, path)
    } else if json.get("sha256").is_some() {
        // Its path starts at the root of a repository, which is here or above.
        let download: Download = serde_json::from_value(json).map_err(invalid)?;
        let local = download.relative_local_path.as_ref().unwrap_or(&download.filename);
        let places = around
            .iter()
            .flat_map(|folder| spellings(folder, local))
            .chain(spellings(&around[0], &download.filename));
        Ok(vec![expect(places, download.sha256, download.size_bytes)])
    } else {
        Err("this JSON is no manifest of llm-dyno, of Ollama or of a download".into())
    }
}

/// The blobs are in the store that holds the manifest. A copy of a manifest from elsewhere is
/// checked against the first of Ollama's usual stores that has any of its blobs.
fn from_ollama(manifest: &OllamaManifest, path: &Path) -> Result<Vec<Expected>, String> {
    let own_store = folders_around(path).into_iter().find(|folder| folder.join("blobs").is_dir());
    let stores = own_store.map_or_else(ollama::stores, |store| vec![store]);
    let mut in_each_store = Vec::new();
    for store in &stores {
        in_each_store.push(manifest.blobs(path, store).map_err(|error| error.to_string())?);
    }
    let found = in_each_store.iter().position(|blobs| blobs.iter().any(|blob| blob.path.exists()));
    let blobs = in_each_store.swap_remove(found.unwrap_or(0));
    Ok(blobs.into_iter().map(|blob| expect([blob.path], blob.sha256, blob.size)).collect())
}

/// A pointer stands for the file of its own name, or for its neighbour if it has an extension more.
fn from_lfs_pointer(text: &str, path: &Path) -> Result<Vec<Expected>, String> {
    let field = |key: &str| text.lines().find_map(|line| line.trim().strip_prefix(key));
    let sha256: Sha256 = field("oid sha256:")
        .and_then(|hex| hex.parse().ok())
        .ok_or("the Git LFS pointer lacks a valid oid")?;
    let size = field("size ")
        .and_then(|size| size.parse().ok())
        .ok_or("the Git LFS pointer lacks a valid size")?;
    let hex = sha256.to_string();
    let object = format!(".git/lfs/objects/{}/{}/{hex}", &hex[..2], &hex[2..4]);
    let around = folders_around(path);
    let repository =
        around.iter().find(|folder| folder.join(".git").exists()).unwrap_or(&around[0]);
    let neighbour = Some(path.with_extension(""))
        .filter(|other| other != path && (other.extension().is_some() || other.is_file()));
    let is_named_as_model =
        path.extension().is_some_and(|extension| extension == "gguf" || extension == "safetensors");
    let places =
        neighbour.filter(|_| !is_named_as_model).into_iter().chain([repository.join(object)]);
    Ok(vec![expect(places, sha256, Some(Bytes(size)))])
}

fn from_checksums(text: &str, path: &Path) -> Result<Vec<Expected>, String> {
    let expected =
        checksums::parse(text)?.into_iter().map(|checksum| match checksum.name.as_str() {
            // A bare hash in `model.gguf.sha256`.
            "" if path.extension().is_some() => {
                Ok(expect([path.with_extension("")], checksum.sha256, None))
            }
            "" => Err(format!("the hash {} names no file", checksum.sha256)),
            name => {
                Ok(expect(spellings(files::folder_of(path), name), checksum.sha256, checksum.size))
            }
        });
    expected.collect()
}
