//! llama.cpp.

mod memory;
mod running;
mod state;

use std::rc::Rc;

use super::{Engine, Loader, backends};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::native::backend;
use crate::native::context::Context;
use crate::native::model::{self as native, Allocation};
use crate::record::{EngineBuild, EngineKind, Format, LoadSettings, Memory, Settings, Test};
use crate::units::Tokens;

/// llama.cpp's `LLAMA_MAX_SEQ`.
const MAX_SEQUENCES: u32 = 256;

pub fn build() -> EngineBuild {
    EngineBuild {
        engine: EngineKind::Llama,
        version: backend::version(),
        instructions: backend::instructions(),
    }
}

pub struct LlamaLoader {
    model: Model,
    loaded: Option<(LoadSettings, Allocation, Rc<native::Model>)>,
}

impl LlamaLoader {
    pub fn new(model: Model) -> Self {
        Self { model, loaded: None }
    }

    fn weights(
        &mut self,
        load: &LoadSettings,
        allocation: Allocation,
    ) -> Result<Rc<native::Model>> {
        // Taken, so that other weights are freed before these are loaded.
        let kept = self
            .loaded
            .take()
            .filter(|(settings, kind, _)| (settings, *kind) == (load, allocation));
        let weights = match kept {
            Some((.., weights)) => weights,
            None => Rc::new(native::Model::load(&self.model.files.weights, load, allocation)?),
        };
        self.model.check_unchanged()?;
        self.loaded = Some((load.clone(), allocation, weights.clone()));
        Ok(weights)
    }

    fn context(
        &mut self,
        settings: &Settings,
        capacity: Tokens,
        allocation: Allocation,
    ) -> Result<Context> {
        // On a Mac, llama.cpp has Metal whether the feature is on or not.
        let mut named = settings
            .load
            .devices
            .iter()
            .flatten()
            .filter(|name| !(cfg!(target_os = "macos") && name.starts_with("MTL")));
        named.try_for_each(|name| backends::require_feature(name))?;
        backends::refuse_silent_fallback(&settings.load)?;
        let most = MAX_SEQUENCES.min(settings.n_batch.0).min(settings.n_ubatch.0);
        if settings.n_parallel > most {
            return Err(Error::Unsupported(format!(
                "llama.cpp takes at most {most} sequences with these batch sizes"
            )));
        }
        Context::new(self.weights(&settings.load, allocation)?, settings, capacity)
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
        match self.weights(&LoadSettings::default(), Allocation::DryRun) {
            Err(Error::Engine(reason)) => {
                Err(Error::bad_file(&path, format!("llama.cpp cannot load it: {reason}")))
            }
            Ok(weights) if weights.traits().encoder_decoder => {
                Err(Error::bad_file(&path, "encoder-decoder models are not supported"))
            }
            other => other.map(drop),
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
        let context = self.context(settings, test.context(), Allocation::DryRun)?;
        memory::account(&context, settings, self.model.info.facts.weight_bytes()).map(Some)
    }

    fn open(&mut self, settings: &Settings, capacity: Tokens) -> Result<Box<dyn Engine>> {
        crate::native::system::set_priority(settings.scheduling.priority)?;
        let settings = Settings { load: self.place(settings, capacity)?, ..settings.clone() };
        let context = self.context(&settings, capacity, Allocation::Real)?;
        Ok(Box::new(running::Llama::new(context, settings, self.model.info.facts.weight_bytes())))
    }
}
