//! `llm-dyno report`, which draws saved results as an HTML page.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::models::ForceFlag;
use super::outcome::Outcome;
use super::output::{OutputFlag, say_each};
use crate::files;
use crate::formats::Document;
use crate::report;

/// Chart saved results on one HTML page that works offline
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno report results/*.json
  llm-dyno report ours.json theirs.csv --out both.html")]
pub struct Report {
    /// The result files. Any file that `show` reads will do
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// The page to write
    #[arg(long, value_name = "FILE", default_value = "report.html")]
    out: PathBuf,
    #[command(flatten)]
    force: ForceFlag,
    #[command(flatten)]
    output: OutputFlag,
}

impl Report {
    pub fn run(self) -> Result<Outcome> {
        let is_input = |path| same_file::is_same_file(path, &self.out).unwrap_or(false);
        ensure!(
            !self.files.iter().any(is_input),
            "the page would overwrite {}, which is an input",
            self.out.display()
        );
        files::check_writable(&self.out, self.force.existing())?;
        let documents =
            self.files.iter().map(|path| Document::read(path)).collect::<Result<Vec<_>, _>>()?;
        files::write_text(&self.out, &report::html::page(&documents), self.force.existing())?;
        self.output.print(
            || format!("{}\n", self.out.display()),
            &serde_json::json!({ "path": self.out }),
        )?;
        say_each("note", documents.iter().flat_map(report::show::notes));
        Ok(Outcome::Fine)
    }
}
