//! A sensor fills in its part of a reading, or notes why it cannot.

mod cgroup;
mod cpu_state;
mod cpu_time;
mod memory;
mod nvidia;
mod process;
mod rapl;

use std::fmt::Display;
use std::path::Path;

pub use rapl::CPU_ENERGY;

use super::Subject;
use crate::record::{Absence, Reading};
use crate::units::Nanos;

pub trait Sensor: Send {
    fn read(&mut self, subject: &Subject, reading: &mut Reading, gaps: &mut Gaps);

    /// The name and the PCI id of each GPU that it can read.
    fn gpus(&self, _gaps: &mut Gaps) -> Vec<(String, String)> {
        Vec::new()
    }

    /// The unbroken work that it needs to measure these GPUs' energy.
    fn least_window(&self, _gpus: &[(String, String)]) -> Nanos {
        Nanos::ZERO
    }
}

pub fn all(nvml: Option<&Path>) -> Vec<Box<dyn Sensor>> {
    vec![
        // These two are subtracted from each other, and so are read back to back.
        Box::new(process::Process::default()),
        Box::new(cpu_time::CpuTime::new()),
        Box::new(cgroup::Cgroup::new(Path::new("/"))),
        Box::new(memory::Memory::default()),
        Box::new(rapl::Rapl::new(Path::new("/sys/class/powercap"))),
        Box::new(nvidia::Nvidia::new(nvml)),
        Box::new(cpu_state::CpuState::new()),
    ]
}

/// The reason for what only Linux tells.
#[cfg(not(target_os = "linux"))]
const ONLY_LINUX: &str = "it is read only on Linux";

#[derive(Default)]
pub struct Gaps {
    pub now: Nanos,
    pub absences: Vec<Absence>,
}

impl Gaps {
    /// The value, or nothing and a note of the reason.
    fn keep<T>(&mut self, quantity: &str, value: Result<T, impl Display>) -> Option<T> {
        let reason = match value {
            Ok(value) => return Some(value),
            Err(reason) => reason.to_string(),
        };
        match self
            .absences
            .iter_mut()
            .find(|known| known.quantity == quantity && known.reason == reason)
        {
            Some(known) => known.last_ns = self.now,
            None => self.absences.push(Absence {
                quantity: quantity.to_owned(),
                reason,
                first_ns: self.now,
                last_ns: self.now,
            }),
        }
        None
    }
}

/// Turns a running total into what each interval added.
#[derive(Default)]
struct Counter(Option<u64>);

impl Counter {
    /// Nothing, unless both ends of the interval were read and the total has not been reset.
    fn advance(&mut self, total: Option<u64>) -> Option<u64> {
        let before = std::mem::replace(&mut self.0, total);
        total?.checked_sub(before?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{Activity, HostReading};

    pub fn write(path: &Path, text: &str) {
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }

    pub fn read(sensor: &mut impl Sensor) -> HostReading {
        let mut reading = Reading::default();
        let subject = Subject { row: 0, phase: Activity::Decode, process: 0, gpus: Vec::new() };
        sensor.read(&subject, &mut reading, &mut Gaps::default());
        reading.host
    }

    #[test]
    fn an_interval_with_an_unread_end_adds_nothing_to_its_neighbours() {
        let mut counter = Counter::default();
        let added = [Some(10), Some(12), None, Some(50), Some(53), Some(1)]
            .map(|total| counter.advance(total));
        assert_eq!(added, [None, Some(2), None, None, Some(3), None]);
    }
}
