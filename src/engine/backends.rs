//! The back ends that Cargo features add, and what to say when one is missing.

use crate::error::{Error, Result};
use crate::native::backend;
use crate::record::LoadSettings;

/// The start of its devices' names, its feature, and whether this build has it.
const BACKENDS: [(&str, &str, bool); 4] = [
    ("CUDA", "cuda", cfg!(feature = "cuda")),
    ("MTL", "metal", cfg!(feature = "metal")),
    ("Vulkan", "vulkan", cfg!(feature = "vulkan")),
    ("ROCm", "rocm", cfg!(feature = "rocm")),
];

/// Refuses a device whose back end this build lacks, or whose driver this machine does.
pub fn require_feature(device: &str) -> Result<()> {
    let starts = |prefix: &str| device.to_lowercase().starts_with(&prefix.to_lowercase());
    match BACKENDS.iter().find(|(prefix, feature, _)| starts(prefix) || starts(feature)) {
        Some((_, feature, false)) => {
            Err(Error::Unsupported(format!("{device} needs a build with `--features {feature}`")))
        }
        Some((_, feature, true)) => require_gpu(feature),
        None => Ok(()),
    }
}

fn require_gpu(feature: &str) -> Result<()> {
    if backend::has_gpu() {
        return Ok(());
    }
    Err(Error::Unsupported(format!(
        "this build has {feature}, but found no working driver and GPU; `-dev none` runs on the CPU"
    )))
}

/// A build for a GPU does not turn to the CPU unasked.
pub fn refuse_silent_fallback(load: &LoadSettings) -> Result<()> {
    let wants_gpu = load.devices.is_none() && load.n_gpu_layers != 0 && load.rpc.is_empty();
    match BACKENDS.iter().find(|(.., is_built)| *is_built) {
        Some((_, feature, _)) if wants_gpu => require_gpu(feature),
        _ => Ok(()),
    }
}
