//! What the measuring commands share.

use std::path::PathBuf;

use anyhow::Result;

use super::grid::Grid;
use super::models::ModelFlags;
use super::signals;
use crate::model::manifest::Listing;
use crate::model::{Model, Source, Store};
use crate::record::{EngineKind, ModelInfo, Record, Redactor, Settings};
use crate::study::{Case, Runner, check_row_count};
use crate::worker::Placement;

#[derive(clap::Args)]
pub struct Measuring {
    /// The folder for the record
    #[arg(long, value_name = "DIR", default_value = "results")]
    pub results: PathBuf,
    /// Show the engine's log
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    pub models: ModelFlags,
    /// llama, candle or both [default: llama for a GGUF, candle for safetensors]
    #[arg(short, long, value_name = "LIST", value_delimiter = ',')]
    engine: Vec<EngineKind>,
    /// Refuse a model that is not in this manifest or checksum file
    #[arg(long, value_name = "FILE")]
    manifest: Vec<PathBuf>,
    #[command(flatten)]
    pub grid: Grid,
}

/// What holds where the flags are silent.
pub struct Preset {
    pub settings: Settings,
    pub source: Source,
    pub manifest: Option<PathBuf>,
    /// Those that the default model runs on.
    pub engines: &'static [EngineKind],
}

impl Preset {
    pub fn on_llama() -> Self {
        let settings = Settings::new(EngineKind::Llama);
        Self { settings, source: Source::Default, manifest: None, engines: &[EngineKind::Llama] }
    }
}

impl Measuring {
    pub fn cases(&self, rows_per_case: usize) -> Result<Vec<Case>> {
        self.cases_from(Preset { engines: &[], ..Preset::on_llama() }, rows_per_case)
    }

    /// Checks the size of the grid before it gets any model.
    pub fn cases_from(&self, preset: Preset, rows_per_case: usize) -> Result<Vec<Case>> {
        let (settings, mut sources) =
            (self.grid.settings(preset.settings)?, self.models.sources(None)?);
        if sources.is_empty() {
            sources.push(preset.source);
        }
        let is_preset = self.engine.is_empty() && sources == [Source::Default];
        let engines = if is_preset { preset.engines } else { &self.engine };
        check_row_count(
            [sources.len(), self.engine.len().max(1), settings.len()]
                .into_iter()
                .fold(rows_per_case, usize::saturating_mul),
        )?;
        let (mut listings, store) = (self.listings()?, self.models.hub.store());
        listings.extend(preset.manifest.as_deref().map(Listing::read).transpose()?);
        let mut cases = Vec::new();
        for source in &sources {
            cases.extend(Case::all(&store, source, engines, &settings, &listings)?);
        }
        Ok(cases)
    }

    fn listings(&self) -> Result<Vec<Listing>> {
        Ok(self.manifest.iter().map(|path| Listing::read(path)).collect::<Result<_, _>>()?)
    }

    /// The very models that a record was made with.
    pub fn models_of(&self, record: &Record) -> Result<Vec<Model>> {
        let (listings, store) = (self.listings()?, self.models.hub.store());
        let mut models = Vec::new();
        for info in &record.models {
            let model = find_again(&store, info)?;
            Listing::require(&listings, &model)?;
            models.push(model);
        }
        Ok(models)
    }

    pub fn runner(&self) -> Result<Runner> {
        runner(self.verbose)
    }
}

/// A record masks the names of the user and the host in a model's name. So each name that it may
/// stand for is tried, and the model's hash decides.
fn find_again(store: &Store, info: &ModelInfo) -> Result<Model> {
    let mut first_error = None;
    for name in Redactor::for_this_machine().possible_originals(&info.name) {
        match store.get_again(&ModelInfo { name, ..info.clone() }) {
            Ok(model) => return Ok(model),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    Err(first_error.expect("at least one name is tried").into())
}

/// From here on, Ctrl-C and SIGTERM stop the study and not the program.
pub fn runner(verbose: bool) -> Result<Runner> {
    Ok(Runner {
        placement: Placement::Workers { program: std::env::current_exe()?, verbose },
        interrupt: signals::interrupt()?,
        nvml_library: nvml_library(),
    })
}

pub fn nvml_library() -> Option<PathBuf> {
    std::env::var_os("DYNO_NVML_LIBRARY").map(PathBuf::from)
}
