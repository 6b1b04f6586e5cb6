//! Downloads one file into the cache, and lets it in only with the right size and hash.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use futures::TryStreamExt;
use indicatif::ProgressBar;
use sha2::Digest as _;

use super::client::{Client, Fault};
use super::{Digest, RemoteFile, cache};
use crate::error::{Error, IoContext, Result};
use crate::files;
use crate::model::hash;
use crate::progress::Progress;
use crate::record::Origin;
use crate::units::Bytes;

pub(super) fn is_intact(path: &Path, file: &RemoteFile, progress: Progress) -> bool {
    let has_digest = |digest: &Digest| match digest {
        Digest::Sha256(sha256) => {
            hash::remembered(&[path.to_owned()], progress).is_ok_and(|found| found == [*sha256])
        }
        Digest::GitBlob(sha1) => {
            let mut found = sha1::Sha1::new_with_prefix(format!("blob {}\0", file.size.0));
            let read = File::open(path)
                .and_then(|content| hash::absorb(&mut found, content, &ProgressBar::hidden()));
            read.is_ok() && found.finalize()[..] == sha1[..]
        }
    };
    files::size(path).is_ok_and(|size| size == file.size)
        && file.digest.as_ref().is_none_or(has_digest)
}

pub(super) fn download(
    client: &Client,
    origin: &Origin,
    file: &RemoteFile,
    progress: Progress,
) -> Result<()> {
    let what = format!("{}/{}", origin.repository, file.path);
    let refusal = |problem: &str| Error::Hub { what: what.clone(), problem: problem.to_owned() };
    // The hub hides a gated file's hash from those who may not download it.
    let digest = file
        .digest
        .as_ref()
        .ok_or_else(|| refusal("the hub gives no hash for it; if it is gated, set HF_TOKEN"))?;
    let blob = cache::blob(origin, digest);
    let _lock = cache::lock(origin, digest)?;
    if !is_intact(&blob, file, progress) {
        let (folder, partial) = (files::folder_of(&blob), blob.with_extension("partial"));
        std::fs::create_dir_all(folder).cannot("create the folder", folder)?;
        files::require_space(folder, file.size - files::size(&partial).unwrap_or_default())?;
        let bar = progress.step(format!("downloading {what}"), Some(file.size));
        // A second try starts afresh, in case what an earlier run left was at fault.
        let whole = || {
            client.persist(&what, || extend(client, origin, file, &partial, &bar))?;
            let stamp = hash::Stamp::of(&partial)?;
            if is_intact(&partial, file, progress) {
                return Ok(Some(stamp));
            }
            std::fs::remove_file(&partial).cannot("remove", &partial).map(|()| None)
        };
        let stamp = whole()?.map_or_else(whole, |stamp| Ok(Some(stamp)))?.ok_or_else(|| {
            refusal(&format!(
                "the downloaded bytes do not have the expected size and hash {digest}"
            ))
        })?;
        std::fs::rename(&partial, &blob).cannot("write", &blob)?;
        if let Digest::Sha256(sha256) = digest {
            hash::remember_moved(&blob, &stamp, *sha256);
        }
    }
    cache::link(&blob, &cache::snapshot(origin).join(&file.path))
}

/// Appends to `partial` until it has at least the file's size.
fn extend(
    client: &Client,
    origin: &Origin,
    file: &RemoteFile,
    partial: &Path,
    bar: &ProgressBar,
) -> Result<(), Fault> {
    let mut sink =
        File::options().create(true).append(true).open(partial).cannot("write", partial)?;
    let mut done = files::size(partial)?;
    if done < file.size {
        let (owner, name) = hf_hub::split_id(&origin.repository);
        let repository = client.hub.model(owner, name);
        let request =
            repository.download_file_stream().filename(&file.path).revision(&origin.revision);
        let (_, mut body) =
            client.wait(request.maybe_range((done.0 > 0).then_some(done.0..file.size.0)).send())?;
        while done < file.size {
            let chunk = client.wait(body.try_next())?;
            let chunk = chunk.ok_or_else(|| {
                Fault::Broken(format!("it ended after {} of {} bytes", done.0, file.size.0))
            })?;
            sink.write_all(&chunk).cannot("write", partial)?;
            done += Bytes(chunk.len() as u64);
            bar.set_position(done.0);
        }
    }
    Ok(sink.sync_all().cannot("write", partial)?)
}
