use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::Outcome;
use super::models::{Force, ModelFlags};
use super::output::{self, Style};
use crate::files;
use crate::model::Source;
use crate::model::manifest::{self, Detail};
use crate::report;

/// Write down the size and sha256 of models and other files
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno manifest model.gguf --tensors --out model.json
  llm-dyno manifest models/ > manifest.json")]
pub struct Manifest {
    /// Files and folders. One shard stands for the whole model
    paths: Vec<PathBuf>,
    /// Also hash each tensor, so that `verify` can name those that change
    #[arg(long)]
    tensors: bool,
    /// Where to write it [default: stdout, with paths as seen from here]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    force: Force,
    #[command(flatten)]
    style: Style,
    #[command(flatten)]
    models: ModelFlags,
}

impl Manifest {
    pub fn run(mut self) -> Result<Outcome> {
        let store = self.models.hub.store();
        for source in self.models.sources(None)? {
            match source {
                Source::Path(path) => self.paths.push(path),
                other => self.paths.extend(store.files_of(&other)?),
            }
        }
        ensure!(!self.paths.is_empty(), "name a file, a folder or a model");
        let detail = if self.tensors { Detail::Tensors } else { Detail::Files };
        let output = self.out.map(|path| self.force.output(path));
        let manifest =
            manifest::Manifest::of(&self.paths, output.as_ref(), detail, store.progress)?;
        match output {
            None => output::print(&output::json(&manifest)?)?,
            Some(output) => {
                files::write_json(&output.path, &manifest, output.existing)?;
                self.style.print(|| report::models::manifest_table(&manifest), &manifest)?;
            }
        }
        Ok(Outcome::Fine)
    }
}
