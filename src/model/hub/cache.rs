//! The layout of the hub's cache: `models--OWNER--REPO/{blobs,refs,snapshots}`.

use std::io::Write;
use std::path::{Path, PathBuf};

use super::{Digest, HubModel, RemoteFile};
use crate::error::{IoContext, Result};
use crate::files;
use crate::model::manifest::relative;
use crate::record::Origin;

fn folder_name(repository: &str) -> String {
    format!("models--{}", repository.replace('/', "--"))
}

fn folder(repository: &str) -> PathBuf {
    hf_hub::resolve_cache_dir().join(folder_name(repository))
}

pub fn snapshot(origin: &Origin) -> PathBuf {
    folder(&origin.repository).join("snapshots").join(&origin.revision)
}

pub(super) fn blob(origin: &Origin, digest: &Digest) -> PathBuf {
    folder(&origin.repository).join("blobs").join(digest.to_string())
}

/// The lock that other clients take on a blob too.
pub(super) fn lock(origin: &Origin, digest: &Digest) -> Result<std::fs::File> {
    files::lock(
        &hf_hub::resolve_cache_dir()
            .join(".locks")
            .join(folder_name(&origin.repository))
            .join(format!("{digest}.lock")),
    )
}

pub(super) fn is_commit(revision: &str) -> bool {
    matches!(Digest::parse(revision), Some(Digest::GitBlob(_)))
}

/// The origin of a file in the cache, and its path in the repository.
pub fn recognize(path: &Path) -> Option<(Origin, String)> {
    let full = files::folder_of(path).canonicalize().ok()?.join(path.file_name()?);
    let inside = full.strip_prefix(hf_hub::resolve_cache_dir().canonicalize().ok()?).ok()?;
    match inside.iter().map(|part| part.to_str()).collect::<Option<Vec<_>>>()?.as_slice() {
        [folder, "snapshots", commit, file @ ..] if !file.is_empty() => {
            let repository = folder.strip_prefix("models--")?.replacen("--", "/", 1);
            Some((Origin { repository, revision: (*commit).to_owned() }, file.join("/")))
        }
        _ => None,
    }
}

/// The files of a revision that the cache holds.
pub(super) fn list(model: &HubModel) -> Option<(Origin, Vec<RemoteFile>)> {
    let revision = match model.revision() {
        commit if is_commit(commit) => commit.to_owned(),
        name => files::read_text(&folder(&model.repository).join("refs").join(name))
            .ok()?
            .trim()
            .to_owned(),
    };
    let origin = Origin { repository: model.repository.clone(), revision };
    let paths = files::list(&snapshot(&origin)).ok()?;
    let files = paths.iter().filter_map(|path| {
        let digest = path.read_link().ok().and_then(|blob| Digest::parse(&files::name_of(&blob)));
        Some(RemoteFile { path: recognize(path)?.1, size: files::size(path).ok()?, digest })
    });
    Some((origin, files.collect()))
}

/// Notes which commit a branch or tag stood for, for use offline.
pub(super) fn note_revision(origin: &Origin, name: &str) -> Result<()> {
    let path = folder(&origin.repository).join("refs").join(name);
    if is_commit(name) || files::read_text(&path).is_ok_and(|noted| noted == origin.revision) {
        return Ok(());
    }
    let mut file = files::temporary_in(files::folder_of(&path))?;
    file.write_all(origin.revision.as_bytes()).cannot("write", &path)?;
    file.persist(&path).map(drop).map_err(Into::into).cannot("write", &path)
}

pub(super) fn link(blob: &Path, path: &Path) -> Result<()> {
    let folder = files::folder_of(path);
    let target = relative(blob, folder)?;
    #[cfg(unix)]
    let make = |link: &Path| std::os::unix::fs::symlink(&target, link);
    #[cfg(not(unix))]
    let make = |link: &Path| std::fs::hard_link(folder.join(&target), link);
    let link = tempfile::Builder::new().make_in(folder, make).cannot("write", path)?;
    link.persist(path).map_err(Into::into).cannot("write", path)
}
