//! A model with its settings, and the empty record for a list of them.

use crate::engine;
use crate::error::Result;
use crate::model::manifest::Listing;
use crate::model::{Model, Source, Store};
use crate::record::{EngineKind, Record, Settings};

/// A model, and the settings to run it with.
#[derive(Clone, Debug)]
pub struct Case {
    pub model: Model,
    pub settings: Settings,
}

impl Case {
    /// Returns a case for each combination of an engine and settings. If `manifests` are given, a
    /// model that they do not list is refused.
    ///
    /// Without `engines`, a GGUF runs on llama.cpp, safetensors on candle, and the default model on
    /// both.
    pub fn all(
        store: &Store,
        source: &Source,
        engines: &[EngineKind],
        settings: &[Settings],
        manifests: &[Listing],
    ) -> Result<Vec<Self>> {
        let given = store.get_for(source, engines)?;
        Listing::require(manifests, &given)?;
        let engines = if !engines.is_empty() {
            engines
        } else if *source == Source::Default {
            EngineKind::ALL
        } else {
            &[EngineKind::usual_for(given.files.format)]
        };
        let mut cases = Vec::new();
        for &engine in engines {
            let model = store.for_engine(&given, engine)?;
            for settings in settings {
                let settings = Settings { engine, ..settings.clone() };
                cases.push(Self { model: model.clone(), settings });
            }
        }
        Ok(cases)
    }
}

/// The distinct models of a study, in the order of its record's `models`.
#[derive(Clone)]
pub(crate) struct Models(pub Vec<Model>);

impl Models {
    /// Panics if the model is not one of the study's.
    pub fn index_of(&self, model: &Model) -> usize {
        let found = self.0.iter().position(|known| known.info == model.info);
        found.expect("a study uses only the models that its record was made for")
    }
}

/// Makes a record without rows for these cases. `command` is the command line to note in it, where
/// user names, host names and tokens are masked.
pub(crate) fn new_record(cases: &[Case], command: &[String]) -> Result<(Record, Models)> {
    let mut models: Vec<Model> = Vec::new();
    let mut engines = Vec::new();
    for Case { model, settings } in cases {
        settings.validate()?;
        if models.iter().all(|known| known.info != model.info) {
            models.push(model.clone());
        }
        // The scheduler adds the external builds.
        if settings.llama_cpp.is_none() && !engines.contains(&settings.engine) {
            engines.push(settings.engine);
        }
    }
    let builds = engines.into_iter().map(engine::build).collect();
    let infos = models.iter().map(|model| model.info.clone()).collect();
    Ok((Record::new(command, builds, infos), Models(models)))
}
