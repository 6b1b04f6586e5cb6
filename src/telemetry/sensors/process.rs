//! The engine's process: memory, CPU time, threads and page faults.

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use super::{Counter, Gaps, Sensor, Subject};
use crate::record::Reading;
use crate::units::{Bytes, Nanos};

#[derive(Default)]
pub struct Process {
    system: System,
    cpu: Counter,
    parent_cpu: Counter,
    minor_faults: Counter,
    major_faults: Counter,
}

struct Details {
    private: Option<Bytes>,
    threads: u64,
    minor_faults: u64,
    major_faults: u64,
}

#[cfg(target_os = "linux")]
fn details(process: u32) -> Result<Details, &'static str> {
    let process = procfs::process::Process::new(process as i32);
    let both = process.and_then(|process| Ok((process.stat()?, process.statm()?)));
    let (stat, pages) = both.map_err(|_| "the process has ended")?;
    let private =
        pages.resident.checked_sub(pages.shared).map(|pages| Bytes(pages * procfs::page_size()));
    Ok(Details {
        private: private.filter(|_| pages.resident > 0),
        threads: stat.num_threads as u64,
        minor_faults: stat.minflt,
        major_faults: stat.majflt,
    })
}

#[cfg(not(target_os = "linux"))]
fn details(_: u32) -> Result<Details, &'static str> {
    Err(super::ONLY_LINUX)
}

impl Sensor for Process {
    fn read(&mut self, subject: &Subject, reading: &mut Reading, gaps: &mut Gaps) {
        let mut both = vec![Pid::from_u32(subject.process), Pid::from_u32(std::process::id())];
        both.dedup();
        let kinds = ProcessRefreshKind::nothing().without_tasks().with_cpu().with_memory();
        self.system.refresh_processes_specifics(ProcessesToUpdate::Some(&both), true, kinds);
        let engine = self.system.process(both[0]).filter(|engine| engine.memory() > 0);
        let engine =
            gaps.keep("process memory and CPU time", engine.ok_or("the process has ended"));
        let parent = both.get(1).and_then(|&parent| self.system.process(parent));
        let details =
            gaps.keep("private memory, threads and page faults", details(subject.process));

        let process = &mut reading.process;
        process.resident_bytes = engine.map(|engine| Bytes(engine.memory()));
        process.cpu_ns = self
            .cpu
            .advance(engine.map(sysinfo::Process::accumulated_cpu_time))
            .map(Nanos::from_millis);
        process.parent_cpu_ns = self
            .parent_cpu
            .advance(parent.map(sysinfo::Process::accumulated_cpu_time))
            .map(Nanos::from_millis);
        process.private_bytes = details.as_ref().and_then(|details| details.private);
        process.threads = details.as_ref().map(|details| details.threads);
        process.minor_faults =
            self.minor_faults.advance(details.as_ref().map(|details| details.minor_faults));
        process.major_faults =
            self.major_faults.advance(details.as_ref().map(|details| details.major_faults));
    }
}
