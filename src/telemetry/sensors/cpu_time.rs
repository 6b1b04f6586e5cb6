//! Reads how busy all processes together kept the CPUs that we may use.
//!
//! In a virtual machine it also reads the "steal" time, which the hypervisor gave to other guests.

#[cfg(not(target_os = "linux"))]
pub use elsewhere::CpuTime;
#[cfg(target_os = "linux")]
pub use linux::CpuTime;

use super::missing::MissingReadings;
use super::sensor::Sensor;
use crate::record::Reading;
use crate::telemetry::subject::Subject;

impl Sensor for CpuTime {
    fn read(&mut self, _: &Subject, reading: &mut Reading, missing: &mut MissingReadings) {
        self.read_busy_and_steal(reading, missing);
        if cfg!(unix) {
            reading.host.load_average = Some(sysinfo::System::load_average().one);
        } else {
            missing.note("load average", "this system has none");
        }
    }
}

#[cfg(target_os = "linux")]
mod linux {
    use std::collections::HashSet;

    use crate::record::Reading;
    use crate::telemetry::sensors::counter::Counter;
    use crate::telemetry::sensors::missing::MissingReadings;
    use crate::units::Nanos;

    pub struct CpuTime {
        /// The CPUs that we may use, by their names in /proc/stat, such as "cpu3".
        allowed: HashSet<String>,
        busy: Counter,
        steal: Counter,
    }

    /// CPU time since the system started, in the kernel's clock ticks.
    #[derive(Clone, Copy, Default)]
    struct Ticks {
        busy: u64,
        steal: u64,
    }

    impl CpuTime {
        pub fn new() -> Self {
            let cpus = crate::system::allowed_cpus().unwrap_or_default();
            Self {
                allowed: cpus.iter().map(|cpu| format!("cpu{cpu}")).collect(),
                busy: Counter::default(),
                steal: Counter::default(),
            }
        }

        /// Adds up the lines of /proc/stat for the CPUs that we may use. A line is found by its
        /// name and not its position, because a CPU that is offline has no line.
        fn total_ticks(&self) -> Option<Ticks> {
            let stat = std::fs::read_to_string("/proc/stat").ok()?;
            let mut total: Option<Ticks> = None;
            for line in stat.lines() {
                let Some((name, columns)) = line.split_once(' ') else { continue };
                if !self.allowed.contains(name) {
                    continue;
                }
                let columns: Vec<u64> =
                    columns.split_whitespace().map_while(|column| column.parse().ok()).collect();
                let &[user, nice, system, _idle, _io_wait, interrupts, soft_interrupts, steal] =
                    columns.first_chunk()?;
                let total = total.get_or_insert_default();
                total.busy += user + nice + system + interrupts + soft_interrupts;
                total.steal += steal;
            }
            total
        }

        pub fn read_busy_and_steal(
            &mut self,
            reading: &mut Reading,
            missing: &mut MissingReadings,
        ) {
            let total = self.total_ticks();
            if total.is_none() {
                missing.note("CPU time and steal", "/proc/stat cannot be read");
            }
            let busy = self.busy.advance(total.map(|total| total.busy));
            let steal = self.steal.advance(total.map(|total| total.steal));
            reading.host.busy_ns = busy.map(ticks_to_nanos);
            reading.host.steal_ns = steal.map(ticks_to_nanos);
        }
    }

    fn ticks_to_nanos(ticks: u64) -> Nanos {
        Nanos(ticks * 1_000_000_000 / procfs::ticks_per_second())
    }
}

#[cfg(not(target_os = "linux"))]
mod elsewhere {
    use crate::record::Reading;
    use crate::telemetry::sensors::missing::{MissingReadings, ONLY_LINUX};
    use crate::units::Nanos;

    pub struct CpuTime {
        system: sysinfo::System,
    }

    impl CpuTime {
        pub fn new() -> Self {
            Self { system: sysinfo::System::new() }
        }

        /// Here sysinfo gives each CPU's usage in percent since the last refresh, which is right
        /// only if that was long enough ago.
        pub fn read_busy_and_steal(
            &mut self,
            reading: &mut Reading,
            missing: &mut MissingReadings,
        ) {
            self.system.refresh_cpu_usage();
            let interval = reading.interval_ns;
            if interval > Nanos::from(sysinfo::MINIMUM_CPU_UPDATE_INTERVAL) {
                let cpus = self.system.cpus().iter();
                let busy_cpus: f64 = cpus.map(|cpu| f64::from(cpu.cpu_usage()) / 100.0).sum();
                reading.host.busy_ns = Some(Nanos((busy_cpus * interval.0 as f64) as u64));
            } else {
                missing.note("CPU time", "the interval is too short");
            }
            missing.note("steal", ONLY_LINUX);
        }
    }
}
