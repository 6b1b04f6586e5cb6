//! `llm-dyno verify`, which checks files against their recorded hashes.

use std::path::PathBuf;

use anyhow::Result;

use super::outcome::Outcome;
use super::output::OutputFlag;
use crate::model::manifest::{self, Listing, Verdict};
use crate::progress::Progress;
use crate::report;

/// Check that files still have the sizes and hashes that a manifest lists
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno verify SHA256SUMS
  llm-dyno verify model.gguf.manifest.json --rebuild")]
pub struct Verify {
    /// llm-dyno's manifests, checksum files such as SHA256SUMS, download manifests, Git LFS
    /// pointers or Ollama manifests
    #[arg(value_name = "MANIFEST", required = true)]
    manifests: Vec<PathBuf>,
    /// For a model made by `quantize`: also quantize its source again, and check that the result is
    /// the same
    #[arg(long)]
    rebuild: bool,
    #[command(flatten)]
    output: OutputFlag,
}

impl Verify {
    pub fn run(self) -> Result<Outcome> {
        let mut manifests = Vec::new();
        for path in &self.manifests {
            manifests.push(Listing::read(path)?);
        }
        let files: Vec<_> = manifests.iter().flat_map(|listed| listed.files.clone()).collect();
        let mut findings = manifest::verify(&files, Progress::Shown);
        if self.rebuild {
            for listed in &manifests {
                findings.extend(manifest::rebuild(listed, Progress::Shown)?);
            }
        }
        self.output.print(|| report::models::findings_table(&findings), &findings)?;
        Ok(Outcome::failed_if(findings.iter().any(|finding| finding.status != Verdict::Ok)))
    }
}
