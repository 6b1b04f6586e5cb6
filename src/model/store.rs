//! From the name of a model to files that an engine can load.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::hub::{Hub, cache};
use super::local::CONFIG;
use super::manifest::{Detail, Manifest};
use super::{
    HubAccess, HubModel, Made, Model, ModelFiles, Output, Quant, Recipe, ollama, quantize,
};
use crate::error::{Error, Result};
use crate::files::{self, Existing};
use crate::progress::Progress;
use crate::record::{EngineKind, Format, ModelInfo};
use crate::units::Sha256;

const DEFAULT_MANIFEST: &str = include_str!("../../models/SmolLM2-135M-Instruct.json");
const DEFAULT_QUANT: &str = "Q4_0";

/// Where a model comes from. It parses from what `-m` takes.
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
    fn quant(&self) -> Option<&str> {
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

/// Gets models, downloading and making what the caches lack.
#[derive(Clone, Default)]
pub struct Store {
    pub hub: HubAccess,
    pub progress: Progress,
}

impl Store {
    /// Finds, checks and hashes a model. An untouched file is hashed only once.
    pub fn get(&self, source: &Source) -> Result<Model> {
        let (name, path) = self.locate(source, true)?;
        let model = self.open(name, &path)?;
        if let Source::Ollama(name) = source
            && model.info.sha256 != ollama::find(name)?.1
        {
            return Err(Error::bad_file(
                &path,
                "the blob does not have the hash in its name; pull the model again",
            ));
        }
        self.quantize_as_named(model, source)
    }

    /// The model's name in records, and its first file, which may have to be downloaded.
    fn locate(&self, source: &Source, only_runnable: bool) -> Result<(String, PathBuf)> {
        let mut hub = Hub::new(&self.hub, self.progress);
        hub.only_runnable = only_runnable;
        Ok(match source {
            Source::Path(path) => (path.display().to_string(), path.clone()),
            Source::Ollama(name) => (format!("ollama:{name}"), ollama::find(name)?.0),
            Source::Hub(wanted) => (format!("hf:{wanted}"), hub.pull(wanted)?),
            Source::Default => {
                let pinned = serde_json::from_str::<Manifest>(DEFAULT_MANIFEST)
                    .expect("the pinned manifest is valid")
                    .contents;
                let origin = pinned.origin.as_ref().expect("the pinned manifest has an origin");
                (
                    format!("hf:{}:{DEFAULT_QUANT}", origin.repository),
                    hub.pull_pinned(origin, &pinned)?,
                )
            }
        })
    }

    fn quantize_as_named(&self, model: Model, source: &Source) -> Result<Model> {
        match source.quant() {
            Some(quant) if model.files.format == Format::Safetensors => {
                self.derive(model, quant.parse()?)
            }
            _ => Ok(model),
        }
    }

    /// The model in a form that `engine` reads: llama.cpp gets safetensors as an F16 GGUF.
    pub fn for_engine(&self, model: &Model, engine: EngineKind) -> Result<Model> {
        match (engine, model.files.format) {
            (EngineKind::Llama, Format::Safetensors) => self.derive(model.clone(), Quant::F16),
            _ => Ok(model.clone()),
        }
    }

    /// Gets the very bytes that a record describes, by the name that it has for them.
    pub(crate) fn get_again(&self, info: &ModelInfo) -> Result<Model> {
        let source = match (info.name.parse()?, info.name.strip_prefix("~/"), dirs::home_dir()) {
            (Source::Hub(model), ..) => Source::Hub(HubModel {
                revision: info.origin.clone().map(|origin| origin.revision),
                ..model
            }),
            (_, Some(below), Some(home)) => Source::Path(home.join(below)),
            (source, ..) => source,
        };
        let mut model = self.get(&source)?;
        if model.info.facts.format != info.facts.format {
            model = self.for_engine(&model, EngineKind::Llama)?;
        }
        if model.info.sha256 != info.sha256 {
            return Err(Error::bad_file(
                model.files.path(),
                format!("no longer the model with sha256 {}", info.sha256),
            ));
        }
        Ok(model)
    }

    /// Gets a model, and writes a manifest of what was downloaded, by default into the cache.
    pub fn pull(&self, source: &Source, manifest: Option<Output>) -> Result<Made> {
        let (name, mut path) = self.locate(source, source.quant().is_some())?;
        let paths = ModelFiles::find(&path)?.all();
        if source.quant().is_some() {
            path = self.quantize_as_named(self.open(name, &path)?, source)?.files.path().to_owned();
        }
        let output = manifest.unwrap_or_else(|| {
            let key = Sha256::of(paths[0].as_os_str().as_encoded_bytes()).short();
            let name = format!("{}-{key}.json", files::name_of(&paths[0]));
            Output {
                path: files::cache_folder().join("manifests").join(name),
                existing: Existing::Replace,
            }
        });
        let manifest = Manifest::of(&paths, Some(&output), Detail::Remembered, self.progress)?;
        if Manifest::read(&output.path).ok().as_ref() != Some(&manifest) {
            files::write_json(&output.path, &manifest, output.existing)?;
        }
        Ok(Made { path, manifest_path: output.path, manifest })
    }

    /// The config.json of a file, a folder or a hub repository.
    pub fn config(&self, name: &str) -> Result<PathBuf> {
        let path = Path::new(name);
        match name.strip_prefix("hf:").unwrap_or(name).parse::<HubModel>() {
            _ if path.is_dir() => Ok(path.join(CONFIG)),
            Ok(model) if !path.exists() && !name.ends_with(".json") => {
                Hub::new(&self.hub, self.progress).pull_config(&model)
            }
            _ => Ok(path.to_owned()),
        }
    }

    fn open(&self, name: String, path: &Path) -> Result<Model> {
        let files = ModelFiles::find(path)?;
        let origin = cache::recognize(files.path()).map(|(origin, _)| origin);
        Model::identify(name, files, origin, self.progress)
    }

    /// A GGUF in our cache, named by everything that decides its bytes.
    fn derive(&self, source: Model, quant: Quant) -> Result<Model> {
        let (recipe, folder) = (Recipe::from(quant), files::cache_folder().join("models"));
        let key = recipe.lineage(&source.files, &folder, self.progress)?.key();
        let output = Output {
            path: folder.join(format!("{}-{quant}.gguf", key.short())),
            existing: Existing::Replace,
        };
        let files =
            ModelFiles::find(&quantize(&source.files, &recipe, &output, self.progress)?.path)?;
        let model = Model::identify(source.info.name, files, source.info.origin, self.progress)?;
        Ok(Model { given: source.given, ..model })
    }
}
