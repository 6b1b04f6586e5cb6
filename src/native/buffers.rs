//! llama.cpp's own account of the memory that a context and its model hold.

use std::ffi::c_void;

use super::context::Context;
use super::{backend, sys};
use crate::record::CPU;
use crate::units::Bytes;

/// The bytes in one type of buffer, by what they are used for.
#[derive(Debug)]
pub struct BufferUse {
    pub device: String,
    /// Whether this is the CPU's buffer of weights that were rearranged for faster kernels.
    pub is_repacked: bool,
    pub model: Bytes,
    /// The KV cache and the recurrent state together.
    pub cache: Bytes,
    pub compute: Bytes,
}

/// The callback that the shim calls once for each type of buffer.
type OnBufferType = unsafe extern "C" fn(
    user_data: *mut c_void,
    buffer_type: sys::ggml_backend_buffer_type_t,
    model_bytes: usize,
    cache_bytes: usize,
    compute_bytes: usize,
);

// This is defined in shim.cpp.
unsafe extern "C" {
    fn dyno_memory_breakdown(
        context: *const sys::llama_context,
        callback: OnBufferType,
        user_data: *mut c_void,
    );
}

impl Context {
    /// Lists the memory of this context and its model, with an entry for each type of buffer.
    pub fn buffers(&self) -> Vec<BufferUse> {
        let mut list: Vec<BufferUse> = Vec::new();
        // SAFETY: the shim calls `add_to_list` only before it returns, while `list` is alive.
        unsafe { dyno_memory_breakdown(self.raw(), add_to_list, (&raw mut list).cast()) };
        list
    }
}

/// # Safety
/// `list` points to a `Vec<BufferUse>`.
unsafe extern "C" fn add_to_list(
    list: *mut c_void,
    buffer_type: sys::ggml_backend_buffer_type_t,
    model_bytes: usize,
    cache_bytes: usize,
    compute_bytes: usize,
) {
    // SAFETY: the caller guarantees the type behind the pointer.
    let list = unsafe { &mut *list.cast::<Vec<BufferUse>>() };
    // ggml calls a buffer "host" if it holds plain tensors in main memory. A repacked one does not.
    // SAFETY: buffer types are never freed.
    let is_host = unsafe { sys::ggml_backend_buft_is_host(buffer_type) };
    let device = backend::device_of(buffer_type);
    list.push(BufferUse {
        is_repacked: device == CPU && !is_host,
        device,
        model: Bytes(model_bytes as u64),
        cache: Bytes(cache_bytes as u64),
        compute: Bytes(compute_bytes as u64),
    });
}
