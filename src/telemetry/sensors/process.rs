//! Reads the memory, CPU time, threads and page faults of the process in which the engine runs.

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use super::counter::Counter;
use super::missing::MissingReadings;
use super::sensor::Sensor;
use crate::record::{ProcessReading, Reading};
use crate::telemetry::subject::Subject;
use crate::units::{Bytes, Nanos};

#[derive(Default)]
pub struct Process {
    system: System,
    cpu_millis: Counter,
    /// The CPU time of this process, when the engine runs in a worker.
    parent_cpu_millis: Counter,
    minor_faults: Counter,
    major_faults: Counter,
}

impl Sensor for Process {
    fn read(&mut self, subject: &Subject, reading: &mut Reading, missing: &mut MissingReadings) {
        self.read_memory_and_cpu_time(subject.process, &mut reading.process, missing);

        let details = read_details(subject.process);
        let details = missing.ok_or_note("private memory, threads and page faults", details);
        let process = &mut reading.process;
        if let Some(details) = details {
            process.private_bytes = details.private_bytes;
            process.threads = Some(details.threads);
        }
        process.minor_faults = self.minor_faults.advance(details.map(|total| total.minor_faults));
        process.major_faults = self.major_faults.advance(details.map(|total| total.major_faults));
    }
}

impl Process {
    /// Reads the quantities that every system tells.
    fn read_memory_and_cpu_time(
        &mut self,
        engine_id: u32,
        reading: &mut ProcessReading,
        missing: &mut MissingReadings,
    ) {
        let engine_id = Pid::from_u32(engine_id);
        let own_id = Pid::from_u32(std::process::id());
        let is_in_worker = engine_id != own_id;
        let ids = if is_in_worker { vec![engine_id, own_id] } else { vec![engine_id] };
        let quantities = ProcessRefreshKind::nothing().without_tasks().with_cpu().with_memory();
        let forget_ended = true;
        let processes = ProcessesToUpdate::Some(&ids);
        self.system.refresh_processes_specifics(processes, forget_ended, quantities);

        // A process that has ended stays listed, without memory, until its parent has waited for it.
        let engine = self.system.process(engine_id).filter(|engine| engine.memory() > 0);
        if engine.is_none() {
            missing.note("process memory and CPU time", "the process has ended");
        }
        let parent = if is_in_worker { self.system.process(own_id) } else { None };

        let engine_total = engine.map(sysinfo::Process::accumulated_cpu_time);
        let parent_total = parent.map(sysinfo::Process::accumulated_cpu_time);
        reading.resident_bytes = engine.map(|engine| Bytes(engine.memory()));
        reading.cpu_ns = self.cpu_millis.advance(engine_total).map(Nanos::from_millis);
        reading.parent_cpu_ns =
            self.parent_cpu_millis.advance(parent_total).map(Nanos::from_millis);
    }
}

/// The quantities that only Linux tells. The faults are totals since the process started.
#[derive(Clone, Copy)]
struct Details {
    /// The resident memory that no file backs.
    private_bytes: Option<Bytes>,
    threads: u64,
    minor_faults: u64,
    major_faults: u64,
}

#[cfg(target_os = "linux")]
fn read_details(process_id: u32) -> Result<Details, &'static str> {
    const HAS_ENDED: &str = "the process has ended";
    let process = procfs::process::Process::new(process_id as i32).map_err(|_| HAS_ENDED)?;
    let stat = process.stat().map_err(|_| HAS_ENDED)?;
    let pages = process.statm().map_err(|_| HAS_ENDED)?;
    // Linux counts the resident pages that a file backs as "shared".
    let private_bytes = if pages.resident > 0 && pages.resident >= pages.shared {
        Some(Bytes((pages.resident - pages.shared) * procfs::page_size()))
    } else {
        None
    };
    Ok(Details {
        private_bytes,
        threads: stat.num_threads as u64,
        minor_faults: stat.minflt,
        major_faults: stat.majflt,
    })
}

#[cfg(not(target_os = "linux"))]
fn read_details(_process_id: u32) -> Result<Details, &'static str> {
    Err(super::missing::ONLY_LINUX)
}
