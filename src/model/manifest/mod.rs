//! Manifests: ours, other tools', and checking files against them.

mod checksums;
mod listing;
mod verify;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use same_file::Handle;
use serde::{Deserialize, Serialize};

pub use listing::{Expected, Listing};
pub use verify::{Finding, Verdict, rebuild, verify};

use super::hub::cache;
use super::{ModelFiles, Output, Quant, QuantizeOptions, hash, local};
use crate::error::{Error, IoContext, Result};
use crate::files;
use crate::progress::Progress;
use crate::record::{Format, LayerCut, Origin};
use crate::units::{Bytes, Sha256};

const FORMAT: &str = "llm-dyno-manifest";
const VERSION: u32 = 1;

/// Our own kind of manifest, as it is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    format: String,
    version: u32,
    #[serde(flatten)]
    pub contents: FileSet,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lineage: Option<Lineage>,
}

/// Files, and where their paths start.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileSet {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
    pub root: Root,
    pub files: Vec<FileEntry>,
}

/// What paths are relative to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Root {
    /// The manifest's own folder.
    Manifest,
    /// The origin's snapshot in the hub's cache, wherever a machine keeps that.
    HubCache,
}

/// One file of a manifest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileEntry {
    pub path: String,
    pub size_bytes: Bytes,
    pub sha256: Sha256,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tensors: Vec<TensorEntry>,
}

/// The hash of one tensor's bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TensorEntry {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub sha256: Sha256,
}

/// How a model was made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "lowercase")]
pub enum Lineage {
    Quantize {
        tool: String,
        source: FileSet,
        imatrix: Option<FileSet>,
        options: QuantizeOptions,
    },
    Synth {
        tool: String,
        config_sha256: Sha256,
        quant: Quant,
        format: Format,
        layers: Option<u32>,
        /// Set if those are fewer than the real model's.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        cut: Option<LayerCut>,
        seed: u64,
    },
}

impl Lineage {
    /// Equal for equal recipes on equal bytes, wherever those lie.
    pub(super) fn key(&self) -> Sha256 {
        let hashes = |set: &FileSet| Vec::from_iter(set.files.iter().map(|file| file.sha256));
        let recipe = match self {
            Self::Quantize { tool, source, imatrix, options } => {
                serde_json::json!([tool, hashes(source), imatrix.as_ref().map(hashes), options])
            }
            Self::Synth { .. } => serde_json::json!(self),
        };
        Sha256::of(recipe.to_string())
    }
}

/// How closely files are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// An untouched file keeps the hash that it had.
    Remembered,
    Files,
    Tensors,
}

/// `path` as seen from `folder`, with forward slashes. A link keeps its own name.
pub(super) fn relative(path: &Path, folder: &Path) -> Result<String> {
    std::fs::create_dir_all(folder).cannot("create the folder", folder)?;
    let real = |folder: &Path| folder.canonicalize().cannot("read", folder);
    let full = real(files::folder_of(path))?.join(files::name_of(path));
    let relative = pathdiff::diff_paths(&full, real(folder)?).unwrap_or(full);
    Ok(relative.to_string_lossy().replace(std::path::MAIN_SEPARATOR, "/"))
}

fn hash_tensors(path: &Path, bar: &indicatif::ProgressBar) -> Result<Vec<TensorEntry>> {
    let entry = |tensor: &local::StoredTensor| {
        let sha256 = hash::of_range(path, tensor.bytes.clone(), bar)?;
        Ok(TensorEntry { name: tensor.name.clone(), kind: tensor.kind.clone(), sha256 })
    };
    bar.inc_length(files::size(path)?.0);
    hash::in_parallel(&local::tensors_in(path)?, entry).into_iter().collect()
}

impl FileSet {
    /// Describes files for a manifest that will lie in `folder`.
    pub(super) fn describe(
        paths: &[PathBuf],
        folder: &Path,
        detail: Detail,
        progress: Progress,
    ) -> Result<Self> {
        let sizes = paths.iter().map(|path| files::size(path)).collect::<Result<Vec<_>>>()?;
        let bar = progress.bytes("hashing".into(), sizes.iter().copied().sum());
        let hashes = match detail {
            Detail::Remembered => hash::remembered(paths, progress)?,
            _ => hash::in_parallel(paths, |path| hash::of_file(path, &bar))
                .into_iter()
                .collect::<Result<_>>()?,
        };
        let cached: Option<Vec<_>> = paths.iter().map(|path| cache::recognize(path)).collect();
        let cached =
            cached.filter(|cached| cached.iter().all(|(origin, _)| *origin == cached[0].0));

        let mut entries = Vec::new();
        for (index, path) in paths.iter().enumerate() {
            let has_tensors = detail == Detail::Tensors && local::sniff(path).is_ok();
            entries.push(FileEntry {
                path: match &cached {
                    Some(cached) => cached[index].1.clone(),
                    None => relative(path, folder)?,
                },
                size_bytes: sizes[index],
                sha256: hashes[index],
                tensors: if has_tensors { hash_tensors(path, &bar)? } else { Vec::new() },
            });
        }
        let origin = cached.and_then(|cached| Some(cached.into_iter().next()?.0));
        Ok(Self {
            root: if origin.is_some() { Root::HubCache } else { Root::Manifest },
            origin,
            files: entries,
        })
    }
}

impl Manifest {
    pub(super) fn new(contents: FileSet, lineage: Option<Lineage>) -> Self {
        Self { format: FORMAT.to_owned(), version: VERSION, contents, lineage }
    }

    /// Describes models, folders and other files, as seen from the output's folder or else from here.
    pub fn of(
        paths: &[PathBuf],
        output: Option<&Output>,
        detail: Detail,
        progress: Progress,
    ) -> Result<Self> {
        let place = output
            .map(|output| Handle::from_path(&output.path))
            .unwrap_or_else(Handle::stdout)
            .ok();
        let is_output = |path: &PathBuf| {
            place.is_some() && path.is_file() && Handle::from_path(path).ok() == place
        };
        let mut all = Vec::new();
        for path in paths {
            let mut found = match path.is_dir() {
                true => files::list(path)?,
                false if local::sniff(path).is_ok() => ModelFiles::find(path)?.all(),
                false => vec![path.clone()],
            };
            // An earlier manifest of a folder is no part of the next.
            if let Some(input) = found.iter().find(|file| is_output(file))
                && output.is_some()
                && (!path.is_dir() || Self::read(input).is_err())
            {
                return Err(Error::bad_file(input, "the output would overwrite an input"));
            }
            found.retain(|file| !is_output(file));
            if found.is_empty() {
                return Err(Error::bad_file(path, "the folder holds no files"));
            }
            all.extend(found);
        }
        let mut seen = HashSet::new();
        all.retain(|file| seen.insert(file.clone()));
        let folder = output.map_or(Path::new("."), Output::folder);
        Ok(Self::new(FileSet::describe(&all, folder, detail, progress)?, None))
    }

    /// Reads one of ours. [`Listing::read`] takes every kind.
    pub fn read(path: &Path) -> Result<Self> {
        Self::from_json(files::read_json(path)?).map_err(|problem| Error::bad_file(path, problem))
    }

    pub(super) fn from_json(json: serde_json::Value) -> Result<Self, String> {
        match (json["format"] == FORMAT, &json["version"]) {
            (false, _) => Err("not an llm-dyno manifest".into()),
            (true, version) if version.is_u64() && *version != VERSION => {
                Err(format!("manifest version {version} needs a newer llm-dyno"))
            }
            (true, _) => serde_json::from_value(json).map_err(|cause| cause.to_string()),
        }
    }
}
