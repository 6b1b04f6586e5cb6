//! Records on disk.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::Deserialize;

use super::{FORMAT, Record, VERSION};
use crate::error::{Error, IoContext, Result};
use crate::files::{self, Existing};

/// An unfinished record waits for the disk only this often: in a virtual machine, the samples
/// after such a wait run several percent slower.
const SYNC_INTERVAL: Duration = Duration::from_secs(30);

/// The file of one record. It appears at the first save, and each save replaces it whole.
#[derive(Debug)]
pub struct RecordFile {
    path: PathBuf,
    /// Held from the first save, so that a running sweep is not taken for an interrupted one.
    claim: Option<Claim>,
    synced: Instant,
}

impl RecordFile {
    /// Picks a new name in `folder`, and fails now if nothing can be written there.
    pub fn create(folder: &Path) -> Result<Self> {
        files::temporary_in(folder)?;
        let time = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ");
        let path = folder.join(format!("{time}-{:08x}.json", rand::random::<u32>()));
        Ok(Self { path, claim: None, synced: Instant::now() })
    }

    /// Takes over a stored record, to go on with it.
    pub fn reopen(path: &Path) -> Result<(Self, Record)> {
        files::size(path)?;
        let claim = Some(Claim::take(path)?);
        let record = Record::read(path)?;
        Ok((Self { path: path.to_owned(), claim, synced: Instant::now() }, record))
    }

    /// The unfinished sweeps in `folder`, newest first.
    pub fn unfinished(folder: &Path) -> Result<impl Iterator<Item = (PathBuf, Record)>> {
        let paths = files::list(folder)?.into_iter().rev();
        let records =
            paths.filter_map(|path| Record::read(&path).ok().map(|record| (path, record)));
        Ok(records.filter(|(_, record)| record.sampling.is_some() && !record.is_finished()))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn save(&mut self, record: &Record) -> Result<()> {
        self.write(record, record.is_finished())
    }

    /// For a record that will grow.
    pub fn save_interim(&mut self, record: &Record) -> Result<()> {
        self.write(record, false)
    }

    fn write(&mut self, record: &Record, is_final: bool) -> Result<()> {
        let record = &record.without_names_in_replies();
        let waits = is_final || self.synced.elapsed() >= SYNC_INTERVAL;
        let write = if waits { files::write_json } else { files::write_json_lazily };
        if self.claim.is_some() {
            write(&self.path, record, Existing::Replace)?;
        } else {
            let claim = Claim::take(&self.path)?;
            write(&self.path, record, Existing::Keep)?;
            self.claim = Some(claim);
        }
        if waits {
            self.synced = Instant::now();
        }
        Ok(())
    }
}

/// A lock beside a record. The record itself cannot hold one, since saving replaces it.
#[derive(Debug)]
struct Claim {
    path: PathBuf,
    _lock: File,
}

impl Claim {
    fn take(record: &Path) -> Result<Self> {
        let path = record.with_file_name(format!(".{}.lock", files::name_of(record)));
        let lock = File::create(&path).cannot("write beside", record)?;
        if let Err(std::fs::TryLockError::WouldBlock) = lock.try_lock() {
            return Err(Error::bad_file(record, "another run is still writing this record"));
        }
        Ok(Self { path, _lock: lock })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

impl Record {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&files::read_text(path)?, path)
    }

    pub(crate) fn parse(text: &str, path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Stamp {
            format: String,
            version: u32,
        }
        let stamp = serde_json::from_str::<Stamp>(text).ok();
        let version = stamp.filter(|stamp| stamp.format == FORMAT).map(|stamp| stamp.version);
        let record: Self = match version {
            None => Err("not an llm-dyno record".to_owned()),
            Some(VERSION) => serde_json::from_str(text).map_err(|cause| cause.to_string()),
            Some(other) => Err(format!("record version {other} needs a newer llm-dyno")),
        }
        .map_err(|problem| Error::bad_file(path, problem))?;

        let rows = record.rows.iter().map(|row| row.model);
        let drafts = record.series.iter().filter_map(|series| series.draft_model);
        let highest = rows.chain(record.memory.iter().map(|row| row.model)).chain(drafts).max();
        if highest.is_some_and(|model| model >= record.models.len()) {
            return Err(Error::bad_file(path, "a row refers to a model that the record lacks"));
        }
        let runs = record.series.iter().flat_map(|series| &series.runs).map(|run| run.row);
        let variants =
            record.comparison.iter().flat_map(|it| &it.variants).flat_map(|it| it.rows.clone());
        let tuned = record
            .tunings
            .iter()
            .flat_map(|it| it.candidates.iter().map(|it| it.row).chain([it.defaults]));
        if runs.chain(variants).chain(tuned).any(|row| row >= record.rows.len()) {
            return Err(Error::bad_file(path, "a result refers to a row that the record lacks"));
        }
        Ok(record)
    }
}
