//! The stored result: raw samples, and everything needed to judge and repeat them.

mod breakdown;
mod choices;
mod comparison;
mod engine_kind;
mod facts;
mod machine;
mod profile;
mod redact;
mod request;
mod row;
mod run;
#[cfg(test)]
mod schema;
mod settings;
mod store;
mod telemetry;
mod tuning;

use std::borrow::Cow;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use breakdown::{Breakdown, Total};
pub use choices::*;
pub use comparison::*;
pub use facts::*;
pub use machine::Machine;
pub use profile::*;
pub(crate) use redact::Redactor;
pub use request::*;
pub use row::*;
pub use run::*;
pub use settings::*;
pub use store::RecordFile;
pub use telemetry::*;
pub use tuning::*;

pub use crate::system::default_threads;
use crate::units::{Bytes, Nanos, Tokens};

const FORMAT: &str = "llm-dyno-record";
const VERSION: u32 = 1;

/// All that one study measured. docs/records.md describes its keys.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Record {
    pub format: String,
    pub version: u32,
    #[cfg_attr(test, schemars(with = "String"))]
    pub created: Timestamp,
    pub dyno_version: String,
    /// Of the source that it was built from, where that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dyno_commit: Option<String>,
    /// The arguments that were given, without secrets and personal names.
    pub command: Vec<String>,
    pub machine: Machine,
    pub builds: Vec<EngineBuild>,
    pub models: Vec<ModelInfo>,
    pub sampling: Option<Sampling>,
    /// The rows of `bench`, or those that the results of another command refer to.
    pub rows: Vec<Row>,
    pub drift: Vec<DriftProbe>,
    /// The rows of `memory`.
    pub memory: Vec<MemoryRow>,
    /// Absent where telemetry was off.
    pub telemetry: Option<TelemetryFacts>,
    /// The findings of `gpu-check`.
    pub checks: Vec<Check>,
    /// The runs of `run`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub series: Vec<Series>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub profiles: Vec<Profile>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub comparison: Option<Comparison>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tunings: Vec<Tuning>,
}

/// A condition that was tested, with what was seen.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Check {
    pub name: String,
    pub status: Outcome,
    pub evidence: String,
}

impl Check {
    pub(crate) const SCHEMA: &str = "schema";

    pub(crate) fn new(name: impl Into<String>, has_passed: bool, evidence: String) -> Self {
        let status = if has_passed { Outcome::Ok } else { Outcome::Failed };
        Self { name: name.into(), status, evidence }
    }
}

/// A row that was sampled again after everything that followed it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct DriftProbe {
    pub row: usize,
    pub pass: Pass,
}

/// What one context size costs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct MemoryRow {
    pub model: usize,
    pub settings: Settings,
    /// The tokens per sequence that were asked for.
    pub n_ctx: Tokens,
    /// Set on the row that gives the largest context within this budget.
    pub budget_bytes: Option<Bytes>,
    pub status: Status,
    pub memory: Option<Memory>,
    /// The peak of a process that really allocated and used this context.
    pub resident_bytes: Option<Bytes>,
}

impl Record {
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
        }
    }

    /// A moment on the clock of its samples.
    pub fn time_at(&self, Nanos(since): Nanos) -> Option<Timestamp> {
        self.created.checked_add(std::time::Duration::from_nanos(since)).ok()
    }

    /// Returns its index.
    pub(crate) fn add_model(&mut self, model: &ModelInfo) -> usize {
        self.models.push(Redactor::for_this_machine().model(model));
        self.models.len() - 1
    }

    /// A model may repeat a path from its prompt.
    fn without_names_in_replies(&self) -> Cow<'_, Self> {
        if self.series.is_empty() {
            return Cow::Borrowed(self);
        }
        let (mut public, redactor) = (self.clone(), Redactor::for_this_machine());
        let runs = public.series.iter_mut().flat_map(|series| &mut series.runs);
        for stream in runs.flat_map(|run| &mut run.transcript).flat_map(|run| &mut run.streams) {
            for text in stream.reasoning.iter_mut().chain([&mut stream.text]) {
                *text = redactor.text(text);
            }
        }
        Cow::Owned(public)
    }

    /// The engine build that ran a row.
    pub fn build_for<'a>(&'a self, row: &'a Row) -> Option<&'a EngineBuild> {
        row.build.iter().chain(&self.builds).find(|build| build.engine == row.settings.engine)
    }

    /// The rate of a probe over that of the row it repeats.
    pub fn drift_ratio(&self, probe: &DriftProbe) -> Option<f64> {
        let row = self.rows.get(probe.row)?;
        Some(row.rate_of(&probe.pass)?.0 / row.estimate(None)?.mean.0)
    }

    /// Whether this is a record of `bench`. That of `gpu-check` holds a sweep too, but no one's to resume.
    pub(crate) fn is_sweep(&self) -> bool {
        self.sampling.is_some() && self.command.first().is_none_or(|command| command != "gpu-check")
    }

    /// Whether every row has its result or has failed.
    pub fn is_finished(&self) -> bool {
        self.rows.iter().all(|row| row.status != Status::Pending)
    }

    /// Whether any row or check failed.
    pub fn has_failures(&self) -> bool {
        let rows = self.rows.iter().map(|row| &row.status);
        let mut all = rows.chain(self.memory.iter().map(|row| &row.status));
        all.any(|status| matches!(status, Status::Failed(_)))
            || self.checks.iter().any(|check| check.status == Outcome::Failed)
    }
}
