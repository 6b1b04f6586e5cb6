use std::path::PathBuf;

use anyhow::Result;

use super::Outcome;
use super::output::Style;
use crate::model::manifest::{self, Listing, Verdict};
use crate::progress::Progress;
use crate::report;

/// Check files against manifests, by reading every byte
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno verify SHA256SUMS
  llm-dyno verify model.gguf.manifest.json --rebuild")]
pub struct Verify {
    /// Our manifests, checksum files, download manifests, Git LFS pointers or Ollama manifests
    #[arg(value_name = "MANIFEST", required = true)]
    manifests: Vec<PathBuf>,
    /// Also quantize again from the recorded source, and compare
    #[arg(long)]
    rebuild: bool,
    #[command(flatten)]
    style: Style,
}

impl Verify {
    pub fn run(self) -> Result<Outcome> {
        let mut listings = Vec::new();
        for path in &self.manifests {
            listings.push(Listing::read(path)?);
        }
        let files: Vec<_> = listings.iter().flat_map(|listing| listing.files.clone()).collect();
        let mut findings = manifest::verify(&files, Progress::Shown);
        if self.rebuild {
            for listing in &listings {
                findings.extend(manifest::rebuild(listing, Progress::Shown)?);
            }
        }
        self.style.print(|| report::models::findings_table(&findings), &findings)?;
        Ok(Outcome::failed_if(findings.iter().any(|finding| finding.status != Verdict::Ok)))
    }
}
