//! `llm-dyno show`, which prints saved results.

use std::path::PathBuf;

use anyhow::Result;

use super::outcome::Outcome;
use super::output::{OutputFlag, say_each};
use crate::formats::Document;
use crate::report::show;

/// Print saved results as one table, from llm-dyno, llama-bench and other tools
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno show results/*.json llama-bench.md
  llm-dyno show --check benchmark-result.json")]
pub struct Show {
    /// The result files. The format of each is recognised by its content
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Recompute each file's summary statistics from its raw samples, and list those that differ
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    output: OutputFlag,
}

impl Show {
    pub fn run(self) -> Result<Outcome> {
        let read = if self.check { Document::read_and_check } else { Document::read };
        let documents = self.files.iter().map(|path| read(path)).collect::<Result<Vec<_>, _>>()?;
        let rows = show::rows(&documents);
        self.output.print(|| show::table(&rows), &rows)?;
        say_each("note", documents.iter().flat_map(show::notes));
        let disagreements = Vec::from_iter(documents.iter().flat_map(show::disagreements));
        say_each("error", &disagreements);
        Ok(Outcome::failed_if(!disagreements.is_empty()))
    }
}
