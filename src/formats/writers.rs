//! Chooses the writer for each format that `export --to` accepts.

use std::path::Path;

use super::export::Export;
use super::{benchmark_result, registry, thread_arm};
use crate::error::{Error, Result};
use crate::record::{Record, Target};

impl Export {
    /// Adds the files that hold `record` in the `target` format. `path` names the record in errors.
    pub fn add(&mut self, record: &Record, path: &Path, target: Target) -> Result<()> {
        let added = match target {
            Target::Registry => registry::write::add_files(record, self),
            Target::BenchmarkResult => benchmark_result::write::add_files(record, self),
            Target::ThreadArm => thread_arm::write::add_files(record, self),
        };
        added.map_err(|problem| {
            Error::bad_file(path, format!("cannot export to {target}: {problem}"))
        })
    }
}
