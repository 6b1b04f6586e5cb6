//! What a model is, and what an engine really did with it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{CacheType, EngineKind, Format, LoadMode, Settings, Switch};
use crate::units::{Bytes, Sha256, Tokens};

/// A commit of a hub repository.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Origin {
    pub repository: String,
    pub revision: String,
}

/// What a model's headers say.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct ModelFacts {
    pub format: Format,
    pub architecture: String,
    /// The quantization that the file declares. `tensor_types` is what it holds.
    pub quant: String,
    pub n_params: u64,
    /// The bytes of weights of each type.
    pub tensor_types: BTreeMap<String, Bytes>,
    pub trained_context: Option<Tokens>,
    pub has_experts: bool,
    /// Random weights: rates and memory are meaningful, output is not.
    pub synthetic: bool,
    /// Set if it has only some of the real model's layers, so that no figure is that model's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cut: Option<LayerCut>,
}

/// How much of a model `synth --layers` kept. It prints as `2 of 80 layers`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct LayerCut {
    pub layers: u32,
    /// The real model's. Absent where only a manifest that does not give them tells of the cut.
    pub source_layers: Option<u32>,
}

impl std::fmt::Display for LayerCut {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.source_layers {
            Some(all) => write!(f, "{} of {all} layers", self.layers),
            None => write!(f, "{} of an unknown number of layers", self.layers),
        }
    }
}

/// A name as every output gives it: `m.gguf (synthetic, 2 of 80 layers)`.
pub(crate) fn marked_synthetic(name: &str, cut: Option<LayerCut>) -> String {
    match cut {
        Some(cut) => format!("{name} (synthetic, {cut})"),
        None => format!("{name} (synthetic)"),
    }
}

impl ModelFacts {
    /// `name`, with a mark if the model is not a real one.
    pub(crate) fn marked(&self, name: &str) -> String {
        if self.synthetic { marked_synthetic(name, self.cut) } else { name.to_owned() }
    }

    pub(crate) fn cut_text(&self) -> Option<String> {
        self.cut.map(|cut| cut.to_string())
    }

    /// Without the file's header.
    pub fn weight_bytes(&self) -> Bytes {
        self.tensor_types.values().copied().sum()
    }

    /// The types that hold at least 1% of the bytes, largest first: `q4_0+q8_0`.
    pub fn types(&self) -> String {
        let total = self.weight_bytes().0;
        let mut types: Vec<_> =
            self.tensor_types.iter().filter(|(_, bytes)| bytes.0 >= total / 100).collect();
        types.sort_by_key(|(_, bytes)| std::cmp::Reverse(**bytes));
        Vec::from_iter(types.into_iter().map(|(name, _)| name.as_str())).join("+")
    }

    /// Over all tensors.
    pub fn bits_per_weight(&self) -> f64 {
        self.weight_bytes().0 as f64 * 8.0 / self.n_params as f64
    }
}

/// Which model it was.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct ModelInfo {
    /// As the user named it.
    pub name: String,
    /// Of the weights file. For shards, of their hex digests in order, each followed by a newline.
    pub sha256: Sha256,
    pub origin: Option<Origin>,
    /// Of all its weights files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file_bytes: Option<Bytes>,
    #[serde(flatten)]
    pub facts: ModelFacts,
}

impl ModelInfo {
    /// The last part of its name.
    pub fn short_name(&self) -> &str {
        self.name.rsplit(['/', '\\']).find(|part| !part.is_empty()).unwrap_or(&self.name)
    }
}

/// Which engine it was.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct EngineBuild {
    pub engine: EngineKind,
    pub version: String,
    /// The instruction sets and options that were compiled in.
    pub instructions: Vec<String>,
}

/// The settings as the engine resolved them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Effective {
    /// The engine's own name for the model, where it has one.
    pub description: Option<String>,
    /// Tokens per sequence that the cache holds at most, where it is allocated ahead.
    pub n_ctx: Option<Tokens>,
    /// The most tokens computed at once; `None` is a whole prompt.
    pub n_ubatch: Option<Tokens>,
    pub n_threads: u32,
    pub flash_attn: bool,
    pub type_k: CacheType,
    pub type_v: CacheType,
    /// The type of the activations.
    pub compute_type: String,
    /// Each device that the engine put anything on.
    pub placement: Vec<Placed>,
    /// The stretches of a prompt's graph that each run on one device, where the engine tells.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub graph_parts: Option<usize>,
    /// Context beyond which this engine does not compute the model as it was trained.
    pub ignored_window: Option<Tokens>,
    /// How far past the start of a 64-byte cache line llama.cpp's scratch buffer on the CPU started.
    /// Absent where that was not fixed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scratch_offset_bytes: Option<Bytes>,
    /// An encoder or a diffusion model, which computes each batch without regard to earlier ones.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_no_cache: bool,
    /// How the weights were loaded, where that could not be done as asked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub load_mode: Option<LoadMode>,
    /// The settings that the engine took without an error, and did not follow.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unapplied: Vec<Unapplied>,
}

/// A setting that did not take effect.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Unapplied {
    /// As on the command line.
    pub flag: String,
    pub reason: String,
}

impl Unapplied {
    pub(crate) fn new(flag: &str, reason: &str) -> Self {
        Self { flag: flag.to_owned(), reason: reason.to_owned() }
    }
}

/// The name of main memory, and of the processor, among devices.
pub const CPU: &str = "CPU";

/// What an engine really put on one device. Bytes are absent where it does not account for them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Placed {
    pub device: String,
    pub description: Option<String>,
    pub pci_id: Option<String>,
    /// A GPU whose memory is the system's.
    pub is_unified: bool,
    /// The output head counts as one.
    pub layers: u32,
    pub weights_bytes: Option<Bytes>,
    /// Of the cache that the row was timed in, which larger rows may share.
    pub cache_bytes: Option<Bytes>,
    pub compute_bytes: Option<Bytes>,
}

impl Placed {
    /// A device with nothing on it.
    pub fn on(device: impl Into<String>) -> Self {
        Self { device: device.into(), ..Self::default() }
    }

    pub(crate) fn is_cpu(&self) -> bool {
        self.device == CPU
    }

    /// Weights, cache and buffers.
    pub fn total_bytes(&self) -> Option<Bytes> {
        Some(self.weights_bytes? + self.cache_bytes? + self.compute_bytes?)
    }
}

impl Effective {
    /// Every device but the CPU, even one that only lends a compute buffer.
    pub fn gpus(&self) -> impl Iterator<Item = &Placed> {
        self.placement.iter().filter(|placed| !placed.is_cpu())
    }

    /// The devices that compute: the CPU only if it has a layer.
    pub(crate) fn working(&self) -> impl Iterator<Item = &Placed> {
        self.placement.iter().filter(|placed| placed.layers > 0 || !placed.is_cpu())
    }

    /// Whether no other device has a layer or a buffer.
    pub fn is_cpu_only(&self) -> bool {
        self.gpus().next().is_none()
    }

    pub(crate) fn has_cpu_layers(&self) -> bool {
        self.placement.iter().any(|placed| placed.is_cpu() && placed.layers > 0)
    }

    /// The output head counts as one.
    pub fn gpu_layers(&self) -> u32 {
        self.gpus().map(|gpu| gpu.layers).sum()
    }
}

/// Bytes on one device. `None` is unmeasured.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct DeviceMemory {
    pub device: String,
    pub weights_bytes: Option<Bytes>,
    /// Weights laid out again for the CPU's kernels, so that two copies can be resident.
    /// Each weight counts once in `weights_bytes`.
    pub repacked_bytes: Option<Bytes>,
    pub kv_bytes: Option<Bytes>,
    pub recurrent_bytes: Option<Bytes>,
    pub compute_bytes: Option<Bytes>,
}

impl DeviceMemory {
    /// KV cache and recurrent state.
    pub fn cache(&self) -> Bytes {
        self.kv_bytes.into_iter().chain(self.recurrent_bytes).sum()
    }

    /// What a context adds to the weights.
    pub fn context(&self) -> Bytes {
        self.cache() + self.compute_bytes.unwrap_or_default()
    }

    /// With each weight once.
    pub fn total(&self) -> Bytes {
        self.context() + self.weights_bytes.unwrap_or_default()
    }

    /// What must be resident on this device for the model to run as these settings load it.
    pub fn required(&self, settings: &Settings) -> Required {
        let weights = self.weights_bytes.unwrap_or_default();
        let repacked = self.repacked_bytes.unwrap_or_default();
        let is_mapped = matches!(settings.load.load_mode, LoadMode::Auto | LoadMode::Mmap);
        let (allocated, mapped) = if self.device != CPU {
            (weights, Bytes::ZERO)
        } else if settings.engine.holds_weights_beside_repacked()
            || settings.load.load_mode == LoadMode::MmapMlock
        {
            // candle keeps each weight beside its repacked copy, and a locked file cannot be dropped.
            (weights + repacked, Bytes::ZERO)
        } else if is_mapped {
            // llama.cpp reads the whole file in, and it stays mapped beside the repacked copy.
            (repacked, weights)
        } else if settings.load.lazy_mode == Switch::On {
            // Tensors that are read lazily are mapped in every mode, and their size is not reported apart.
            (repacked, weights - repacked)
        } else {
            // Each weight is read straight into its one buffer.
            (weights, Bytes::ZERO)
        };
        Required { allocated: allocated + self.context(), mapped }
    }
}

/// The memory that must be resident, in its two kinds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Required {
    /// What the system cannot take back. Without room for it, a process is killed.
    pub allocated: Bytes,
    /// Pages of the model's file. Without room for them, the system drops some and reads them again.
    pub mapped: Bytes,
}

impl Required {
    /// Both kinds. A model fits if this does.
    pub fn total(self) -> Bytes {
        self.allocated + self.mapped
    }
}

impl std::iter::Sum for Required {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            allocated: sum.allocated + part.allocated,
            mapped: sum.mapped + part.mapped,
        })
    }
}

/// The memory of one context size, over all its sequences.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Memory {
    /// Tokens per sequence, after the engine's rounding.
    pub n_ctx: Tokens,
    pub devices: Vec<DeviceMemory>,
}

impl Memory {
    /// One kind of memory over all devices.
    pub fn sum(&self, kind: impl Fn(&DeviceMemory) -> Option<Bytes>) -> Option<Bytes> {
        self.devices.iter().map(kind).sum()
    }

    /// Over all devices.
    pub fn kv_bytes(&self) -> Option<Bytes> {
        self.sum(|device| device.kv_bytes)
    }

    /// Over all devices, with each weight once.
    pub fn total(&self) -> Bytes {
        self.devices.iter().map(DeviceMemory::total).sum()
    }

    /// What must be resident over all devices, with the repacked copy of the weights.
    pub fn required(&self, settings: &Settings) -> Required {
        self.devices.iter().map(|device| device.required(settings)).sum()
    }
}
