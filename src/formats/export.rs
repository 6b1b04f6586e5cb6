//! A record as the files of another format.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{benchmark_result, registry, thread_arm};
use crate::error::{Error, Result};
use crate::files::{self, Existing};
use crate::record::{Origin, Record, Row, Series, Target};

#[derive(Default)]
pub struct Export {
    /// Each with its path below the folder that is exported to.
    pub files: Vec<(String, Value)>,
    pub notes: Vec<String>,
    /// For models whose record names none.
    pub origin: Option<Origin>,
}

impl Export {
    /// `path` is the record's, for messages.
    pub fn add(&mut self, record: &Record, path: &Path, target: Target) -> Result<()> {
        let write = match target {
            Target::Registry => registry::write::write,
            Target::BenchmarkResult => benchmark_result::write::write,
            Target::ThreadArm => thread_arm::write,
        };
        write(record, self).map_err(|problem| {
            Error::bad_file(path, format!("cannot export to {target}: {problem}"))
        })
    }

    pub(super) fn note(&mut self, note: &str) {
        self.notes.extend((!self.notes.iter().any(|it| it == note)).then(|| note.to_owned()));
    }

    /// Writes nothing if any file is in the way. One that already holds the same is left alone.
    pub fn write(&self, folder: &Path, existing: Existing) -> Result<Vec<PathBuf>> {
        let all =
            Vec::from_iter(self.files.iter().map(|(name, content)| (folder.join(name), content)));
        let is_new = |(path, content): &&(PathBuf, &Value)| {
            files::read_json::<Value>(path).ok().as_ref() != Some(*content)
        };
        all.iter()
            .filter(is_new)
            .try_for_each(|(path, _)| files::check_writable(path, existing))?;
        all.iter()
            .filter(is_new)
            .try_for_each(|(path, content)| files::write_json(path, content, existing))?;
        Ok(all.into_iter().map(|(path, _)| path).collect())
    }
}

/// Lowercase letters and digits, with a hyphen between words.
pub(super) fn slug(text: &str) -> String {
    let words = text.split(|it: char| !it.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    Vec::from_iter(words).join("-").to_lowercase().chars().take(120).collect()
}

pub(super) fn series_of(record: &Record) -> Result<Vec<(&Series, &Row)>, String> {
    Some(record.measured_series())
        .filter(|all| !all.is_empty())
        .ok_or("it holds real requests, which `llm-dyno run` measures".into())
}
