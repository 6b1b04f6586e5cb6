//! Loads a GGUF with llama.cpp, and opens contexts that share its weights.

use std::path::PathBuf;
use std::rc::Rc;

use super::observer::GraphObserver;
use super::running::Llama;
use super::{limits, memory};
use crate::engine::observer_choice::with_best_observer;
use crate::engine::traits::{Engine, Loader, Observed, Speculative};
use crate::error::{Error, Result};
use crate::files::{self, Existing};
use crate::model::Model;
use crate::native::api::lacks;
use crate::native::backend::Device;
use crate::native::context::Context;
use crate::native::graph::GraphHooks;
use crate::native::model::{Allocation, Model as Weights, fit, has_dry_runs};
use crate::native::vocabulary::Vocabulary;
use crate::native::{backend, threads};
use crate::record::{Drafting, Format, LoadSettings, Memory, Settings, Speculation, Test};
use crate::units::{Sha256, Tokens};

pub struct LlamaLoader {
    model: Model,
    /// The latest load, which is reused for as long as it suits the settings.
    loaded: Option<Loaded>,
}

/// One load of the model. It may be a "dry run" ([`Allocation::DryRun`] or `SizesOnly`, not the flag
/// `--dry-run`), in which `weights` knows the tensors' sizes but holds no data.
struct Loaded {
    settings: LoadSettings,
    weights: Rc<Weights>,
}

impl Loaded {
    /// Whether this load can be used where one with `settings` and `wanted` is asked for.
    fn suits(&self, settings: &LoadSettings, wanted: Allocation) -> bool {
        let holds_enough = match (self.weights.allocation(), wanted) {
            // In these two pairs, the first holds all that the second does.
            (Allocation::WithHeads, Allocation::Real) => true,
            (Allocation::DryRun, Allocation::SizesOnly) => true,
            (held, wanted) => held == wanted,
        };
        holds_enough && self.settings == *settings
    }
}

impl LlamaLoader {
    pub fn new(model: Model) -> Self {
        Self { model, loaded: None }
    }

    /// Returns the path of a cache file that exists once this version of llama.cpp has passed
    /// `check` on this model. The file holds the size of the vocabulary.
    fn check_cache_path(&self) -> PathBuf {
        let key = Sha256::of(format!("{}{}", self.model.info.sha256, backend::version()));
        files::cache_folder().join("checked").join(key.to_string())
    }

    fn load(&self, settings: &LoadSettings, allocation: Allocation) -> Result<Weights> {
        let shards = &self.model.files.weights;
        if allocation != Allocation::SizesOnly {
            return Weights::load(shards, settings, allocation);
        }
        // A dry run spends most of its time on the vocabulary. It can skip that if it knows the size.
        match files::read_json(&self.check_cache_path()) {
            Ok(vocabulary_size) => {
                let architecture = &self.model.info.facts.architecture;
                Weights::sizes_only(shards, settings, architecture, vocabulary_size)
            }
            Err(_) => Weights::load(shards, settings, Allocation::DryRun),
        }
    }

    /// Returns the loaded weights if they suit, and otherwise loads the model again.
    fn weights(&mut self, settings: &LoadSettings, allocation: Allocation) -> Result<Rc<Weights>> {
        // An older build cannot leave the weights out.
        let is_dry_run = matches!(allocation, Allocation::DryRun | Allocation::SizesOnly);
        let allocation = if is_dry_run && !has_dry_runs() { Allocation::Real } else { allocation };
        let weights = match self.loaded.take() {
            Some(loaded) if loaded.suits(settings, allocation) => loaded.weights,
            unsuitable => {
                // The old weights go first, so that two copies need not fit in memory.
                drop(unsuitable);
                Rc::new(self.load(settings, allocation)?)
            }
        };
        self.model.check_unchanged()?;
        self.loaded = Some(Loaded { settings: settings.clone(), weights: weights.clone() });
        Ok(weights)
    }

    /// Returns a load from which to read the vocabulary and the metadata. Those do not depend on the
    /// settings, so any load that has the vocabulary will do.
    fn any_weights(&mut self) -> Result<Rc<Weights>> {
        if let Some(loaded) = &self.loaded
            && loaded.weights.allocation() != Allocation::SizesOnly
        {
            return Ok(loaded.weights.clone());
        }
        let allocation =
            if has_dry_runs() { Allocation::DryRun } else { Allocation::VocabularyOnly };
        // Otherwise llama.cpp would ask every GPU for its free memory, which takes some of it.
        let leaves_gpus_alone = backend::lists_devices() && backend::has_gpu();
        let settings =
            if leaves_gpus_alone { LoadSettings::cpu_only() } else { LoadSettings::default() };
        self.weights(&settings, allocation)
    }

    /// Does the steps that all ways of opening an engine share. They differ in `new_context`.
    fn start(
        &mut self,
        settings: &Settings,
        capacity: Tokens,
        allocation: Allocation,
        new_context: impl FnOnce(Rc<Weights>, &Settings) -> Result<Context>,
    ) -> Result<Llama> {
        threads::set_priority(settings.scheduling.priority)?;
        let settings = Settings { load: self.place(settings, capacity)?, ..settings.clone() };
        limits::check_settings(&settings)?;
        let weights = self.weights(&settings.load, allocation)?;
        let context = new_context(weights, &settings)?;
        Ok(Llama::new(context, settings, &self.model.info))
    }
}

impl Loader for LlamaLoader {
    fn check(&mut self) -> Result<()> {
        let path = self.model.files.path().to_owned();
        if self.model.files.format != Format::Gguf {
            return Err(Error::bad_file(
                &path,
                "llama.cpp reads GGUF; convert it with `Store::for_engine`",
            ));
        }
        // A version does not identify a user's build, so only the bundled one's check is remembered.
        if backend::is_bundled() && self.check_cache_path().exists() {
            return Ok(());
        }
        let weights = match self.any_weights() {
            Ok(weights) => weights,
            Err(Error::Engine(reason)) => {
                return Err(Error::bad_file(&path, format!("llama.cpp cannot load it: {reason}")));
            }
            Err(other) => return Err(other),
        };
        if weights.traits().encoder_decoder {
            return Err(Error::bad_file(&path, "encoder-decoder models are not supported"));
        }
        if !backend::is_bundled() {
            return Ok(());
        }
        // If the cache file cannot be written, the only cost is that the next run checks again.
        let _ = files::write_json_lazily(
            &self.check_cache_path(),
            &weights.vocabulary_size(),
            Existing::Replace,
        );
        Ok(())
    }

    fn check_unchanged(&self) -> Result<()> {
        self.model.check_unchanged()
    }

    fn place(&mut self, settings: &Settings, capacity: Tokens) -> Result<LoadSettings> {
        // Only `-fitt` and `-fitc` ask llama.cpp to choose which layers go to which device.
        if !settings.load.asks_for_fit() {
            return Ok(settings.load.clone());
        }
        let fitted = fit(&self.model.files.weights, settings, capacity)?;
        // Clearing `-fitt` and `-fitc` keeps a later load from choosing a placement again.
        Ok(LoadSettings { fit_target: 0, fit_min_ctx: Tokens::ZERO, ..fitted })
    }

    /// A context on a dry run reports the sizes of its buffers without allocating them.
    fn forecast(&mut self, settings: &Settings, test: Test) -> Result<Option<Memory>> {
        limits::check_settings(settings)?;
        let weights = self.weights(&settings.load, Allocation::SizesOnly)?;
        if weights.allocation().has_weights() {
            memory::refuse_if_too_large(&weights, settings, test.context())?;
        }
        let context = Context::new(weights, settings, test.context())?;
        limits::check_room(&context, test.n_depth, test.n_prompt)?;
        if context.has_cache() {
            context.model().check_context(test.context())?;
        }
        let memory = memory::by_device(&context, settings, self.model.info.facts.weight_bytes())?;
        Ok(Some(memory))
    }

    fn devices(&mut self, gpus: &[String]) -> Vec<Device> {
        // An older build's forecast has really loaded the weights, whose memory must count as free.
        self.loaded.take_if(|loaded| loaded.weights.allocation().has_weights());
        gpus.iter().filter_map(|name| backend::device(name)).chain([Device::cpu()]).collect()
    }

    fn open(&mut self, settings: &Settings, capacity: Tokens) -> Result<Box<dyn Engine>> {
        let engine = self.start(settings, capacity, Allocation::Real, |weights, settings| {
            Context::new(weights, settings, capacity)
        })?;
        Ok(Box::new(engine))
    }

    fn open_observed(&mut self, settings: &Settings, capacity: Tokens) -> Result<Observed> {
        let hooks = Rc::new(GraphHooks::default());
        let engine = self.start(settings, capacity, Allocation::Real, |weights, settings| {
            Context::with_hooks(weights, settings, capacity, hooks.clone())
        })?;
        let observer = GraphObserver::new(hooks, engine.effective().is_cpu_only());
        Ok(with_best_observer(engine, observer))
    }

    fn vocabulary(&mut self) -> Result<Vocabulary> {
        Vocabulary::of(self.any_weights()?)
    }

    fn check_speculation(&mut self, mode: Speculation) -> Result<()> {
        if mode == Speculation::Mtp && !backend::is_bundled() {
            return Err(lacks("--speculate mtp", "a C interface for drafting"));
        }
        if mode == Speculation::Mtp && !self.any_weights()?.traits().has_heads {
            let problem = "it has no MTP heads (NextN layers), which --speculate mtp needs";
            return Err(Error::bad_file(self.model.files.path(), problem));
        }
        Ok(())
    }

    fn open_speculative(
        &mut self,
        settings: &Settings,
        capacity: Tokens,
        drafting: Drafting,
    ) -> Result<Box<dyn Speculative>> {
        let allocation = match drafting.mode {
            Speculation::Mtp => Allocation::WithHeads,
            _ => Allocation::Real,
        };
        let engine = self.start(settings, capacity, allocation, |weights, settings| {
            Context::speculative(weights, settings, capacity, drafting)
        })?;
        Ok(Box::new(engine))
    }
}
