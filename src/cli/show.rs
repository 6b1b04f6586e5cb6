use std::path::PathBuf;

use anyhow::Result;

use super::Outcome;
use super::output::{Style, say};
use crate::formats::Document;
use crate::report::show;

/// Print result files as one table: ours, llama-bench's, the registry's and more
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno show results/*.json llama-bench.md
  llm-dyno show --check benchmark-result.json")]
pub struct Show {
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Derive each file's summaries again from its raw runs, and list what disagrees
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    style: Style,
}

impl Show {
    pub fn run(self) -> Result<Outcome> {
        let read = if self.check { Document::read_and_check } else { Document::read };
        let documents = self.files.iter().map(|path| read(path)).collect::<Result<Vec<_>, _>>()?;
        let rows = show::rows(&documents);
        self.style.print(|| show::table(&rows), &rows)?;
        documents.iter().flat_map(show::notes).for_each(|note| say("note", note));
        let disagreements = Vec::from_iter(documents.iter().flat_map(show::disagreements));
        disagreements.iter().for_each(|line| say("error", line));
        Ok(Outcome::failed_if(!disagreements.is_empty()))
    }
}
