//! A file in a hub repository, and the check that a copy of it is intact.

use std::fmt;
use std::fs::File;
use std::path::Path;

use indicatif::ProgressBar;
use sha2::Digest as _;

use crate::files;
use crate::model::hash;
use crate::progress::Progress;
use crate::units::{Bytes, Sha256};

/// How the hub identifies a file's content. Its cache names blobs by this.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Digest {
    /// A large file, such as weights, is identified by its SHA-256.
    Sha256(Sha256),
    /// A file that is small enough to live in Git itself is identified by Git's SHA-1.
    GitBlob([u8; 20]),
}

impl Digest {
    pub fn parse(hex: &str) -> Option<Self> {
        match hex.parse() {
            Ok(sha256) => Some(Self::Sha256(sha256)),
            Err(_) => hex::FromHex::from_hex(hex).ok().map(Self::GitBlob),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sha256(sha256) => sha256.fmt(f),
            Self::GitBlob(sha1) => f.write_str(&hex::encode(sha1)),
        }
    }
}

/// Whether a revision is the full hash of a commit, and not a branch or a tag.
pub(super) fn is_commit(revision: &str) -> bool {
    matches!(Digest::parse(revision), Some(Digest::GitBlob(_)))
}

#[derive(Clone, Debug)]
pub(super) struct RemoteFile {
    /// The path starts at the root of the repository.
    pub path: String,
    pub size: Bytes,
    /// The digest is unknown if the hub hides it (the file is gated), or if the cache holds copies
    /// and not links.
    pub digest: Option<Digest>,
}

impl RemoteFile {
    /// Whether the file at `copy` has the right size and hash.
    pub fn is_intact_at(&self, copy: &Path, progress: Progress) -> bool {
        if files::size(copy).ok() != Some(self.size) {
            return false;
        }
        match &self.digest {
            None => true,
            Some(Digest::Sha256(sha256)) => {
                hash::remembered(&[copy.to_owned()], progress).is_ok_and(|found| found == [*sha256])
            }
            Some(Digest::GitBlob(sha1)) => {
                git_blob_hash(copy, self.size).is_ok_and(|found| found == *sha1)
            }
        }
    }
}

fn git_blob_hash(path: &Path, size: Bytes) -> std::io::Result<[u8; 20]> {
    let mut hasher = sha1::Sha1::new_with_prefix(format!("blob {}\0", size.0));
    hash::update(&mut hasher, File::open(path)?, &ProgressBar::hidden())?;
    Ok(hasher.finalize().into())
}
