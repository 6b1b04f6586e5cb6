//! `llm-dyno export`, which converts records to other projects' formats.

use std::path::PathBuf;

use anyhow::Result;

use super::models::ForceFlag;
use super::outcome::Outcome;
use super::output::{OutputFlag, say_each};
use crate::formats::export::Export as ExportedFiles;
use crate::record::{Origin, Record, Target};

/// Convert saved results to the formats of other benchmark projects
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno export results/SWEEP.json --to registry
  llm-dyno export results/RUN.json --to benchmark-result,thread-arm --out published")]
pub struct Export {
    /// The JSON files that `bench`, `run` or another command saved in its results folder
    #[arg(value_name = "RECORD", required = true)]
    records: Vec<PathBuf>,
    /// The formats to write: registry (a local-ai-registry sweep), benchmark-result (from `run`) or
    /// thread-arm (from `run`, a file for each request and set of settings)
    #[arg(long, value_name = "LIST", value_delimiter = ',', required = true)]
    to: Vec<Target>,
    /// The folder to write the files to
    #[arg(long, value_name = "DIR", default_value = "exports")]
    out: PathBuf,
    /// The Hugging Face repository and commit that the model came from, if it was run from a local
    /// file
    #[arg(long, value_name = "OWNER/REPO@COMMIT", value_parser = parse_origin)]
    origin: Option<Origin>,
    #[command(flatten)]
    force: ForceFlag,
    #[command(flatten)]
    output: OutputFlag,
}

fn parse_origin(text: &str) -> Result<Origin, &'static str> {
    const EXPECTED: &str = "expected a repository, an @ and 40 hex digits";
    let (repository, revision) = text.split_once('@').ok_or(EXPECTED)?;
    let is_commit = revision.len() == 40 && revision.bytes().all(|digit| digit.is_ascii_hexdigit());
    if repository.is_empty() || !is_commit {
        return Err(EXPECTED);
    }
    Ok(Origin { repository: repository.into(), revision: revision.to_lowercase() })
}

impl Export {
    pub fn run(self) -> Result<Outcome> {
        let mut files = ExportedFiles { origin: self.origin, ..ExportedFiles::default() };
        for path in &self.records {
            let record = Record::read(path)?;
            for &target in &self.to {
                files.add(&record, path, target)?;
            }
        }
        let paths = files.write(&self.out, self.force.existing())?;
        let lines = String::from_iter(paths.iter().map(|path| format!("{}\n", path.display())));
        self.output.print(|| lines, &paths)?;
        say_each("note", &files.notes);
        Ok(Outcome::Fine)
    }
}
