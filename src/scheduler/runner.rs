//! What a caller tells the scheduler about its surroundings.

use std::path::PathBuf;

use crate::worker::{Interrupt, Placement};

/// Where a study's engines run, and how it is stopped.
#[derive(Clone, Default)]
pub struct Runner {
    pub placement: Placement,
    pub interrupt: Interrupt,
    /// A library to load in place of the driver's NVML.
    pub nvml_library: Option<PathBuf>,
}
