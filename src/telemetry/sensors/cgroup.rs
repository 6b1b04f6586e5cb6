//! Reads how long a container was stopped for exceeding its CPU quota.
//!
//! Linux enforces the quota through control groups (cgroups), which are folders under
//! `/sys/fs/cgroup`. Both versions of that interface are in use.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

use super::counter::Counter;
use super::missing::MissingReadings;
use super::sensor::Sensor;
use crate::record::Reading;
use crate::telemetry::subject::Subject;
use crate::units::Nanos;

pub struct Cgroup {
    /// The `cpu.stat` files of our cgroup and of those above it. The quota of any can stop us.
    stat_files: Vec<PathBuf>,
    throttled: Counter,
}

impl Cgroup {
    /// `root` is the root of the file system, which tests replace.
    pub fn new(root: &Path) -> Self {
        let memberships = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
        let mut stat_files = Vec::new();
        // Each line reads ID:CONTROLLERS:PATH. In version 2, the list of controllers is empty.
        for line in memberships.lines() {
            let Some((_id, rest)) = line.split_once(':') else { continue };
            let Some((controllers, path)) = rest.split_once(':') else { continue };
            let controls_cpu =
                controllers.is_empty() || controllers.split(',').any(|name| name == "cpu");
            if !controls_cpu {
                continue;
            }
            let mount = root.join("sys/fs/cgroup").join(controllers);
            for cgroup in Path::new(path.trim_start_matches('/')).ancestors() {
                let file = mount.join(cgroup).join("cpu.stat");
                if read_throttled_nanos(&file).is_some() {
                    stat_files.push(file);
                }
            }
        }
        Self { stat_files, throttled: Counter::default() }
    }

    fn total_throttled_nanos(&self) -> Option<u64> {
        if self.stat_files.is_empty() {
            return None;
        }
        self.stat_files.iter().map(|file| read_throttled_nanos(file)).sum()
    }
}

fn read_throttled_nanos(stat_file: &Path) -> Option<u64> {
    for line in read_to_string(stat_file).ok()?.lines() {
        // Version 2 counts microseconds, and version 1 counts nanoseconds.
        if let Some(micros) = line.strip_prefix("throttled_usec ") {
            return micros.parse::<u64>().ok()?.checked_mul(1000);
        }
        if let Some(nanos) = line.strip_prefix("throttled_time ") {
            return nanos.parse().ok();
        }
    }
    None
}

impl Sensor for Cgroup {
    fn read(&mut self, _: &Subject, reading: &mut Reading, missing: &mut MissingReadings) {
        let total = self.total_throttled_nanos();
        if total.is_none() {
            missing.note("cgroup throttling", "this process has no cgroup with a CPU controller");
        }
        reading.host.throttled_ns = self.throttled.advance(total).map(Nanos);
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::{read_host, write_file};
    use super::*;

    #[test]
    fn both_versions_give_nanoseconds_from_a_cgroup_above_ours() {
        let version_2 = ("0::/pod/job", "pod/cpu.stat", "throttled_usec 10", "throttled_usec 15");
        let version_1 = (
            "3:cpu,cpuacct:/docker/job",
            "cpu,cpuacct/cpu.stat",
            "throttled_time 1000",
            "throttled_time 6000",
        );
        for (membership, stat_file, before, after) in [version_2, version_1] {
            let root = tempfile::tempdir().unwrap();
            let stat_file = root.path().join("sys/fs/cgroup").join(stat_file);
            write_file(&root.path().join("proc/self/cgroup"), membership);
            write_file(&stat_file, before);
            let mut sensor = Cgroup::new(root.path());
            assert_eq!(read_host(&mut sensor).throttled_ns, None);
            write_file(&stat_file, after);
            assert_eq!(read_host(&mut sensor).throttled_ns, Some(Nanos(5000)));
        }
    }
}
