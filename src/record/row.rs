//! A row, which is one test on one model with one set of settings, and its raw samples.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::build::EngineBuild;
use super::choices::{Fill, Input};
use super::effective::Effective;
use super::fill_check::FillCheck;
use super::memory::{Memory, Shortfall};
use super::redact::Redactor;
use super::sample::{Pass, Sample};
use super::settings::{Settings, Test};
use super::telemetry::Reading;

/// How a row ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// The row is not finished. In a stored record this means that the command was interrupted,
    /// and the row may already hold some passes.
    Pending,
    Ok,
    /// The row failed for this reason.
    Failed(String),
}

impl Status {
    /// The word that every output uses for a result that the command did not finish.
    pub(crate) const INTERRUPTED: &str = "interrupted";

    /// Returns the word that tables and JSON output give as the `status`.
    pub(crate) fn word(&self) -> &'static str {
        match self {
            Self::Pending => Self::INTERRUPTED,
            Self::Ok => "ok",
            Self::Failed(_) => "failed",
        }
    }
}

/// One test on one model with one set of settings. [`Row::estimate`] gives its rate.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Row {
    /// An index into the record's models.
    pub model: usize,
    /// The settings that were asked for.
    pub settings: Settings,
    pub test: Test,
    pub status: Status,
    /// The engine's build, if another llm-dyno binary ran this row (`compare --with-binary`).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub build: Option<EngineBuild>,
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    pub started: Option<Timestamp>,
    /// The settings that the engine really used. They are absent if the model was never loaded.
    pub effective: Option<Effective>,
    /// The kind of tokens that the model was fed.
    pub input: Option<Input>,
    /// How the KV cache was filled up to the test's depth.
    pub fill: Option<Fill>,
    /// The check by which `fill` was chosen, on a device where fast fill is not known to be sound.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fill_check: Option<FillCheck>,
    /// The GPUs that had too little free memory for this row before it ran.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shortfalls: Vec<Shortfall>,
    /// The memory that this row needs at its own context size, even if it ran in a larger cache.
    pub memory: Option<Memory>,
    /// Whether more was in memory than this row needs while it ran: other rows' caches, or a cache
    /// that is larger than its own.
    pub shared_allocation: bool,
    /// The samples of the warm-up, which count in no rate.
    pub warmup: Vec<Sample>,
    /// The samples that count, in groups. What a group is depends on the command:
    ///
    /// - In `bench`, each is one pass through the test.
    /// - In `compare` and in the final of `tune`, each is one round: all the slices that the row
    ///   timed in one load of its model. Rows that took turns have their rounds at the same indices.
    /// - In the screening of `tune`, there is only one, with all the slices of the candidate.
    /// - In `profile`, each has one sample, which is the unobserved steps of one burst.
    /// - In `run`, there is only one, which is the request: its prompt, and then each turn of its
    ///   generation.
    pub passes: Vec<Pass>,
    /// The sensor readings that were taken while the engine worked for this row.
    pub telemetry: Vec<Reading>,
}

impl Row {
    pub(crate) fn new(model: usize, settings: Settings, test: Test) -> Self {
        Self {
            model,
            settings,
            test,
            status: Status::Pending,
            build: None,
            started: None,
            effective: None,
            input: None,
            fill: None,
            fill_check: None,
            shortfalls: Vec::new(),
            memory: None,
            shared_allocation: false,
            warmup: Vec::new(),
            passes: Vec::new(),
            telemetry: Vec::new(),
        }
    }

    /// Stores what the engine did when it ran this row. The addresses of `rpc_servers` are redacted.
    pub(crate) fn ran_on(&mut self, mut effective: Effective, rpc_servers: &[String]) {
        for placed in &mut effective.placement {
            if let Some(description) = &mut placed.description {
                *description = Redactor::servers(description, rpc_servers);
            }
        }
        if let Some(needed) = &self.memory {
            // The engine reports a memory-mapped buffer at its full size, which includes tensors
            // that went to other devices. The row's own memory figures count each weight once.
            for placed in &mut effective.placement {
                let on_device = needed.devices.iter().find(|memory| memory.device == placed.device);
                placed.weights_bytes = on_device.and_then(|memory| memory.weights_bytes);
            }
            if effective.n_ctx.is_some_and(|allocated| allocated > needed.n_ctx) {
                self.shared_allocation = true;
            }
        }
        self.effective = Some(effective);
    }

    /// Returns the reason why the row failed, if it did.
    pub fn error(&self) -> Option<&str> {
        match &self.status {
            Status::Failed(reason) => Some(reason),
            Status::Pending | Status::Ok => None,
        }
    }

    /// Whether the two rows do the same work on different builds of llama.cpp.
    pub(crate) fn differs_only_in_build_from(&self, other: &Self) -> bool {
        (self.model, self.test) == (other.model, other.test)
            && self.settings.llama_cpp != other.settings.llama_cpp
            && self.settings.equals_but_for_build(&other.settings)
    }

    pub(crate) fn uses_gpu(&self) -> bool {
        self.effective.as_ref().is_some_and(|effective| !effective.is_cpu_only())
    }

    /// Whether a table has anything to show for this row: a failure, or at least one sample.
    pub(crate) fn has_result(&self) -> bool {
        self.status != Status::Pending || self.rounds() > 0
    }

    /// Counts the passes that hold a sample, which in a comparison are its rounds. A record that
    /// was saved in the middle of a round may end in an empty pass.
    pub(crate) fn rounds(&self) -> usize {
        self.passes.iter().filter(|pass| !pass.is_empty()).count()
    }

    /// Whether the command stopped before this row had all its passes.
    pub fn is_interrupted(&self) -> bool {
        self.status == Status::Pending
    }
}
