//! How a command ends.

/// The value of each variant is the program's exit code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Fine = 0,
    /// A measurement or a check failed.
    Failed = 1,
    /// The command could not do its work: a flag or a file was wrong, or output could not be
    /// written.
    BadInput = 2,
    /// The user pressed Ctrl-C.
    Interrupted = 130,
    /// The program received SIGTERM.
    Terminated = 143,
}

impl Outcome {
    pub fn failed_if(has_failed: bool) -> Self {
        if has_failed { Self::Failed } else { Self::Fine }
    }
}
