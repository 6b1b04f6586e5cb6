//! What an engine really did for a row, which can differ from what was asked of it.

use serde::{Deserialize, Serialize};

use super::choices::{CacheType, LoadMode};
use crate::units::{Bytes, Tokens};

/// The device name that stands for the processor together with main memory.
pub const CPU: &str = "CPU";

/// The settings that were in effect, after the engine resolved defaults and `auto` values.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Effective {
    /// The engine's own description of the model, if it has one.
    pub description: Option<String>,
    /// The most tokens per sequence that the KV cache can hold. It is absent if the engine grows
    /// its cache as needed.
    pub n_ctx: Option<Tokens>,
    /// The most tokens that are computed at once. It is absent if a whole prompt is.
    pub n_ubatch: Option<Tokens>,
    pub n_threads: u32,
    pub flash_attn: bool,
    pub type_k: CacheType,
    pub type_v: CacheType,
    /// The number type of the activations.
    pub compute_type: String,
    /// Each device that the engine put anything on.
    pub placement: Vec<Placed>,
    /// The number of parts that a prompt's graph is split into, each of which runs on one device.
    /// llama.cpp calls them graph splits. It is absent if the engine does not report it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub graph_parts: Option<usize>,
    /// The model's sliding attention window, if the engine ignores it. At a longer context than
    /// this, the engine does not compute the model as it was trained.
    pub ignored_window: Option<Tokens>,
    /// How far past the start of a 64-byte cache line llama.cpp's scratch buffer on the CPU started.
    /// This affects speed, so llm-dyno pins it. It is absent if it was not pinned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scratch_offset_bytes: Option<Bytes>,
    /// Whether the model computes each batch without regard to earlier ones, as an encoder or a
    /// diffusion model does.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_no_cache: bool,
    /// How the weights were loaded, if they could not be loaded as asked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub load_mode: Option<LoadMode>,
    /// The settings that the engine accepted without an error, but did not follow.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unapplied: Vec<Unapplied>,
}

impl Effective {
    /// Lists every device in use but the CPU, even one that holds only a compute buffer.
    pub fn gpus(&self) -> impl Iterator<Item = &Placed> {
        self.placement.iter().filter(|placed| !placed.is_cpu())
    }

    /// Lists the devices that compute: every GPU in use, and the CPU if it has a layer or a part of one.
    pub(crate) fn working(&self) -> impl Iterator<Item = &Placed> {
        self.placement
            .iter()
            .filter(|placed| placed.layers > 0 || placed.shares_layers || !placed.is_cpu())
    }

    /// Whether no device but the CPU has a layer or a buffer.
    pub fn is_cpu_only(&self) -> bool {
        self.gpus().next().is_none()
    }

    pub(crate) fn computes_on_cpu(&self) -> bool {
        self.working().any(Placed::is_cpu)
    }

    /// Counts the layers on all GPUs. As with `-ngl`, the output head counts as one layer.
    pub fn gpu_layers(&self) -> u32 {
        self.gpus().map(|gpu| gpu.layers).sum()
    }
}

/// A setting that did not take effect.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Unapplied {
    /// The setting's flag, as it is written on the command line.
    pub flag: String,
    pub reason: String,
}

impl Unapplied {
    pub(crate) fn new(flag: &str, reason: &str) -> Self {
        Self { flag: flag.to_owned(), reason: reason.to_owned() }
    }
}

/// What an engine put on one device. A size is absent if the engine does not report it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Placed {
    /// The device's name, such as `CPU` or `CUDA0`.
    pub device: String,
    pub description: Option<String>,
    pub pci_id: Option<String>,
    /// Whether this is a GPU that shares main memory with the CPU.
    pub is_unified: bool,
    /// The number of layers on this device. The output head counts as one layer.
    pub layers: u32,
    /// Whether it computes a part of layers that count for another device. The CPU does that with
    /// `-nkvo`, `-ncmoe` and `-ot`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shares_layers: bool,
    /// The version of a GPU's driver, if a sensor tells it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub driver: Option<String>,
    /// The most power that a GPU is allowed to draw, if a sensor tells it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub power_limit_watts: Option<f64>,
    pub weights_bytes: Option<Bytes>,
    /// The size of the cache that the row was timed in. It can be more than the row needs, since
    /// rows of different context sizes may share one cache.
    pub cache_bytes: Option<Bytes>,
    /// The size of the compute buffers.
    pub compute_bytes: Option<Bytes>,
}

impl Placed {
    /// Describes a device that has nothing on it yet.
    pub fn on(device: impl Into<String>) -> Self {
        Self { device: device.into(), ..Self::default() }
    }

    pub(crate) fn is_cpu(&self) -> bool {
        self.device == CPU
    }

    /// Adds up the weights, the cache and the compute buffers, if all three sizes are known.
    pub fn total_bytes(&self) -> Option<Bytes> {
        Some(self.weights_bytes? + self.cache_bytes? + self.compute_bytes?)
    }
}
