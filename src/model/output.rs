//! Delivers a made model and its manifest whole, and over nothing unasked.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::hash;
use super::manifest::{FileEntry, FileSet, Lineage, Manifest, Root, relative};
use crate::error::{Error, Result};
use crate::files::{self, Existing, Workshop};
use crate::native::backend;
use crate::progress::Progress;
use crate::record::Format;
use crate::units::Sha256;

/// Where a made model goes.
#[derive(Clone, Debug)]
pub struct Output {
    pub path: PathBuf,
    pub existing: Existing,
}

/// A model on disk with its manifest.
#[derive(Clone, Debug, Serialize)]
pub struct Made {
    pub path: PathBuf,
    pub manifest_path: PathBuf,
    pub manifest: Manifest,
}

/// What decides the bytes that we write.
pub(super) fn tool_version() -> String {
    format!("llm-dyno {}, {}", env!("CARGO_PKG_VERSION"), backend::version())
}

impl Output {
    /// One that replaces nothing.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), existing: Existing::Keep }
    }

    pub(super) fn folder(&self) -> &Path {
        files::folder_of(&self.path)
    }

    /// Has `write` make a file or folder at the path that it is given, unless the same is there already.
    pub(super) fn make(
        &self,
        inputs: &[PathBuf],
        lineage: Lineage,
        progress: Progress,
        write: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Made> {
        if self.path.file_name().is_none() {
            return Err(Error::bad_file(&self.path, "the output needs a name of its own"));
        }
        let name = files::name_of(&self.path);
        let manifest_path = self.path.with_file_name(format!("{name}.manifest.json"));
        for target in [&self.path, &manifest_path] {
            if inputs.iter().any(|input| same_file::is_same_file(input, target).unwrap_or(false)) {
                return Err(Error::bad_file(target, "the output would overwrite an input"));
            }
        }
        let workshop = Workshop::beside(&self.path)?;
        let made = |manifest| Made {
            path: self.path.clone(),
            manifest_path: manifest_path.clone(),
            manifest,
        };

        // A manifest of this very recipe is ours, from a run that finished or was killed.
        let earlier = Manifest::read(&manifest_path).ok();
        let earlier = earlier.filter(|manifest| {
            manifest.lineage.as_ref().is_some_and(|noted| noted.key() == lineage.key())
        });
        if let Some(manifest) = earlier.as_ref().filter(|manifest| self.holds(manifest, progress)) {
            return Ok(made(manifest.clone()));
        }
        let makes_folder = matches!(lineage, Lineage::Synth { format: Format::Safetensors, .. });
        if self.path.exists() && self.path.is_dir() != makes_folder {
            let problem = if makes_folder {
                "this is a file, and safetensors need a folder"
            } else {
                "this is a folder; name the file to write"
            };
            return Err(Error::bad_file(&self.path, problem));
        }
        let is_empty_folder =
            self.path.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        if self.path.is_dir() && !is_empty_folder {
            return Err(Error::bad_file(&self.path, "this folder already holds files"));
        }
        let taken = [(&self.path, is_empty_folder), (&manifest_path, earlier.is_some())];
        let taken =
            taken.into_iter().find(|(path, is_free)| !is_free && path.symlink_metadata().is_ok());
        if let (Some((path, _)), Existing::Keep) = (taken, self.existing) {
            return Err(files::already_exists(path));
        }

        let draft = workshop.folder().join("draft");
        write(&draft)?;
        let (drafts, stamp) = (files::list(&draft)?, hash::Stamp::of(&draft)?);
        let bar = progress.bytes(
            "hashing".into(),
            drafts.iter().map(|path| files::size(path)).sum::<Result<_>>()?,
        );
        let describe = |path: &PathBuf| {
            let path_in_manifest = match draft.is_dir() {
                true => format!("{name}/{}", relative(path, &draft)?),
                false => name.clone(),
            };
            Ok(FileEntry {
                path: path_in_manifest,
                size_bytes: files::size(path)?,
                sha256: hash::of_file(path, &bar)?,
                tensors: Vec::new(),
            })
        };
        let entries = hash::in_parallel(&drafts, describe).into_iter().collect::<Result<_>>()?;
        let manifest = Manifest::new(
            FileSet { origin: None, root: Root::Manifest, files: entries },
            Some(lineage),
        );
        // The manifest goes first: without its model it fails every check, and the next run takes it over.
        let manifest_draft = workshop.folder().join("manifest");
        files::write_json(&manifest_draft, &manifest, Existing::Replace)?;
        workshop.deliver(&manifest_draft, &manifest_path, Existing::Replace)?;
        workshop.deliver(&draft, &self.path, self.existing)?;
        if !makes_folder {
            hash::remember_moved(&self.path, &stamp, manifest.contents.files[0].sha256);
        }
        Ok(made(manifest))
    }

    fn holds(&self, manifest: &Manifest, progress: Progress) -> bool {
        let expected: Vec<Sha256> =
            manifest.contents.files.iter().map(|file| file.sha256).collect();
        let found = files::list(&self.path).and_then(|paths| hash::remembered(&paths, progress));
        found.is_ok_and(|found| found == expected)
    }
}
