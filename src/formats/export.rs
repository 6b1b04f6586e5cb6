//! The files that `export` is about to write. `writers.rs` adds a record's files to them.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::error::Result;
use crate::files::{self, Existing};
use crate::record::{Origin, Record, Row, Series};

/// A name that `slug` makes is cut to this length, so that a file name built on it stays valid.
const LONGEST_SLUG: usize = 120;

#[derive(Default)]
pub struct Export {
    /// Each file's path, relative to the output folder, and its JSON content.
    pub files: Vec<(String, Value)>,
    /// What the user should know about the export, such as rows that were left out.
    pub notes: Vec<String>,
    /// The hub repository and commit from `--origin`, for models whose record names none.
    pub origin: Option<Origin>,
}

impl Export {
    /// Adds a note, unless the same note is already there.
    pub(super) fn note(&mut self, note: &str) {
        if !self.notes.iter().any(|known| known == note) {
            self.notes.push(note.to_owned());
        }
    }

    /// Writes the files into `folder` and returns their paths. A file that already has the right
    /// content is left alone. If any other file may not be overwritten, nothing is written.
    pub fn write(&self, folder: &Path, existing: Existing) -> Result<Vec<PathBuf>> {
        for (name, content) in &self.files {
            let path = folder.join(name);
            if !already_holds(&path, content) {
                files::check_writable(&path, existing)?;
            }
        }
        let mut paths = Vec::new();
        for (name, content) in &self.files {
            let path = folder.join(name);
            if !already_holds(&path, content) {
                files::write_json(&path, content, existing)?;
            }
            paths.push(path);
        }
        Ok(paths)
    }
}

fn already_holds(path: &Path, content: &Value) -> bool {
    files::read_json::<Value>(path).is_ok_and(|found| found == *content)
}

/// Turns text into part of a file name: `Qwen3 8B.gguf` becomes `qwen3-8b-gguf`.
pub(super) fn slug(text: &str) -> String {
    let words = text.split(|character: char| !character.is_ascii_alphanumeric());
    let words = Vec::from_iter(words.filter(|word| !word.is_empty()));
    words.join("-").to_lowercase().chars().take(LONGEST_SLUG).collect()
}

/// Returns each series (the repetitions of one request) of a record of `run`, with a row that has
/// the series' settings. Any other record is an error, for the formats that hold only requests.
pub(super) fn required_series(record: &Record) -> Result<Vec<(&Series, &Row)>, String> {
    let series = record.measured_series();
    if series.is_empty() {
        return Err("it holds real requests, which `llm-dyno run` measures".into());
    }
    Ok(series)
}
