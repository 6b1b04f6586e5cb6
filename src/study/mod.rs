//! What to measure, and whose turn it is.

mod answers;
mod compare;
mod gpu_check;
mod heats;
mod hosts;
mod inventory;
mod lanes;
mod memory;
mod pace;
mod preset;
mod profile;
mod quality;
mod race;
mod requests;
mod survey;
mod sweep;
mod tune;
mod turns;
mod validation;
mod watch;
mod workloads;

pub use compare::CompareStudy;
pub(crate) use gpu_check::GpuCheck;
pub(crate) use inventory::Inventory;
pub use memory::MemoryStudy;
pub(crate) use preset::RegistryPreset;
pub use profile::ProfileStudy;
pub use quality::QualityText;
pub use requests::RequestStudy;
pub use sweep::{Event, Sweep};
pub use tune::TuneStudy;
pub use workloads::built_in;

pub use crate::measure::respond::Prompt;

use crate::engine;
use crate::error::{Error, Result};
use crate::model::manifest::Listing;
use crate::model::{Model, Source, Store};
use crate::record::{EngineKind, Format, Record, Redactor, Settings, Status};
use crate::worker::{Host, Interrupt, Placement};

/// The most rows in one study.
pub const MAX_ROWS: usize = 4096;

/// A model, and the settings to run it with.
#[derive(Clone, Debug)]
pub struct Case {
    pub model: Model,
    pub settings: Settings,
}

impl Case {
    /// The model on each engine with each of the settings, if the manifests list it.
    ///
    /// Without `engines`, a GGUF runs on llama.cpp, safetensors on candle, and the default on both.
    pub fn all(
        store: &Store,
        source: &Source,
        engines: &[EngineKind],
        settings: &[Settings],
        manifests: &[Listing],
    ) -> Result<Vec<Self>> {
        let given = store.get(source)?;
        Listing::require(manifests, &given)?;
        let engines = match (engines, source, given.files.format) {
            ([], Source::Default, _) => &[EngineKind::Llama, EngineKind::Candle],
            ([], _, Format::Gguf) => &[EngineKind::Llama][..],
            ([], _, Format::Safetensors) => &[EngineKind::Candle],
            _ => engines,
        };
        let mut cases = Vec::new();
        for &engine in engines {
            let model = store.for_engine(&given, engine)?;
            cases.extend(settings.iter().map(|settings| Self {
                model: model.clone(),
                settings: Settings { engine, ..settings.clone() },
            }));
        }
        Ok(cases)
    }
}

/// Where a study's engines run, and how it is stopped.
#[derive(Clone, Default)]
pub struct Runner {
    pub placement: Placement,
    pub interrupt: Interrupt,
    /// A library to load in place of the driver's NVML.
    pub nvml_library: Option<std::path::PathBuf>,
}

impl Runner {
    fn start(&self, model: &Model, engine: EngineKind) -> Result<Host> {
        Host::start(&self.placement, model, engine, &self.interrupt)
    }
}

pub(crate) fn check_row_count(rows: usize) -> Result<()> {
    match rows {
        0 => Err(Error::Usage("there is nothing to measure".into())),
        1..=MAX_ROWS => Ok(()),
        _ => Err(Error::Usage(format!(
            "these lists make more than {MAX_ROWS} rows, which is the limit"
        ))),
    }
}

/// An empty record for the cases, with their distinct models and each case's index among those.
fn begin(cases: &[Case], command: &[String]) -> Result<(Record, Vec<Model>, Vec<usize>)> {
    let (mut models, mut indices, mut builds) = (Vec::<Model>::new(), Vec::new(), Vec::new());
    for Case { model, settings } in cases {
        settings.validate()?;
        indices.push(models.iter().position(|known| known.info == model.info).unwrap_or_else(
            || {
                models.push(model.clone());
                models.len() - 1
            },
        ));
        if !builds.contains(&settings.engine) {
            builds.push(settings.engine);
        }
    }
    let infos = models.iter().map(|model| model.info.clone()).collect();
    Ok((
        Record::new(command, builds.into_iter().map(engine::build).collect(), infos),
        models,
        indices,
    ))
}

/// The status that an error gives a row. An interruption ends the whole study instead.
fn failure(error: &Error, settings: &Settings) -> Result<Status> {
    if matches!(error, Error::Interrupted) {
        return Err(Error::Interrupted);
    }
    let reason = Redactor::servers(&error.to_string(), &settings.load.rpc);
    Ok(Status::Failed(Redactor::for_this_machine().text(&reason)))
}
