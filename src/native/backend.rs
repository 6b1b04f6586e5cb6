//! llama.cpp's process-wide state: its build, its devices and their buffer types.

use std::ffi::c_char;
use std::sync::{Mutex, Once, OnceLock, PoisonError};

use llama_cpp_2::llama_backend::LlamaBackend;
use serde::{Deserialize, Serialize};

use super::{c_string, log, owned, sys};
use crate::error::{Error, Result};
use crate::record::Numa;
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
    pub total_bytes: Bytes,
    pub free_bytes: Bytes,
}

pub fn devices() -> Vec<Device> {
    init();
    let devices = llama_cpp_2::list_llama_ggml_backend_devices().into_iter();
    devices
        .map(|device| Device {
            name: device.name,
            description: device.description,
            total_bytes: Bytes(device.memory_total as u64),
            free_bytes: Bytes(device.memory_free as u64),
        })
        .collect()
}

pub(super) fn device_named(name: &str) -> Result<sys::ggml_backend_dev_t> {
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
    // SAFETY: the indices are in range, and devices and their buffer types are never freed.
    let known: Vec<_> = unsafe {
        (0..sys::ggml_backend_dev_count())
            .map(|index| sys::ggml_backend_dev_buffer_type(sys::ggml_backend_dev_get(index)))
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

/// The first strategy holds for the whole process.
pub(super) fn init_numa(numa: Numa) {
    static INIT: Once = Once::new();
    let strategy = match numa {
        Numa::Distribute => sys::GGML_NUMA_STRATEGY_DISTRIBUTE,
        Numa::Isolate => sys::GGML_NUMA_STRATEGY_ISOLATE,
        Numa::Numactl => sys::GGML_NUMA_STRATEGY_NUMACTL,
    };
    // SAFETY: no preconditions beyond an initialized back end.
    INIT.call_once(|| unsafe { sys::llama_numa_init(strategy) });
}

/// Adds the devices of the RPC server at `HOST:PORT`.
pub(super) fn connect_rpc(endpoint: &str) -> Result<()> {
    type AddServer = unsafe extern "C" fn(*const c_char) -> sys::ggml_backend_reg_t;
    static CONNECTED: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let mut connected = CONNECTED.lock().unwrap_or_else(PoisonError::into_inner);
    if connected.iter().any(|known| known == endpoint) {
        return Ok(());
    }
    // SAFETY: `AddServer` is the signature in ggml-rpc.h, and each pointer is checked for null.
    unsafe {
        let rpc = sys::ggml_backend_reg_by_name(c"RPC".as_ptr());
        if rpc.is_null() {
            return Err(Error::Unsupported("this build has no RPC: build with GGML_RPC=ON".into()));
        }
        let address =
            sys::ggml_backend_reg_get_proc_address(rpc, c"ggml_backend_rpc_add_server".as_ptr());
        let add_server: Option<AddServer> = std::mem::transmute(address);
        let name = c_string(endpoint)?;
        let server = add_server.map(|add| add(name.as_ptr())).filter(|server| !server.is_null());
        sys::ggml_backend_register(server.ok_or_else(|| {
            Error::Engine(format!("cannot connect to the RPC server {endpoint}"))
        })?);
    }
    connected.push(endpoint.to_owned());
    Ok(())
}
