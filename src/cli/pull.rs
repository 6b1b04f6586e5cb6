//! `llm-dyno pull`, which downloads a model.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::models::{ForceFlag, ModelFlags};
use super::outcome::Outcome;
use super::output::OutputFlag;
use crate::model::HubModel;

/// Download a model into the Hugging Face cache, check its hash, and write a manifest of its files
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno pull HuggingFaceTB/SmolLM2-360M-Instruct
  llm-dyno pull OWNER/REPO-GGUF:Q8_0@COMMIT --out pinned.json")]
pub struct Pull {
    /// The model, named as for -hf [default: the small model that `bench` runs without -m]
    #[arg(value_name = "OWNER/REPO[:QUANT][@REVISION]")]
    repository: Option<HubModel>,
    /// Where to write the manifest [default: into llm-dyno's cache]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    force: ForceFlag,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    models: ModelFlags,
}

impl Pull {
    pub fn run(self) -> Result<Outcome> {
        let mut sources = self.models.sources(self.repository.as_ref())?;
        ensure!(sources.len() <= 1, "name one model");
        let source = sources.pop().unwrap_or_default();
        let manifest_output = self.out.map(|path| self.force.output(path));
        let pulled = self.models.hub.store().pull(&source, manifest_output)?;
        self.output.print_made(&pulled)?;
        Ok(Outcome::Fine)
    }
}
