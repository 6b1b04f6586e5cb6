//! Reads the file of `run --config`: JSON of the version `benchmark-config-1.0`, which names a prompt
//! suite, a model, and the settings of a llama-server. People write these for the benchmark described
//! in `benchmark_result/mod.rs`. We run the same request in-process.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;

use super::json::{Fields, read_versioned};
use super::suite;
use crate::error::{Error, IoContext, Result};
use crate::files;
use crate::record::{CacheType, EngineKind, Settings, Speculation, Switch, Workload};
use crate::study::RequestStudy;
use crate::units::{Nanos, Tokens};

/// The whole file. Here and in each section, `unused` collects the keys that we do not apply.
#[derive(Deserialize)]
struct File {
    run: Schedule,
    inputs: Inputs,
    configuration: Configuration,
    telemetry: Option<Telemetry>,
    #[serde(flatten)]
    unused: Fields,
}

#[derive(Deserialize)]
struct Schedule {
    warmup_runs: u32,
    measured_repetitions: u32,
    #[serde(default)]
    inter_run_delay_seconds: f64,
    #[serde(flatten)]
    unused: Fields,
}

#[derive(Deserialize)]
struct Inputs {
    prompt_suite: PathBuf,
    model_manifest: PathBuf,
    #[serde(flatten)]
    unused: Fields,
}

#[derive(Deserialize)]
struct Telemetry {
    interval_milliseconds: u32,
    #[serde(flatten)]
    unused: Fields,
}

/// The settings of the server.
#[derive(Deserialize)]
struct Configuration {
    /// The context size of all slots together, as llama-server's `-c` gives it.
    context_size: Option<Tokens>,
    parallel_slots: Option<u32>,
    device: Option<String>,
    gpu_layers: Option<i32>,
    flash_attention: Option<Switch>,
    prompt_batch_size: Option<Tokens>,
    prompt_micro_batch_size: Option<Tokens>,
    threads: Option<u32>,
    kv_cache_k_type: Option<CacheType>,
    kv_cache_v_type: Option<CacheType>,
    thinking_mode: Option<bool>,
    /// Whether the model's own multi-token prediction (MTP) head drafts tokens.
    #[serde(default)]
    mtp_enabled: bool,
    speculative_type: Option<String>,
    speculative_draft_n_max: Option<Tokens>,
    #[serde(flatten)]
    unused: Fields,
}

/// A config in the terms of the `run` command.
pub struct RunConfig {
    pub study: RequestStudy,
    pub settings: Settings,
    /// The path of the model's manifest, which gives the model's path and hash.
    pub manifest: PathBuf,
    /// The keys that were not applied, because they are notes or mean nothing without a server.
    pub unused: Vec<String>,
    /// The folder at which the paths in the config and in the manifest start.
    root: PathBuf,
}

impl Configuration {
    fn settings(&self) -> Settings {
        let mut settings = Settings::new(EngineKind::Llama);
        settings.load.n_gpu_layers = self.gpu_layers.unwrap_or(settings.load.n_gpu_layers);
        settings.load.devices = self.device.as_ref().map(|names| {
            let gpus = names.split(',').filter(|name| !["none", "CPU"].contains(name));
            gpus.map(str::to_owned).collect()
        });
        Settings {
            flash_attn: self.flash_attention.unwrap_or(settings.flash_attn),
            n_batch: self.prompt_batch_size.unwrap_or(settings.n_batch),
            n_ubatch: self.prompt_micro_batch_size.unwrap_or(settings.n_ubatch),
            n_threads: self.threads.unwrap_or(settings.n_threads),
            type_k: self.kv_cache_k_type,
            type_v: self.kv_cache_v_type,
            ..settings
        }
    }

    fn speculation(&self) -> Result<Speculation, String> {
        match (self.mtp_enabled, self.speculative_type.as_deref()) {
            (true, None | Some("draft-mtp")) => Ok(Speculation::Mtp),
            (false, None | Some("none")) => Ok(Speculation::None),
            (is_on, Some(kind)) => {
                Err(format!("speculative_type {kind} does not go with mtp_enabled {is_on}"))
            }
        }
    }
}

impl File {
    fn study(&self, mut workload: Workload) -> Result<RequestStudy, String> {
        let configuration = &self.configuration;
        workload.request.thinking = workload.request.thinking.or(configuration.thinking_mode);
        let delay = Duration::try_from_secs_f64(self.run.inter_run_delay_seconds)
            .map_err(|cause| format!("inter_run_delay_seconds: {cause}"))?;
        let slots = configuration.parallel_slots.unwrap_or(1).max(1);
        let draft_tokens = match configuration.mtp_enabled {
            true => configuration.speculative_draft_n_max,
            false => None,
        };
        let defaults = RequestStudy::new(vec![workload]);
        let interval = match &self.telemetry {
            Some(telemetry) => Some(Nanos::from_millis(telemetry.interval_milliseconds.into())),
            None => defaults.telemetry,
        };
        Ok(RequestStudy {
            modes: vec![configuration.speculation()?],
            draft_tokens,
            context: configuration.context_size.map(|Tokens(size)| Tokens(size / slots)),
            warm_ups: self.run.warmup_runs,
            repetitions: self.run.measured_repetitions,
            delay: delay.into(),
            // An interval of zero turns the telemetry off.
            telemetry: interval.filter(|&interval| interval > Nanos::ZERO),
            ..defaults
        })
    }

    fn unused_keys(&self) -> Vec<String> {
        let mut sections =
            vec![&self.unused, &self.run.unused, &self.inputs.unused, &self.configuration.unused];
        if let Some(telemetry) = &self.telemetry {
            sections.push(&telemetry.unused);
        }
        let keys = sections.into_iter().flat_map(Fields::keys);
        keys.filter(|key| *key != "schema_version").cloned().collect()
    }
}

/// A config's paths start at the root of its repository. That root is taken to be the nearest folder
/// above the config from which the path of its prompt suite leads to a file.
fn repository_root(config: &Path, prompt_suite: &Path) -> Result<PathBuf> {
    let absolute = std::fs::canonicalize(config).cannot("read", config)?;
    for folder in absolute.ancestors().skip(1) {
        if folder.join(prompt_suite).is_file() {
            return Ok(folder.to_owned());
        }
    }
    let problem = format!("no folder above it holds its prompt suite, {}", prompt_suite.display());
    Err(Error::bad_file(config, problem))
}

impl RunConfig {
    pub fn read(path: &Path) -> Result<Self> {
        let file: File = read_versioned(path, "benchmark-config-1.0", "benchmark config")?;
        let root = repository_root(path, &file.inputs.prompt_suite)?;
        let workload = suite::read(&root.join(&file.inputs.prompt_suite))?;
        Ok(Self {
            study: file.study(workload).map_err(|problem| Error::bad_file(path, problem))?,
            settings: file.configuration.settings(),
            manifest: root.join(&file.inputs.model_manifest),
            unused: file.unused_keys(),
            root,
        })
    }

    /// Prepares the config for another model than its own. The bounds on the prompt's length are
    /// dropped, because they were counted with the tokenizer of the config's model.
    pub fn forget_model(&mut self) {
        self.unused.push("model_manifest".into());
        for workload in &mut self.study.workloads {
            if workload.acceptance.prompt_range.take().is_some() {
                self.unused.push("the suite's bounds on prompt tokens".into());
            }
        }
    }

    /// Returns the path of the model, as the manifest gives it.
    pub fn model(&self) -> Result<PathBuf> {
        #[derive(Deserialize)]
        struct Manifest {
            relative_local_path: PathBuf,
        }
        Ok(self.root.join(files::read_json::<Manifest>(&self.manifest)?.relative_local_path))
    }
}
