//! Rigs before they are opened, and which of them can share a worker.

use crate::engine::EngineSpec;
use crate::error::Result;
use crate::measure::probe::Step;
use crate::measure::respond::Assignment;
use crate::record::{Effective, Input, LoadSettings, Row, Scheduling, Settings, Status};
use crate::units::Tokens;
use crate::worker::RigId;
use crate::worker::WorkerState;
use crate::worker::calls::{self, Call, Request};

/// All that it takes to open a rig, at first or again after a crash.
#[derive(Clone)]
pub(crate) struct RigPlan {
    /// An index into the record's models.
    pub model: usize,
    pub engine: EngineSpec,
    /// With the names of the RPC servers, which the record leaves out. After planning, they also
    /// hold the placement that the engine chose.
    pub settings: Settings,
    pub kind: RigKind,
    /// The rows that are measured on it.
    pub rows: Vec<usize>,
}

#[derive(Clone)]
pub(crate) enum RigKind {
    /// Times its rows' tests, in a cache as large as the largest unfinished one needs.
    Bench,
    /// Like `Bench`, but with a cache of this many tokens, whatever its rows need.
    Sized(Tokens),
    /// Times the kernels of this step.
    Profile(Step),
    /// Answers this request.
    Request(Box<Assignment>),
}

impl RigPlan {
    /// A rig on an engine of this program, as yet without rows.
    pub fn new(model: usize, settings: &Settings, kind: RigKind) -> Self {
        let engine = EngineSpec::of(settings);
        Self { model, engine, settings: settings.clone(), kind, rows: Vec::new() }
    }

    pub fn pending_rows(&self, rows: &[Row]) -> Vec<usize> {
        self.rows.iter().copied().filter(|&row| rows[row].status == Status::Pending).collect()
    }

    /// The tokens for each sequence that it needs room for, if it is opened now.
    pub fn capacity(&self, rows: &[Row]) -> Tokens {
        match &self.kind {
            RigKind::Bench => {
                let pending = self.pending_rows(rows).into_iter();
                pending.map(|row| rows[row].test.context()).max().unwrap_or_default()
            }
            RigKind::Sized(capacity) => *capacity,
            RigKind::Profile(step) => step.extent().context(),
            RigKind::Request(assignment) => assignment.capacity,
        }
    }

    pub(super) fn open_call(&self, rig: RigId, input: Input, capacity: Tokens) -> OpenRig {
        let settings = self.settings.clone();
        match self.kind.clone() {
            RigKind::Bench | RigKind::Sized(_) => {
                OpenRig::Bench(calls::Open { rig, settings, input, capacity })
            }
            RigKind::Profile(step) => {
                OpenRig::Profile(calls::OpenProbe { rig, settings, input, step })
            }
            RigKind::Request(assignment) => OpenRig::Request(calls::Assign { rig, assignment }),
        }
    }

    pub(super) fn worker_key(&self, sharing: Sharing) -> WorkerKey {
        let threads_may_differ =
            sharing == Sharing::Weights && self.engine.features().threads_per_context;
        WorkerKey {
            model: self.model,
            engine: self.engine.clone(),
            purpose: Purpose::Measuring {
                load: self.settings.load.clone(),
                scheduling: self.settings.scheduling.clone(),
                threads: if threads_may_differ { None } else { Some(self.settings.n_threads) },
            },
        }
    }
}

/// The call that opens a rig of any kind.
pub(super) enum OpenRig {
    Bench(calls::Open),
    Profile(calls::OpenProbe),
    Request(calls::Assign),
}

impl From<OpenRig> for Request {
    fn from(open: OpenRig) -> Self {
        match open {
            OpenRig::Bench(call) => call.into(),
            OpenRig::Profile(call) => call.into(),
            OpenRig::Request(call) => call.into(),
        }
    }
}

impl Call for OpenRig {
    type Reply = Effective;

    fn run(self, worker: &mut WorkerState) -> Result<Effective> {
        match self {
            Self::Bench(call) => call.run(worker),
            Self::Profile(call) => call.run(worker),
            Self::Request(call) => call.run(worker),
        }
    }
}

/// Which rigs of a group live in one worker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Sharing {
    /// Rigs that load the same weights in the same way share a worker. On llama.cpp they also share
    /// one copy of those weights, while on candle each rig loads its own.
    #[default]
    Weights,
    /// Rigs share a worker only if they also have equal thread counts. Otherwise the idle threads
    /// of one rig would spin while another is timed, which would distort a close comparison.
    WeightsAndThreads,
}

/// Rigs that are in memory together, so that they can take turns.
#[derive(Clone, Default)]
pub(crate) struct Group {
    pub rigs: Vec<RigId>,
    pub sharing: Sharing,
}

impl Group {
    pub fn of(rigs: Vec<RigId>) -> Self {
        Self { rigs, sharing: Sharing::default() }
    }
}

/// Identifies a worker. Rigs with equal keys share one.
#[derive(Clone, PartialEq)]
pub(super) struct WorkerKey {
    pub model: usize,
    pub engine: EngineSpec,
    pub purpose: Purpose,
}

#[derive(Clone, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "there are only a few workers at a time")]
pub(super) enum Purpose {
    /// The worker answers questions about the model, and loads no weights.
    Planning,
    /// The worker loads the weights and holds rigs. These settings apply to its whole process, so
    /// its rigs must agree on them. `threads` is `None` if each rig may have its own count.
    Measuring { load: LoadSettings, scheduling: Scheduling, threads: Option<u32> },
}
