//! llama.cpp's process-wide state: its build, its devices and their buffer types.

use std::ffi::c_char;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use super::api::{Origin, Registry, api, lacks};
use super::c_strings::{c_string, from_c_string};
use super::sys;
use crate::error::{Error, Result};
use crate::record::{CPU, Numa, Placed};
use crate::system::{self, HostMemory};
use crate::units::Bytes;

/// Initializes llama.cpp. Only the first call does anything.
pub(super) fn init() {
    api();
}

/// Calls a function that returns a static string, if the build has that function.
fn text_from(function: Option<unsafe extern "C" fn() -> *const c_char>) -> Option<String> {
    // SAFETY: the function takes no arguments, and returns a static string.
    function.map(|function| unsafe { from_c_string(function()) })
}

/// The version of the llama.cpp that was compiled into this program.
pub fn bundled_version() -> String {
    let llama = text_from(Some(sys::llama_version)).unwrap_or_default();
    let ggml = text_from(Some(sys::ggml_version)).unwrap_or_default();
    format!("llama.cpp {llama}, ggml {ggml}, llama-cpp-sys-2 0.1.161")
}

/// The version of the llama.cpp that this process runs, as far as the build tells it.
pub fn version() -> String {
    if is_bundled() {
        return bundled_version();
    }
    let mut version = "llama.cpp".to_owned();
    if let Some(llama) = text_from(api().llama_version) {
        version += &format!(" {llama}");
    }
    if let Some(ggml) = text_from(api().ggml_version) {
        version += &format!(", ggml {ggml}");
    }
    version
}

/// The abbreviated commit of the repository that ggml was compiled in, if the build knows it.
pub fn commit() -> Option<String> {
    text_from(api().ggml_commit).filter(|commit| !commit.is_empty() && commit != "unknown")
}

/// Whether this process runs the bundled llama.cpp, and not a build of the user's.
pub fn is_bundled() -> bool {
    api().is_bundled()
}

pub fn layout_origin() -> Origin {
    api().origin
}

/// The names of the back ends, such as `CUDA` and `CPU`.
pub fn backends() -> Vec<String> {
    let Some(registry) = &api().registry else {
        let gpu = has_gpu().then_some("GPU");
        return gpu.into_iter().chain([CPU]).map(str::to_owned).collect();
    };
    // SAFETY: the indices are in range, and back ends and their names are never freed.
    unsafe {
        let all =
            (0..(registry.ggml_backend_reg_count)()).map(|it| (registry.ggml_backend_reg_get)(it));
        all.map(|backend| from_c_string((registry.ggml_backend_reg_name)(backend))).collect()
    }
}

/// The instruction sets and options that the back ends were compiled with.
pub fn instructions() -> Vec<String> {
    static INFO: OnceLock<String> = OnceLock::new();
    // A second call would overwrite the static buffer that holds the text, so there is only one.
    let info =
        INFO.get_or_init(|| text_from(Some(api().llama_print_system_info)).unwrap_or_default());

    // The text reads "CPU : SSE3 = 1 | AVX2 = 1 | OPENMP = 1 | ".
    let mut options = Vec::new();
    for entry in info.split('|') {
        let without_backend = entry.rsplit(" : ").next().unwrap_or(entry);
        let option = without_backend.trim().trim_end_matches(" = 1");
        // ik_llama.cpp also lists what it lacks.
        if !option.is_empty() && !option.ends_with(" = 0") {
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

impl Device {
    /// The CPU with the main memory. ggml's own entry for it calls all of that memory free.
    pub fn cpu() -> Self {
        let memory = HostMemory::read();
        Self {
            name: CPU.into(),
            description: system::cpu_name().unwrap_or_default(),
            is_gpu: false,
            is_unified: false,
            pci_id: None,
            total_bytes: memory.total,
            free_bytes: memory.available,
        }
    }
}

/// Returns ggml's list of devices. `flag` is the setting that needs it.
pub(super) fn registry(flag: &str) -> Result<&'static Registry> {
    api().registry.as_ref().ok_or_else(|| lacks(flag, "ggml's list of devices"))
}

/// One of ggml's devices, which are never freed.
#[derive(Clone, Copy)]
pub(super) struct Handle {
    pub raw: sys::ggml_backend_dev_t,
    registry: &'static Registry,
}

pub(super) fn handles() -> Vec<Handle> {
    let Some(registry) = &api().registry else { return Vec::new() };
    // SAFETY: the indices are in range.
    unsafe {
        let indices = 0..(registry.ggml_backend_dev_count)();
        indices
            .map(|index| Handle { raw: (registry.ggml_backend_dev_get)(index), registry })
            .collect()
    }
}

/// Whether devices have a PCI id, and can be of the type "integrated GPU". ggml added both in one
/// change, which made the struct of properties longer and renumbered the types.
fn has_device_ids() -> bool {
    static HAS: OnceLock<bool> = OnceLock::new();
    *HAS.get_or_init(|| {
        let untouched = std::ptr::dangling();
        device_named(CPU).is_ok_and(|cpu| cpu.raw_properties(untouched).device_id != untouched)
    })
}

impl Handle {
    fn name(self) -> String {
        // SAFETY: the device is alive, and so is its name.
        unsafe { from_c_string((self.registry.ggml_backend_dev_name)(self.raw)) }
    }

    pub fn is_gpu(self) -> bool {
        // SAFETY: the device is alive.
        let kind = unsafe { (self.registry.ggml_backend_dev_type)(self.raw) };
        kind == sys::GGML_BACKEND_DEVICE_TYPE_GPU
            || (kind == sys::GGML_BACKEND_DEVICE_TYPE_IGPU && has_device_ids())
    }

    /// A build without PCI ids leaves `device_id` at the value that is given here.
    fn raw_properties(self, device_id: *const c_char) -> sys::ggml_backend_dev_props {
        // SAFETY: all zeros is a valid value. The second element is room for a build whose struct
        // is longer than the bundled one's.
        unsafe {
            let mut properties: [sys::ggml_backend_dev_props; 2] = std::mem::zeroed();
            properties[0].device_id = device_id;
            (self.registry.ggml_backend_dev_get_props)(self.raw, properties.as_mut_ptr());
            properties[0]
        }
    }

    /// Asking a CUDA device for its free memory creates a CUDA context there, which takes some of
    /// that memory. So a measurement calls this only for the devices that it uses.
    fn properties(self) -> Device {
        let properties = self.raw_properties(std::ptr::null());
        // SAFETY: each string is null, or lives as long as the device.
        let [name, description, pci_id] = unsafe {
            [properties.name, properties.description, properties.device_id]
                .map(|it| from_c_string(it))
        };
        // Metal's devices are called MTL0, MTL1 and so on.
        let is_apple_silicon = name.starts_with("MTL") && cfg!(target_arch = "aarch64");
        let is_integrated = self.is_gpu() && properties.type_ == sys::GGML_BACKEND_DEVICE_TYPE_IGPU;
        Device {
            name,
            description,
            is_gpu: self.is_gpu(),
            is_unified: is_integrated || is_apple_silicon,
            pci_id: if pci_id.is_empty() { None } else { Some(pci_id) },
            total_bytes: Bytes(properties.memory_total as u64),
            free_bytes: Bytes(properties.memory_free as u64),
        }
    }
}

pub fn has_gpu() -> bool {
    match api().registry {
        Some(_) => handles().into_iter().any(Handle::is_gpu),
        // SAFETY: the function takes no arguments.
        None => unsafe { (api().llama_supports_gpu_offload)() },
    }
}

pub fn devices() -> Vec<Device> {
    if api().registry.is_some() {
        return handles().into_iter().map(Handle::properties).collect();
    }
    vec![Device::cpu()]
}

/// Returns `None` if there is no such device.
pub fn device(name: &str) -> Option<Device> {
    handles().into_iter().find(|handle| handle.name() == name).map(Handle::properties)
}

/// Whether this build lets us choose its devices.
pub fn lists_devices() -> bool {
    api().registry.is_some()
}

/// With `-sm tensor`, ggml joins the GPUs into one device named `Meta()`, and only the log of the
/// model's load lists them. This returns the names of those GPUs, or else the one name that it is given.
pub(super) fn members(device: &str, load_log: &str) -> Vec<String> {
    let mut names = Vec::new();
    if device.starts_with("Meta(") {
        let lines = regex::regex!(r"(?m)^\w+: - device \d+: (\S+)").captures_iter(load_log);
        names.extend(lines.map(|line| line[1].to_owned()));
    }
    if names.is_empty() { vec![device.to_owned()] } else { names }
}

/// Starts a device's entry in a row's placement. The entry has no layers and no bytes yet.
pub fn describe(name: &str) -> Placed {
    match device(name) {
        Some(Device { description, pci_id, is_unified, .. }) => {
            Placed { description: Some(description), pci_id, is_unified, ..Placed::on(name) }
        }
        None => Placed::on(name),
    }
}

pub(super) fn device_named(name: &str) -> Result<Handle> {
    let registry = registry("-dev")?;
    // SAFETY: the name outlives the call.
    let raw = unsafe { (registry.ggml_backend_dev_by_name)(c_string(name)?.as_ptr()) };
    if raw.is_null() {
        let known: Vec<_> = handles().into_iter().map(Handle::name).collect();
        let known = known.join(", ");
        return Err(Error::Unsupported(format!(
            "llama.cpp has no device {name}; this build has {known}"
        )));
    }
    Ok(Handle { raw, registry })
}

/// Finds the buffer type that a rule of `-ot` names, such as `CPU` or `CUDA0`.
pub(super) fn buffer_type_named(name: &str) -> Result<sys::ggml_backend_buffer_type_t> {
    if name == CPU {
        // SAFETY: the function only returns a static object.
        return Ok(unsafe { (api().ggml_backend_cpu_buffer_type)() });
    }
    let registry = registry("-ot for other buffers than CPU")?;
    let mut known = Vec::new();
    for device in handles() {
        // SAFETY: devices are never freed.
        let buffer_type = unsafe { (registry.ggml_backend_dev_buffer_type)(device.raw) };
        // SAFETY: buffer types and their names are never freed.
        let type_name = unsafe { from_c_string((registry.ggml_backend_buft_name)(buffer_type)) };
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
        unsafe { (api().llama_numa_init)(strategy) };
        numa
    });
}

pub(super) fn numa_strategy() -> Option<Numa> {
    NUMA_STRATEGY.get().copied()
}

/// Whether a strategy was chosen, and the machine has several NUMA nodes.
pub(super) fn uses_numa() -> bool {
    // SAFETY: the function only reads a global.
    api().ggml_is_numa.is_some_and(|is_numa| unsafe { is_numa() })
}

/// Returns the name of the device whose memory a buffer type uses. A GPU's pinned buffers are in
/// main memory, and so count as the CPU's.
pub(super) fn device_of(buffer_type: sys::ggml_backend_buffer_type_t) -> String {
    let registry = api().registry.as_ref().expect("only builds with a registry hand out buffers");
    // SAFETY: buffer types and devices are never freed.
    unsafe {
        let device = (registry.ggml_backend_buft_get_device)(buffer_type);
        if device.is_null() || (registry.ggml_backend_buft_is_host)(buffer_type) {
            return CPU.into();
        }
        from_c_string((registry.ggml_backend_dev_name)(device))
    }
}
