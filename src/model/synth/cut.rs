//! Models with only some of the real one's layers: marking them, and knowing them again.

use std::path::{Path, PathBuf};

use crate::error::Result;
use crate::files;
use crate::model::local::{CONFIG, CUT_KEYS, read_cut};
use crate::model::manifest::{Lineage, Manifest};
use crate::model::{Config, hash};
use crate::record::LayerCut;
use crate::units::Sha256;

/// Far more than anyone quantizes one model in a row. Manifests could name each other in a circle.
const LONGEST_LINEAGE: usize = 16;

pub(super) fn of_config(config: &Config) -> Option<LayerCut> {
    read_cut(|key| config.size(key).ok())
}

/// Keeps `layers` layers, and notes in the config how many the real model has.
pub(super) fn shorten(config: &mut Config, layers: u32) -> Result<()> {
    // The config may itself be that of a cut.
    let source_layers = match of_config(config).and_then(|cut| cut.source_layers) {
        Some(count) => count,
        None => config.layers()?.len() as u32,
    };
    config.shorten(layers)?;
    if layers < source_layers {
        for (key, count) in CUT_KEYS.into_iter().zip([layers, source_layers]) {
            config.set(key, count);
        }
    }
    Ok(())
}

/// The cut that a file's manifest tells of, or that of the file that it was quantized from.
/// A synthetic file need not mark its own cut: the manifest is then the only trace of it.
pub(in crate::model) fn from_lineage(weights: &Path, sha256: Sha256) -> Option<LayerCut> {
    let (mut weights, mut sha256) = (weights.to_owned(), sha256);
    for _ in 0..LONGEST_LINEAGE {
        let (place, manifest) = manifest_of(&weights, sha256)?;
        match manifest.lineage? {
            Lineage::Quantize { source, .. } => {
                let first = source.files.first()?;
                (weights, sha256) = (place.with_file_name(&first.path), first.sha256);
            }
            Lineage::Synth { cut: Some(cut), .. } => return Some(cut),
            Lineage::Synth { layers, config_sha256, .. } => {
                let layers = layers?;
                let source_layers = layers_of_config(&place.with_file_name(CONFIG), config_sha256);
                return (source_layers != Some(layers))
                    .then_some(LayerCut { layers, source_layers });
            }
        }
    }
    None
}

/// The manifest that lists these very bytes, beside the file or beside its folder.
fn manifest_of(weights: &Path, sha256: Sha256) -> Option<(PathBuf, Manifest)> {
    let weights = weights.canonicalize().unwrap_or_else(|_| weights.to_owned());
    for made in [weights.as_path(), files::folder_of(&weights)] {
        let place = made.with_file_name(format!("{}.manifest.json", files::name_of(made)));
        if let Ok(manifest) = Manifest::read(&place)
            && manifest.contents.files.iter().any(|file| file.sha256 == sha256)
        {
            return Some((place, manifest));
        }
    }
    None
}

/// Absent unless `path` is the very config that the model was made from.
fn layers_of_config(path: &Path, sha256: Sha256) -> Option<u32> {
    let config = Config::read(path).ok()?;
    if hash::of_file(path, &indicatif::ProgressBar::hidden()).ok()? != sha256 {
        return None;
    }
    Some(config.layers().ok()?.len() as u32)
}
