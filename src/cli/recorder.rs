//! Saves a study's record while it runs, and gets the results to the user when it ends.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use indicatif::ProgressBar;

use super::outcome::Outcome;
use super::output::{self, say};
use crate::record::{Record, RecordFile};
use crate::report::notes;
use crate::study::{Observer, Runner};

pub struct Recorder {
    file: RecordFile,
    /// Moves on by one with each round.
    pub bar: ProgressBar,
    /// Whether stderr is kept free of all but errors, because results go there too.
    pub is_quiet: bool,
    has_started: bool,
    has_warned_of_saving: bool,
}

impl Recorder {
    /// For a new record. Fails now if nothing can be written to the folder.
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

    /// Saves the record, and prints `results` on stdout and the notes on stderr. Each is tried
    /// whatever became of the others, and only then is a failure reported.
    pub fn conclude(mut self, record: &Record, results: &str, runner: &Runner) -> Result<Outcome> {
        self.bar.finish_and_clear();
        // Saving comes first, since printing can wait for ever on a reader that does not read.
        let saved = if self.has_started { self.file.save(record) } else { Ok(()) };
        let printed = output::print(results);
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
    /// If the first save fails, nothing has been measured yet, and the study is refused.
    fn started(&mut self, record: &Record) -> crate::error::Result<()> {
        self.file.save_interim(record)?;
        self.has_started = true;
        Ok(())
    }

    /// A later failure must not end the study, whose results can still be printed.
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
    notes::notes(record).iter().for_each(|note| say("note", note));
    notes::warnings(record).iter().for_each(|warning| say("warning", warning));
    notes::errors(record).iter().for_each(|error| say("error", error));
}

/// The system's folder for temporary files is often on another disk than the one that is full.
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
