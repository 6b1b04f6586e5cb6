//! The GPU back ends that Cargo features add, and the errors for a back end that is missing.

use crate::error::{Error, Result};
use crate::native::backend;
use crate::record::LoadSettings;

struct GpuBackend {
    /// The names of the back end's devices start with this, as in `CUDA0`.
    device_prefix: &'static str,
    /// The Cargo feature that compiles the back end in.
    feature: &'static str,
    is_built: bool,
}

/// Both engines have Metal on Apple silicon, even without the Cargo feature.
pub const HAS_METAL: bool =
    cfg!(any(feature = "metal", all(target_os = "macos", target_arch = "aarch64")));

const GPU_BACKENDS: [GpuBackend; 4] = [
    GpuBackend { device_prefix: "CUDA", feature: "cuda", is_built: cfg!(feature = "cuda") },
    GpuBackend { device_prefix: "MTL", feature: "metal", is_built: HAS_METAL },
    GpuBackend { device_prefix: "Vulkan", feature: "vulkan", is_built: cfg!(feature = "vulkan") },
    GpuBackend { device_prefix: "ROCm", feature: "rocm", is_built: cfg!(feature = "rocm") },
];

impl GpuBackend {
    /// The feature's name counts too, since a user may write `metal` for `MTL0`.
    fn has_device(&self, device: &str) -> bool {
        let device = device.to_lowercase();
        device.starts_with(&self.device_prefix.to_lowercase()) || device.starts_with(self.feature)
    }

    fn require_working_gpu(&self) -> Result<()> {
        if backend::has_gpu() {
            return Ok(());
        }
        Err(Error::Unsupported(format!(
            "this build has {}, but found no working driver and GPU; `-dev none` runs on the CPU",
            self.feature
        )))
    }
}

/// Fails if `device` names a GPU, and either this build lacks the back end for that GPU or this
/// machine lacks the driver.
pub fn require_feature(device: &str) -> Result<()> {
    let Some(backend) = GPU_BACKENDS.iter().find(|backend| backend.has_device(device)) else {
        return Ok(());
    };
    if !backend.is_built {
        return Err(Error::Unsupported(format!(
            "{device} needs a build with `--features {}`",
            backend.feature
        )));
    }
    backend.require_working_gpu()
}

/// Fails if this is a GPU build and the settings imply a GPU, but none works. The engine would
/// otherwise fall back to the CPU, and the user would take the CPU's rates for the GPU's.
pub fn refuse_silent_fallback(load: &LoadSettings) -> Result<()> {
    let wants_gpu = load.devices.is_none() && load.n_gpu_layers != 0 && load.rpc.is_empty();
    match GPU_BACKENDS.iter().find(|backend| backend.is_built) {
        Some(backend) if wants_gpu => backend.require_working_gpu(),
        _ => Ok(()),
    }
}
