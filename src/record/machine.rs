//! The machine that a record was taken on.

use std::collections::{BTreeMap, HashSet};
use std::num::NonZero;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use crate::units::Bytes;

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
    /// The vector instructions that the CPU offers, by llama.cpp's names.
    pub instructions: Vec<String>,
    pub memory_bytes: Bytes,
    pub os: Option<String>,
    /// The variables that are set and change an engine's speed.
    pub environment: BTreeMap<String, String>,
}

impl Machine {
    pub fn detect() -> Self {
        let system =
            System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
        let brand = system.cpus().first().map(|cpu| cpu.brand().trim());
        let environment = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
            .filter(|(name, _)| changes_speed(name));
        Self {
            cpu: brand.unwrap_or("unknown").to_owned(),
            architecture: std::env::consts::ARCH.to_owned(),
            physical_cores: num_cpus::get_physical(),
            usable_cpus: usable_cpus(),
            allowed_cores: allowed_cores(),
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
        Self::of(&System::new_with_specifics(RefreshKind::nothing().with_memory(ram)))
    }

    pub(crate) fn of(system: &System) -> Self {
        let (mut total, mut available) = (system.total_memory(), system.available_memory());
        if let Some(group) = system.cgroup_limits() {
            total = total.min(group.total_memory);
            available = available.min(group.total_memory.saturating_sub(group.rss));
        }
        Self { total: Bytes(total), available: Bytes(available) }
    }
}

fn usable_cpus() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

/// One thread per physical core that this process may use, within its CPU quota.
pub fn default_threads() -> u32 {
    static THREADS: OnceLock<u32> = OnceLock::new();
    *THREADS.get_or_init(|| allowed_cores().min(usable_cpus()) as u32)
}

fn read_file(path: &str) -> Option<String> {
    std::fs::read_to_string(path).ok()
}

fn allowed_cores() -> usize {
    linux_cores(read_file).unwrap_or_else(num_cpus::get_physical)
}

#[cfg(target_os = "linux")]
pub(crate) fn allowed_cpus() -> Option<Vec<usize>> {
    affinity_mask(read_file)
}

fn affinity_mask(read: impl Fn(&str) -> Option<String>) -> Option<Vec<usize>> {
    let status = read("/proc/self/status")?;
    let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
    let mut cpus = Vec::new();
    for range in allowed.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}

/// Counts the cores under the affinity mask. Two hyperthreads of one core count once.
fn linux_cores(read: impl Fn(&str) -> Option<String>) -> Option<usize> {
    // The mask may name CPUs that are offline, and so have no topology.
    let siblings =
        |cpu| read(&format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"));
    let cores: HashSet<_> = affinity_mask(&read)?.into_iter().filter_map(siblings).collect();
    (!cores.is_empty()).then_some(cores.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hyperthreads_under_the_mask_count_once() {
        // Four cores; CPUs n and n + 4 share one.
        let cores_under = |mask: &str| {
            linux_cores(|path| match path.strip_prefix("/sys/devices/system/cpu/cpu") {
                None => Some(format!("Name:\tx\nCpus_allowed_list:\t{mask}\n")),
                Some(rest) => {
                    let cpu: usize = rest.split('/').next()?.parse().ok()?;
                    (cpu < 8).then(|| format!("{},{}\n", cpu % 4, cpu % 4 + 4))
                }
            })
        };
        assert_eq!(cores_under("0-7"), Some(4));
        assert_eq!(cores_under("0-63"), Some(4));
        assert_eq!(cores_under("0,4"), Some(1));
        assert_eq!(cores_under("0-1,6"), Some(3));
    }
}
