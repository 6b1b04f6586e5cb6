//! A file that a manifest expects, at its place on this machine.

use std::path::{Path, PathBuf};

use super::stored::{FileEntry, FileSet, Root, TensorEntry};
use crate::files;
use crate::model::checkpoint::COMPANIONS;
use crate::model::hub::cache::Snapshot;
use crate::units::{Bytes, Sha256};

/// A file, and what a manifest says of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Expected {
    pub path: PathBuf,
    pub sha256: Sha256,
    pub size: Option<Bytes>,
    pub tensors: Vec<TensorEntry>,
}

impl Expected {
    pub(super) fn at(path: &Path, sha256: Sha256, size: Option<Bytes>) -> Self {
        // Collecting the components removes a `.` or a doubled slash within the path.
        Self { path: path.components().collect(), sha256, size, tensors: Vec::new() }
    }
}

impl FileSet {
    /// The files of the manifest that is saved at `manifest`.
    pub(super) fn expected(&self, manifest: &Path) -> Vec<Expected> {
        let snapshot = self.snapshot_to_check(manifest);
        let mut expected = Vec::new();
        for file in &self.files {
            let path = match &snapshot {
                Some(snapshot) => snapshot.path_of(&file.path),
                None => manifest.with_file_name(&file.path),
            };
            expected.push(Expected {
                tensors: file.tensors.clone(),
                ..Expected::at(&path, file.sha256, Some(file.size_bytes))
            });
        }
        expected
    }

    /// The snapshot in the hub's cache that has the files, or none if they are beside the manifest.
    ///
    /// If any of the weights were copied next to the manifest, the user wants that copy checked.
    /// The cache must then not make up for files that the copy lacks.
    fn snapshot_to_check(&self, manifest: &Path) -> Option<Snapshot> {
        let is_copied_weights = |file: &FileEntry| {
            let name = files::name_of(Path::new(&file.path));
            !COMPANIONS.contains(&name.as_str()) && manifest.with_file_name(&file.path).is_file()
        };
        if self.root != Root::HubCache || self.files.iter().any(is_copied_weights) {
            return None;
        }
        Some(Snapshot::locate(self.origin.as_ref()?, &self.files.first()?.path))
    }
}
