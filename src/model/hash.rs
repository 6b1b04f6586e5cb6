//! SHA-256 of files: in parallel, in constant memory, and remembered while a file is untouched.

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

/// Small enough to still be in the CPU's cache when it is hashed.
const BUFFER: usize = 256 << 10;

/// The coarsest clock among file systems. A file can change again within it and keep its times.
const CLOCK_STEP: Duration = Duration::from_secs(2);
/// Enough where both times are from one clock that counts parts of a second.
const FINE_STEP: Duration = Duration::from_millis(50);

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

/// Maps on all cores. It keeps off rayon's global pool, whose size is candle's thread count.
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

/// One hash for a model: its file's, or that of its shards' hex digests, a line each.
pub(super) fn of_shards(shards: &[Sha256]) -> Sha256 {
    match shards {
        [only] => *only,
        _ => Sha256::of(shards.iter().map(|shard| format!("{shard}\n")).collect::<String>()),
    }
}

/// What changes whenever a file's content does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Stamp {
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

fn note_of(path: &Path) -> Result<PathBuf> {
    let key = Sha256::of(path.canonicalize().cannot("read", path)?.as_os_str().as_encoded_bytes());
    Ok(files::cache_folder().join("hashes").join(key.to_string()))
}

/// Without the note, the next run only takes longer.
fn remember(path: &Path, stamp: Stamp, sha256: Sha256) {
    let write =
        |note: PathBuf| files::write_json_lazily(&note, &(stamp, sha256), Existing::Replace);
    let _ = note_of(path).and_then(write);
}

/// Keeps the hash of a file of our own that was hashed as `before`, and has just been moved to `path`.
pub(super) fn remember_moved(path: &Path, before: &Stamp, sha256: Sha256) {
    let step = if before.modified.subsec_nanos() == 0 { CLOCK_STEP } else { FINE_STEP };
    if let Ok(now) = Stamp::of(path)
        && now == (Stamp { changed: now.changed, ..before.clone() })
        && before.modified + step < now.changed
    {
        remember(path, now, sha256);
    }
}

/// Hashes the files that have changed since they were last hashed.
pub(super) fn remembered(paths: &[PathBuf], progress: Progress) -> Result<Vec<Sha256>> {
    let bar = progress.bytes("hashing".into(), Bytes::ZERO);
    let hash = |path: &PathBuf| {
        let stamp = Stamp::of(path)?;
        match files::read_json::<(Stamp, Sha256)>(&note_of(path)?) {
            Ok((noted, sha256)) if noted == stamp => return Ok(sha256),
            _ => bar.inc_length(stamp.size.0),
        }
        let had_settled = stamp.changed + CLOCK_STEP < since_epoch(SystemTime::now());
        let sha256 = of_file(path, &bar)?;
        if had_settled {
            remember(path, stamp, sha256);
        }
        Ok(sha256)
    };
    in_parallel(paths, hash).into_iter().collect()
}
