//! The configs of `benchmark-result`, which were written for a llama.cpp server.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;

use super::{Fields, suite};
use crate::error::{Error, IoContext, Result};
use crate::files;
use crate::record::{CacheType, EngineKind, Settings, Speculation, Switch};
use crate::study::RequestStudy;
use crate::units::{Nanos, Tokens};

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

#[derive(Deserialize)]
struct Configuration {
    /// For all slots together.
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
    #[serde(default)]
    mtp_enabled: bool,
    speculative_type: Option<String>,
    speculative_draft_n_max: Option<Tokens>,
    #[serde(flatten)]
    unused: Fields,
}

pub struct RunConfig {
    pub study: RequestStudy,
    pub settings: Settings,
    pub manifest: PathBuf,
    /// The keys that mean nothing without a server, or are notes.
    pub unused: Vec<String>,
    root: PathBuf,
}

impl Configuration {
    fn settings(&self) -> Settings {
        let mut settings = Settings::new(EngineKind::Llama);
        settings.load.n_gpu_layers = self.gpu_layers.unwrap_or(settings.load.n_gpu_layers);
        settings.load.devices = self.device.as_ref().map(|names| {
            let names = names.split(',').filter(|name| !["none", "CPU"].contains(name));
            names.map(str::to_owned).collect()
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

    fn mode(&self) -> Result<Speculation, String> {
        match (self.mtp_enabled, self.speculative_type.as_deref()) {
            (true, None | Some("draft-mtp")) => Ok(Speculation::Mtp),
            (false, None | Some("none")) => Ok(Speculation::None),
            (is_on, Some(kind)) => {
                Err(format!("speculative_type {kind} does not go with mtp_enabled {is_on}"))
            }
        }
    }
}

impl RunConfig {
    pub fn read(path: &Path) -> Result<Self> {
        let File { run, inputs, configuration, telemetry, unused } =
            super::read_versioned(path, "benchmark-config-1.0", "benchmark config")?;
        // Its paths start at the root of its repository.
        let whole = std::fs::canonicalize(path).cannot("read", path)?;
        let root = whole.ancestors().skip(1).find(|root| root.join(&inputs.prompt_suite).is_file());
        let root = root.ok_or_else(|| {
            let suite = inputs.prompt_suite.display();
            Error::bad_file(path, format!("no folder above it holds its prompt suite, {suite}"))
        })?;
        let mut workload = suite::read(&root.join(&inputs.prompt_suite))?;
        workload.request.thinking = workload.request.thinking.or(configuration.thinking_mode);

        let delay = Duration::try_from_secs_f64(run.inter_run_delay_seconds)
            .map_err(|cause| Error::bad_file(path, format!("inter_run_delay_seconds: {cause}")))?;
        let (slots, defaults) =
            (configuration.parallel_slots.unwrap_or(1).max(1), RequestStudy::new(vec![workload]));
        let interval =
            telemetry.as_ref().map(|it| Nanos::from_millis(it.interval_milliseconds.into()));
        let study = RequestStudy {
            modes: vec![configuration.mode().map_err(|problem| Error::bad_file(path, problem))?],
            draft_tokens: configuration
                .speculative_draft_n_max
                .filter(|_| configuration.mtp_enabled),
            context: configuration.context_size.map(|size| Tokens(size.0 / slots)),
            warm_ups: run.warmup_runs,
            repetitions: run.measured_repetitions,
            delay: delay.into(),
            telemetry: interval.or(defaults.telemetry).filter(|&time| time > Nanos::ZERO),
            ..defaults
        };
        let settings = configuration.settings();
        let sections = [unused, run.unused, inputs.unused, configuration.unused];
        let unused = sections.into_iter().chain(telemetry.map(|it| it.unused)).flatten();
        Ok(Self {
            study,
            settings,
            manifest: root.join(inputs.model_manifest),
            unused: unused.map(|(key, _)| key).filter(|key| key != "schema_version").collect(),
            root: root.to_owned(),
        })
    }

    /// Drops what holds only for the config's own model, whose tokenizer set the prompt's bounds.
    pub fn forget_model(&mut self) {
        self.unused.push("model_manifest".into());
        for workload in &mut self.study.workloads {
            let bounds = workload.acceptance.prompt_range.take();
            self.unused.extend(bounds.map(|_| "the suite's bounds on prompt tokens".into()));
        }
    }

    /// Where its manifest says the model is.
    pub fn model(&self) -> Result<PathBuf> {
        #[derive(Deserialize)]
        struct Manifest {
            relative_local_path: PathBuf,
        }
        Ok(self.root.join(files::read_json::<Manifest>(&self.manifest)?.relative_local_path))
    }
}
