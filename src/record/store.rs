//! Records on disk.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::{Comparison, FORMAT, Fate, Record, Tuning, VERSION, Variant};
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
        // A full disk still takes an empty file, so something is written to this one.
        files::temporary_in(folder)?.write_all(b"{}").cannot("write to the folder", folder)?;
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

    /// The newest of the wanted sweeps in `folder` with rows that are unfinished or failed.
    pub(crate) fn newest_unfinished(
        folder: &Path,
        is_wanted: impl Fn(&Record) -> bool,
    ) -> Result<PathBuf> {
        let serves = |record: Record| {
            record.is_sweep()
                && (!record.is_finished() || record.has_failures())
                && is_wanted(&record)
        };
        let newest =
            files::list(folder)?.into_iter().rfind(|path| Record::read(path).is_ok_and(serves));
        newest.ok_or_else(|| {
            Error::Usage(format!("{} holds no unfinished sweep of this kind", folder.display()))
        })
    }

    /// Where the record is, or will be.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Replaces the file in one step, so that a kill leaves the earlier record whole.
    pub fn save(&mut self, record: &Record) -> Result<()> {
        self.write(record, record.is_finished())
    }

    /// For a record that will grow.
    pub(crate) fn save_interim(&mut self, record: &Record) -> Result<()> {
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
    /// Opens a record of this release or an earlier one.
    pub fn read(path: &Path) -> Result<Self> {
        let json = serde_json::from_str(&files::read_text(path)?).unwrap_or_default();
        Self::from_json(json).map_err(|problem| Error::bad_file(path, problem))
    }

    pub(crate) fn from_json(json: Value) -> Result<Self, String> {
        let record: Self = match json["version"].as_u64().filter(|_| json["format"] == FORMAT) {
            None => Err("not an llm-dyno record".to_owned()),
            Some(version) if version == u64::from(VERSION) => {
                serde_json::from_value(json).map_err(|cause| cause.to_string())
            }
            Some(other) => Err(format!("record version {other} needs a newer llm-dyno")),
        }?;
        record
            .is_consistent()
            .then_some(record)
            .ok_or("it refers to a model or a row that it lacks".into())
    }

    fn is_consistent(&self) -> bool {
        let models =
            self.rows.iter().map(|row| row.model).chain(self.memory.iter().map(|row| row.model));
        let mut models = models.chain(self.series.iter().filter_map(|series| series.draft_model));
        let runs = self.series.iter().flat_map(|series| &series.runs).map(|run| run.row);
        let variants =
            self.comparison.iter().flat_map(|it| &it.variants).flat_map(|it| it.rows.clone());
        let tuned = self.tunings.iter().flat_map(Tuning::rows);
        let is_whole = |it: &Comparison| {
            let fits = |variant: &Variant| {
                variant.rows.len() == it.rules.len() && variant.baseline < Some(it.variants.len())
            };
            !it.rules.is_empty() && !it.variants.is_empty() && it.variants.iter().all(fits)
        };
        let has_originals = |it: &Tuning| {
            it.candidates.iter().all(|candidate| match candidate.fate {
                Fate::SameAs(same) => {
                    it.candidates.get(same).is_some_and(|it| !matches!(it.fate, Fate::SameAs(_)))
                }
                _ => true,
            })
        };
        models.all(|model| model < self.models.len())
            && runs.chain(variants).chain(tuned).all(|row| row < self.rows.len())
            && self.comparison.iter().all(is_whole)
            && self.tunings.iter().all(has_originals)
    }
}
