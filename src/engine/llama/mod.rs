//! llama.cpp.

mod kernels;
mod memory;
mod observer;
mod running;
mod speculation;
mod state;

use std::path::PathBuf;
use std::rc::Rc;

use super::{Engine, Loader, Maker, Observed, Speculative, Vocabulary, backends};
use crate::error::{Error, Result};
use crate::files::{self, Existing};
use crate::model::Model;
use crate::native::backend;
use crate::native::context::Context;
use crate::native::graph::GraphHooks;
use crate::native::model::{self as native, Allocation};
use crate::native::threads;
use crate::record::{
    Drafting, EngineBuild, EngineKind, Format, LoadSettings, Memory, Settings, Speculation, Test,
};
use crate::units::{Sha256, Tokens};

/// llama.cpp's `LLAMA_MAX_SEQ`.
const MAX_SEQUENCES: u32 = 256;

pub(super) const MAKER: Maker =
    Maker { loader: |model| Box::new(LlamaLoader { model, loaded: None }), build };

fn build() -> EngineBuild {
    EngineBuild {
        engine: EngineKind::Llama,
        version: backend::version(),
        instructions: backend::instructions(),
    }
}

struct LlamaLoader {
    model: Model,
    loaded: Option<(LoadSettings, Rc<native::Model>)>,
}

impl LlamaLoader {
    /// Where the size of the vocabulary is noted, once this build has found these bytes fit to run.
    fn approval(&self) -> PathBuf {
        let key = Sha256::of(format!("{}{}", self.model.info.sha256, backend::version()));
        files::cache_folder().join("checked").join(key.to_string())
    }

    fn load(&self, load: &LoadSettings, allocation: Allocation) -> Result<native::Model> {
        let (shards, facts) = (&self.model.files.weights, &self.model.info.facts);
        match allocation {
            Allocation::SizesOnly => match files::read_json(&self.approval()) {
                Ok(tokens) => native::Model::sizes_only(shards, load, &facts.architecture, tokens),
                Err(_) => native::Model::load(shards, load, Allocation::DryRun),
            },
            _ => native::Model::load(shards, load, allocation),
        }
    }

    fn weights(
        &mut self,
        load: &LoadSettings,
        allocation: Allocation,
    ) -> Result<Rc<native::Model>> {
        // Taken, so that other weights are freed before these are loaded.
        let serves = |kind| {
            use Allocation::{DryRun, Real, SizesOnly, WithHeads};
            kind == allocation
                || matches!((kind, allocation), (WithHeads, Real) | (DryRun, SizesOnly))
        };
        let kept =
            self.loaded.take().filter(|(settings, it)| settings == load && serves(it.allocation()));
        let weights = match kept {
            Some((_, weights)) => weights,
            None => Rc::new(self.load(load, allocation)?),
        };
        self.model.check_unchanged()?;
        self.loaded = Some((load.clone(), weights.clone()));
        Ok(weights)
    }

    /// Whichever are loaded, for what does not depend on how.
    fn any_weights(&mut self) -> Result<Rc<native::Model>> {
        match &self.loaded {
            Some((_, weights)) if weights.allocation() != Allocation::SizesOnly => {
                Ok(weights.clone())
            }
            _ => self.weights(&LoadSettings::default(), Allocation::DryRun),
        }
    }

    fn start(
        &mut self,
        settings: &Settings,
        capacity: Tokens,
        allocation: Allocation,
        context: impl FnOnce(Rc<native::Model>, &Settings, Tokens) -> Result<Context>,
    ) -> Result<running::Llama> {
        threads::set_priority(settings.scheduling.priority)?;
        let settings = Settings { load: self.place(settings, capacity)?, ..settings.clone() };
        let context = context(self.weights_for(&settings, allocation)?, &settings, capacity)?;
        Ok(running::Llama::new(context, settings, self.model.info.facts.weight_bytes()))
    }

    /// Refuses settings that this build cannot follow.
    fn weights_for(
        &mut self,
        settings: &Settings,
        allocation: Allocation,
    ) -> Result<Rc<native::Model>> {
        // On a Mac, llama.cpp has Metal whether the feature is on or not.
        let mut named = settings
            .load
            .devices
            .iter()
            .flatten()
            .filter(|name| !(cfg!(target_os = "macos") && name.starts_with("MTL")));
        named.try_for_each(|name| backends::require_feature(name))?;
        backends::refuse_silent_fallback(&settings.load)?;
        threads::check(settings)?;
        let most = MAX_SEQUENCES.min(settings.n_batch.0).min(settings.n_ubatch.0);
        if settings.n_parallel > most {
            return Err(Error::Unsupported(format!(
                "llama.cpp takes at most {most} sequences with these batch sizes"
            )));
        }
        self.weights(&settings.load, allocation)
    }
}

impl Loader for LlamaLoader {
    fn check_unchanged(&self) -> Result<()> {
        self.model.check_unchanged()
    }

    fn check(&mut self) -> Result<()> {
        let path = self.model.files.path().to_owned();
        if self.model.files.format != Format::Gguf {
            return Err(Error::bad_file(
                &path,
                "llama.cpp reads GGUF; convert it with `Store::for_engine`",
            ));
        }
        if self.approval().exists() {
            return Ok(());
        }
        match self.weights(&LoadSettings::default(), Allocation::DryRun) {
            Err(Error::Engine(reason)) => {
                Err(Error::bad_file(&path, format!("llama.cpp cannot load it: {reason}")))
            }
            Ok(weights) if weights.traits().encoder_decoder => {
                Err(Error::bad_file(&path, "encoder-decoder models are not supported"))
            }
            Err(other) => Err(other),
            Ok(weights) => {
                // Without the note, the next run only takes longer.
                let _ = files::write_json_lazily(
                    &self.approval(),
                    &weights.vocabulary_size(),
                    Existing::Replace,
                );
                Ok(())
            }
        }
    }

    fn place(&mut self, settings: &Settings, capacity: Tokens) -> Result<LoadSettings> {
        if !settings.load.fits_placement() {
            return Ok(settings.load.clone());
        }
        let fitted = native::fit(&self.model.files.weights, settings, capacity)?;
        Ok(LoadSettings { fit_target: 0, fit_min_ctx: Tokens::ZERO, ..fitted })
    }

    fn forecast(&mut self, settings: &Settings, test: Test) -> Result<Option<Memory>> {
        let weights = self.weights_for(settings, Allocation::SizesOnly)?;
        let context = Context::new(weights, settings, test.context())?;
        running::check_room(&context, test.n_depth, test.n_prompt)?;
        if context.has_cache() {
            context.model().check_context(test.context())?;
        }
        memory::account(&context, settings, self.model.info.facts.weight_bytes()).map(Some)
    }

    fn open(&mut self, settings: &Settings, capacity: Tokens) -> Result<Box<dyn Engine>> {
        Ok(Box::new(self.start(settings, capacity, Allocation::Real, Context::new)?))
    }

    fn open_observed(&mut self, settings: &Settings, capacity: Tokens) -> Result<Observed> {
        let hooks = Rc::new(GraphHooks::default());
        let engine =
            self.start(settings, capacity, Allocation::Real, |weights, settings, capacity| {
                Context::with_hooks(weights, settings, capacity, hooks.clone())
            })?;
        hooks.uses_ticks.set(engine.effective().is_cpu_only());
        Ok(super::observed(engine, observer::GraphObserver(hooks)))
    }

    fn vocabulary(&mut self) -> Result<Vocabulary> {
        Vocabulary::of(self.any_weights()?)
    }

    fn check_speculation(&mut self, mode: Speculation) -> Result<()> {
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
        let allocation = if drafting.mode == Speculation::Mtp {
            Allocation::WithHeads
        } else {
            Allocation::Real
        };
        Ok(Box::new(self.start(
            settings,
            capacity,
            allocation,
            |weights, settings, capacity| {
                Context::speculative(weights, settings, capacity, drafting)
            },
        )?))
    }
}
