//! How much memory must be resident for a model to run, given the way that its weights are loaded.

use crate::record::choices::{LoadMode, Switch};
use crate::record::effective::CPU;
use crate::record::memory::{DeviceMemory, Memory};
use crate::record::settings::Settings;
use crate::units::Bytes;

/// The memory that must be resident, split by what happens if there is no room for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Required {
    /// Memory that the system cannot take back. If there is no room for it, the process is killed.
    pub allocated: Bytes,
    /// Mapped pages of the model's file. If there is no room for them, the system keeps dropping
    /// some and reading them again from the disk.
    pub mapped: Bytes,
}

impl Required {
    /// Adds up both kinds. A model fits in memory if this sum does.
    pub fn total(self) -> Bytes {
        self.allocated + self.mapped
    }
}

impl std::iter::Sum for Required {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut sum = Self::default();
        for part in parts {
            sum.allocated += part.allocated;
            sum.mapped += part.mapped;
        }
        sum
    }
}

impl Memory {
    /// Returns what must be resident over all devices. Unlike [`Memory::total`], this counts a
    /// repacked weight twice if both of its copies stay in memory.
    pub fn required(&self, settings: &Settings) -> Required {
        self.devices.iter().map(|device| device.required(settings)).sum()
    }
}

impl DeviceMemory {
    /// Returns what must be resident on this device if the model is loaded with these settings.
    pub fn required(&self, settings: &Settings) -> Required {
        let mut required = self.required_for_weights(settings);
        required.allocated += self.context();
        required
    }

    fn required_for_weights(&self, settings: &Settings) -> Required {
        let weights = self.weights_bytes.unwrap_or_default();
        let repacked = self.repacked_bytes.unwrap_or_default();
        let load_mode = settings.load.load_mode;

        if self.device != CPU {
            Required { allocated: weights, mapped: Bytes::ZERO }
        } else if settings.engine.holds_weights_beside_repacked() {
            Required { allocated: weights + repacked, mapped: Bytes::ZERO }
        } else if load_mode == LoadMode::MmapMlock {
            // The file is mapped, but the system cannot drop pages that are locked.
            Required { allocated: weights + repacked, mapped: Bytes::ZERO }
        } else if matches!(load_mode, LoadMode::Auto | LoadMode::Mmap) {
            // llama.cpp reads the whole file in, and the file stays mapped beside the repacked copy.
            Required { allocated: repacked, mapped: weights }
        } else if settings.load.lazy_mode == Switch::On {
            // Tensors that are read on demand are mapped in every load mode. llama.cpp does not
            // report their size, so every weight that was not repacked is counted as mapped.
            Required { allocated: repacked, mapped: weights - repacked }
        } else {
            // Each weight is read straight into its buffer, so there is no second copy.
            Required { allocated: weights, mapped: Bytes::ZERO }
        }
    }
}
