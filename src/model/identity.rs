//! A model that has been found and hashed.

use serde::{Deserialize, Serialize};

use super::hash::{self, Stamp};
use super::local::ModelFiles;
use super::synth::cut;
use crate::error::{Error, Result};
use crate::files;
use crate::progress::Progress;
use crate::record::{ModelInfo, Origin};
use crate::units::{Bytes, Sha256};

/// A model's files on this machine, with their hash and the facts that records keep of them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Model {
    pub info: ModelInfo,
    pub files: ModelFiles,
    /// The size and times of each weights file when it was hashed.
    stamps: Vec<Stamp>,
    /// The name and hash of each file that the user named, for the check against manifests. If we
    /// converted the model, these are the files that it was made from.
    #[serde(rename = "given")]
    pub(super) source_files: Vec<(String, Sha256)>,
}

impl Model {
    /// Reads the headers, and hashes the files.
    pub(super) fn identify(
        name: String,
        files: ModelFiles,
        origin: Option<Origin>,
        progress: Progress,
    ) -> Result<Self> {
        let mut stamps = Vec::new();
        let mut file_bytes = Bytes::ZERO;
        for path in &files.weights {
            stamps.push(Stamp::of(path)?);
            file_bytes += files::size(path)?;
        }
        let mut facts = files.facts()?;
        let paths = files.all();
        let hashes = hash::remembered(&paths, progress)?;
        if facts.synthetic && facts.cut.is_none() {
            facts.cut = cut::from_lineage(files.path(), hashes[0]);
        }
        // The weights come first among the paths, and only they make up the model's hash.
        let sha256 = hash::of_shards(&hashes[..files.weights.len()]);
        let info = ModelInfo { name, sha256, origin, file_bytes: Some(file_bytes), facts };
        let source_files = paths.iter().map(|path| files::name_of(path)).zip(hashes).collect();
        Ok(Self { info, files, stamps, source_files })
    }

    /// Fails if the files are no longer those that `info` describes.
    pub fn check_unchanged(&self) -> Result<()> {
        for (path, stamp) in self.files.weights.iter().zip(&self.stamps) {
            if Stamp::of(path)? != *stamp {
                return Err(Error::bad_file(path, "the file changed after it was hashed"));
            }
        }
        Ok(())
    }
}
