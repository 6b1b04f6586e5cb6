use std::path::PathBuf;

use anyhow::Result;

use super::Outcome;
use super::models::Force;
use super::output::{Style, say};
use crate::formats::export::Export as Files;
use crate::record::{Origin, Record, Target};

/// Write records in the community's formats
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno export results/SWEEP.json --to registry
  llm-dyno export results/RUN.json --to benchmark-result,thread-arm --out published")]
pub struct Export {
    #[arg(value_name = "RECORD", required = true)]
    records: Vec<PathBuf>,
    /// registry, benchmark-result or thread-arm
    #[arg(long, value_name = "LIST", value_delimiter = ',', required = true)]
    to: Vec<Target>,
    /// The folder for the files
    #[arg(long, value_name = "DIR", default_value = "exports")]
    out: PathBuf,
    /// Where a model that ran from a local file came from
    #[arg(long, value_name = "OWNER/REPO@COMMIT", value_parser = origin)]
    origin: Option<Origin>,
    #[command(flatten)]
    force: Force,
    #[command(flatten)]
    style: Style,
}

fn origin(text: &str) -> Result<Origin, &'static str> {
    let is_commit = |it: &str| it.len() == 40 && it.bytes().all(|digit| digit.is_ascii_hexdigit());
    let parts = text.split_once('@').filter(|(name, commit)| !name.is_empty() && is_commit(commit));
    let (repository, revision) = parts.ok_or("expected a repository, an @ and 40 hex digits")?;
    Ok(Origin { repository: repository.into(), revision: revision.to_lowercase() })
}

impl Export {
    pub fn run(self) -> Result<Outcome> {
        let mut files = Files { origin: self.origin, ..Files::default() };
        for path in &self.records {
            let record = Record::read(path)?;
            self.to.iter().try_for_each(|&target| files.add(&record, path, target))?;
        }
        let paths = files.write(&self.out, self.force.existing())?;
        self.style.print(
            || String::from_iter(paths.iter().map(|it| format!("{}\n", it.display()))),
            &paths,
        )?;
        files.notes.iter().for_each(|note| say("note", note));
        Ok(Outcome::Fine)
    }
}
