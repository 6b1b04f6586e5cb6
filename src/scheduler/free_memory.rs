//! The free memory of each device, and what fits into it.

use std::collections::BTreeMap;

use crate::error::{Error, Result};
use crate::record::{CPU, Memory, Settings};
use crate::units::Bytes;

/// An amount of memory for each device, by the device's name.
pub(crate) type BytesByDevice = BTreeMap<String, Bytes>;

#[derive(Default)]
pub(crate) struct FreeMemory(pub BytesByDevice);

impl FreeMemory {
    /// Refuses a context that would make the system kill a process, which might not be ours.
    /// Mapped weights do not count, since the system can drop them and read them again.
    pub fn admit(&self, memory: &Memory, settings: &Settings) -> Result<()> {
        let main_memory = memory.devices.iter().filter(|device| device.device == CPU);
        self.admit_bytes(main_memory.map(|device| device.required(settings).allocated).sum())
    }

    /// Refuses to take more of the main memory than is free.
    pub fn admit_bytes(&self, needed: Bytes) -> Result<()> {
        match self.0.get(CPU) {
            Some(&free) if needed > free => Err(Error::Engine(format!(
                "with this context it needs {needed} of memory, and {free} is available"
            ))),
            _ => Ok(()),
        }
    }

    /// Whether all of this can be loaded at once, with a fifth of each device to spare.
    pub fn holds(&self, need: &BytesByDevice) -> bool {
        need.iter().all(|(device, bytes)| match self.0.get(device) {
            Some(free) => bytes.0 <= free.0 / 5 * 4,
            None => false,
        })
    }
}
