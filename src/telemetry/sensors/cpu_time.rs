//! How busy the CPUs are that we may use.

use super::{Gaps, Sensor, Subject};
use crate::record::Reading;
use crate::units::Nanos;

pub use system::CpuTime;

impl Sensor for CpuTime {
    fn read(&mut self, _: &Subject, reading: &mut Reading, gaps: &mut Gaps) {
        (reading.host.busy_ns, reading.host.steal_ns) =
            self.busy_and_stolen(reading.interval_ns, gaps);
        let load = cfg!(unix).then(|| sysinfo::System::load_average().one);
        reading.host.load_average = gaps.keep("load average", load.ok_or("this system has none"));
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::collections::HashSet;

    use super::super::Counter;
    use super::{Gaps, Nanos};

    pub struct CpuTime {
        allowed: HashSet<String>,
        busy: Counter,
        stolen: Counter,
    }

    impl CpuTime {
        pub fn new() -> Self {
            let allowed =
                crate::system::allowed_cpus().into_iter().flatten().map(|cpu| format!("cpu{cpu}"));
            Self {
                allowed: allowed.collect(),
                busy: Counter::default(),
                stolen: Counter::default(),
            }
        }

        /// In ticks. The lines are read by name, since CPUs that are offline have none.
        fn totals(&self) -> Option<(u64, u64)> {
            let stat = std::fs::read_to_string("/proc/stat").ok()?;
            let lines = stat
                .lines()
                .filter_map(|line| line.split_once(' '))
                .filter(|(name, _)| self.allowed.contains(*name));
            let cpus = lines.map(|(_, ticks)| {
                let ticks: Vec<u64> =
                    ticks.split_whitespace().map_while(|count| count.parse().ok()).collect();
                let &[user, nice, system, _idle, _waiting, interrupts, soft_interrupts, steal] =
                    ticks.first_chunk()?;
                Some((user + nice + system + interrupts + soft_interrupts, steal))
            });
            cpus.reduce(|sum, cpu| Some((sum?.0 + cpu?.0, sum?.1 + cpu?.1)))?
        }

        pub(super) fn busy_and_stolen(
            &mut self,
            _: Nanos,
            gaps: &mut Gaps,
        ) -> (Option<Nanos>, Option<Nanos>) {
            let (busy, stolen) = gaps
                .keep("CPU time and steal", self.totals().ok_or("/proc/stat cannot be read"))
                .unzip();
            let time = |ticks| Nanos(ticks * 1_000_000_000 / procfs::ticks_per_second());
            (self.busy.advance(busy).map(time), self.stolen.advance(stolen).map(time))
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use super::{Gaps, Nanos};

    pub struct CpuTime(sysinfo::System);

    impl CpuTime {
        pub fn new() -> Self {
            Self(sysinfo::System::new())
        }

        /// These systems give shares, and only of intervals that are long enough.
        pub(super) fn busy_and_stolen(
            &mut self,
            interval: Nanos,
            gaps: &mut Gaps,
        ) -> (Option<Nanos>, Option<Nanos>) {
            self.0.refresh_cpu_usage();
            let cores: f64 =
                self.0.cpus().iter().map(|cpu| f64::from(cpu.cpu_usage()) / 100.0).sum();
            let busy = (interval > sysinfo::MINIMUM_CPU_UPDATE_INTERVAL.into())
                .then_some(Nanos((cores * interval.0 as f64) as u64));
            (
                gaps.keep("CPU time", busy.ok_or("the interval is too short")),
                gaps.keep("steal", Err(super::super::ONLY_LINUX)),
            )
        }
    }
}
