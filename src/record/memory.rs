//! The memory that a model takes at one context size, by device and by purpose.

use serde::{Deserialize, Serialize};

use crate::units::{Bytes, Tokens};

/// The memory that a model takes at one context size, for all its sequences together.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Memory {
    /// The context size in tokens per sequence, after the engine rounded it.
    pub n_ctx: Tokens,
    pub devices: Vec<DeviceMemory>,
}

impl Memory {
    /// Adds up over all devices the size that `kind` picks. The sum is `None` if any device lacks it.
    pub fn sum(&self, kind: impl Fn(&DeviceMemory) -> Option<Bytes>) -> Option<Bytes> {
        self.devices.iter().map(kind).sum()
    }

    /// Returns the size of the KV cache over all devices.
    pub fn kv_bytes(&self) -> Option<Bytes> {
        self.sum(|device| device.kv_bytes)
    }

    /// Adds up the weights, caches and compute buffers of all devices. Each weight counts once.
    pub fn total(&self) -> Bytes {
        self.devices.iter().map(DeviceMemory::total).sum()
    }
}

/// A GPU that had less memory free than a row needs there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Shortfall {
    pub device: String,
    pub needed_bytes: Bytes,
    pub free_bytes: Bytes,
}

/// The memory that a model takes on one device. An absent size was not measured.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct DeviceMemory {
    pub device: String,
    /// The size of the weights. Each counts once here, whether or not it was repacked.
    pub weights_bytes: Option<Bytes>,
    /// The size of the weights that were repacked, which means copied into a layout that suits the
    /// CPU's kernels. Both the original and the copy can be resident.
    pub repacked_bytes: Option<Bytes>,
    pub kv_bytes: Option<Bytes>,
    /// The size of the state that recurrent layers, such as Mamba's, keep in place of a KV cache.
    pub recurrent_bytes: Option<Bytes>,
    /// The size of the compute buffers.
    pub compute_bytes: Option<Bytes>,
}

impl DeviceMemory {
    /// Adds up the KV cache and the recurrent state.
    pub fn cache(&self) -> Bytes {
        self.kv_bytes.unwrap_or_default() + self.recurrent_bytes.unwrap_or_default()
    }

    /// Returns what a context takes on top of the weights: its cache and its compute buffers.
    pub fn context(&self) -> Bytes {
        self.cache() + self.compute_bytes.unwrap_or_default()
    }

    /// Adds up the context and the weights. Each weight counts once, even if it was repacked.
    pub fn total(&self) -> Bytes {
        self.context() + self.weights_bytes.unwrap_or_default()
    }
}
