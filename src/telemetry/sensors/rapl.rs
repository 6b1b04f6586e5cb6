//! Reads the energy that the CPUs use, from their RAPL (Running Average Power Limit) counters.
//!
//! Linux shows each counter as a "zone", a folder under `/sys/class/powercap`. We read the zone of
//! each package, which is all that sits in one CPU socket.

use std::fs::read_to_string;
use std::io;
use std::path::{Path, PathBuf};

use super::missing::MissingReadings;
use super::sensor::Sensor;
use crate::files;
use crate::record::Reading;
use crate::telemetry::subject::Subject;
use crate::units::Joules;

/// The name of this sensor's quantity among the missing readings.
pub const CPU_ENERGY: &str = "CPU energy";

pub struct Rapl {
    packages: Vec<Package>,
}

struct Package {
    zone: PathBuf,
    last_microjoules: Option<u64>,
}

impl Rapl {
    pub fn new(powercap: &Path) -> Self {
        let mut packages = Vec::new();
        if let Ok(entries) = powercap.read_dir() {
            for entry in entries.flatten() {
                let zone = entry.path();
                if is_package(&zone) {
                    packages.push(Package { zone, last_microjoules: None });
                }
            }
        }
        Self { packages }
    }
}

/// The other zones would count energy twice. They are parts of a package, such as its cores, or
/// the same package through another interface. AMD's zones are called "intel-rapl" too.
fn is_package(zone: &Path) -> bool {
    files::name_of(zone).starts_with("intel-rapl:")
        && read_to_string(zone.join("name")).is_ok_and(|name| name.starts_with("package"))
}

impl Package {
    fn read_microjoules(&self, file_name: &str) -> io::Result<u64> {
        read_to_string(self.zone.join(file_name))?.trim().parse().map_err(io::Error::other)
    }

    /// Returns the microjoules that the package has used since the last call.
    fn advance(&mut self, missing: &mut MissingReadings) -> Option<u64> {
        let total = self
            .read_microjoules("energy_uj")
            .map_err(|cause| format!("RAPL cannot be read, which usually takes root: {cause}"));
        let total = missing.ok_or_note(CPU_ENERGY, total);
        let before = std::mem::replace(&mut self.last_microjoules, total)?;
        let mut now = total?;
        if now < before {
            // The counter has reached its maximum, and started again from zero.
            now += self.read_microjoules("max_energy_range_uj").ok()?;
        }
        now.checked_sub(before)
    }
}

impl Sensor for Rapl {
    fn measures_cpu_energy(&self) -> bool {
        let is_readable = |package: &Package| package.read_microjoules("energy_uj").is_ok();
        !self.packages.is_empty() && self.packages.iter().all(is_readable)
    }

    fn read(&mut self, _: &Subject, reading: &mut Reading, missing: &mut MissingReadings) {
        if self.packages.is_empty() {
            missing.note(CPU_ENERGY, "the system has no RAPL counter");
            return;
        }
        // Every package is read even if one fails, so that the next interval starts now for all.
        let mut microjoules = 0;
        let mut is_complete = true;
        for package in &mut self.packages {
            match package.advance(missing) {
                Some(used) => microjoules += used,
                None => is_complete = false,
            }
        }
        if is_complete {
            reading.host.energy_joules = Some(Joules(microjoules as f64 / 1e6));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::{read_host, write_file};
    use super::*;

    /// Writes two packages, and two zones that must not count. Each counter wraps at 10 J.
    fn write_zones(powercap: &Path, microjoules: &str) {
        for (folder, name) in [
            ("intel-rapl:0", "package-0"),
            ("intel-rapl:1", "package-1"),
            ("intel-rapl:0:0", "core"),
            ("intel-rapl-mmio:0", "package-0"),
        ] {
            let zone = powercap.join(folder);
            write_file(&zone.join("name"), name);
            write_file(&zone.join("energy_uj"), microjoules);
            write_file(&zone.join("max_energy_range_uj"), "10000000");
        }
    }

    #[test]
    fn each_package_counts_once_even_when_its_counter_wraps() {
        let powercap = tempfile::tempdir().unwrap();
        write_zones(powercap.path(), "9000000");
        let mut sensor = Rapl::new(powercap.path());
        read_host(&mut sensor);
        // From 9 J, past the wrap, to 2 J is 3 J for each package.
        write_zones(powercap.path(), "2000000");
        assert_eq!(read_host(&mut sensor).energy_joules, Some(Joules(6.0)));
    }
}
