//! The machine that a record was taken on.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sysinfo::{
    CpuRefreshKind, MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System,
};

use super::cores::{Cores, usable_cpus};
use crate::units::Bytes;

/// What about a machine bears on rates. It holds no name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Machine {
    pub cpu: String,
    pub architecture: String,
    pub physical_cores: usize,
    /// Logical CPUs within the affinity mask and the cgroup quota.
    pub usable_cpus: usize,
    /// Physical cores under the affinity mask.
    pub allowed_cores: usize,
    /// Those of them that are much slower than the rest, and get no thread by default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub efficiency_cores: Option<usize>,
    /// The vector instructions that the CPU offers, by llama.cpp's names.
    pub instructions: Vec<String>,
    pub memory_bytes: Bytes,
    pub os: Option<String>,
    /// The variables that are set and change an engine's speed.
    pub environment: BTreeMap<String, String>,
}

impl Machine {
    pub(crate) fn detect() -> Self {
        let system =
            System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
        let cores = Cores::allowed();
        let brand = system.cpus().first().map(|cpu| cpu.brand().trim());
        let environment = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
            .filter(|(name, _)| changes_speed(name));
        Self {
            cpu: brand.unwrap_or("unknown").to_owned(),
            architecture: std::env::consts::ARCH.to_owned(),
            physical_cores: num_cpus::get_physical(),
            usable_cpus: usable_cpus(),
            allowed_cores: cores.all,
            efficiency_cores: Some(cores.all - cores.fast).filter(|&count| count > 0),
            instructions: instructions(),
            memory_bytes: HostMemory::read().total,
            os: System::long_os_version(),
            environment: environment.collect(),
        }
    }
}

fn instructions() -> Vec<String> {
    #[cfg(target_arch = "x86_64")]
    let all = [
        ("AVX2", is_x86_feature_detected!("avx2")),
        ("AVX_VNNI", is_x86_feature_detected!("avxvnni")),
        ("AVX512", is_x86_feature_detected!("avx512f")),
        ("AVX512_VNNI", is_x86_feature_detected!("avx512vnni")),
    ];
    #[cfg(target_arch = "aarch64")]
    let all = [
        ("DOTPROD", std::arch::is_aarch64_feature_detected!("dotprod")),
        ("MATMUL_INT8", std::arch::is_aarch64_feature_detected!("i8mm")),
    ];
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let all: [(&str, bool); 0] = [];
    all.into_iter().filter(|(_, is_offered)| *is_offered).map(|(name, _)| name.to_owned()).collect()
}

fn changes_speed(variable: &str) -> bool {
    const PREFIXES: [&str; 9] = [
        "GGML_",
        "OMP_",
        "GOMP_",
        "CANDLE_",
        "RAYON_",
        "MISTRALRS_FORCE_",
        "LLAMA_GRAPH_",
        "LLAMA_ATTN_",
        "CUDA_VISIBLE_",
    ];
    PREFIXES.iter().any(|prefix| variable.starts_with(prefix))
}

/// Main memory, within the cgroup's limit.
#[derive(Clone, Copy, Debug)]
pub struct HostMemory {
    pub total: Bytes,
    pub available: Bytes,
}

impl HostMemory {
    pub fn read() -> Self {
        let ram = MemoryRefreshKind::nothing().with_ram();
        Self::of(&mut System::new_with_specifics(RefreshKind::nothing().with_memory(ram)))
    }

    pub(crate) fn of(system: &mut System) -> Self {
        let (mut total, mut available) = (system.total_memory(), system.available_memory());
        let own = sysinfo::Pid::from_u32(std::process::id());
        let nothing = ProcessRefreshKind::nothing().without_tasks();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, nothing);
        // A container's group is the root. That of systemd or Slurm lies below it.
        let groups =
            [system.cgroup_limits(), system.process(own).and_then(sysinfo::Process::cgroup_limits)];
        for group in groups.into_iter().flatten() {
            total = total.min(group.total_memory);
            available = available.min(group.total_memory.saturating_sub(group.rss));
        }
        Self { total: Bytes(total), available: Bytes(available) }
    }
}
