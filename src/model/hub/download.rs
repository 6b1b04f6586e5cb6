//! Downloads one file into the cache, and lets it in only with the right size and hash.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use futures::TryStreamExt;
use indicatif::ProgressBar;

use super::cache::Snapshot;
use super::client::Client;
use super::failure::Failure;
use super::remote::{Digest, RemoteFile};
use crate::error::{Error, IoContext, Result};
use crate::files;
use crate::model::hash::{self, Stamp};
use crate::progress::Progress;
use crate::record::Origin;
use crate::units::Bytes;

/// Where a blob's bytes are collected until they have been checked.
fn partial_path(blob: &Path) -> PathBuf {
    blob.with_extension("partial")
}

/// Fails unless the disk has room for all of these files, less what the cache has of them.
pub(super) fn require_space(snapshot: &Snapshot, wanted: &[&RemoteFile]) -> Result<()> {
    let mut needed = Bytes::ZERO;
    for file in wanted {
        let Some(digest) = &file.digest else { continue };
        let blob = snapshot.blob(digest);
        if !blob.exists() {
            needed += file.size - files::size(&partial_path(&blob)).unwrap_or_default();
        }
    }
    let folder = snapshot.blobs_folder();
    std::fs::create_dir_all(&folder).cannot("create the folder", &folder)?;
    files::require_space(&folder, needed)
}

pub(super) fn download(
    client: &Client,
    snapshot: &Snapshot,
    file: &RemoteFile,
    progress: Progress,
) -> Result<()> {
    let what = format!("{}/{}", snapshot.origin.repository, file.path);
    // The hub hides a gated file's hash from those who may not download it.
    let Some(digest) = &file.digest else {
        let problem = "the hub gives no hash for it; if it is gated, set HF_TOKEN".into();
        return Err(Error::Hub { what, problem });
    };
    let blob = snapshot.blob(digest);
    let _lock = snapshot.lock_blob(digest)?;
    if file.is_intact_at(&blob, progress) {
        return snapshot.link(&file.path, digest);
    }

    let download = Download {
        client,
        origin: &snapshot.origin,
        file,
        partial: partial_path(&blob),
        bar: progress.step(format!("downloading {what}"), Some(file.size)),
    };
    // A wrong hash may be the fault of bytes that an earlier run left, so it gets a second try.
    for _ in 0..2 {
        download.complete().map_err(|failure| failure.into_error(&what, &client.endpoint))?;
        let partial = &download.partial;
        let stamp = Stamp::of(partial)?;
        if file.is_intact_at(partial, progress) {
            std::fs::rename(partial, &blob).cannot("write", &blob)?;
            if let Digest::Sha256(sha256) = digest {
                hash::remember_moved(&blob, &stamp, *sha256);
            }
            return snapshot.link(&file.path, digest);
        }
        std::fs::remove_file(partial).cannot("remove", partial)?;
    }
    let problem = format!("the downloaded bytes do not have the expected size and hash {digest}");
    Err(Error::Hub { what, problem })
}

struct Download<'a> {
    client: &'a Client,
    origin: &'a Origin,
    file: &'a RemoteFile,
    partial: PathBuf,
    bar: ProgressBar,
}

impl Download<'_> {
    fn received(&self) -> Bytes {
        files::size(&self.partial).unwrap_or_default()
    }

    /// Fills the partial file, and resumes as often as the transfer breaks but gets further.
    fn complete(&self) -> Result<(), Failure> {
        let mut retries = self.client.retries();
        // A server that ignores ranges starts over each time, so only a new furthest point counts.
        let mut furthest = self.received();
        while let Err(failure) = self.resume() {
            if self.received() > furthest {
                furthest = self.received();
                retries.note_progress();
            }
            retries.wait_after(failure)?;
        }
        Ok(())
    }

    /// Makes one request, and appends to the partial file until it has at least the file's size.
    fn resume(&self) -> Result<(), Failure> {
        let (partial, size) = (&self.partial, self.file.size);
        let mut sink =
            File::options().create(true).append(true).open(partial).cannot("write", partial)?;
        if self.received() < size {
            let mut transfer =
                self.client.start_transfer(self.origin, self.file, self.received())?;
            let mut received = transfer.start;
            if received < self.received() {
                // Windows cannot shorten a file through a handle that appends.
                sink = File::create(partial).cannot("write", partial)?;
            }
            while received < size {
                let Some(chunk) = self.client.wait(transfer.chunks.try_next())? else {
                    let cause = format!("it ended after {} of {} bytes", received.0, size.0);
                    return Err(Failure::Broken(cause));
                };
                sink.write_all(&chunk).cannot("write", partial)?;
                received += Bytes(chunk.len() as u64);
                self.bar.set_position(received.0);
            }
        }
        Ok(sink.sync_all().cannot("write", partial)?)
    }
}
