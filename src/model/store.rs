//! Turns a model's name into files that an engine can load.

use std::path::{Path, PathBuf};

use super::checkpoint::CONFIG;
use super::hub::{Hub, HubAccess, HubModel, cache};
use super::identity::Model;
use super::local::ModelFiles;
use super::manifest::{Detail, Manifest};
use super::ollama;
use super::output::{Made, Output};
use super::purpose::Purpose;
use super::quantize::{Recipe, quantize};
use super::source::{Source, default_model};
use crate::error::{Error, Result};
use crate::files::{self, Existing};
use crate::native::quantizer::Quant;
use crate::progress::Progress;
use crate::record::{EngineKind, Format, ModelInfo};
use crate::units::Sha256;

/// Gets models, downloading and making what the caches lack.
#[derive(Clone, Default)]
pub struct Store {
    pub hub: HubAccess,
    pub progress: Progress,
}

impl Store {
    /// Finds, checks and hashes a model. An untouched file is hashed only once.
    pub fn get(&self, source: &Source) -> Result<Model> {
        self.get_for(source, &[])
    }

    /// As [`Self::get`], for a model that will run on these engines. If llama.cpp is among them,
    /// safetensors that cannot be converted are refused before their weights are downloaded.
    pub fn get_for(&self, source: &Source, engines: &[EngineKind]) -> Result<Model> {
        let needs_gguf = engines.iter().any(|engine| !engine.reads(Format::Safetensors));
        let model = self.open(source, if needs_gguf { Purpose::Convert } else { Purpose::Run })?;
        if model.files.format == Format::Gguf {
            ollama::refuse_ollama_only(model.files.path(), &model.info.facts.architecture)?;
        }
        self.quantize_as_named(model, source)
    }

    /// All files of a model, whether or not an engine can run it.
    pub(crate) fn files_of(&self, source: &Source) -> Result<Vec<PathBuf>> {
        let model = self.open(source, Purpose::Keep)?;
        Ok(self.quantize_as_named(model, source)?.files.all())
    }

    /// The model as it is stored, before any quant is made from it.
    fn open(&self, source: &Source, purpose: Purpose) -> Result<Model> {
        if let Source::Ollama(name) = source {
            let weights = ollama::find(name, self.progress)?;
            let model = self.identify(source, weights.files.clone());
            let model = model.map_err(|error| weights.explain(error, self.progress))?;
            weights.require_hash(model.info.sha256)?;
            return Ok(model);
        }
        let path = self.locate(source, purpose)?;
        self.identify(source, ModelFiles::find(&path)?)
    }

    fn identify(&self, source: &Source, files: ModelFiles) -> Result<Model> {
        let origin = cache::recognize(files.path()).map(|(origin, _)| origin);
        Model::identify(source.name(), files, origin, self.progress)
    }

    /// The model's first file, which may have to be downloaded.
    fn locate(&self, source: &Source, purpose: Purpose) -> Result<PathBuf> {
        let hub = match source.quant() {
            Some(quant) => self.hub_for(Purpose::Quantize(quant.to_owned())),
            None => self.hub_for(purpose),
        };
        match source {
            Source::Path(path) => Ok(path.clone()),
            Source::Ollama(name) => Ok(ollama::find(name, self.progress)?.files.path().to_owned()),
            Source::Hub(model) => hub.pull(model),
            Source::Default => {
                let (origin, pinned) = default_model();
                hub.pull_pinned(&origin, &pinned)
            }
        }
    }

    fn hub_for(&self, purpose: Purpose) -> Hub<'_> {
        Hub { access: &self.hub, progress: self.progress, purpose }
    }

    /// Makes the quant that the source names, unless the repository had it ready as a GGUF.
    fn quantize_as_named(&self, model: Model, source: &Source) -> Result<Model> {
        match source.quant() {
            Some(quant) if model.files.format == Format::Safetensors => {
                self.make_gguf(model, quant.parse()?)
            }
            _ => Ok(model),
        }
    }

    /// The model in a form that `engine` reads: llama.cpp gets safetensors as an F16 GGUF.
    pub fn for_engine(&self, model: &Model, engine: EngineKind) -> Result<Model> {
        if engine.reads(model.files.format) {
            return Ok(model.clone());
        }
        self.make_gguf(model.clone(), Quant::F16)
    }

    /// Gets the model that a record describes, and fails if its name now leads to other bytes.
    pub(crate) fn get_again(&self, info: &ModelInfo) -> Result<Model> {
        let mut source: Source = info.name.parse()?;
        if let Source::Hub(model) = &mut source {
            model.revision = info.origin.clone().map(|origin| origin.revision);
        }
        // A record has `~` in place of the home folder, so that it holds no user name.
        if let Some(below_home) = info.name.strip_prefix("~/")
            && let Some(home) = dirs::home_dir()
        {
            source = Source::Path(home.join(below_home));
        }
        let mut model = self.get(&source)?;
        if model.info.facts.format != info.facts.format {
            model = self.for_engine(&model, EngineKind::usual_for(info.facts.format))?;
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
        let mut path = self.locate(source, Purpose::Keep)?;
        let files = match source {
            // `ModelFiles::find` finds a model's other shards by their file names. Ollama names its
            // files by their hashes, so its own manifest must list them.
            Source::Ollama(name) => ollama::find(name, Progress::Hidden)?.files,
            _ => ModelFiles::find(&path)?,
        };
        let paths = files.all();
        if source.quant().is_some() {
            let model = self.quantize_as_named(self.identify(source, files)?, source)?;
            path = model.files.path().to_owned();
        }
        let output = manifest.unwrap_or_else(|| manifest_in_cache(&paths[0]));
        let manifest = Manifest::of(&paths, Some(&output), Detail::Remembered, self.progress)?;
        let is_already_written = Manifest::read(&output.path).is_ok_and(|found| found == manifest);
        if !is_already_written {
            files::write_json(&output.path, &manifest, output.existing)?;
        }
        Ok(Made { path, manifest_path: output.path, manifest })
    }

    /// The config.json of a file, a folder or a hub repository.
    pub fn config(&self, name: &str) -> Result<PathBuf> {
        let path = Path::new(name);
        if path.is_dir() {
            return Ok(path.join(CONFIG));
        }
        let is_local = path.exists() || name.ends_with(".json");
        match name.strip_prefix("hf:").unwrap_or(name).parse::<HubModel>() {
            Ok(model) if !is_local => self.hub_for(Purpose::Keep).pull_config(&model),
            _ => Ok(path.to_owned()),
        }
    }

    /// Converts and quantizes into our cache. The file's name is a hash of everything that decides
    /// its bytes, so a later run finds it and does not make it again.
    fn make_gguf(&self, source: Model, quant: Quant) -> Result<Model> {
        let recipe = Recipe::from(quant);
        let folder = files::cache_folder().join("models");
        let key = recipe.lineage(&source.files, &folder, self.progress)?.key();
        let output = Output {
            path: folder.join(format!("{}-{quant}.gguf", key.short())),
            existing: Existing::Replace,
        };
        let made = quantize(&source.files, &recipe, &output, self.progress)?;
        let files = ModelFiles::find(&made.path)?;
        let mut model =
            Model::identify(source.info.name, files, source.info.origin, self.progress)?;
        model.source_files = source.source_files;
        Ok(model)
    }
}

/// Where `pull` writes the manifest of `weights` if no place is named.
fn manifest_in_cache(weights: &Path) -> Output {
    let key = Sha256::of(weights.as_os_str().as_encoded_bytes()).short();
    let name = format!("{}-{key}.json", files::name_of(weights));
    Output { path: files::cache_folder().join("manifests").join(name), existing: Existing::Replace }
}
