//! The cores that this process may use, and how many threads suit them.
//!
//! As in Linux, a "CPU" here is a logical one, so a core with two hyperthreads has two CPUs.

use std::collections::HashSet;
use std::num::NonZero;
use std::sync::OnceLock;

/// A core counts as an efficiency core if it has less than this share of the fastest core's
/// capacity. A thread on such a core would make all the other threads wait.
const LEAST_FAST_CAPACITY: f64 = 0.6;

/// The numbers of physical cores that the affinity mask lets this process use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cores {
    pub all: usize,
    /// This count leaves out the efficiency cores, unless there are no others.
    pub fast: usize,
}

/// Counts the machine's physical cores, whether or not this process may use them.
pub fn physical_cores() -> usize {
    num_cpus::get_physical()
}

/// Counts the logical CPUs that the affinity mask and the cgroup's CPU quota allow.
pub fn usable_cpus() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

/// The default thread count is one for each performance core that this process may use, within
/// its CPU quota.
pub fn default_threads() -> u32 {
    static THREADS: OnceLock<u32> = OnceLock::new();
    *THREADS.get_or_init(|| Cores::allowed().fast.min(usable_cpus()) as u32)
}

/// Lists the numbers of the CPUs in this process's affinity mask.
#[cfg(target_os = "linux")]
pub fn allowed_cpus() -> Option<Vec<usize>> {
    affinity_mask(read_file)
}

impl Cores {
    /// Asks the system. Outside Linux no affinity mask is read, and all cores count as allowed.
    pub fn allowed() -> Self {
        if let Some(cores) = Self::on_linux(read_file) {
            return cores;
        }
        let all = physical_cores();
        let fast = if cfg!(target_os = "macos") { performance_cores_on_macos() } else { None };
        Self { all, fast: fast.unwrap_or(all) }
    }

    /// Reads the counts from `/proc` and `/sys`. `read` gives a file's text, and tests replace it.
    fn on_linux(read: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let allowed = affinity_mask(&read)?;
        let all = count_cores(&allowed, &read)?;
        let fast_cpus = without_efficiency_cores(&allowed, &read);
        Some(Self { all, fast: count_cores(&fast_cpus, &read).unwrap_or(all) })
    }
}

fn read_file(path: &str) -> Option<String> {
    std::fs::read_to_string(path).ok()
}

/// Parses a list of CPUs as Linux writes it, such as `0-3,8`.
fn parse_cpu_list(text: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for range in text.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}

fn affinity_mask(read: impl Fn(&str) -> Option<String>) -> Option<Vec<usize>> {
    let status = read("/proc/self/status")?;
    let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
    parse_cpu_list(list)
}

/// Counts the physical cores that these CPUs belong to. The result is `None` in place of zero.
fn count_cores(cpus: &[usize], read: impl Fn(&str) -> Option<String>) -> Option<usize> {
    // The hyperthreads of one core have the same list of siblings, so each list stands for a core.
    let mut sibling_lists = HashSet::new();
    for cpu in cpus {
        let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        // The affinity mask may name CPUs that are offline, and those have no such file.
        if let Some(siblings) = read(&path) {
            sibling_lists.insert(siblings);
        }
    }
    if sibling_lists.is_empty() { None } else { Some(sibling_lists.len()) }
}

/// Linux lists Intel's efficiency cores under `cpu_atom`. ARM's are known by their lower capacity,
/// which is the kernel's rating of a core's speed.
fn without_efficiency_cores(cpus: &[usize], read: impl Fn(&str) -> Option<String>) -> Vec<usize> {
    let intel_efficiency_cpus = match read("/sys/devices/cpu_atom/cpus") {
        Some(list) => parse_cpu_list(&list).unwrap_or_default(),
        None => Vec::new(),
    };
    let capacity_of = |cpu: usize| {
        let text = read(&format!("/sys/devices/system/cpu/cpu{cpu}/cpu_capacity"))?;
        text.trim().parse::<f64>().ok()
    };
    let highest = cpus.iter().filter_map(|&cpu| capacity_of(cpu)).fold(0.0, f64::max);

    let mut fast_cpus = Vec::new();
    for &cpu in cpus {
        let has_capacity =
            capacity_of(cpu).is_none_or(|capacity| capacity >= LEAST_FAST_CAPACITY * highest);
        if has_capacity && !intel_efficiency_cpus.contains(&cpu) {
            fast_cpus.push(cpu);
        }
    }
    fast_cpus
}

/// On Apple silicon, performance level 0 is the fastest kind of core.
fn performance_cores_on_macos() -> Option<usize> {
    let mut sysctl = std::process::Command::new("/usr/sbin/sysctl");
    let output = sysctl.args(["-n", "hw.perflevel0.physicalcpu"]).output().ok()?;
    str::from_utf8(&output.stdout).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Counts the cores of a made-up machine with four of them, where CPUs n and n + 4 share a core.
    /// `capacities` has a value for each core, or none at all.
    fn cores(mask: &str, intel_efficiency_cpus: Option<&str>, capacities: &[u32]) -> Cores {
        let read = |path: &str| {
            if path == "/proc/self/status" {
                return Some(format!("Name:\tx\nCpus_allowed_list:\t{mask}\n"));
            }
            if path == "/sys/devices/cpu_atom/cpus" {
                return intel_efficiency_cpus.map(str::to_owned);
            }
            let (cpu, file) = path.strip_prefix("/sys/devices/system/cpu/cpu")?.split_once('/')?;
            let cpu: usize = cpu.parse().ok()?;
            if cpu >= 8 {
                return None;
            }
            let core = cpu % 4;
            match file {
                "cpu_capacity" => capacities.get(core).map(u32::to_string),
                "topology/thread_siblings_list" => Some(format!("{core},{}\n", core + 4)),
                _ => None,
            }
        };
        Cores::on_linux(read).unwrap()
    }

    #[test]
    fn hyperthreads_under_the_mask_count_once() {
        for (mask, count) in [("0-7", 4), ("0-63", 4), ("0,4", 1), ("0-1,6", 3)] {
            assert_eq!(cores(mask, None, &[]), Cores { all: count, fast: count }, "{mask}");
        }
    }

    #[test]
    fn efficiency_cores_get_threads_only_where_there_are_no_others() {
        assert_eq!(cores("0-7", Some("1-3,5-7\n"), &[]), Cores { all: 4, fast: 1 });
        assert_eq!(cores("2-3", Some("1-3,5-7\n"), &[]), Cores { all: 2, fast: 2 });
        assert_eq!(cores("0-7", None, &[1024, 870, 720, 400]), Cores { all: 4, fast: 3 });
        assert_eq!(cores("2-3", None, &[1024, 1024, 400, 400]), Cores { all: 2, fast: 2 });
    }
}
