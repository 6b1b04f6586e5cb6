//! The framing of what a parent and its worker say to each other: one line of JSON at a time.

use std::io::{self, BufRead, BufReader};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::engine::Libraries;
use crate::error::Error;
use crate::model::Model;
use crate::record::EngineKind;

/// Raise this whenever an existing call changes, since `compare` can talk to another build.
pub const VERSION: u32 = 2;

/// Starts each reply, to tell it from what an engine may print to stdout.
pub const MARKER: &str = "\u{1e}llm-dyno ";

/// The first line to a worker.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub protocol: u32,
    pub model: Model,
    pub engine: EngineKind,
    pub verbose: bool,
    /// The build of llama.cpp to load in place of the bundled one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub llama_cpp: Option<Libraries>,
}

/// Takes the place of [`Hello`], to ask a worker what a build of llama.cpp can do.
#[derive(Serialize, Deserialize)]
pub struct Inspect {
    pub inspect: Libraries,
}

pub type Reply = Result<serde_json::Value, Failure>;

/// An error on its way to the parent, which tells only these kinds apart.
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

/// The lines of a pipe until it closes. An engine's log need not be valid UTF-8.
pub fn lines(source: impl io::Read) -> impl Iterator<Item = String> {
    BufReader::new(source)
        .split(b'\n')
        .map_while(io::Result::ok)
        .map(|line| String::from_utf8_lossy(&line).into_owned())
}
