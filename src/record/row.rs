//! One case with its raw samples, and the rates that follow from them.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Effective, EngineBuild, Fill, Input, Memory, Reading, Redactor, Settings, Test};
use crate::stats::{self, Margin};
use crate::units::{Nanos, Rate, Tokens};

/// A prompt in batches, or tokens one by one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Prefill,
    Decode,
}

/// One timed span.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Sample {
    pub phase: Phase,
    /// Per sequence.
    pub tokens: Tokens,
    pub time_ns: Nanos,
    /// When it ended, counted from the record's creation.
    pub at_ns: Nanos,
}

/// One run through a test from its depth: the prompt, then the generation in slices.
pub type Pass = Vec<Sample>;

/// How a row ended. A failure holds its reason.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// Not finished. An interrupted row may already hold passes.
    Pending,
    Ok,
    Failed(String),
}

impl Status {
    /// What every output calls a result that the run did not finish.
    pub(crate) const INTERRUPTED: &str = "interrupted";

    /// As the `status` of tables and JSON.
    pub(crate) fn word(&self) -> &'static str {
        match self {
            Self::Pending => Self::INTERRUPTED,
            Self::Ok => "ok",
            Self::Failed(_) => "failed",
        }
    }
}

/// One test on one model and set-up. [`Row::estimate`] gives its rate.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Row {
    /// An index into the record's models.
    pub model: usize,
    pub settings: Settings,
    pub test: Test,
    pub status: Status,
    /// Set where another binary ran it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub build: Option<EngineBuild>,
    #[cfg_attr(test, schemars(with = "Option<String>"))]
    pub started: Option<Timestamp>,
    pub effective: Option<Effective>,
    pub input: Option<Input>,
    pub fill: Option<Fill>,
    pub memory: Option<Memory>,
    /// Whether other rows' caches, or a larger one than this row needs, were loaded while it ran.
    pub shared_allocation: bool,
    pub warmup: Vec<Sample>,
    pub passes: Vec<Pass>,
    pub telemetry: Vec<Reading>,
}

/// A mean rate over all sequences, with its 95% interval.
#[derive(Clone, Debug, PartialEq)]
pub struct Estimate {
    pub mean: Rate,
    /// Absent after a single span.
    pub margin: Option<Margin>,
    pub pass_rates: Vec<f64>,
}

impl Estimate {
    /// Its low and its high end.
    pub fn interval(&self) -> Option<(Rate, Rate)> {
        let (low, high) = self.margin?.around(self.mean.0);
        Some((Rate(low), Rate(high)))
    }
}

/// With fewer passes than this, the slices of a generation give the interval.
const PASSES_FOR_INTERVAL: usize = 5;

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
            memory: None,
            shared_allocation: false,
            warmup: Vec::new(),
            passes: Vec::new(),
            telemetry: Vec::new(),
        }
    }

    /// Notes what the engine did, without the names of the RPC `servers`.
    pub(crate) fn ran_on(&mut self, mut effective: Effective, servers: &[String]) {
        for placed in &mut effective.placement {
            placed.description =
                placed.description.take().map(|text| Redactor::servers(&text, servers));
            if let Some(own) = &self.memory {
                // A mapped buffer spans the other devices' tensors too; the forecast counts each once.
                let forecast = own.devices.iter().find(|memory| memory.device == placed.device);
                placed.weights_bytes = forecast.and_then(|memory| memory.weights_bytes);
            }
        }
        self.shared_allocation |=
            self.memory.as_ref().is_some_and(|own| effective.n_ctx > Some(own.n_ctx));
        self.effective = Some(effective);
    }

    /// Why it failed, if it did.
    pub fn error(&self) -> Option<&str> {
        match &self.status {
            Status::Failed(reason) => Some(reason),
            _ => None,
        }
    }

    pub(crate) fn uses_gpu(&self) -> bool {
        self.effective.as_ref().is_some_and(|effective| !effective.is_cpu_only())
    }

    /// The passes that count: a failed row's times are not to be trusted.
    fn trusted_passes(&self) -> &[Pass] {
        if self.error().is_some() { &[] } else { &self.passes }
    }

    /// Whether there is anything to show.
    pub(crate) fn has_result(&self) -> bool {
        self.status != Status::Pending || self.rounds() > 0
    }

    /// The passes that hold a sample. A record that was saved in mid-run may end in an empty one.
    pub(crate) fn rounds(&self) -> usize {
        self.passes.iter().filter(|pass| !pass.is_empty()).count()
    }

    /// Whether the run stopped before this row had all its passes.
    pub fn is_interrupted(&self) -> bool {
        self.status == Status::Pending
    }

    /// Of these samples together, over all sequences.
    pub fn rate_of<'a>(&self, samples: impl IntoIterator<Item = &'a Sample>) -> Option<Rate> {
        let spans = samples.into_iter().map(|sample| (sample.tokens, sample.time_ns));
        let (tokens, time) = spans.reduce(|sum, span| (sum.0 + span.0, sum.1 + span.1))?;
        Some(Rate::of(tokens, self.settings.n_parallel, time))
    }

    /// Of a round's slices, each of which is one sample, or a prompt and its generation.
    pub(crate) fn slice_rates<'a>(&'a self, round: &'a Pass) -> impl Iterator<Item = f64> + 'a {
        let samples = 1 + usize::from(self.test.n_prompt.min(self.test.n_gen) > Tokens::ZERO);
        round.chunks(samples).filter_map(|slice| Some(self.rate_of(slice)?.0))
    }

    /// The rate of one phase, or of whole passes.
    pub fn estimate(&self, phase: Option<Phase>) -> Option<Estimate> {
        let wanted = |sample: &&Sample| phase.is_none_or(|phase| sample.phase == phase);
        let passes = self.trusted_passes();
        let pass_rates: Vec<f64> = passes
            .iter()
            .filter_map(|pass| Some(self.rate_of(pass.iter().filter(wanted))?.0))
            .collect();
        let samples = || passes.iter().flatten().filter(wanted);
        let only_decode = samples().all(|sample| sample.phase == Phase::Decode);
        let margin = if only_decode && pass_rates.len() < PASSES_FOR_INTERVAL {
            let slices = samples().filter_map(|slice| Some(self.rate_of([slice])?.0));
            Margin::of(&slices.collect::<Vec<_>>())
        } else {
            Margin::of(&pass_rates)
        };
        Some(Estimate { mean: Rate(stats::mean(&pass_rates)?), margin, pass_rates })
    }

    /// The tokens that a pass timed: fewer than the test's where a deep generation was shortened.
    pub fn timed_tokens(&self) -> Option<Tokens> {
        let pass = self.trusted_passes().first()?;
        Some(pass.iter().map(|sample| sample.tokens).sum())
    }

    /// The time spent in passes.
    #[cfg(test)]
    pub(crate) fn measured_time(&self) -> Nanos {
        self.passes.iter().flatten().map(|sample| sample.time_ns).sum()
    }
}
