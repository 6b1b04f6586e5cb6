//! `llm-dyno manifest`, which lists files with their hashes.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::models::{ForceFlag, ModelFlags};
use super::outcome::Outcome;
use super::output::{self, OutputFlag};
use crate::files;
use crate::model::Source;
use crate::model::manifest::{self, Detail};
use crate::report;

/// Write a manifest: a list of model files or other files, with the size and SHA-256 of each
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno manifest model.gguf --tensors --out model.json
  llm-dyno manifest models/ > manifest.json")]
pub struct Manifest {
    /// The files and folders to list. Naming one shard of a split GGUF lists all its shards
    paths: Vec<PathBuf>,
    /// Also hash each tensor, so that `verify` can tell which tensors have changed
    #[arg(long)]
    tensors: bool,
    /// The file to write [default: stdout, with paths relative to the current folder]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    force: ForceFlag,
    #[command(flatten)]
    output: OutputFlag,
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
        let destination = self.out.map(|path| self.force.output(path));
        let manifest =
            manifest::Manifest::of(&self.paths, destination.as_ref(), detail, store.progress)?;
        match destination {
            None => output::print(&output::json(&manifest)?)?,
            Some(file) => {
                files::write_json(&file.path, &manifest, file.existing)?;
                self.output.print(|| report::models::manifest_table(&manifest), &manifest)?;
            }
        }
        Ok(Outcome::Fine)
    }
}
