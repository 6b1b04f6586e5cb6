//! The top level of a record: the one JSON object that each measuring command saves.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::bisection::Bisection;
use super::build::EngineBuild;
use super::check::Check;
use super::choices::Outcome;
use super::comparison::Comparison;
use super::machine::Machine;
use super::memory::Memory;
use super::model::ModelInfo;
use super::profile::Profile;
use super::redact::Redactor;
use super::row::{Row, Status};
use super::run::Series;
use super::sample::Pass;
use super::settings::{Sampling, Settings};
use super::telemetry::TelemetryFacts;
use super::tuning::Tuning;
use crate::units::{Bytes, Nanos, Tokens};

/// The value of a record's `format` key, which tells it from other JSON files.
pub(super) const FORMAT: &str = "llm-dyno-record";
/// The version of the format. Adding an optional key does not raise it.
pub(super) const VERSION: u32 = 1;

/// Everything that one command measured. docs/records.md describes its keys.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Record {
    /// This is always `llm-dyno-record`.
    pub format: String,
    /// The version of the record format.
    pub version: u32,
    /// When the command started. Samples and telemetry readings count their `at_ns` from here.
    #[cfg_attr(test, schemars(with = "String"))]
    pub created: Timestamp,
    pub dyno_version: String,
    /// The git commit that llm-dyno was built from, where that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dyno_commit: Option<String>,
    /// The command-line arguments, without secrets and personal names.
    pub command: Vec<String>,
    pub machine: Machine,
    pub builds: Vec<EngineBuild>,
    pub models: Vec<ModelInfo>,
    /// How much each row was sampled. Only `bench` and `gpu-check` set this.
    pub sampling: Option<Sampling>,
    /// The rows hold every command's timed samples. `series`, `profiles`, `comparison` and `tunings`
    /// refer to them by index.
    pub rows: Vec<Row>,
    /// The passes that `bench` repeated at the end, to see whether the machine's speed had changed.
    pub drift: Vec<DriftProbe>,
    /// The results of the `memory` command.
    pub memory: Vec<MemoryRow>,
    /// This is absent if telemetry was off. The readings themselves are in the rows.
    pub telemetry: Option<TelemetryFacts>,
    /// The results of `gpu-check`.
    pub checks: Vec<Check>,
    /// The results of `run`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub series: Vec<Series>,
    /// The results of `profile`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub profiles: Vec<Profile>,
    /// The result of `compare`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub comparison: Option<Comparison>,
    /// The results of `tune`, one for each test that it finished.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tunings: Vec<Tuning>,
    /// The result of `bisect`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bisection: Option<Bisection>,
}

/// One more pass of a finished row, timed after the rows that followed it. Its rate shows how far
/// the machine's speed drifted in the meantime.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct DriftProbe {
    /// An index into the record's rows.
    pub row: usize,
    pub pass: Pass,
}

/// One result of the `memory` command: the memory that a model needs at one context size.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct MemoryRow {
    /// An index into the record's models.
    pub model: usize,
    pub settings: Settings,
    /// The context size that was asked for, in tokens per sequence.
    pub n_ctx: Tokens,
    /// If this is set, the row gives the largest context that fits in this much memory.
    pub budget_bytes: Option<Bytes>,
    pub status: Status,
    pub memory: Option<Memory>,
    /// The peak resident memory of a process that really allocated and used this context.
    pub resident_bytes: Option<Bytes>,
}

impl Record {
    /// Starts a record without results. Personal names are removed from all that goes into it.
    pub(crate) fn new(
        command: &[String],
        builds: Vec<EngineBuild>,
        models: Vec<ModelInfo>,
    ) -> Self {
        let redactor = Redactor::for_this_machine();
        let models = models.iter().map(|model| redactor.model(model)).collect();
        let mut machine = Machine::detect();
        for value in machine.environment.values_mut() {
            *value = redactor.text(value);
        }
        Self {
            format: FORMAT.to_owned(),
            version: VERSION,
            created: Timestamp::now(),
            dyno_version: env!("CARGO_PKG_VERSION").to_owned(),
            dyno_commit: option_env!("DYNO_COMMIT").map(str::to_owned),
            command: redactor.command(command),
            machine,
            builds,
            models,
            sampling: None,
            rows: Vec::new(),
            drift: Vec::new(),
            memory: Vec::new(),
            telemetry: None,
            checks: Vec::new(),
            series: Vec::new(),
            profiles: Vec::new(),
            comparison: None,
            tunings: Vec::new(),
            bisection: None,
        }
    }

    /// Converts the `at_ns` of a sample or a telemetry reading to a date and time.
    pub fn time_at(&self, since_created: Nanos) -> Option<Timestamp> {
        self.created.checked_add(Duration::from_nanos(since_created.0)).ok()
    }

    /// Adds a model without the personal names in its path, and returns its index.
    pub(crate) fn add_model(&mut self, model: &ModelInfo) -> usize {
        self.models.push(Redactor::for_this_machine().model(model));
        self.models.len() - 1
    }

    /// Returns the engine build that ran a row. A row that another binary ran names its own.
    pub fn build_for<'a>(&'a self, row: &'a Row) -> Option<&'a EngineBuild> {
        let Settings { engine, llama_cpp, .. } = &row.settings;
        let mut builds = row.build.iter().chain(&self.builds);
        builds.find(|build| build.engine == *engine && build.name() == llama_cpp.as_ref())
    }

    /// Whether `bench` made this record, so that `bench --resume` may continue it. `gpu-check`
    /// stores a sweep too, but that one is not to be resumed.
    pub(crate) fn is_sweep(&self) -> bool {
        self.sampling.is_some() && !self.is_of_command("gpu-check")
    }

    /// Whether `tune` made this record, even if it was interrupted before it finished a test.
    pub(crate) fn is_of_tune(&self) -> bool {
        !self.tunings.is_empty() || self.is_of_command("tune")
    }

    fn is_of_command(&self, name: &str) -> bool {
        self.command.first().is_some_and(|first| first == name)
    }

    /// Whether every row has its result or has failed.
    pub fn is_finished(&self) -> bool {
        self.rows.iter().all(|row| row.status != Status::Pending)
    }

    /// Whether any row or check failed.
    pub fn has_failures(&self) -> bool {
        self.rows.iter().any(|row| matches!(row.status, Status::Failed(_)))
            || self.memory.iter().any(|row| matches!(row.status, Status::Failed(_)))
            || self.comparison.as_ref().is_some_and(Comparison::has_parted_logits)
            || self.checks.iter().any(|check| check.status == Outcome::Failed)
    }
}
