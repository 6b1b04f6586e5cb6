//! SHA-256 of files: in parallel, in constant memory, and remembered while a file is unchanged.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use indicatif::ProgressBar;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use sha2::Digest;

use crate::error::{IoContext, Result};
use crate::files::{self, Existing};
use crate::progress::Progress;
use crate::units::{Bytes, Sha256};

/// A read buffer of this size is small enough to still be in the CPU's cache when it is hashed.
const BUFFER: usize = 256 << 10;

/// File systems store times in steps, of up to two seconds on FAT. A file that changes twice within
/// one step keeps its times, so a hash is remembered only for a file that is older than a step.
const COARSE_TIME_STEP: Duration = Duration::from_secs(2);
/// A safe step for file systems that store fractions of a second.
const FINE_TIME_STEP: Duration = Duration::from_millis(50);

/// Feeds everything that `source` holds into `digest`.
pub(super) fn update(
    digest: &mut impl Digest,
    source: impl Read,
    bar: &ProgressBar,
) -> io::Result<()> {
    let mut source = BufReader::with_capacity(BUFFER, bar.wrap_read(source));
    loop {
        let length = match source.fill_buf()? {
            [] => return Ok(()),
            bytes => {
                digest.update(bytes);
                bytes.len()
            }
        };
        source.consume(length);
    }
}

pub(super) fn of_range(path: &Path, range: Range<u64>, bar: &ProgressBar) -> Result<Sha256> {
    let read = || {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(range.start))?;
        let mut digest = sha2::Sha256::new();
        update(&mut digest, file.take(range.end - range.start), bar)?;
        Ok(Sha256(digest.finalize().into()))
    };
    read().cannot("read", path)
}

pub(super) fn of_file(path: &Path, bar: &ProgressBar) -> Result<Sha256> {
    of_range(path, 0..u64::MAX, bar)
}

/// Runs `work` on each item, on all cores. It has a pool of its own, because starting rayon's global
/// pool would fix the number of threads that candle later runs with.
pub(super) fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let threads = items.len().min(num_cpus::get());
    if threads < 2 {
        return items.iter().map(work).collect();
    }
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .build()
        .expect("threads can be started");
    pool.install(|| items.par_iter().with_max_len(1).map(&work).collect())
}

/// A model's hash is that of its only file, or of a text with each shard's hex digest on a line.
pub(crate) fn of_shards(shards: &[Sha256]) -> Sha256 {
    match shards {
        [only] => *only,
        _ => Sha256::of(shards.iter().map(|shard| format!("{shard}\n")).collect::<String>()),
    }
}

/// A file's size, times and inode. At least one of them changes whenever its content does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    size: Bytes,
    modified: Duration,
    /// The inode's change time, which unlike `modified` no program can set back.
    changed: Duration,
    inode: u64,
}

fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

impl Stamp {
    pub fn of(path: &Path) -> Result<Self> {
        let metadata = std::fs::metadata(path).cannot("read", path)?;
        let modified = since_epoch(metadata.modified().cannot("read", path)?);
        #[cfg(unix)]
        let (changed, inode) = {
            use std::os::unix::fs::MetadataExt;
            (Duration::new(metadata.ctime() as u64, metadata.ctime_nsec() as u32), metadata.ino())
        };
        #[cfg(not(unix))]
        let (changed, inode) = (modified, 0);
        Ok(Self { size: Bytes(metadata.len()), modified, changed, inode })
    }
}

/// The file in our cache that holds the stamp and the hash which `path` had when it was last hashed.
fn cache_entry(path: &Path) -> Result<PathBuf> {
    let absolute = path.canonicalize().cannot("read", path)?;
    let key = Sha256::of(absolute.as_os_str().as_encoded_bytes());
    Ok(files::cache_folder().join("hashes").join(key.to_string()))
}

fn remember(path: &Path, stamp: Stamp, sha256: Sha256) {
    if let Ok(entry) = cache_entry(path) {
        // A failure is ignored, since the next run then just hashes the file again.
        let _ = files::write_json_lazily(&entry, &(stamp, sha256), Existing::Replace);
    }
}

/// Remembers the hash of a file that we wrote, hashed, and then moved to `path`.
/// `before` is its stamp from before it was hashed.
pub(super) fn remember_moved(path: &Path, before: &Stamp, sha256: Sha256) {
    let Ok(now) = Stamp::of(path) else { return };
    // Moving a file sets its change time, and nothing else.
    let was_only_moved = now == Stamp { changed: now.changed, ..before.clone() };
    let has_fractions = before.modified.subsec_nanos() != 0;
    let step = if has_fractions { FINE_TIME_STEP } else { COARSE_TIME_STEP };
    let is_old_enough = before.modified + step < now.changed;
    if was_only_moved && is_old_enough {
        remember(path, now, sha256);
    }
}

/// The hash of each file. Only those that have changed since they were last hashed are read.
pub(crate) fn remembered(paths: &[PathBuf], progress: Progress) -> Result<Vec<Sha256>> {
    let bar = progress.bytes("hashing".into(), Bytes::ZERO);
    in_parallel(paths, |path| recall_or_hash(path, &bar)).into_iter().collect()
}

fn recall_or_hash(path: &Path, bar: &ProgressBar) -> Result<Sha256> {
    let stamp = Stamp::of(path)?;
    if let Ok((earlier, sha256)) = files::read_json::<(Stamp, Sha256)>(&cache_entry(path)?)
        && earlier == stamp
    {
        return Ok(sha256);
    }
    bar.inc_length(stamp.size.0);
    let is_old_enough = stamp.changed + COARSE_TIME_STEP < since_epoch(SystemTime::now());
    let sha256 = of_file(path, bar)?;
    if is_old_enough {
        remember(path, stamp, sha256);
    }
    Ok(sha256)
}
