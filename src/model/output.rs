//! Writes a model that `quantize` or `synth` makes, with a manifest beside it. The model appears
//! complete or not at all, and replaces an existing file only if the user allows it.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::hash::{self, Stamp};
use super::manifest::relative::relative;
use super::manifest::stored::{FileEntry, FileSet, Lineage, Manifest, Root};
use crate::error::{Error, Result};
use crate::files::{self, Existing, StagingDir};
use crate::native::backend;
use crate::progress::Progress;
use crate::record::Format;

/// Where a new model or manifest is written.
#[derive(Clone, Debug)]
pub struct Output {
    pub path: PathBuf,
    pub existing: Existing,
}

/// A model that was made or downloaded, with its manifest.
#[derive(Clone, Debug, Serialize)]
pub struct Made {
    pub path: PathBuf,
    pub manifest_path: PathBuf,
    pub manifest: Manifest,
}

/// The versions of llm-dyno and of llama.cpp, on which the bytes of a model that we write depend.
pub(super) fn tool_version() -> String {
    format!("llm-dyno {}, {}", env!("CARGO_PKG_VERSION"), backend::bundled_version())
}

/// Where the manifest of a model that we made lies. `model` is a GGUF or a folder of safetensors.
pub(super) fn manifest_beside(model: &Path) -> PathBuf {
    model.with_file_name(format!("{}.manifest.json", files::name_of(model)))
}

/// The manifest at `path`, if it is of a model with this very lineage. An earlier run of the same
/// command then wrote it, and either finished or was killed.
fn earlier_manifest(path: &Path, lineage: &Lineage) -> Option<Manifest> {
    let manifest = Manifest::read(path).ok()?;
    let is_same = manifest.lineage.as_ref()?.key() == lineage.key();
    is_same.then_some(manifest)
}

/// Unlike `Path::exists`, this is also true for a symbolic link that leads nowhere.
fn is_taken(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

impl Output {
    /// An output that does not replace an existing file.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), existing: Existing::Keep }
    }

    pub(super) fn folder(&self) -> &Path {
        files::folder_of(&self.path)
    }

    /// Makes a model, unless an earlier run has already made the same one here. `write` must create
    /// the file or folder at the temporary path that it is given, from where it is moved into place.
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
        let manifest_path = manifest_beside(&self.path);
        for target in [&self.path, &manifest_path] {
            if inputs.iter().any(|input| same_file::is_same_file(input, target).unwrap_or(false)) {
                return Err(Error::bad_file(target, "the output would overwrite an input"));
            }
        }
        // This waits for any other process that is making the same output.
        let staging = StagingDir::beside(&self.path)?;

        let earlier = earlier_manifest(&manifest_path, &lineage);
        if let Some(manifest) = &earlier
            && self.has_files_of(manifest, progress)
        {
            return Ok(Made { path: self.path.clone(), manifest_path, manifest: manifest.clone() });
        }
        let is_folder = matches!(lineage, Lineage::Synth { format: Format::Safetensors, .. });
        self.check_destination(is_folder)?;
        if self.existing == Existing::Keep && earlier.is_none() && is_taken(&manifest_path) {
            return Err(files::already_exists(&manifest_path));
        }

        let draft = staging.folder().join("draft");
        write(&draft)?;
        let stamp = Stamp::of(&draft)?;
        let manifest = Manifest::new(self.hash_draft(&draft, progress)?, Some(lineage));
        let manifest_draft = staging.folder().join("manifest");
        files::write_json(&manifest_draft, &manifest, Existing::Replace)?;
        // The manifest is moved first. If we are killed in between, a manifest without its model does
        // no harm, since it fails every check and the next run replaces it.
        staging.move_into_place(&manifest_draft, &manifest_path, Existing::Replace)?;
        staging.move_into_place(&draft, &self.path, self.existing)?;
        if !is_folder {
            hash::remember_moved(&self.path, &stamp, manifest.contents.files[0].sha256);
        }
        Ok(Made { path: self.path.clone(), manifest_path, manifest })
    }

    /// Whether the output already consists of exactly the files that a manifest lists.
    fn has_files_of(&self, manifest: &Manifest, progress: Progress) -> bool {
        let expected = Vec::from_iter(manifest.contents.files.iter().map(|file| file.sha256));
        let Ok(paths) = files::list(&self.path) else { return false };
        hash::remembered(&paths, progress).is_ok_and(|found| found == expected)
    }

    /// Fails if something is in the way. Only a file or an empty folder is ever replaced.
    fn check_destination(&self, needs_folder: bool) -> Result<()> {
        let path = &self.path;
        if path.is_dir() {
            if !needs_folder {
                return Err(Error::bad_file(path, "this is a folder; name the file to write"));
            }
            let is_empty = path.read_dir().is_ok_and(|mut entries| entries.next().is_none());
            if !is_empty {
                return Err(Error::bad_file(path, "this folder already holds files"));
            }
        } else if needs_folder && path.exists() {
            return Err(Error::bad_file(path, "this is a file, and safetensors need a folder"));
        } else if self.existing == Existing::Keep && is_taken(path) {
            return Err(files::already_exists(path));
        }
        Ok(())
    }

    /// Hashes the finished file or folder, and lists it under the name that it will have once moved.
    fn hash_draft(&self, draft: &Path, progress: Progress) -> Result<FileSet> {
        let final_name = files::name_of(&self.path);
        let paths = files::list(draft)?;
        let total_size = paths.iter().map(|path| files::size(path)).sum::<Result<_>>()?;
        let bar = progress.bytes("hashing".into(), total_size);
        let entries = hash::in_parallel(&paths, |path| {
            let final_path = if draft.is_dir() {
                format!("{final_name}/{}", relative(path, draft)?)
            } else {
                final_name.clone()
            };
            Ok(FileEntry {
                path: final_path,
                size_bytes: files::size(path)?,
                sha256: hash::of_file(path, &bar)?,
                tensors: Vec::new(),
            })
        });
        let files = entries.into_iter().collect::<Result<_>>()?;
        Ok(FileSet { origin: None, root: Root::Manifest, files })
    }
}
