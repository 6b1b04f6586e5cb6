//! The library's errors.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// A `Result` whose error type is [`Error`] unless another is named.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something could not be done. Each message names its cause, and can be shown as it is.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The system refused an action on a file or a folder.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    /// A file could be read, but its content is invalid or of the wrong kind.
    #[error("{}: {problem}", path.display())]
    BadFile { path: PathBuf, problem: String },
    /// The Hugging Face hub was reached, but it did not give what was asked for.
    #[error("{what}: {problem}")]
    Hub { what: String, problem: String },
    /// The Hugging Face hub could not be reached.
    #[error("{what}: cannot reach the hub: {cause}")]
    HubUnreachable { what: String, cause: String },
    /// The flags or arguments are invalid, contradict each other, or exceed a limit.
    #[error("{0}")]
    Usage(String),
    /// The engine has no way to do what was asked.
    #[error("{0}")]
    Unsupported(String),
    /// The engine tried and failed. The text is the reason that the engine gave.
    #[error("{0}")]
    Engine(String),
    /// The engine reported success, but its work did not pass a check.
    #[error("check failed: {0}")]
    Check(String),
    /// A worker process made no progress for longer than its work could explain, and was killed.
    #[error("{0}")]
    Stalled(String),
    /// The command was told to stop, for example by Ctrl-C.
    #[error("interrupted")]
    Interrupted,
}

impl Error {
    pub(crate) fn bad_file(path: &Path, problem: impl Display) -> Self {
        Self::BadFile { path: path.to_owned(), problem: problem.to_string() }
    }
}

/// Adds the action and the path to an I/O error.
pub(crate) trait IoContext<T> {
    /// `.cannot("read", path)` gives the message `cannot read PATH: CAUSE`.
    fn cannot(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn cannot(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::Io { action, path: path.to_owned(), cause })
    }
}
