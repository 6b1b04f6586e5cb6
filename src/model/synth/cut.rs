//! A cut is a synthetic model with only some of the real model's layers. It runs faster than the
//! real one, so every result must say that it is a cut. This file makes cuts and recognizes them.

use std::path::{Path, PathBuf};

use indicatif::ProgressBar;

use crate::error::Result;
use crate::files;
use crate::model::checkpoint::CONFIG;
use crate::model::config::Config;
use crate::model::hash;
use crate::model::manifest::stored::{Lineage, Manifest};
use crate::model::marks::{self, CUT_LAYERS, CUT_SOURCE_LAYERS};
use crate::model::output::manifest_beside;
use crate::record::LayerCut;
use crate::units::Sha256;

/// We follow at most this many manifests from a model to its source, since they could form a circle.
const LONGEST_LINEAGE: usize = 16;

/// Shortens a config to `layers` layers, and notes in it how many the real model has.
pub(super) fn shorten(config: &mut Config, layers: u32) -> Result<()> {
    // The config may itself be that of a cut.
    let source_layers = match marks::cut_in_config(config).and_then(|cut| cut.source_layers) {
        Some(count) => count,
        None => config.layer_kinds()?.len() as u32,
    };
    config.keep_layers(layers)?;
    if layers < source_layers {
        config.set(CUT_LAYERS, layers);
        config.set(CUT_SOURCE_LAYERS, source_layers);
    }
    Ok(())
}

/// Recognizes a cut whose own file does not say so, by the manifest that `synth` wrote for it.
/// If the model was quantized since, the manifests are followed back to that first one.
pub fn from_lineage(weights: &Path, mut sha256: Sha256) -> Option<LayerCut> {
    let mut weights = weights.to_owned();
    for _ in 0..LONGEST_LINEAGE {
        let (manifest_path, manifest) = find_manifest(&weights, sha256)?;
        match manifest.lineage? {
            Lineage::Quantize { source, .. } => {
                let source_weights = source.files.first()?;
                weights = manifest_path.with_file_name(&source_weights.path);
                sha256 = source_weights.sha256;
            }
            Lineage::Synth { cut: Some(cut), .. } => return Some(cut),
            // An older manifest has only the value of `--layers`. That counts as a cut, unless a
            // config beside the manifest shows that the real model has no more layers than this.
            Lineage::Synth { layers, config_sha256, .. } => {
                let layers = layers?;
                let config_path = manifest_path.with_file_name(CONFIG);
                let source_layers = layers_in_config(&config_path, config_sha256);
                if source_layers == Some(layers) {
                    return None;
                }
                return Some(LayerCut { layers, source_layers });
            }
        }
    }
    None
}

/// The path and content of a manifest that lists a file with this hash. It lies beside a GGUF, or
/// beside the folder that holds safetensors.
fn find_manifest(weights: &Path, sha256: Sha256) -> Option<(PathBuf, Manifest)> {
    let weights = weights.canonicalize().unwrap_or_else(|_| weights.to_owned());
    for path in [manifest_beside(&weights), manifest_beside(files::folder_of(&weights))] {
        if let Ok(manifest) = Manifest::read(&path)
            && manifest.contents.files.iter().any(|file| file.sha256 == sha256)
        {
            return Some((path, manifest));
        }
    }
    None
}

/// The number of layers in the config at `path`, provided that the file has the expected hash.
fn layers_in_config(path: &Path, expected: Sha256) -> Option<u32> {
    let config = Config::read(path).ok()?;
    if hash::of_file(path, &ProgressBar::hidden()).ok()? != expected {
        return None;
    }
    Some(config.layer_kinds().ok()?.len() as u32)
}
