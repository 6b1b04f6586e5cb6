//! The energy of the CPU packages, from Linux's powercap counters.

use std::fs::read_to_string;
use std::io;
use std::path::{Path, PathBuf};

use super::{Gaps, Sensor, Subject};
use crate::files;
use crate::record::Reading;
use crate::units::Joules;

pub const CPU_ENERGY: &str = "CPU energy";

pub struct Rapl {
    /// Each package's folder, and its last count.
    packages: Vec<(PathBuf, Option<u64>)>,
}

fn microjoules(file: PathBuf) -> io::Result<u64> {
    read_to_string(file)?.trim().parse().map_err(io::Error::other)
}

impl Rapl {
    pub fn new(powercap: &Path) -> Self {
        // Other zones are parts of a package, or the same package by another interface.
        let is_package = |zone: &PathBuf| {
            files::name_of(zone).starts_with("intel-rapl:")
                && read_to_string(zone.join("name")).is_ok_and(|name| name.starts_with("package"))
        };
        let zones = powercap.read_dir().into_iter().flatten().flatten().map(|zone| zone.path());
        Self { packages: zones.filter(is_package).map(|zone| (zone, None)).collect() }
    }
}

impl Sensor for Rapl {
    fn read(&mut self, _: &Subject, reading: &mut Reading, gaps: &mut Gaps) {
        if self.packages.is_empty() {
            reading.host.energy_joules =
                gaps.keep(CPU_ENERGY, Err("the system has no RAPL counter"));
            return;
        }
        let added = self.packages.iter_mut().map(|(zone, last)| {
            let count = microjoules(zone.join("energy_uj"))
                .map_err(|cause| format!("RAPL cannot be read, which usually takes root: {cause}"));
            let count = gaps.keep(CPU_ENERGY, count);
            let (before, now) = (std::mem::replace(last, count)?, count?);
            let wrapped =
                || (now + microjoules(zone.join("max_energy_range_uj")).ok()?).checked_sub(before);
            now.checked_sub(before).or_else(wrapped)
        });
        // Collected first, so that one failure leaves no other counter behind.
        let total: Option<u64> = Vec::from_iter(added).into_iter().sum();
        reading.host.energy_joules = total.map(|micro| Joules(micro as f64 / 1e6));
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::{read, write};
    use super::*;

    #[test]
    fn packages_count_once_and_across_a_wrap() {
        let root = tempfile::tempdir().unwrap();
        let set = |count: &str| {
            for (zone, name) in [
                ("intel-rapl:0", "package-0"),
                ("intel-rapl:1", "package-1"),
                ("intel-rapl:0:0", "core"),
                ("intel-rapl-mmio:0", "package-0"),
            ] {
                for (file, text) in
                    [("name", name), ("energy_uj", count), ("max_energy_range_uj", "10000000")]
                {
                    write(&root.path().join(zone).join(file), text);
                }
            }
        };
        set("9000000");
        let mut sensor = Rapl::new(root.path());
        read(&mut sensor);
        set("2000000");
        assert_eq!(read(&mut sensor).energy_joules, Some(Joules(6.0)));
    }
}
