//! The hub's cache on disk. Each repository has a folder `models--OWNER--REPO`, which holds:
//!
//! - `blobs/DIGEST`, the content of each file;
//! - `snapshots/COMMIT/PATH`, a link to the blob for each downloaded file of a commit;
//! - `refs/NAME`, the commit that a branch or tag last stood for.

use std::cmp::Reverse;
use std::io::Write;
use std::path::{Path, PathBuf};

use super::access::variable;
use super::name::{HubModel, MAIN_BRANCH};
use super::remote::{Digest, RemoteFile, is_commit};
use crate::error::{IoContext, Result};
use crate::files::{self, Existing};
use crate::record::Origin;

/// The folders in which models are looked for. New downloads go to the first.
///
/// llama.cpp uses `LLAMA_CACHE` in place of Hugging Face's folder. We look in both, so that a
/// model in Hugging Face's folder is not downloaded again once that variable is set, and so that
/// `verify` still finds the files that a manifest (a list of files and their hashes) expects there.
fn roots() -> Vec<PathBuf> {
    let mut roots = Vec::new();
    if let Some(folder) = variable("LLAMA_CACHE") {
        roots.push(PathBuf::from(folder));
    }
    roots.push(hugging_face_root());
    roots
}

/// The variables are tried in llama.cpp's order. hf-hub's own function for this would take an empty
/// variable for the current folder.
fn hugging_face_root() -> PathBuf {
    let places = [
        ("HF_HUB_CACHE", ""),
        ("HUGGINGFACE_HUB_CACHE", ""),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
    ];
    for (name, subfolder) in places {
        if let Some(folder) = variable(name) {
            return Path::new(&folder).join(subfolder);
        }
    }
    dirs::home_dir().unwrap_or_default().join(".cache/huggingface/hub")
}

fn folder_name(repository: &str) -> String {
    format!("models--{}", repository.replace('/', "--"))
}

/// The origin of a file in the cache, and its path in the repository.
pub fn recognize(path: &Path) -> Option<(Origin, String)> {
    // Only the folder is resolved, since the file is a link that leads out of its snapshot.
    let full = files::folder_of(path).canonicalize().ok()?.join(path.file_name()?);
    roots().iter().find_map(|root| recognize_below(root, &full))
}

fn recognize_below(root: &Path, path: &Path) -> Option<(Origin, String)> {
    let inside = path.strip_prefix(root.canonicalize().ok()?).ok()?;
    let parts: Vec<&str> = inside.iter().map(|part| part.to_str()).collect::<Option<_>>()?;
    match parts.as_slice() {
        [folder, "snapshots", commit, file @ ..] if !file.is_empty() => {
            let repository = folder.strip_prefix("models--")?.replacen("--", "/", 1);
            Some((Origin { repository, revision: (*commit).to_owned() }, file.join("/")))
        }
        _ => None,
    }
}

/// One commit of a repository in one cache. It may not exist yet.
pub struct Snapshot {
    root: PathBuf,
    pub origin: Origin,
}

impl Snapshot {
    /// The commit's snapshot in the cache that has `file`, or else where new downloads go.
    pub fn locate(origin: &Origin, file: &str) -> Self {
        let mut snapshots = Vec::new();
        for root in roots() {
            snapshots.push(Self { root, origin: origin.clone() });
        }
        let with_file = snapshots.iter().position(|snapshot| snapshot.path_of(file).exists());
        snapshots.swap_remove(with_file.unwrap_or(0))
    }

    fn repository_folder(&self) -> PathBuf {
        self.root.join(folder_name(&self.origin.repository))
    }

    fn folder(&self) -> PathBuf {
        self.repository_folder().join("snapshots").join(&self.origin.revision)
    }

    pub fn path_of(&self, file: &str) -> PathBuf {
        self.folder().join(file)
    }

    pub(super) fn blobs_folder(&self) -> PathBuf {
        self.repository_folder().join("blobs")
    }

    pub(super) fn blob(&self, digest: &Digest) -> PathBuf {
        self.blobs_folder().join(digest.to_string())
    }

    /// Takes the lock that Hugging Face's clients also hold while they write a blob.
    pub(super) fn lock_blob(&self, digest: &Digest) -> Result<std::fs::File> {
        let locks = self.root.join(".locks").join(folder_name(&self.origin.repository));
        files::lock(&locks.join(format!("{digest}.lock")))
    }

    /// Adds a file to the snapshot. The link is relative, so that the cache can be moved.
    pub(super) fn link(&self, file: &str, digest: &Digest) -> Result<()> {
        let path = self.path_of(file);
        let folder = files::folder_of(&path);
        std::fs::create_dir_all(folder).cannot("create the folder", folder)?;
        let subfolders = Path::new(file).components().count() - 1;
        let target = format!("{}../../blobs/{digest}", "../".repeat(subfolders));
        #[cfg(unix)]
        let make = |link: &Path| std::os::unix::fs::symlink(&target, link);
        #[cfg(not(unix))]
        let make = |link: &Path| std::fs::hard_link(folder.join(&target), link);
        let link = tempfile::Builder::new().make_in(folder, make).cannot("write", &path)?;
        link.persist(&path).map_err(Into::into).cannot("write", &path)
    }

    /// The files that have been downloaded, in name order. A link without its blob is left out.
    pub(super) fn files(&self) -> Vec<RemoteFile> {
        let folder = self.folder();
        let mut found = Vec::new();
        let walk = walkdir::WalkDir::new(&folder).follow_links(true).sort_by_file_name();
        for entry in walk.into_iter().flatten() {
            let path = entry.path();
            if entry.file_type().is_file()
                && let Ok(inside) = path.strip_prefix(&folder)
                && let Ok(size) = files::size(path)
            {
                let blob = path.read_link().unwrap_or_default();
                found.push(RemoteFile {
                    path: inside.to_string_lossy().replace(std::path::MAIN_SEPARATOR, "/"),
                    size,
                    digest: Digest::parse(&files::name_of(&blob)),
                });
            }
        }
        found
    }

    /// Records that a branch or tag stands for this commit, for use without the hub.
    pub(super) fn save_ref(&self, name: &str) -> Result<()> {
        if is_commit(name) || self.is_named(name) {
            return Ok(());
        }
        let path = self.repository_folder().join("refs").join(name);
        let mut file = files::temporary_in(files::folder_of(&path))?;
        file.write_all(self.origin.revision.as_bytes()).cannot("write", &path)?;
        file.persist(&path).map(drop).map_err(Into::into).cannot("write", &path)
    }

    /// Whether this is the commit that a revision last stood for.
    pub(super) fn is_named(&self, revision: &str) -> bool {
        commit_of(&self.repository_folder(), revision).as_ref() == Some(&self.origin.revision)
    }
}

fn read_ref(path: &Path) -> Option<String> {
    let commit = files::read_text(path).ok()?.trim().to_owned();
    is_commit(&commit).then_some(commit)
}

fn commit_of(repository_folder: &Path, revision: &str) -> Option<String> {
    if is_commit(revision) {
        return Some(revision.to_owned());
    }
    read_ref(&repository_folder.join("refs").join(revision))
}

/// The snapshots that may stand for a model when the hub cannot be asked, the best first.
pub(super) fn snapshots_for(model: &HubModel) -> Vec<Snapshot> {
    let (mut named, mut earlier) = (Vec::new(), Vec::new());
    for root in roots() {
        let folder = root.join(folder_name(&model.repository));
        let snapshot = |revision| Snapshot {
            root: root.clone(),
            origin: Origin { repository: model.repository.clone(), revision },
        };
        if let Some(commit) = commit_of(&folder, model.revision_or_main()) {
            named.push(snapshot(commit));
        }
        // `refs/main` is updated to the newest commit whenever a client fetches any file of the
        // repository, and llama.cpp updates it even before it fetches one. A model that was
        // downloaded earlier then lies in a snapshot that no ref names, so those are searched too.
        if model.revision.is_none() {
            earlier.extend(earlier_commits(&folder).into_iter().map(snapshot));
        }
    }
    named.extend(earlier);
    named
}

/// The cached commits that may be earlier states of the default branch, the latest download first.
fn earlier_commits(repository_folder: &Path) -> Vec<String> {
    // A commit that a ref names is either the current `main` or belongs to another branch or a tag,
    // so it is left out. But without a `main`, any branch may be the default, and all stay.
    let mut named_by_refs = Vec::new();
    if commit_of(repository_folder, MAIN_BRANCH).is_some() {
        for path in files::list(&repository_folder.join("refs")).unwrap_or_default() {
            named_by_refs.extend(read_ref(&path));
        }
    }
    let Ok(entries) = repository_folder.join("snapshots").read_dir() else {
        return Vec::new();
    };
    let mut folders: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).collect();
    folders.sort_by_cached_key(|folder| {
        Reverse(folder.metadata().and_then(|metadata| metadata.modified()).ok())
    });
    let commits = folders.iter().map(|folder| files::name_of(folder));
    commits.filter(|commit| is_commit(commit) && !named_by_refs.contains(commit)).collect()
}

/// The file that [`save_paths`] writes. It lies in llm-dyno's own cache, since the hub's cache has
/// no place for such a list.
fn saved_paths_file(origin: &Origin) -> PathBuf {
    let folder = files::cache_folder().join("listings").join(folder_name(&origin.repository));
    folder.join(format!("{}.json", origin.revision))
}

/// Saves the paths of all of a commit's files, downloaded or not. When the hub cannot be asked, a
/// model name such as `OWNER/REPO:QUANT` is matched against them, and so picks the same file.
pub(super) fn save_paths(origin: &Origin, paths: &[&str]) {
    let file = saved_paths_file(origin);
    if !file.exists() {
        // If this fails, the choice is made among the cached files, as llama.cpp makes it.
        let _ = files::write_json_lazily(&file, &paths, Existing::Replace);
    }
}

pub(super) fn saved_paths(origin: &Origin) -> Option<Vec<String>> {
    files::read_json(&saved_paths_file(origin)).ok()
}
