//! The free memory of each device, and what fits into it.

use std::collections::BTreeMap;

use crate::engine::Device;
use crate::error::{Error, Result};
use crate::record::{CPU, LoadMode, Memory, Settings, Shortfall};
use crate::units::Bytes;

/// A number of bytes for each device, by the device's name.
pub(crate) type BytesByDevice = BTreeMap<String, Bytes>;

#[derive(Clone, Default)]
pub(crate) struct FreeMemory {
    bytes: BytesByDevice,
    /// The GPUs that use the main memory, as on a Mac. Each has the size of any memory that the
    /// firmware has set aside for it, which the system does not count as main memory.
    unified: BytesByDevice,
}

impl FreeMemory {
    /// `devices` must include the CPU, whose free memory is the main memory's.
    pub fn of(devices: Vec<Device>) -> Self {
        let mut free = Self::default();
        let main_total =
            devices.iter().rfind(|it| it.name == CPU).map_or(Bytes::ZERO, |it| it.total_bytes);
        for device in devices {
            if device.is_unified {
                free.unified.insert(device.name.clone(), device.total_bytes - main_total);
            }
            free.bytes.insert(device.name, device.free_bytes);
        }
        free
    }

    /// Adds the devices of another reading, whose figures replace earlier ones.
    pub fn extend(&mut self, other: Self) {
        self.bytes.extend(other.bytes);
        self.unified.extend(other.unified);
    }

    /// The free memory of a device. A GPU that uses main memory cannot have more than is free there.
    pub fn on(&self, device: &str) -> Option<Bytes> {
        let own = *self.bytes.get(device)?;
        match (self.bytes.get(CPU), self.unified.get(device)) {
            (Some(&main), Some(&set_aside)) => Some(own.min(main + set_aside)),
            _ => Some(own),
        }
    }

    /// Refuses a context that would make the system kill a process, which might not be ours.
    pub fn admit(&self, memory: &Memory, settings: &Settings) -> Result<()> {
        // By default, llama.cpp maps no weights if it uses an integrated GPU other than Apple's.
        let prevents_mapping =
            |device: &str| self.unified.contains_key(device) && !device.starts_with("MTL");
        let maps_nothing = settings.load.load_mode == LoadMode::Auto
            && memory.devices.iter().any(|it| prevents_mapping(&it.device));
        let mut needed = Bytes::ZERO;
        for device in &memory.devices {
            let required = device.required(settings);
            if let Some(&set_aside) = self.unified.get(&device.device) {
                needed += required.total() - set_aside;
            } else if device.device == CPU {
                // Mapped weights do not count, since the system can drop them and read them again.
                needed += if maps_nothing { required.total() } else { required.allocated };
            }
        }
        self.admit_bytes(needed)
    }

    /// Refuses to take more of the main memory than is free.
    pub fn admit_bytes(&self, needed: Bytes) -> Result<()> {
        match self.on(CPU) {
            Some(free) if needed > free => Err(Error::Engine(format!(
                "with this context it needs {needed} of memory, and {free} is available"
            ))),
            _ => Ok(()),
        }
    }

    /// Lists the GPUs that have less free than a row needs. Such a row is not refused, because some
    /// drivers move the excess to main memory. It then runs, but slowly.
    pub fn shortfalls(&self, memory: &Memory, settings: &Settings) -> Vec<Shortfall> {
        let mut found = Vec::new();
        for gpu in memory.devices.iter().filter(|device| device.device != CPU) {
            let needed_bytes = gpu.required(settings).total();
            // A driver that does not tell its free memory gives 0.
            if let Some(free_bytes) = self.on(&gpu.device)
                && free_bytes > Bytes::ZERO
                && needed_bytes > free_bytes
            {
                found.push(Shortfall { device: gpu.device.clone(), needed_bytes, free_bytes });
            }
        }
        found
    }

    /// Whether all of this can be loaded at once. The size of the `weights` is exact, and `rest` is
    /// less so. So `rest` may take only four fifths of what the weights leave free on each device.
    pub fn holds(&self, weights: &BytesByDevice, rest: &BytesByDevice) -> bool {
        let (mut weights, mut rest) = (weights.clone(), rest.clone());
        // What is on a GPU that uses the main memory counts for the main memory too.
        for (gpu, &set_aside) in &self.unified {
            let [its_weights, its_rest] =
                [&weights, &rest].map(|it| it.get(gpu).copied().unwrap_or_default());
            *weights.entry(CPU.into()).or_default() += its_weights - set_aside;
            *rest.entry(CPU.into()).or_default() += its_rest - (set_aside - its_weights);
        }
        weights.keys().chain(rest.keys()).all(|device| {
            let Some(free) = self.on(device) else { return false };
            let [weights, rest] =
                [&weights, &rest].map(|it| it.get(device).copied().unwrap_or_default());
            weights <= free && rest.0 <= (free - weights).0 / 5 * 4
        })
    }
}
