//! The client and the server of llama.cpp's RPC back end, which computes on other machines.

use std::convert::Infallible;
use std::ffi::{CStr, c_char, c_void};
use std::io;
use std::net::{SocketAddr, SocketAddrV4, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use super::c_strings::c_string;
use super::{backend, scratch, sys};
use crate::error::{Error, Result};
use crate::record::{CPU, LoadSettings};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// The signature of `ggml_backend_rpc_add_server` in ggml-rpc.h.
type AddServer = unsafe extern "C" fn(endpoint: *const c_char) -> sys::ggml_backend_reg_t;

/// The signature of `ggml_backend_rpc_start_server` in ggml-rpc.h.
type StartServer = unsafe extern "C" fn(
    endpoint: *const c_char,
    cache_folder: *const c_char,
    threads: usize,
    device_count: usize,
    devices: *mut sys::ggml_backend_dev_t,
);

/// Looks up a function of the RPC back end by its name. llama-cpp-sys-2 has no bindings for them.
fn find_function(name: &CStr) -> Result<*mut c_void> {
    let registry = backend::registry("--rpc")?;
    // SAFETY: the name outlives the call.
    let rpc = unsafe { (registry.ggml_backend_reg_by_name)(c"RPC".as_ptr()) };
    if !rpc.is_null() {
        // SAFETY: the back end exists, and the name outlives the call.
        let address = unsafe { (registry.ggml_backend_reg_get_proc_address)(rpc, name.as_ptr()) };
        if !address.is_null() {
            return Ok(address);
        }
    }
    Err(Error::Unsupported("this build has no RPC: build with GGML_RPC=ON".into()))
}

/// Adds the devices of the servers that `load.rpc` names, each as `HOST:PORT`, to llama.cpp's.
pub(super) fn connect(load: &LoadSettings) -> Result<()> {
    static CONNECTED: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let mut connected = CONNECTED.lock().unwrap_or_else(PoisonError::into_inner);
    // llama.cpp cannot forget a server. Unless the devices are named, it would also put layers on
    // a server that an earlier model used and this one did not ask for.
    let has_unwanted_server = connected.iter().any(|endpoint| !load.rpc.contains(endpoint));
    if has_unwanted_server && load.devices.is_none() {
        return Err(Error::Unsupported(
            "this process has used other RPC servers; name the devices to use".into(),
        ));
    }
    for endpoint in &load.rpc {
        if !connected.contains(endpoint) {
            add_server(endpoint)?;
            connected.push(endpoint.clone());
        }
    }
    Ok(())
}

fn add_server(endpoint: &str) -> Result<()> {
    let cannot_connect = |cause: &str| {
        Error::Engine(format!("cannot connect to the RPC server {endpoint}: {cause}"))
    };
    if let Err(cause) = try_connecting(endpoint) {
        return Err(cannot_connect(&cause.to_string()));
    }
    let address = find_function(c"ggml_backend_rpc_add_server")?;
    // SAFETY: `AddServer` is the function's signature, and the result is checked for null.
    unsafe {
        let add_server = std::mem::transmute::<*mut c_void, AddServer>(address);
        let server = add_server(c_string(endpoint)?.as_ptr());
        if server.is_null() {
            return Err(cannot_connect("it offers no device, or speaks another version"));
        }
        (backend::registry("--rpc")?.ggml_backend_register)(server);
    }
    Ok(())
}

/// Connects and hangs up again, to learn whether a server can be reached. llama.cpp would wait
/// without a time limit, and then not say why it failed.
fn try_connecting(endpoint: &str) -> io::Result<()> {
    // llama.cpp's RPC supports only IPv4.
    let Some(address) = endpoint.to_socket_addrs()?.find(SocketAddr::is_ipv4) else {
        return Err(io::ErrorKind::NotFound.into());
    };
    TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)?;
    Ok(())
}

/// Runs a server that offers the named devices to one client after another. Without names, it
/// offers every GPU, or the CPU if there is no GPU. It returns only if it fails.
pub fn serve(address: SocketAddrV4, device_names: &[String], threads: u32) -> Result<Infallible> {
    let mut devices = Vec::new();
    for name in device_names {
        devices.push(backend::device_named(name)?.raw);
    }
    if devices.is_empty() {
        let gpus = backend::handles().into_iter().filter(|device| device.is_gpu());
        devices.extend(gpus.map(|device| device.raw));
    }
    if devices.is_empty() {
        devices.push(backend::device_named(CPU)?.raw);
    }
    // llama.cpp would not say why it cannot listen, so the port is tried here and released again.
    TcpListener::bind(address)
        .map_err(|cause| Error::Usage(format!("cannot listen on {address}: {cause}")))?;
    let endpoint = c_string(&address.to_string())?;
    scratch::fix_in_later_backends()?;

    let function = find_function(c"ggml_backend_rpc_start_server")?;
    let no_cache_folder = std::ptr::null();
    // SAFETY: `StartServer` is the function's signature, and the arguments outlive the call.
    unsafe {
        let start_server = std::mem::transmute::<*mut c_void, StartServer>(function);
        start_server(
            endpoint.as_ptr(),
            no_cache_folder,
            threads as usize,
            devices.len(),
            devices.as_mut_ptr(),
        );
    }
    Err(Error::Engine("the RPC server stopped".into()))
}
