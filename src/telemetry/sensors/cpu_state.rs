//! Reads the CPU's frequency and temperature.

use std::fs::read_to_string;
use std::path::Path;
use std::time::{Duration, Instant};

use sysinfo::{Components, System};

use super::missing::MissingReadings;
use super::sensor::Sensor;
use crate::files;
use crate::record::Reading;
use crate::telemetry::subject::Subject;

/// Both quantities are slow to read and slow to change, so they are read at most this often.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(200);
/// A thermometer is the CPU's if its label has one of these words. Intel's are called "Package",
/// and AMD's "Tctl" or "Tdie".
const CPU_LABELS: [&str; 4] = ["package", "tctl", "tdie", "cpu"];

pub struct CpuState {
    system: System,
    thermometers: Components,
    last_read: Option<Instant>,
}

impl CpuState {
    pub fn new() -> Self {
        Self {
            system: System::new(),
            thermometers: Components::new_with_refreshed_list(),
            last_read: None,
        }
    }

    /// Returns the frequency of the fastest core.
    fn highest_mhz(&mut self) -> Result<u64, &'static str> {
        let highest = if cfg!(target_os = "linux") {
            highest_mhz_on_linux(Path::new("/"))
        } else {
            self.system.refresh_cpu_frequency();
            self.system.cpus().iter().map(sysinfo::Cpu::frequency).max()
        };
        highest.filter(|&mhz| mhz > 0).ok_or("the system does not tell it")
    }

    /// Returns the temperature of the CPU's hottest thermometer.
    fn highest_celsius(&mut self) -> Result<f32, &'static str> {
        let mut temperatures = Vec::new();
        for thermometer in self.thermometers.iter_mut() {
            let label = thermometer.label().to_lowercase();
            if !CPU_LABELS.iter().any(|word| label.contains(word)) {
                continue;
            }
            thermometer.refresh();
            if let Some(celsius) = thermometer.temperature()
                && celsius > 0.0
            {
                temperatures.push(celsius);
            }
        }
        temperatures.into_iter().reduce(f32::max).ok_or("the system shows no sensor on the CPU")
    }
}

/// Without cpufreq, sysinfo would read all of /proc/cpuinfo again for each CPU, and on ARM it would
/// take BogoMIPS for MHz. `root` is the root of the file system.
fn highest_mhz_on_linux(root: &Path) -> Option<u64> {
    let policies = files::entries(&root.join("sys/devices/system/cpu/cpufreq")).unwrap_or_default();
    let kilohertz = policies.iter().filter_map(|policy| {
        read_to_string(policy.join("scaling_cur_freq")).ok()?.trim().parse::<u64>().ok()
    });
    if let Some(highest) = kilohertz.max() {
        return Some(highest / 1000);
    }
    let cpuinfo = read_to_string(root.join("proc/cpuinfo")).ok()?;
    let values = cpuinfo.lines().filter_map(|line| line.strip_prefix("cpu MHz")?.split_once(':'));
    values.filter_map(|(_, mhz)| mhz.trim().parse::<f64>().ok()).map(|mhz| mhz as u64).max()
}

impl Sensor for CpuState {
    fn read(&mut self, _: &Subject, reading: &mut Reading, missing: &mut MissingReadings) {
        if self.last_read.is_some_and(|last| last.elapsed() < SHORTEST_INTERVAL) {
            return;
        }
        self.last_read = Some(Instant::now());
        let host = &mut reading.host;
        host.frequency_mhz = missing.ok_or_note("CPU frequency", self.highest_mhz());
        host.temperature_celsius = missing.ok_or_note("CPU temperature", self.highest_celsius());
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::write_file;
    use super::*;

    #[test]
    fn the_frequency_comes_from_cpufreq_or_else_from_cpuinfo_and_never_from_bogomips() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        write_file(&root.join("proc/cpuinfo"), "processor\t: 0\nBogoMIPS\t: 50.00\n");
        assert_eq!(highest_mhz_on_linux(root), None);
        write_file(&root.join("proc/cpuinfo"), "cpu MHz\t\t: 1200.5\ncpu MHz\t\t: 2400.9\n");
        assert_eq!(highest_mhz_on_linux(root), Some(2400));
        write_file(
            &root.join("sys/devices/system/cpu/cpufreq/policy0/scaling_cur_freq"),
            "3100000\n",
        );
        assert_eq!(highest_mhz_on_linux(root), Some(3100));
    }
}
