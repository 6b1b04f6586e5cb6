//! Main memory and swap.

use sysinfo::System;

use super::{Counter, Gaps, Sensor, Subject};
use crate::record::Reading;
use crate::system::HostMemory;
use crate::units::Bytes;

#[derive(Default)]
pub struct Memory {
    system: System,
    swapped: Counter,
}

#[cfg(target_os = "linux")]
fn swapped_pages() -> Result<u64, &'static str> {
    let counts = procfs::vmstat().map_err(|_| "/proc/vmstat cannot be read")?;
    let both = counts.get("pswpin").zip(counts.get("pswpout"));
    both.map(|(read, written)| (read + written) as u64).ok_or("this kernel has no swap")
}

#[cfg(not(target_os = "linux"))]
fn swapped_pages() -> Result<u64, &'static str> {
    Err(super::ONLY_LINUX)
}

impl Sensor for Memory {
    fn read(&mut self, _: &Subject, reading: &mut Reading, gaps: &mut Gaps) {
        self.system.refresh_memory();
        reading.host.available_bytes = Some(HostMemory::of(&mut self.system).available);
        reading.host.swap_used_bytes = Some(Bytes(self.system.used_swap()));
        reading.host.swapped_pages =
            self.swapped.advance(gaps.keep("swapped pages", swapped_pages()));
    }
}
