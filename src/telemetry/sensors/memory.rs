//! Reads how much main memory is available, and how much the system swaps.

use sysinfo::System;

use super::counter::Counter;
use super::missing::MissingReadings;
use super::sensor::Sensor;
use crate::record::Reading;
use crate::system::HostMemory;
use crate::telemetry::subject::Subject;
use crate::units::Bytes;

#[derive(Default)]
pub struct Memory {
    system: System,
    swapped_pages: Counter,
}

/// Returns the pages that were swapped in or out since the system started.
#[cfg(target_os = "linux")]
fn total_swapped_pages() -> Result<u64, &'static str> {
    let counts = procfs::vmstat().map_err(|_| "/proc/vmstat cannot be read")?;
    match (counts.get("pswpin"), counts.get("pswpout")) {
        (Some(swapped_in), Some(swapped_out)) => Ok((swapped_in + swapped_out) as u64),
        _ => Err("this kernel has no swap"),
    }
}

#[cfg(not(target_os = "linux"))]
fn total_swapped_pages() -> Result<u64, &'static str> {
    Err(super::missing::ONLY_LINUX)
}

impl Sensor for Memory {
    fn read(&mut self, _: &Subject, reading: &mut Reading, missing: &mut MissingReadings) {
        self.system.refresh_memory();
        reading.host.available_bytes = Some(HostMemory::of(&mut self.system).available);
        reading.host.swap_used_bytes = Some(Bytes(self.system.used_swap()));
        let total = missing.ok_or_note("swapped pages", total_swapped_pages());
        reading.host.swapped_pages = self.swapped_pages.advance(total);
    }
}
