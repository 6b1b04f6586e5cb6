//! The CPU's frequency and temperature.

use std::time::{Duration, Instant};

use sysinfo::{Components, System};

use super::{Gaps, Sensor, Subject};
use crate::record::Reading;

/// These are slow to read and slow to change, so short intervals go without.
const LEAST_PAUSE: Duration = Duration::from_millis(200);

pub struct CpuState {
    system: System,
    components: Components,
    last_read: Option<Instant>,
}

impl CpuState {
    pub fn new() -> Self {
        Self {
            system: System::new(),
            components: Components::new_with_refreshed_list(),
            last_read: None,
        }
    }
}

impl Sensor for CpuState {
    fn read(&mut self, _: &Subject, reading: &mut Reading, gaps: &mut Gaps) {
        if self.last_read.is_some_and(|last| last.elapsed() < LEAST_PAUSE) {
            return;
        }
        self.last_read = Some(Instant::now());
        self.system.refresh_cpu_frequency();
        let fastest =
            self.system.cpus().iter().map(sysinfo::Cpu::frequency).max().filter(|&mhz| mhz > 0);
        reading.host.frequency_mhz =
            gaps.keep("CPU frequency", fastest.ok_or("the system does not tell it"));

        let is_cpu = |label: &str| {
            ["package", "tctl", "tdie", "cpu"]
                .iter()
                .any(|word| label.to_lowercase().contains(word))
        };
        let temperatures =
            self.components.iter_mut().filter(|part| is_cpu(part.label())).filter_map(|part| {
                part.refresh();
                part.temperature().filter(|&celsius| celsius > 0.0)
            });
        let hottest = temperatures.reduce(f32::max).ok_or("the system shows no sensor on the CPU");
        reading.host.temperature_celsius = gaps.keep("CPU temperature", hottest);
    }
}
