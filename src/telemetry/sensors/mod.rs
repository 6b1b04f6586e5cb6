//! The sensors, one in each file. A sensor fills in its part of a reading, or notes why it cannot.

mod amd;
#[cfg(all(target_os = "macos", target_arch = "aarch64"))]
mod apple;
mod cgroup;
mod counter;
mod cpu_state;
mod cpu_time;
mod memory;
mod missing;
mod nvidia;
mod power;
mod process;
mod rapl;
mod sensor;
#[cfg(test)]
mod testing;

use std::path::Path;

pub use missing::MissingReadings;
pub use rapl::CPU_ENERGY;
pub use sensor::{GpuFacts, Sensor};

/// Returns every sensor, in the order in which they are read. `nvml` is the path of NVIDIA's
/// management library, if the driver's own is not to be used.
pub fn all(nvml: Option<&Path>) -> Vec<Box<dyn Sensor>> {
    vec![
        // Our CPU time is subtracted from the machine's, so these two are read back to back.
        Box::new(process::Process::default()),
        Box::new(cpu_time::CpuTime::new()),
        Box::new(cgroup::Cgroup::new(Path::new("/"))),
        Box::new(memory::Memory::default()),
        Box::new(rapl::Rapl::new(Path::new("/sys/class/powercap"))),
        Box::new(amd::Amd::new(Path::new("/sys"))),
        #[cfg(all(target_os = "macos", target_arch = "aarch64"))]
        Box::new(apple::Apple::new()),
        // This one comes last among the GPUs' sensors, and gives the reason if none has read a GPU.
        Box::new(nvidia::Nvidia::new(nvml)),
        Box::new(cpu_state::CpuState::new()),
    ]
}
