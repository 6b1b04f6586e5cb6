//! llama.cpp's account of the buffers that a context and its model hold.

use std::ffi::c_void;

use super::context::Context;
use super::{backend, sys};
use crate::record::CPU;
use crate::units::Bytes;

/// The bytes in one type of buffer.
#[derive(Debug)]
pub struct BufferUse {
    pub device: String,
    pub is_repacked: bool,
    pub model: Bytes,
    /// KV cache and recurrent state together.
    pub cache: Bytes,
    pub compute: Bytes,
}

impl Context {
    /// The engine's own account of the model's and this context's buffers.
    pub fn buffers(&self) -> Vec<BufferUse> {
        type Each =
            unsafe extern "C" fn(*mut c_void, sys::ggml_backend_buffer_type_t, usize, usize, usize);
        unsafe extern "C" {
            fn dyno_memory_breakdown(
                context: *const sys::llama_context,
                each: Each,
                user: *mut c_void,
            );
        }
        unsafe extern "C" fn collect(
            list: *mut c_void,
            buffer_type: sys::ggml_backend_buffer_type_t,
            model: usize,
            cache: usize,
            compute: usize,
        ) {
            // SAFETY: `list` is the vector below; buffer types and devices are never freed.
            unsafe {
                let is_host = sys::ggml_backend_buft_is_host(buffer_type);
                let device = backend::device_of(buffer_type);
                (*list.cast::<Vec<BufferUse>>()).push(BufferUse {
                    is_repacked: device == CPU && !is_host,
                    device,
                    model: Bytes(model as u64),
                    cache: Bytes(cache as u64),
                    compute: Bytes(compute as u64),
                });
            }
        }
        let mut list: Vec<BufferUse> = Vec::new();
        // SAFETY: the shim calls `collect` only before it returns.
        unsafe { dyno_memory_breakdown(self.raw(), collect, (&raw mut list).cast()) };
        list
    }
}
