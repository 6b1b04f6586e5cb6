//! llama.cpp's process-wide state: its build, its devices and their buffer types.

use std::sync::OnceLock;

use llama_cpp_2::llama_backend::LlamaBackend;
use serde::{Deserialize, Serialize};

use super::{c_string, log, owned, sys};
use crate::error::{Error, Result};
use crate::record::{CPU, Numa, Placed};
use crate::units::Bytes;

pub(super) fn init() {
    static BACKEND: OnceLock<Option<LlamaBackend>> = OnceLock::new();
    log::install();
    // This fails only if the calling program has already done it.
    BACKEND.get_or_init(|| LlamaBackend::init().ok());
}

pub fn version() -> String {
    // SAFETY: both return static strings.
    let (llama, ggml) = unsafe { (owned(sys::llama_version()), owned(sys::ggml_version())) };
    format!("llama.cpp {llama}, ggml {ggml}, llama-cpp-sys-2 0.1.161")
}

/// The instruction sets and options that the back ends were compiled with.
pub fn instructions() -> Vec<String> {
    static INFO: OnceLock<String> = OnceLock::new();
    init();
    // SAFETY: the text lives in a static buffer that the next call rewrites; we call once.
    let info = INFO.get_or_init(|| unsafe { owned(sys::llama_print_system_info()) });
    let entries = info.split('|').filter_map(|entry| entry.rsplit(" : ").next());
    entries
        .map(|entry| entry.trim().trim_end_matches(" = 1").to_owned())
        .filter(|entry| !entry.is_empty())
        .collect()
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Device {
    pub name: String,
    pub description: String,
    pub is_gpu: bool,
    pub is_unified: bool,
    pub pci_id: Option<String>,
    pub total_bytes: Bytes,
    pub free_bytes: Bytes,
}

pub(super) fn handles() -> impl Iterator<Item = sys::ggml_backend_dev_t> {
    init();
    // SAFETY: the indices are in range, and devices are never freed.
    unsafe { (0..sys::ggml_backend_dev_count()).map(|index| sys::ggml_backend_dev_get(index)) }
}

pub(super) fn is_gpu(device: sys::ggml_backend_dev_t) -> bool {
    // SAFETY: devices are never freed.
    let kind = unsafe { sys::ggml_backend_dev_type(device) };
    [sys::GGML_BACKEND_DEVICE_TYPE_GPU, sys::GGML_BACKEND_DEVICE_TYPE_IGPU].contains(&kind)
}

pub fn has_gpu() -> bool {
    handles().any(is_gpu)
}

/// Asking a CUDA device for its memory takes some of it, so only devices in use are asked.
fn properties(device: sys::ggml_backend_dev_t) -> Device {
    // SAFETY: all zeros is a valid value, which ggml fills with strings that live as long as the device.
    unsafe {
        let mut properties = std::mem::zeroed();
        sys::ggml_backend_dev_get_props(device, &mut properties);
        let name = owned(properties.name);
        let is_apple_silicon = name.starts_with("MTL") && cfg!(target_arch = "aarch64");
        Device {
            description: owned(properties.description),
            is_gpu: is_gpu(device),
            is_unified: properties.type_ == sys::GGML_BACKEND_DEVICE_TYPE_IGPU || is_apple_silicon,
            pci_id: Some(owned(properties.device_id)).filter(|id| !id.is_empty()),
            total_bytes: Bytes(properties.memory_total as u64),
            free_bytes: Bytes(properties.memory_free as u64),
            name,
        }
    }
}

pub fn devices() -> Vec<Device> {
    handles().map(properties).collect()
}

/// The device's identity, with nothing on it yet.
pub fn describe(name: &str) -> Placed {
    match device_named(name).map(properties) {
        Ok(Device { description, pci_id, is_unified, .. }) => {
            Placed { description: Some(description), pci_id, is_unified, ..Placed::on(name) }
        }
        Err(_) => Placed::on(name),
    }
}

pub(super) fn device_named(name: &str) -> Result<sys::ggml_backend_dev_t> {
    init();
    // SAFETY: the name outlives the call.
    let device = unsafe { sys::ggml_backend_dev_by_name(c_string(name)?.as_ptr()) };
    if device.is_null() {
        let known: Vec<_> = devices().into_iter().map(|device| device.name).collect();
        let known = known.join(", ");
        return Err(Error::Unsupported(format!(
            "llama.cpp has no device {name}; this build has {known}"
        )));
    }
    Ok(device)
}

pub(super) fn buffer_type_named(name: &str) -> Result<sys::ggml_backend_buffer_type_t> {
    // SAFETY: devices and their buffer types are never freed.
    let known: Vec<_> = unsafe {
        let buffer_types = handles().map(|device| sys::ggml_backend_dev_buffer_type(device));
        buffer_types
            .map(|buffer_type| (owned(sys::ggml_backend_buft_name(buffer_type)), buffer_type))
            .collect()
    };
    let found = known.iter().find(|(known, _)| known == name);
    found.map(|(_, buffer_type)| *buffer_type).ok_or_else(|| {
        let known: Vec<_> = known.iter().map(|(name, _)| name.as_str()).collect();
        let known = known.join(", ");
        Error::Unsupported(format!("llama.cpp has no buffer type {name}; this build has {known}"))
    })
}

static NUMA_STRATEGY: OnceLock<Numa> = OnceLock::new();

/// The first strategy holds for the whole process.
pub(super) fn init_numa(numa: Numa) {
    let strategy = match numa {
        Numa::Distribute => sys::GGML_NUMA_STRATEGY_DISTRIBUTE,
        Numa::Isolate => sys::GGML_NUMA_STRATEGY_ISOLATE,
        Numa::Numactl => sys::GGML_NUMA_STRATEGY_NUMACTL,
    };
    NUMA_STRATEGY.get_or_init(|| {
        // SAFETY: no preconditions beyond an initialized back end.
        unsafe { sys::llama_numa_init(strategy) };
        numa
    });
}

pub(super) fn numa_strategy() -> Option<Numa> {
    NUMA_STRATEGY.get().copied()
}

/// Whether a strategy was chosen, and there are several nodes for it to work on.
pub(super) fn uses_numa() -> bool {
    // SAFETY: no preconditions.
    unsafe { sys::ggml_is_numa() }
}

/// Memory that the CPU can read counts as the CPU's.
pub(super) fn device_of(buffer_type: sys::ggml_backend_buffer_type_t) -> String {
    // SAFETY: buffer types and devices are never freed.
    unsafe {
        match sys::ggml_backend_buft_get_device(buffer_type) {
            device if device.is_null() || sys::ggml_backend_buft_is_host(buffer_type) => CPU.into(),
            device => owned(sys::ggml_backend_dev_name(device)),
        }
    }
}
