//! The flags that all measuring commands share, and the cases that follow from them. A case is one
//! model on one engine with one combination of settings.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::build_flags::BuildFlags;
use super::models::ModelFlags;
use super::setting_flags::SettingFlags;
use super::signals;
use crate::builds::Build;
use crate::engine::Features;
use crate::model::manifest::Listing;
use crate::model::{Model, Source, Store};
use crate::record::{EngineKind, ModelInfo, Record, Redactor, Settings};
use crate::study::{Case, Runner, check_row_count};
use crate::worker::Placement;

#[derive(clap::Args)]
pub struct MeasuringFlags {
    /// The folder in which the record, a JSON file with every sample, is saved
    #[arg(long, value_name = "DIR", default_value = "results")]
    pub results: PathBuf,
    /// Print the engine's log on stderr
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    pub models: ModelFlags,
    /// The engines to run: llama (llama.cpp), candle, or llama,candle [default: llama for a GGUF,
    /// candle for safetensors]
    #[arg(short, long, value_name = "LIST", value_delimiter = ',')]
    engine: Vec<EngineKind>,
    /// Refuse any model whose hash is not in this manifest or checksum file
    #[arg(long, value_name = "FILE")]
    manifest: Vec<PathBuf>,
    #[command(flatten)]
    pub builds: BuildFlags,
    #[command(flatten)]
    pub settings: SettingFlags,
}

/// What a command uses where the flags do not say otherwise.
pub struct Defaults {
    pub settings: Settings,
    /// The model to run without `-m` and `-hf`.
    pub source: Source,
    /// A manifest to check the models against, in addition to those of `--manifest`.
    pub manifest: Option<PathBuf>,
    /// The engines that the default model runs on without `-e`. Other models run on the usual
    /// engine for their format.
    pub engines: &'static [EngineKind],
}

impl Defaults {
    /// The default model, on llama.cpp alone.
    pub fn on_llama() -> Self {
        let settings = Settings::new(EngineKind::Llama);
        Self { settings, source: Source::Default, manifest: None, engines: &[EngineKind::Llama] }
    }
}

impl MeasuringFlags {
    /// Like `cases_from`, with the default model running on every engine.
    pub fn cases(&self, rows_per_case: usize) -> Result<Vec<Case>> {
        // With no engines named, `Case::all` picks all of them for the default model.
        let defaults = Defaults { engines: &[], ..Defaults::on_llama() };
        self.cases_from(defaults, rows_per_case)
    }

    /// Lists every combination of model, engine, settings and build. Models are downloaded and builds
    /// are compiled if necessary.
    pub fn cases_from(&self, defaults: Defaults, rows_per_case: usize) -> Result<Vec<Case>> {
        let build_count = self.builds.values().len().max(1);
        let mut cases = Vec::new();
        for case in
            self.cases_without_builds(defaults, rows_per_case.saturating_mul(build_count))?
        {
            let takes_builds = Features::of(case.settings.engine).has_external_builds;
            if !takes_builds || self.builds.all()?.is_empty() {
                cases.push(case);
                continue;
            }
            for build in self.builds.all()? {
                let llama_cpp = build.as_ref().map(|build| build.name().clone());
                let settings = Settings { llama_cpp, ..case.settings.clone() };
                cases.push(Case { model: case.model.clone(), settings });
            }
        }
        Ok(cases)
    }

    /// Lists every combination of model, engine and settings, whatever `--llama-cpp` names.
    /// `rows_per_case` lets it refuse a study with too many rows before any model is downloaded.
    pub fn cases_without_builds(
        &self,
        defaults: Defaults,
        rows_per_case: usize,
    ) -> Result<Vec<Case>> {
        let settings = self.settings.combinations(defaults.settings)?;
        let mut sources = self.models.sources(None)?;
        if sources.is_empty() {
            sources.push(defaults.source);
        }
        let uses_default_engines = self.engine.is_empty() && sources == [Source::Default];
        let engines = if self.engine.is_empty() && self.builds.names_external_build() {
            &[EngineKind::Llama]
        } else if uses_default_engines {
            defaults.engines
        } else {
            &self.engine
        };
        let rows = rows_per_case
            .saturating_mul(sources.len())
            .saturating_mul(self.engine.len().max(1))
            .saturating_mul(settings.len());
        check_row_count(rows)?;

        let mut manifests = self.manifests()?;
        if let Some(path) = &defaults.manifest {
            manifests.push(Listing::read(path)?);
        }
        let store = self.models.hub.store();
        let mut cases = Vec::new();
        for source in &sources {
            cases.extend(Case::all(&store, source, engines, &settings, &manifests)?);
        }
        Ok(cases)
    }

    /// Reads the files of `--manifest`.
    fn manifests(&self) -> Result<Vec<Listing>> {
        Ok(self.manifest.iter().map(|path| Listing::read(path)).collect::<Result<_, _>>()?)
    }

    /// Finds the models that a record was made with, and checks that their hashes have not changed.
    pub fn models_of(&self, record: &Record) -> Result<Vec<Model>> {
        let manifests = self.manifests()?;
        let store = self.models.hub.store();
        let mut models = Vec::new();
        for info in &record.models {
            let model = find_again(&store, info)?;
            Listing::require(&manifests, &model)?;
            models.push(model);
        }
        Ok(models)
    }

    pub fn runner(&self) -> Result<Runner> {
        Ok(Runner { builds: self.builds.opened(), ..runner(self.verbose)? })
    }

    /// Fails unless `--llama-cpp` names every build that the record's rows ran on. A record alone
    /// never causes a build to be loaded.
    pub fn require_builds_of(&self, record: &Record) -> Result<()> {
        for name in record.rows.iter().filter_map(|row| row.settings.llama_cpp.as_ref()) {
            ensure!(
                self.builds.all()?.iter().flatten().map(Build::name).any(|given| given == name),
                "that sweep runs on the build {}; repeat the whole command with --resume",
                name.label
            );
        }
        Ok(())
    }
}

/// Finds one model of a record. The record has placeholders where the model's path held the user's
/// or the host's name, so each possible original path is tried until one has the right hash.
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

/// Makes the runner with which a study starts its workers. After this call, Ctrl-C and SIGTERM end
/// the study in good order instead of killing the program.
pub fn runner(verbose: bool) -> Result<Runner> {
    Ok(Runner {
        placement: Placement::Workers { program: std::env::current_exe()?, verbose },
        interrupt: signals::interrupt()?,
        nvml_library: nvml_library(),
        builds: Vec::new(),
    })
}

/// The path of NVIDIA's management library (NVML), if the environment overrides the usual one.
pub fn nvml_library() -> Option<PathBuf> {
    std::env::var_os("DYNO_NVML_LIBRARY").map(PathBuf::from)
}
