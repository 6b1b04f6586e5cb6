//! Saves a record again and again while it grows, so that a killed run loses little.

use std::borrow::Cow;
use std::fs::{File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::redact::Redactor;
use super::top_level::Record;
use crate::error::{Error, IoContext, Result};
use crate::files::{self, Existing};

/// Saving an unfinished record waits for the data to reach the disk (fsync) only this often. In a
/// virtual machine, the samples after such a wait run several percent slower.
const SYNC_INTERVAL: Duration = Duration::from_secs(30);

/// The file of one record. The first save creates the file, and each later save replaces it whole.
#[derive(Debug)]
pub struct RecordFile {
    path: PathBuf,
    /// The lock is held from the first save on, so that `--resume` cannot take over the record of
    /// a sweep that is still running.
    lock: Option<LockFile>,
    last_sync: Instant,
}

impl RecordFile {
    /// Picks a new name in `folder`, and fails now if nothing can be written there.
    pub fn create(folder: &Path) -> Result<Self> {
        // An empty file can be created even on a full disk, so the trial file gets some content.
        files::temporary_in(folder)?.write_all(b"{}").cannot("write to the folder", folder)?;
        let time = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ");
        let path = folder.join(format!("{time}-{:08x}.json", rand::random::<u32>()));
        Ok(Self { path, lock: None, last_sync: Instant::now() })
    }

    /// Locks and reads a stored record, so that its run can be continued and saved to the same file.
    pub fn reopen(path: &Path) -> Result<(Self, Record)> {
        // A missing record is reported as such, before a lock file is made for it.
        files::size(path)?;
        let lock = Some(LockFile::take(path)?);
        let record = Record::read(path)?;
        Ok((Self { path: path.to_owned(), lock, last_sync: Instant::now() }, record))
    }

    /// Finds the newest record in `folder` that `is_wanted` accepts.
    pub(crate) fn newest(
        folder: &Path,
        is_wanted: impl Fn(&Record) -> bool,
    ) -> Result<Option<PathBuf>> {
        // The list is sorted by name, and a record's name starts with its date and time.
        for path in files::list(folder)?.into_iter().rev() {
            if Record::read(&path).is_ok_and(|record| is_wanted(&record)) {
                return Ok(Some(path));
            }
        }
        Ok(None)
    }

    /// Where the record is, or will be after the first save.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Replaces the file in one step, so that a kill during the save leaves the earlier one whole.
    pub fn save(&mut self, record: &Record) -> Result<()> {
        self.write(record, record.is_finished())
    }

    /// Saves a record that will get more results, even if all the rows that it has are finished.
    pub(crate) fn save_interim(&mut self, record: &Record) -> Result<()> {
        self.write(record, false)
    }

    fn write(&mut self, record: &Record, is_final: bool) -> Result<()> {
        let record = &with_replies_redacted(record);
        let must_sync = is_final || self.last_sync.elapsed() >= SYNC_INTERVAL;
        let write_json = if must_sync { files::write_json } else { files::write_json_lazily };
        if self.lock.is_some() {
            write_json(&self.path, record, Existing::Replace)?;
        } else {
            // This is the first save. A file of this name would be another run's, and must stay.
            let lock = LockFile::take(&self.path)?;
            write_json(&self.path, record, Existing::Keep)?;
            self.lock = Some(lock);
        }
        if must_sync {
            self.last_sync = Instant::now();
        }
        Ok(())
    }
}

/// Removes personal names from the replies that `run` got, since a model may repeat a path from
/// its prompt. Everything else was redacted when it went into the record.
fn with_replies_redacted(record: &Record) -> Cow<'_, Record> {
    if record.series.is_empty() {
        return Cow::Borrowed(record);
    }
    let redactor = Redactor::for_this_machine();
    let mut redacted = record.clone();
    for run in redacted.series.iter_mut().flat_map(|series| &mut series.runs) {
        let Some(transcript) = &mut run.transcript else { continue };
        for stream in &mut transcript.streams {
            stream.text = redactor.text(&stream.text);
            if let Some(reasoning) = &mut stream.reasoning {
                *reasoning = redactor.text(reasoning);
            }
        }
    }
    Cow::Owned(redacted)
}

/// A locked file beside a record, which is deleted on drop. A lock on the record itself would be
/// lost at each save, since saving replaces that file.
#[derive(Debug)]
struct LockFile {
    path: PathBuf,
    /// The lock lasts as long as this file is open.
    _file: File,
}

impl LockFile {
    fn take(record: &Path) -> Result<Self> {
        let path = record.with_file_name(format!(".{}.lock", files::name_of(record)));
        let file = File::create(&path).cannot("write beside", record)?;
        // Other errors are ignored, so that a file system without locks can still hold records.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(Error::bad_file(record, "another run is still writing this record"));
        }
        Ok(Self { path, _file: file })
    }
}

impl Drop for LockFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}
