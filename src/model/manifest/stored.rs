//! Our own manifest format, as it is stored.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::files;
use crate::native::quantizer::{Quant, QuantizeOptions};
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

/// A list of files, and the folder that their paths are relative to.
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
    /// The snapshot of the origin's commit in the hub's cache, whose place differs between machines.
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

/// How a model was made: by which command and version, from which files, and with which options.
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
        /// This is set if the model has fewer layers than the real one.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        cut: Option<LayerCut>,
        seed: u64,
    },
}

impl Lineage {
    /// A hash of everything that decides the model's bytes. The paths of its sources play no part.
    pub(crate) fn key(&self) -> Sha256 {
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

impl Manifest {
    pub(crate) fn new(contents: FileSet, lineage: Option<Lineage>) -> Self {
        Self { format: FORMAT.to_owned(), version: VERSION, contents, lineage }
    }

    /// Reads a manifest of our own. [`Listing::read`](crate::model::manifest::Listing::read) also
    /// reads those of other tools.
    pub fn read(path: &Path) -> Result<Self> {
        Self::from_json(files::read_json(path)?).map_err(|problem| Error::bad_file(path, problem))
    }

    pub(super) fn from_json(json: serde_json::Value) -> Result<Self, String> {
        if json["format"] != FORMAT {
            return Err("not an llm-dyno manifest".into());
        }
        let version = &json["version"];
        if version.is_u64() && *version != VERSION {
            return Err(format!("manifest version {version} needs a newer llm-dyno"));
        }
        serde_json::from_value(json).map_err(|cause| cause.to_string())
    }
}
