//! The machine that a record was taken on.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::system::{self, Cores, HostMemory};
use crate::units::Bytes;

/// The properties of a machine that affect rates. Its host name and its user's name are left out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Machine {
    /// The CPU's model name.
    pub cpu: String,
    /// The CPU's architecture, such as `x86_64`.
    pub architecture: String,
    pub physical_cores: usize,
    /// The number of logical CPUs that the affinity mask and the cgroup's quota allow.
    pub usable_cpus: usize,
    /// The number of physical cores that the affinity mask allows.
    pub allowed_cores: usize,
    /// How many of the allowed cores are much slower than the rest. They get no thread by default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub efficiency_cores: Option<usize>,
    /// The vector instructions that the CPU offers, by llama.cpp's names.
    pub instructions: Vec<String>,
    /// The size of main memory, or the cgroup's limit if that is lower.
    pub memory_bytes: Bytes,
    pub os: Option<String>,
    /// The environment variables that were set and can change an engine's speed.
    pub environment: BTreeMap<String, String>,
}

impl Machine {
    /// Describes the machine that this process runs on.
    pub(crate) fn detect() -> Self {
        let cores = Cores::allowed();
        let efficiency_cores = cores.all - cores.fast;
        Self {
            cpu: system::cpu_name().unwrap_or_else(|| "unknown".to_owned()),
            architecture: std::env::consts::ARCH.to_owned(),
            physical_cores: system::physical_cores(),
            usable_cpus: system::usable_cpus(),
            allowed_cores: cores.all,
            efficiency_cores: if efficiency_cores > 0 { Some(efficiency_cores) } else { None },
            instructions: system::vector_instructions(),
            memory_bytes: HostMemory::read().total,
            os: system::os_version(),
            environment: system::speed_variables(),
        }
    }
}
