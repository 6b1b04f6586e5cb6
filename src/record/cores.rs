//! The cores that this process may use, and how many threads suit them.

use std::collections::HashSet;
use std::num::NonZero;
use std::sync::OnceLock;

/// A core with less than this share of the best one's capacity holds every other thread up.
const LITTLE: f64 = 0.6;

/// Physical cores under the affinity mask.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Cores {
    pub all: usize,
    /// Without efficiency cores, unless there are no others.
    pub fast: usize,
}

pub(super) fn usable_cpus() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

/// One thread for each performance core that this process may use, within its CPU quota.
pub fn default_threads() -> u32 {
    static THREADS: OnceLock<u32> = OnceLock::new();
    *THREADS.get_or_init(|| Cores::allowed().fast.min(usable_cpus()) as u32)
}

fn read_file(path: &str) -> Option<String> {
    std::fs::read_to_string(path).ok()
}

#[cfg(target_os = "linux")]
pub(crate) fn allowed_cpus() -> Option<Vec<usize>> {
    affinity_mask(read_file)
}

/// Linux's `0-3,8`.
fn cpu_list(text: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for range in text.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}

fn affinity_mask(read: impl Fn(&str) -> Option<String>) -> Option<Vec<usize>> {
    let status = read("/proc/self/status")?;
    cpu_list(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?)
}

fn apples_performance_cores() -> Option<usize> {
    let mut sysctl = std::process::Command::new("/usr/sbin/sysctl");
    let output = sysctl.args(["-n", "hw.perflevel0.physicalcpu"]).output().ok()?;
    str::from_utf8(&output.stdout).ok()?.trim().parse().ok()
}

impl Cores {
    pub fn allowed() -> Self {
        Self::on_linux(read_file).unwrap_or_else(|| {
            let all = num_cpus::get_physical();
            let fast = cfg!(target_os = "macos").then(apples_performance_cores).flatten();
            Self { all, fast: fast.unwrap_or(all) }
        })
    }

    /// Two hyperthreads of one core count once.
    fn on_linux(read: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let about =
            |cpu: usize, what: &str| read(&format!("/sys/devices/system/cpu/cpu{cpu}/{what}"));
        let count = |cpus: &[usize]| {
            // The mask may name CPUs that are offline, and so have no topology.
            let cores = cpus.iter().filter_map(|&cpu| about(cpu, "topology/thread_siblings_list"));
            Some(HashSet::<_>::from_iter(cores).len()).filter(|&count| count > 0)
        };
        // Intel's efficiency cores are listed, and ARM's have a lower capacity.
        let atoms =
            read("/sys/devices/cpu_atom/cpus").and_then(|it| cpu_list(&it)).unwrap_or_default();
        let capacity = |cpu: usize| about(cpu, "cpu_capacity")?.trim().parse::<f64>().ok();
        let mut cpus = affinity_mask(&read)?;
        let (all, best) =
            (count(&cpus)?, cpus.iter().filter_map(|&cpu| capacity(cpu)).fold(0.0, f64::max));
        cpus.retain(|&cpu| {
            !atoms.contains(&cpu) && capacity(cpu).is_none_or(|it| it >= LITTLE * best)
        });
        Some(Self { all, fast: count(&cpus).unwrap_or(all) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Four cores, of which CPUs n and n + 4 share one. Gives all under the mask, and the fast ones.
    fn cores(mask: &str, atoms: Option<&str>, capacities: &[u32]) -> (usize, usize) {
        let read = |path: &str| match path.strip_prefix("/sys/devices/system/cpu/cpu") {
            None if path.contains("atom") => atoms.map(str::to_owned),
            None => Some(format!("Name:\tx\nCpus_allowed_list:\t{mask}\n")),
            Some(rest) => {
                let (cpu, file) = rest.split_once('/')?;
                let core = cpu.parse().ok().filter(|&cpu: &usize| cpu < 8)? % 4;
                match file {
                    "cpu_capacity" => capacities.get(core).map(u32::to_string),
                    _ => Some(format!("{core},{}\n", core + 4)),
                }
            }
        };
        Cores::on_linux(read).map(|cores| (cores.all, cores.fast)).unwrap()
    }

    #[test]
    fn hyperthreads_under_the_mask_count_once() {
        let counts = ["0-7", "0-63", "0,4", "0-1,6"].map(|mask| cores(mask, None, &[]));
        assert_eq!(counts, [(4, 4), (4, 4), (1, 1), (3, 3)]);
    }

    #[test]
    fn efficiency_cores_get_threads_only_where_there_are_no_others() {
        assert_eq!(cores("0-7", Some("1-3,5-7\n"), &[]), (4, 1));
        assert_eq!(cores("2-3", Some("1-3,5-7\n"), &[]), (2, 2));
        assert_eq!(cores("0-7", None, &[1024, 870, 720, 400]), (4, 3));
        assert_eq!(cores("2-3", None, &[1024, 1024, 400, 400]), (2, 2));
    }
}
