//! Fixes where the CPU back end's scratch buffer starts.
//!
//! ggml takes that buffer from `new[]`, which aligns it to 16 bytes. With AVX-512, attention takes
//! 40% longer unless the buffer happens to start on a cache line, so the heap's history would decide
//! rates. llama.cpp's own programs usually get 16 bytes past the start of a page, which is where glibc
//! puts a large block. Our back ends always get that, and the program's allocator is left as it is.
//!
//! The usual place is known only for Linux, so elsewhere the buffer stays where it lands.

use super::{backend, sys};
use crate::error::Result;
use crate::record::CPU;
use crate::units::Bytes;

const CACHE_LINE: usize = 64;
const IS_FIXED: bool = cfg!(target_os = "linux");

unsafe extern "C" {
    fn dyno_fix_scratch(cpu_backend: sys::ggml_backend_t) -> usize;
    fn dyno_fix_scratch_of_later_backends(cpu_device: sys::ggml_backend_dev_t);
}

/// Returns how far past the start of a cache line the buffer now starts, if this is a CPU back end.
///
/// # Safety
/// `backend` is alive, and is not computing.
pub(super) unsafe fn fix(backend: sys::ggml_backend_t) -> Option<Bytes> {
    // SAFETY: the caller's promise, and the shim gets only the kind of back end that it knows.
    unsafe {
        if !IS_FIXED || !sys::ggml_backend_is_cpu(backend) {
            return None;
        }
        Some(Bytes((dyno_fix_scratch(backend) % CACHE_LINE) as u64))
    }
}

/// Fixes the buffer of the back ends that others will make in this process, such as an RPC server.
pub fn fix_in_later_backends() -> Result<()> {
    let cpu = backend::device_named(CPU)?;
    if IS_FIXED {
        // SAFETY: this is the CPU's device, which is never freed.
        unsafe { dyno_fix_scratch_of_later_backends(cpu) };
    }
    Ok(())
}
