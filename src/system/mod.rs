//! Finds out about the machine that this process runs on: its CPU, its memory, and whose it is.

mod cores;
mod cpu;
mod environment;
mod identity;
mod memory;

#[cfg(target_os = "linux")]
pub use cores::allowed_cpus;
pub use cores::{Cores, default_threads, physical_cores, usable_cpus};
pub use cpu::{cpu_name, vector_instructions};
pub use environment::{os_version, speed_variables};
pub use identity::Identity;
pub use memory::HostMemory;
