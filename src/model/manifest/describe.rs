//! Makes a manifest by hashing files.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use indicatif::ProgressBar;
use same_file::Handle;

use super::relative::relative;
use super::stored::{FileEntry, FileSet, Manifest, Root, TensorEntry};
use crate::error::{Error, Result};
use crate::files;
use crate::model::hub::cache;
use crate::model::local::ModelFiles;
use crate::model::output::Output;
use crate::model::{hash, headers};
use crate::progress::Progress;
use crate::record::Origin;

/// How much of each file is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// A file that is unchanged since it was last hashed is not read again.
    Remembered,
    /// Every file is read and hashed.
    Files,
    /// Each tensor of a model gets a hash of its own as well.
    Tensors,
}

pub(super) fn hash_tensors(path: &Path, bar: &ProgressBar) -> Result<Vec<TensorEntry>> {
    let entry = |tensor: &headers::StoredTensor| {
        let sha256 = hash::of_range(path, tensor.bytes.clone(), bar)?;
        Ok(TensorEntry { name: tensor.name.clone(), kind: tensor.kind.clone(), sha256 })
    };
    bar.inc_length(files::size(path)?.0);
    hash::in_parallel(&headers::tensors_in(path)?, entry).into_iter().collect()
}

/// If all files are from one commit in the hub's cache: that commit, and their paths in it.
fn in_one_commit(paths: &[PathBuf]) -> Option<(Origin, Vec<String>)> {
    let (commit, _) = cache::recognize(paths.first()?)?;
    let mut names = Vec::new();
    for path in paths {
        let (origin, name) = cache::recognize(path)?;
        if origin != commit {
            return None;
        }
        names.push(name);
    }
    Some((commit, names))
}

impl FileSet {
    /// Describes files for a manifest that will be saved in `folder`.
    pub(crate) fn describe(
        paths: &[PathBuf],
        folder: &Path,
        detail: Detail,
        progress: Progress,
    ) -> Result<Self> {
        let sizes = paths.iter().map(|path| files::size(path)).collect::<Result<Vec<_>>>()?;
        let bar = progress.bytes("hashing".into(), sizes.iter().copied().sum());
        let hashes = if detail == Detail::Remembered {
            hash::remembered(paths, progress)?
        } else {
            let results = hash::in_parallel(paths, |path| hash::of_file(path, &bar));
            results.into_iter().collect::<Result<_>>()?
        };
        let (root, origin, names) = match in_one_commit(paths) {
            Some((origin, names)) => (Root::HubCache, Some(origin), names),
            None => {
                let names = paths.iter().map(|path| relative(path, folder));
                (Root::Manifest, None, names.collect::<Result<_>>()?)
            }
        };

        let mut entries = Vec::new();
        for (index, path) in paths.iter().enumerate() {
            let has_tensors = detail == Detail::Tensors && headers::detect_format(path).is_ok();
            entries.push(FileEntry {
                path: names[index].clone(),
                size_bytes: sizes[index],
                sha256: hashes[index],
                tensors: if has_tensors { hash_tensors(path, &bar)? } else { Vec::new() },
            });
        }
        Ok(Self { root, origin, files: entries })
    }
}

/// The files that a path stands for: all of a folder's, all of a model's, or the file itself.
fn files_named_by(path: &Path) -> Result<Vec<PathBuf>> {
    if path.is_dir() {
        files::list(path)
    } else if headers::detect_format(path).is_ok() {
        Ok(ModelFiles::find(path)?.all())
    } else {
        Ok(vec![path.to_owned()])
    }
}

impl Manifest {
    /// Describes models, folders and other files. Their paths are relative to the output's folder,
    /// or without an output to the current one.
    pub fn of(
        paths: &[PathBuf],
        output: Option<&Output>,
        detail: Detail,
        progress: Progress,
    ) -> Result<Self> {
        // A manifest must not list itself, also when a shell has redirected stdout into the folder.
        let destination = match output {
            Some(output) => Handle::from_path(&output.path).ok(),
            None => Handle::stdout().ok(),
        };
        let is_destination = |file: &Path| {
            destination.is_some() && file.is_file() && Handle::from_path(file).ok() == destination
        };

        let mut all = Vec::new();
        for path in paths {
            let mut found = Vec::new();
            for file in files_named_by(path)? {
                if !is_destination(&file) {
                    found.push(file);
                    continue;
                }
                // The output is among the files to list. That is fine if it is an earlier manifest
                // that lies in a listed folder. Any other file is an input, and must not be lost.
                if output.is_some() && !(path.is_dir() && Self::read(&file).is_ok()) {
                    return Err(Error::bad_file(&file, "the output would overwrite an input"));
                }
            }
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
}
