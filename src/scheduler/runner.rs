//! What a caller tells the scheduler about its surroundings.

use std::path::PathBuf;

use crate::builds::Build;
use crate::worker::{Interrupt, Placement};

/// Where a study's engines run, and how it is stopped.
#[derive(Clone, Default)]
pub struct Runner {
    pub placement: Placement,
    pub interrupt: Interrupt,
    /// The path of NVML, NVIDIA's monitoring library, if the driver's own copy is not to be used.
    pub nvml_library: Option<PathBuf>,
    /// The builds of llama.cpp that the cases' settings name. No other is ever loaded.
    pub builds: Vec<Build>,
}
