//! The flags that name models, which are the same on every command, and `--force` for the commands
//! that write files.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::files::Existing;
use crate::model::{HubAccess, HubModel, Output, Source, Store};
use crate::progress::Progress;

#[derive(clap::Args)]
#[command(next_help_heading = "Models")]
pub struct ModelFlags {
    /// The model: a GGUF file (any shard of a split one), a safetensors folder, or ollama:NAME:TAG
    #[arg(short, long, value_name = "PATH")]
    model: Vec<String>,
    /// A model to download from Hugging Face
    #[arg(long, value_name = "OWNER/REPO[:QUANT][@REVISION]", value_delimiter = ',')]
    hf_repo: Vec<HubModel>,
    /// The file to take from the -hf repository, instead of choosing it by :QUANT
    #[arg(long, value_name = "FILE", value_delimiter = ',')]
    hf_file: Vec<String>,
    #[command(flatten)]
    pub hub: HubFlags,
}

#[derive(clap::Args)]
pub struct HubFlags {
    /// The Hugging Face token, for gated models [default: HF_TOKEN or the token of `hf auth login`;
    /// neither is sent to a MODEL_ENDPOINT server]
    #[arg(long, value_name = "TOKEN")]
    hf_token: Option<String>,
    /// Download nothing and use only cached models, as HF_HUB_OFFLINE=1 does
    #[arg(long)]
    offline: bool,
}

impl HubFlags {
    /// Opens the model store, which finds models on disk and downloads missing ones.
    pub fn store(&self) -> Store {
        Store {
            hub: HubAccess { token: self.hf_token.clone(), offline: self.offline },
            progress: Progress::Shown,
        }
    }
}

impl ModelFlags {
    /// Lists the models of `-m`, and then those of `-hf`. `positional` is a repository that was
    /// named without a flag, as `pull` allows.
    pub fn sources(&self, positional: Option<&HubModel>) -> Result<Vec<Source>> {
        let mut sources = Vec::new();
        for value in &self.model {
            // A comma separates names, unless it is part of an existing file's name.
            if Path::new(value).exists() {
                sources.push(value.parse()?);
                continue;
            }
            for name in value.split(',') {
                sources.push(name.parse()?);
            }
        }
        sources.extend(self.hub_models(positional)?.into_iter().map(Source::Hub));
        Ok(sources)
    }

    /// Pairs each `-hff` with its repository. A single repository serves for all the files.
    fn hub_models(&self, positional: Option<&HubModel>) -> Result<Vec<HubModel>> {
        let mut models = Vec::from_iter(positional.cloned());
        models.extend_from_slice(&self.hf_repo);
        if self.hf_file.is_empty() {
            return Ok(models);
        }
        if let [only] = models.as_slice() {
            models = vec![only.clone(); self.hf_file.len()];
        }
        ensure!(models.len() == self.hf_file.len(), "-hff needs one -hf, or one for each file");
        for (model, file) in models.iter_mut().zip(&self.hf_file) {
            model.file = Some(file.clone());
        }
        Ok(models)
    }

    pub fn one_source(&self) -> Result<Source> {
        let mut sources = self.sources(None)?;
        ensure!(sources.len() == 1, "name one model, with -m or -hf");
        Ok(sources.remove(0))
    }
}

#[derive(clap::Args)]
pub struct ForceFlag {
    /// Overwrite output files that already exist
    #[arg(long)]
    force: bool,
}

impl ForceFlag {
    pub fn output(&self, path: PathBuf) -> Output {
        Output { path, existing: self.existing() }
    }

    /// What to do if an output file already exists.
    pub fn existing(&self) -> Existing {
        if self.force { Existing::Replace } else { Existing::Keep }
    }
}
