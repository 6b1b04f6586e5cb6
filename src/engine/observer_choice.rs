//! Chooses between an engine's own observer and the one that reads a CUDA device's clock.

use super::observer::Observer;
#[cfg(feature = "cupti")]
use super::timestamps::DeviceObserver;
use super::traits::{Engine, Observed};

/// Pairs `engine` with its own observer, unless a single CUDA device does all the work and this
/// build has CUPTI, NVIDIA's profiling library. CUPTI's timestamps are then used, since they time
/// each kernel without waiting for it.
pub fn with_best_observer(
    engine: impl Engine + 'static,
    own_observer: impl Observer + 'static,
) -> Observed {
    #[cfg(feature = "cupti")]
    if runs_on_one_cuda_device(&engine) {
        return (Box::new(engine), Box::new(DeviceObserver::new(Box::new(own_observer))));
    }
    (Box::new(engine), Box::new(own_observer))
}

#[cfg(feature = "cupti")]
fn runs_on_one_cuda_device(engine: &dyn Engine) -> bool {
    let devices: Vec<_> = engine.effective().working().collect();
    devices.len() == 1 && devices[0].device.starts_with("CUDA")
}
