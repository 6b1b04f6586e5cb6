//! How much main memory this process can have.

use sysinfo::{MemoryRefreshKind, Pid, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

use crate::units::Bytes;

/// The machine's main memory (RAM). Where a cgroup limits this process to less, the limit counts.
#[derive(Clone, Copy, Debug)]
pub struct HostMemory {
    pub total: Bytes,
    /// How much more can be allocated now.
    pub available: Bytes,
}

impl HostMemory {
    pub fn read() -> Self {
        let ram = MemoryRefreshKind::nothing().with_ram();
        Self::of(&mut System::new_with_specifics(RefreshKind::nothing().with_memory(ram)))
    }

    /// Takes the figures from a `System` whose memory the caller has just refreshed.
    pub fn of(system: &mut System) -> Self {
        let mut total = system.total_memory();
        let mut available = if cfg!(target_os = "macos") {
            // On macOS, sysinfo counts pages that programs are using as available.
            total.saturating_sub(system.used_memory())
        } else {
            system.available_memory()
        };

        // `System` knows a process only after a refresh, even if no detail of it is wanted.
        let own_id = Pid::from_u32(std::process::id());
        let no_details = ProcessRefreshKind::nothing().without_tasks();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own_id]), false, no_details);

        // A container's limit is on the root cgroup. systemd and Slurm limit the process's own.
        let root_cgroup = system.cgroup_limits();
        let own_cgroup = system.process(own_id).and_then(sysinfo::Process::cgroup_limits);
        for cgroup in root_cgroup.iter().chain(&own_cgroup) {
            total = total.min(cgroup.total_memory);
            available = available.min(cgroup.total_memory.saturating_sub(cgroup.rss));
        }
        Self { total: Bytes(total), available: Bytes(available) }
    }
}
