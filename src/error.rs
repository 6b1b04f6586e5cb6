//! The library's errors.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// With this library's error unless another is named.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something could not be done. Each message names its cause, and can be shown as it is.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    /// A file does not hold what it was given as.
    #[error("{}: {problem}", path.display())]
    BadFile { path: PathBuf, problem: String },
    /// The hub answered, and the answer was no.
    #[error("{what}: {problem}")]
    Hub { what: String, problem: String },
    #[error("{what}: cannot reach the hub: {cause}")]
    HubUnreachable { what: String, cause: String },
    /// The request makes no sense, or is past a limit.
    #[error("{0}")]
    Usage(String),
    /// The engine has no way to do what was asked.
    #[error("{0}")]
    Unsupported(String),
    /// The engine tried and failed. The text is its own reason.
    #[error("{0}")]
    Engine(String),
    /// The engine reported success, but its work did not pass a check.
    #[error("check failed: {0}")]
    Check(String),
    /// A worker made no progress for longer than its work can explain, and was ended.
    #[error("{0}")]
    Stalled(String),
    #[error("interrupted")]
    Interrupted,
}

impl Error {
    pub(crate) fn bad_file(path: &Path, problem: impl Display) -> Self {
        Self::BadFile { path: path.to_owned(), problem: problem.to_string() }
    }
}

/// Fails with the first of these problems that is found.
pub(crate) fn refuse_first<const N: usize>(problems: [(bool, &str); N]) -> Result<()> {
    let found = problems.into_iter().find(|(is_found, _)| *is_found);
    found.map_or(Ok(()), |(_, problem)| Err(Error::Usage(problem.into())))
}

/// Names the file and the action behind an I/O error.
pub(crate) trait IoContext<T> {
    fn cannot(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn cannot(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::Io { action, path: path.to_owned(), cause })
    }
}
