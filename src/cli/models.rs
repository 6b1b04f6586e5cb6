//! The flags that name models, which are the same on every command.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use crate::files::Existing;
use crate::model::{HubAccess, HubModel, Output, Source, Store};
use crate::progress::Progress;

#[derive(clap::Args)]
#[command(next_help_heading = "Models")]
pub struct ModelFlags {
    /// A GGUF or any of its shards, a safetensors folder, or ollama:NAME:TAG
    #[arg(short, long, value_name = "PATH")]
    model: Vec<String>,
    /// A model on the Hugging Face hub
    #[arg(long, value_name = "OWNER/REPO[:QUANT][@REVISION]", value_delimiter = ',')]
    hf_repo: Vec<HubModel>,
    /// A file of that repository, in place of a quant
    #[arg(long, value_name = "FILE", value_delimiter = ',')]
    hf_file: Vec<String>,
    #[command(flatten)]
    pub hub: HubFlags,
}

#[derive(clap::Args)]
pub struct HubFlags {
    /// For gated models [default: HF_TOKEN or the hub's stored token, but not for MODEL_ENDPOINT]
    #[arg(long, value_name = "TOKEN")]
    hf_token: Option<String>,
    /// Use only what the cache holds, as HF_HUB_OFFLINE=1 does
    #[arg(long)]
    offline: bool,
}

impl HubFlags {
    pub fn store(&self) -> Store {
        Store {
            hub: HubAccess { token: self.hf_token.clone(), offline: self.offline },
            progress: Progress::Shown,
        }
    }
}

impl ModelFlags {
    /// `named` is a repository that was given without its flag.
    pub fn sources(&self, named: Option<&HubModel>) -> Result<Vec<Source>> {
        // A comma separates names, unless it is part of a file's.
        let names = self.model.iter().flat_map(|list| {
            if Path::new(list).exists() { vec![list.as_str()] } else { list.split(',').collect() }
        });
        let mut sources = names.map(str::parse).collect::<Result<Vec<Source>, _>>()?;
        let mut repositories: Vec<_> = named.into_iter().chain(&self.hf_repo).cloned().collect();
        if let ([only], files @ 2..) = (repositories.as_slice(), self.hf_file.len()) {
            repositories = vec![only.clone(); files];
        }
        ensure!(
            self.hf_file.is_empty() || self.hf_file.len() == repositories.len(),
            "-hff needs one -hf, or one for each file"
        );
        for (repository, file) in repositories.iter_mut().zip(&self.hf_file) {
            repository.file = Some(file.clone());
        }
        sources.extend(repositories.into_iter().map(Source::Hub));
        Ok(sources)
    }

    pub fn one_source(&self) -> Result<Source> {
        match <[Source; 1]>::try_from(self.sources(None)?) {
            Ok([source]) => Ok(source),
            Err(_) => bail!("name one model, with -m or -hf"),
        }
    }
}

#[derive(clap::Args)]
pub struct Force {
    /// Replace the output if it exists
    #[arg(long)]
    force: bool,
}

impl Force {
    pub fn output(&self, path: PathBuf) -> Output {
        Output { path, existing: self.existing() }
    }

    pub fn existing(&self) -> Existing {
        if self.force { Existing::Replace } else { Existing::Keep }
    }
}
