//! Saves a study's record while it runs, and gets the results to the user when it ends. A study is
//! the measuring loop of one command, from `crate::study`.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use indicatif::ProgressBar;

use super::outcome::Outcome;
use super::output::{self, say, say_each};
use crate::record::{Record, RecordFile};
use crate::report::notes;
use crate::study::{Observer, Runner};

pub struct Recorder {
    file: RecordFile,
    /// The progress bar, which advances by one with each round. It is hidden unless a command sets
    /// one.
    pub bar: ProgressBar,
    /// Whether to print nothing but errors on stderr, because `-oe` sends results there.
    pub is_quiet: bool,
    /// Whether the study has begun, and the record's file has been written for the first time.
    has_started: bool,
    /// Whether the user has been told that a checkpoint could not be saved. Once is enough.
    has_warned_of_saving: bool,
}

impl Recorder {
    /// Makes a recorder for a new record. It fails at once if the folder cannot be written to.
    pub fn in_folder(folder: &Path) -> Result<Self> {
        Ok(Self::new(RecordFile::create(folder)?))
    }

    pub fn new(file: RecordFile) -> Self {
        let bar = ProgressBar::hidden();
        Self { file, bar, is_quiet: false, has_started: false, has_warned_of_saving: false }
    }

    pub fn has_started(&self) -> bool {
        self.has_started
    }

    /// Saves the record, and prints `results` on stdout and the notes on stderr. All three are
    /// tried even if one fails, so that a full disk or a closed stdout does not lose the results.
    pub fn conclude(mut self, record: &Record, results: &str, runner: &Runner) -> Result<Outcome> {
        self.bar.finish_and_clear();
        // Saving comes first, because printing blocks for as long as nobody reads the pipe.
        let saved = if self.has_started { self.file.save(record) } else { Ok(()) };
        let printed = output::print(results);
        // If stdout is broken, the results go to stderr instead.
        if printed.is_err() {
            let _ = std::io::stderr().write_all(results.as_bytes());
        }
        if !self.is_quiet {
            print_notes(record);
        }

        if let Err(error) = saved {
            say("error", error);
            save_elsewhere(record);
            printed?;
            return Ok(Outcome::BadInput);
        }
        if self.has_started && (!self.is_quiet || printed.is_err()) {
            say("record", self.file.path().display());
        }
        printed?;
        runner.interrupt.check()?;
        Ok(Outcome::failed_if(record.has_failures()))
    }
}

impl Observer for Recorder {
    /// Saves the empty record. If that fails, the study is refused before anything is measured.
    fn started(&mut self, record: &Record) -> crate::error::Result<()> {
        self.file.save_interim(record)?;
        self.has_started = true;
        Ok(())
    }

    /// Saves the record so far. A failure only gives a warning, since the results can still be
    /// printed.
    fn checkpoint(&mut self, record: &Record) -> crate::error::Result<()> {
        if let Err(error) = self.file.save_interim(record)
            && !self.has_warned_of_saving
            && !self.is_quiet
        {
            self.has_warned_of_saving = true;
            let warning = format!("{error}; measuring goes on, and the results will be printed");
            self.bar.suspend(|| say("warning", warning));
        }
        Ok(())
    }

    fn round_finished(&mut self, _: &Record) -> crate::error::Result<()> {
        self.bar.inc(1);
        Ok(())
    }
}

fn print_notes(record: &Record) {
    say_each("note", notes::notes(record));
    say_each("warning", notes::warnings(record));
    say_each("error", notes::errors(record));
}

/// Saves the record in the system's temporary folder, after saving it in the results folder failed.
/// The temporary folder is often on another disk than the one that is full.
fn save_elsewhere(record: &Record) {
    let saved = RecordFile::create(&std::env::temp_dir()).and_then(|mut file| {
        file.save(record)?;
        Ok(file)
    });
    match saved {
        Ok(file) => say("record", file.path().display()),
        Err(error) => say("error", error),
    }
}
