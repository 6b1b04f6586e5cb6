//! What a study and its workers say to each other, as a line of JSON each.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::measure::probe::Step;
use crate::measure::quality::Chunk;
use crate::measure::respond::Assignment;
use crate::measure::slice::Slice;
use crate::model::Model;
use crate::record::{self, EngineKind, Fill, Input, Phase, Settings, Speculation, Test};
use crate::units::{Nanos, Tokens};

/// Raised whenever a message changes, since `compare` can talk to another build.
pub const VERSION: u32 = 2;

/// Starts each reply, since an engine may print to stdout too.
pub const MARKER: &str = "\u{1e}llm-dyno ";

/// The first line to a worker.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub protocol: u32,
    pub model: Model,
    pub engine: EngineKind,
    pub verbose: bool,
}

/// Rigs go by a number that the caller picks.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Gives `()` if the engine can run the model at all.
    Check,
    /// Gives `LoadSettings`.
    Place { settings: Settings, capacity: Tokens },
    /// Gives `Option<Memory>`.
    Forecast { settings: Settings, test: Test },
    /// Gives `Vec<Device>`.
    Devices,
    /// Gives `Effective`.
    Open { rig: usize, settings: Settings, input: Input, capacity: Tokens },
    /// Gives `Fill`.
    Reach { rig: usize, depth: Tokens, fill: Option<Fill> },
    /// Gives `Nanos`.
    Sample { rig: usize, phase: Phase, tokens: Tokens },
    /// Gives `Option<Memory>`, and may rewind.
    Memory { rig: usize },
    /// Feeds a prompt, and gives the `Option<Bytes>` that Rust code held only while it ran.
    Transient { rig: usize, tokens: Tokens },
    /// Gives the `Option<Bytes>` that the process has had resident at most.
    Resident,
    /// Gives `()`.
    Close { rig: usize },
    /// Gives `Timed`.
    Slice { rig: usize, slice: Slice },
    /// Gives `Quality`.
    Score { rig: usize, chunk: Chunk },
    /// Gives the `Sha256` of the vocabulary.
    Fingerprint,
    /// Gives `Vec<u32>`.
    Tokenize { text: String, is_start: bool },
    /// Gives `EngineBuild`.
    Build { engine: EngineKind },
    /// Opens a probe under a rig's number, and gives `Effective`.
    OpenProbe { rig: usize, settings: Settings, input: Input, step: Step },
    /// Gives `(Listing, Fill)`.
    List { rig: usize },
    /// Gives `Burst`.
    Burst { rig: usize },
    /// Gives `Prompt`.
    Preflight { request: record::Request, modes: Vec<Speculation>, draft_model: Option<Box<Model>> },
    /// Opens a responder under a rig's number, and gives `Effective`.
    Assign { rig: usize, assignment: Box<Assignment> },
    /// Gives `()`.
    Reset { rig: usize },
    /// Gives `Turn`.
    Begin { rig: usize, seed: u32 },
    /// Gives `Turn`.
    Advance { rig: usize, time: Nanos },
    /// Gives `(Transcript, Vec<u32>)`.
    Finish { rig: usize },
    /// Gives `f32`.
    LogitGap { rig: usize, common: Vec<u32>, rivals: [u32; 2] },
}

pub type Reply = Result<serde_json::Value, Failure>;

/// An error, as far as the other side tells errors apart.
#[derive(Serialize, Deserialize)]
pub enum Failure {
    BadFile { path: PathBuf, problem: String },
    Unsupported(String),
    Other(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::BadFile { path, problem } => Self::BadFile { path, problem },
            Error::Unsupported(reason) => Self::Unsupported(reason),
            other => Self::Other(other.to_string()),
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::BadFile { path, problem } => Self::BadFile { path, problem },
            Failure::Unsupported(reason) => Self::Unsupported(reason),
            Failure::Other(reason) => Self::Engine(reason),
        }
    }
}
