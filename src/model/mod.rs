//! Where weights come from, and which bytes they are.

mod blueprint;
mod config;
mod convert;
mod hash;
mod hub;
mod imatrix;
mod local;
pub mod manifest;
mod matrices;
mod ollama;
mod output;
mod purpose;
mod quantize;
mod store;
mod synth;

use serde::{Deserialize, Serialize};

pub(crate) use config::Config;
pub use hub::{HubAccess, HubModel};
pub use local::ModelFiles;
pub(crate) use matrices::Matrix;
pub use output::{Made, Output};
pub use quantize::{Recipe, quantize};
pub use store::{Source, Store};
pub use synth::{Synthetic, synthesize};

pub use crate::files::Existing;
pub use crate::native::quantizer::{Quant, QuantizeOptions};

use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::record::{ModelInfo, Origin};
use crate::units::Sha256;

/// Whole files on this machine, and their identity.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Model {
    pub info: ModelInfo,
    pub files: ModelFiles,
    /// Of each weights file, as it was when it was hashed.
    stamps: Vec<hash::Stamp>,
    /// The name and hash of each file that was given: for a model made on the way, its source's.
    given: Vec<(String, Sha256)>,
}

impl Model {
    fn identify(
        name: String,
        files: ModelFiles,
        origin: Option<Origin>,
        progress: Progress,
    ) -> Result<Self> {
        let stamps =
            files.weights.iter().map(|path| hash::Stamp::of(path)).collect::<Result<_>>()?;
        let mut facts = files.facts()?;
        let all = files.all();
        let hashes = hash::remembered(&all, progress)?;
        if facts.synthetic && facts.cut.is_none() {
            facts.cut = synth::cut::from_lineage(files.path(), hashes[0]);
        }
        let info = ModelInfo {
            name,
            sha256: hash::of_shards(&hashes[..files.weights.len()]),
            origin,
            file_bytes: Some(
                files.weights.iter().map(|path| crate::files::size(path)).sum::<Result<_>>()?,
            ),
            facts,
        };
        let given = all.iter().map(|path| crate::files::name_of(path)).zip(hashes).collect();
        Ok(Self { info, files, stamps, given })
    }

    /// Fails if the files are no longer those that `info` describes.
    pub fn check_unchanged(&self) -> Result<()> {
        for (path, stamp) in self.files.weights.iter().zip(&self.stamps) {
            if hash::Stamp::of(path)? != *stamp {
                return Err(Error::bad_file(path, "the file changed after it was hashed"));
            }
        }
        Ok(())
    }
}
