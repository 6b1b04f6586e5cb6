//! What the measuring commands share.

use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::Result;

use super::Outcome;
use super::grid::Grid;
use super::models::ModelFlags;
use super::output::say;
use crate::model::manifest::Listing;
use crate::model::{Model, Source};
use crate::record::{EngineKind, Record, RecordFile, Settings};
use crate::report::notes;
use crate::study::{Case, Runner, check_row_count};
use crate::worker::{Interrupt, Placement};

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

    pub fn models_of(&self, record: &Record) -> Result<Vec<Model>> {
        let (listings, store) = (self.listings()?, self.models.hub.store());
        let models = record
            .models
            .iter()
            .map(|info| store.get_again(info))
            .collect::<Result<Vec<_>, _>>()?;
        models.iter().try_for_each(|model| Listing::require(&listings, model))?;
        Ok(models)
    }

    pub fn runner(&self) -> Result<Runner> {
        runner(self.verbose)
    }
}

/// From here on, Ctrl-C stops the study and not the program.
pub fn runner(verbose: bool) -> Result<Runner> {
    static INTERRUPT: OnceLock<Interrupt> = OnceLock::new();
    if INTERRUPT.get().is_none() {
        ctrlc::set_handler(|| INTERRUPT.wait().raise())?;
    }
    let interrupt = INTERRUPT.get_or_init(Interrupt::default).clone();
    Ok(Runner {
        placement: Placement::Workers { program: std::env::current_exe()?, verbose },
        interrupt,
        nvml_library: nvml_library(),
    })
}

pub fn nvml_library() -> Option<PathBuf> {
    std::env::var_os("DYNO_NVML_LIBRARY").map(PathBuf::from)
}

pub fn print_notes(record: &Record) {
    notes::notes(record).iter().for_each(|note| say("note", note));
    notes::warnings(record).iter().for_each(|warning| say("warning", warning));
    notes::errors(record).iter().for_each(|error| say("error", error));
}

/// What follows the results: notes, the record, and the exit code.
pub fn conclude(record: &Record, mut file: RecordFile, runner: &Runner) -> Result<Outcome> {
    print_notes(record);
    file.save(record)?;
    say("record", file.path().display());
    runner.interrupt.check()?;
    Ok(Outcome::failed_if(record.has_failures()))
}
