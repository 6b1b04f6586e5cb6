//! Reads the CPU's frequency and temperature.

use std::time::{Duration, Instant};

use sysinfo::{Components, System};

use super::missing::MissingReadings;
use super::sensor::Sensor;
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
        self.system.refresh_cpu_frequency();
        match self.system.cpus().iter().map(sysinfo::Cpu::frequency).max() {
            Some(mhz) if mhz > 0 => Ok(mhz),
            _ => Err("the system does not tell it"),
        }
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
