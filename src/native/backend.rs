//! llama.cpp's process-wide state: its build, its devices and their buffer types.

use std::sync::OnceLock;

use llama_cpp_2::llama_backend::LlamaBackend;
use serde::{Deserialize, Serialize};

use super::c_strings::{c_string, from_c_string};
use super::{log, sys};
use crate::error::{Error, Result};
use crate::record::{CPU, Numa, Placed};
use crate::units::Bytes;

/// Initializes llama.cpp. Only the first call does anything.
pub(super) fn init() {
    static BACKEND: OnceLock<Option<LlamaBackend>> = OnceLock::new();
    log::install();
    // This fails only if a program that uses us as a library has already initialized llama.cpp.
    BACKEND.get_or_init(|| LlamaBackend::init().ok());
}

pub fn version() -> String {
    // SAFETY: llama.cpp returns a static string.
    let llama = unsafe { from_c_string(sys::llama_version()) };
    // SAFETY: ggml returns a static string.
    let ggml = unsafe { from_c_string(sys::ggml_version()) };
    format!("llama.cpp {llama}, ggml {ggml}, llama-cpp-sys-2 0.1.161")
}

/// The instruction sets and options that the back ends were compiled with.
pub fn instructions() -> Vec<String> {
    static INFO: OnceLock<String> = OnceLock::new();
    init();
    // SAFETY: the text is in a static buffer that a second call would overwrite, and `INFO` ensures
    // that there is only one call.
    let info = INFO.get_or_init(|| unsafe { from_c_string(sys::llama_print_system_info()) });

    // The text reads "CPU : SSE3 = 1 | AVX2 = 1 | OPENMP = 1 | ".
    let mut options = Vec::new();
    for entry in info.split('|') {
        let without_backend = entry.rsplit(" : ").next().unwrap_or(entry);
        let option = without_backend.trim().trim_end_matches(" = 1");
        if !option.is_empty() {
            options.push(option.to_owned());
        }
    }
    options
}

/// A device that llama.cpp can compute on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Device {
    /// The name that `--device` takes, such as `CUDA0`.
    pub name: String,
    pub description: String,
    pub is_gpu: bool,
    /// Whether this is a GPU that shares the main memory, and has none of its own.
    pub is_unified: bool,
    pub pci_id: Option<String>,
    pub total_bytes: Bytes,
    pub free_bytes: Bytes,
}

/// Returns ggml's handle of every device.
pub(super) fn handles() -> impl Iterator<Item = sys::ggml_backend_dev_t> {
    init();
    // SAFETY: the indices are in range, and devices are never freed.
    unsafe { (0..sys::ggml_backend_dev_count()).map(|index| sys::ggml_backend_dev_get(index)) }
}

pub(super) fn is_gpu(device: sys::ggml_backend_dev_t) -> bool {
    // SAFETY: devices are never freed.
    let kind = unsafe { sys::ggml_backend_dev_type(device) };
    matches!(kind, sys::GGML_BACKEND_DEVICE_TYPE_GPU | sys::GGML_BACKEND_DEVICE_TYPE_IGPU)
}

pub fn has_gpu() -> bool {
    handles().any(is_gpu)
}

/// Asking a CUDA device for its free memory creates a CUDA context there, which takes some of that
/// memory. So a measurement calls this only for the devices that it uses.
fn properties(device: sys::ggml_backend_dev_t) -> Device {
    // SAFETY: all zeros is a valid value, which ggml fills with strings that live as long as the device.
    unsafe {
        let mut properties = std::mem::zeroed();
        sys::ggml_backend_dev_get_props(device, &mut properties);
        let name = from_c_string(properties.name);
        let pci_id = from_c_string(properties.device_id);
        // Metal's devices are called MTL0, MTL1 and so on.
        let is_apple_silicon = name.starts_with("MTL") && cfg!(target_arch = "aarch64");
        Device {
            description: from_c_string(properties.description),
            is_gpu: is_gpu(device),
            is_unified: properties.type_ == sys::GGML_BACKEND_DEVICE_TYPE_IGPU || is_apple_silicon,
            pci_id: if pci_id.is_empty() { None } else { Some(pci_id) },
            total_bytes: Bytes(properties.memory_total as u64),
            free_bytes: Bytes(properties.memory_free as u64),
            name,
        }
    }
}

pub fn devices() -> Vec<Device> {
    handles().map(properties).collect()
}

/// Starts a device's entry in a row's placement. The entry has no layers and no bytes yet.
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

/// Finds the buffer type that a rule of `-ot` names, such as `CPU` or `CUDA0`.
pub(super) fn buffer_type_named(name: &str) -> Result<sys::ggml_backend_buffer_type_t> {
    let mut known = Vec::new();
    for device in handles() {
        // SAFETY: devices are never freed.
        let buffer_type = unsafe { sys::ggml_backend_dev_buffer_type(device) };
        // SAFETY: buffer types and their names are never freed.
        let type_name = unsafe { from_c_string(sys::ggml_backend_buft_name(buffer_type)) };
        if type_name == name {
            return Ok(buffer_type);
        }
        known.push(type_name);
    }
    let known = known.join(", ");
    Err(Error::Unsupported(format!("llama.cpp has no buffer type {name}; this build has {known}")))
}

static NUMA_STRATEGY: OnceLock<Numa> = OnceLock::new();

/// Sets the strategy of `--numa`. llama.cpp takes one for each process, so later calls do nothing.
pub(super) fn init_numa(numa: Numa) {
    let strategy = match numa {
        Numa::Distribute => sys::GGML_NUMA_STRATEGY_DISTRIBUTE,
        Numa::Isolate => sys::GGML_NUMA_STRATEGY_ISOLATE,
        Numa::Numactl => sys::GGML_NUMA_STRATEGY_NUMACTL,
    };
    NUMA_STRATEGY.get_or_init(|| {
        // SAFETY: the call needs only that llama.cpp is initialized.
        unsafe { sys::llama_numa_init(strategy) };
        numa
    });
}

pub(super) fn numa_strategy() -> Option<Numa> {
    NUMA_STRATEGY.get().copied()
}

/// Whether a strategy was chosen, and the machine has several NUMA nodes.
pub(super) fn uses_numa() -> bool {
    // SAFETY: the function only reads a global.
    unsafe { sys::ggml_is_numa() }
}

/// Returns the name of the device whose memory a buffer type uses. A GPU's pinned buffers are in
/// main memory, and so count as the CPU's.
pub(super) fn device_of(buffer_type: sys::ggml_backend_buffer_type_t) -> String {
    // SAFETY: buffer types and devices are never freed.
    unsafe {
        let device = sys::ggml_backend_buft_get_device(buffer_type);
        if device.is_null() || sys::ggml_backend_buft_is_host(buffer_type) {
            return CPU.into();
        }
        from_c_string(sys::ggml_backend_dev_name(device))
    }
}
