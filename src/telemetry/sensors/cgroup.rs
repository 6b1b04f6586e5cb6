//! How long a container was stopped for exceeding its CPU quota.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

use super::{Counter, Gaps, Sensor, Subject};
use crate::record::Reading;
use crate::units::Nanos;

pub struct Cgroup {
    /// The `cpu.stat` of our group and of those above it. Any of them can stop us.
    files: Vec<PathBuf>,
    throttled: Counter,
}

/// Version 2 counts microseconds, and version 1 nanoseconds.
fn throttled_nanos(file: &Path) -> Option<u64> {
    read_to_string(file).ok()?.lines().find_map(|line| match line.split_once(' ')? {
        ("throttled_usec", micros) => micros.parse::<u64>().ok()?.checked_mul(1000),
        ("throttled_time", nanos) => nanos.parse().ok(),
        _ => None,
    })
}

impl Cgroup {
    pub fn new(root: &Path) -> Self {
        let mut files = Vec::new();
        for line in read_to_string(root.join("proc/self/cgroup")).unwrap_or_default().lines() {
            let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
                continue;
            };
            if controllers.is_empty() || controllers.split(',').any(|name| name == "cpu") {
                let mount = root.join("sys/fs/cgroup").join(controllers);
                files.extend(
                    Path::new(group.trim_start_matches('/'))
                        .ancestors()
                        .map(|group| mount.join(group).join("cpu.stat")),
                );
            }
        }
        files.retain(|file| throttled_nanos(file).is_some());
        Self { files, throttled: Counter::default() }
    }
}

impl Sensor for Cgroup {
    fn read(&mut self, _: &Subject, reading: &mut Reading, gaps: &mut Gaps) {
        let total = self
            .files
            .iter()
            .map(|file| throttled_nanos(file))
            .sum::<Option<u64>>()
            .filter(|_| !self.files.is_empty());
        let total = gaps.keep(
            "cgroup throttling",
            total.ok_or("this process has no cgroup with a CPU controller"),
        );
        reading.host.throttled_ns = self.throttled.advance(total).map(Nanos);
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::{read, write};
    use super::*;

    #[test]
    fn both_versions_give_nanoseconds_from_a_group_above_ours() {
        for (membership, file, before, after) in [
            ("0::/pod/job", "pod/cpu.stat", "throttled_usec 10", "throttled_usec 15"),
            (
                "3:cpu,cpuacct:/docker/job",
                "cpu,cpuacct/cpu.stat",
                "throttled_time 1000",
                "throttled_time 6000",
            ),
        ] {
            let root = tempfile::tempdir().unwrap();
            let file = root.path().join("sys/fs/cgroup").join(file);
            write(&root.path().join("proc/self/cgroup"), membership);
            write(&file, before);
            let mut sensor = Cgroup::new(root.path());
            assert_eq!(read(&mut sensor).throttled_ns, None);
            write(&file, after);
            assert_eq!(read(&mut sensor).throttled_ns, Some(Nanos(5000)));
        }
    }
}
