//! Both ends of llama.cpp's RPC, which has no bindings and is reached by name.

use std::convert::Infallible;
use std::ffi::{CStr, c_char, c_void};
use std::net::{SocketAddrV4, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use super::{backend, c_string, sys};
use crate::error::{Error, Result};
use crate::record::{CPU, LoadSettings};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

fn function(name: &CStr) -> Result<*mut c_void> {
    backend::init();
    // SAFETY: the names outlive the calls, and the registry is checked for null.
    let address = unsafe {
        let rpc = sys::ggml_backend_reg_by_name(c"RPC".as_ptr());
        (!rpc.is_null()).then(|| sys::ggml_backend_reg_get_proc_address(rpc, name.as_ptr()))
    };
    address
        .filter(|address| !address.is_null())
        .ok_or_else(|| Error::Unsupported("this build has no RPC: build with GGML_RPC=ON".into()))
}

/// Adds the devices of the servers at these `HOST:PORT`s.
pub(super) fn connect(load: &LoadSettings) -> Result<()> {
    static CONNECTED: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let mut connected = CONNECTED.lock().unwrap_or_else(PoisonError::into_inner);
    // A server cannot be removed, and llama.cpp would use it unasked.
    if load.devices.is_none() && connected.iter().any(|known| !load.rpc.contains(known)) {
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
    type AddServer = unsafe extern "C" fn(*const c_char) -> sys::ggml_backend_reg_t;
    let failed = |cause: String| {
        Error::Engine(format!("cannot connect to the RPC server {endpoint}: {cause}"))
    };
    // llama.cpp would wait without limit, and then not say why it failed. It speaks only IPv4.
    let address = endpoint.to_socket_addrs().and_then(|mut all| {
        all.find(|address| address.is_ipv4()).ok_or(std::io::ErrorKind::NotFound.into())
    });
    address
        .and_then(|address| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT))
        .map_err(|cause| failed(cause.to_string()))?;
    // SAFETY: `AddServer` is the signature in ggml-rpc.h, and the result is checked for null.
    unsafe {
        let add_server = std::mem::transmute::<*mut c_void, AddServer>(function(
            c"ggml_backend_rpc_add_server",
        )?);
        let server = add_server(c_string(endpoint)?.as_ptr());
        if server.is_null() {
            return Err(failed("it offers no device, or speaks another version".into()));
        }
        sys::ggml_backend_register(server);
    }
    Ok(())
}

/// Lends the devices to one client after another. Without names: every GPU, or else the CPU.
pub fn serve(address: SocketAddrV4, devices: &[String], threads: u32) -> Result<Infallible> {
    type StartServer = unsafe extern "C" fn(
        *const c_char,
        *const c_char,
        usize,
        usize,
        *mut sys::ggml_backend_dev_t,
    );
    let mut devices =
        devices.iter().map(|name| backend::device_named(name)).collect::<Result<Vec<_>>>()?;
    if devices.is_empty() {
        devices.extend(backend::handles().filter(|&device| backend::is_gpu(device)));
    }
    if devices.is_empty() {
        devices.push(backend::device_named(CPU)?);
    }
    // llama.cpp would not say why it cannot.
    TcpListener::bind(address)
        .map_err(|cause| Error::Usage(format!("cannot listen on {address}: {cause}")))?;
    let endpoint = c_string(&address.to_string())?;
    super::scratch::fix_in_later_backends()?;
    // SAFETY: `StartServer` is the signature in ggml-rpc.h. A null folder means no cache of tensors.
    unsafe {
        let start = std::mem::transmute::<*mut c_void, StartServer>(function(
            c"ggml_backend_rpc_start_server",
        )?);
        start(
            endpoint.as_ptr(),
            std::ptr::null(),
            threads as usize,
            devices.len(),
            devices.as_mut_ptr(),
        );
    }
    Err(Error::Engine("the RPC server stopped".into()))
}
