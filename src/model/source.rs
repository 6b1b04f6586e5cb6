//! The ways to name a model.

use std::path::PathBuf;
use std::str::FromStr;

use super::hub::HubModel;
use super::manifest::stored::{FileSet, Manifest};
use crate::error::{Error, Result};
use crate::record::Origin;

const DEFAULT_MANIFEST: &str = include_str!("../../models/SmolLM2-135M-Instruct.json");
const DEFAULT_QUANT: &str = "Q4_0";

/// The commit and the files of the default model.
pub(super) fn default_model() -> (Origin, FileSet) {
    let manifest: Manifest =
        serde_json::from_str(DEFAULT_MANIFEST).expect("the pinned manifest is valid");
    let origin = manifest.contents.origin.clone().expect("the pinned manifest has an origin");
    (origin, manifest.contents)
}

/// Where a model comes from. It can be parsed from any text that `-m` takes.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Source {
    /// SmolLM2-135M-Instruct at a pinned commit, as Q4_0.
    #[default]
    Default,
    /// A GGUF, a safetensors file, any shard of either, or a folder with one model.
    Path(PathBuf),
    /// `NAME[:TAG]` in Ollama's store.
    Ollama(String),
    Hub(HubModel),
}

impl Source {
    /// The model's name in records.
    pub(super) fn name(&self) -> String {
        match self {
            Self::Default => format!("hf:{}:{DEFAULT_QUANT}", default_model().0.repository),
            Self::Path(path) => path.display().to_string(),
            Self::Ollama(name) => format!("ollama:{name}"),
            Self::Hub(model) => format!("hf:{model}"),
        }
    }

    /// The quant that the name asks for.
    pub(super) fn quant(&self) -> Option<&str> {
        match self {
            Self::Default => Some(DEFAULT_QUANT),
            Self::Hub(model) => model.quant.as_deref(),
            Self::Path(_) | Self::Ollama(_) => None,
        }
    }
}

impl FromStr for Source {
    type Err = Error;

    /// Reads a path, `ollama:NAME[:TAG]` or `hf:OWNER/REPO[:QUANT][@REVISION]`.
    fn from_str(text: &str) -> Result<Self> {
        match text.split_once(':') {
            Some(("ollama", name)) => Ok(Self::Ollama(name.to_owned())),
            Some(("hf", model)) => model.parse().map(Self::Hub),
            _ if text.is_empty() => Err(Error::Usage("the model's name is empty".into())),
            _ => Ok(Self::Path(text.into())),
        }
    }
}
