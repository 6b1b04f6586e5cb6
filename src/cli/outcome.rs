//! How a command ends.

/// Each has its exit code as its value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Fine = 0,
    Failed = 1,
    BadInput = 2,
    Interrupted = 130,
    Terminated = 143,
}

impl Outcome {
    pub fn failed_if(has_failed: bool) -> Self {
        if has_failed { Self::Failed } else { Self::Fine }
    }
}
