//! Gives the scratch buffer of ggml's CPU back end a fixed alignment, so that rates are repeatable.
//!
//! ggml takes that buffer from `new[]`, which aligns it to only 16 bytes. With AVX-512, attention
//! takes 40% longer unless the buffer happens to start on a cache line. So a rate would depend on
//! what the process had allocated before.
//!
//! In llama.cpp's own programs, the buffer usually starts 16 bytes into a page, because glibc puts a
//! large block there. To measure what their users get, scratch.cpp always puts our buffer there too.
//! The usual place is known only for Linux, so on other systems nothing is changed.

use super::{backend, sys};
use crate::error::Result;
use crate::record::CPU;
use crate::units::Bytes;

const CACHE_LINE_BYTES: usize = 64;
const FIXES_ALIGNMENT: bool = cfg!(target_os = "linux");

// These are defined in scratch.cpp.
unsafe extern "C" {
    fn dyno_fix_scratch(cpu_backend: sys::ggml_backend_t) -> usize;
    fn dyno_fix_scratch_of_later_backends(cpu_device: sys::ggml_backend_dev_t);
}

/// Fixes the alignment of a back end's scratch buffer, and returns the buffer's offset within a
/// cache line. Returns `None`, and changes nothing, for a back end other than the CPU's.
///
/// # Safety
/// `backend` is alive, and is not computing.
pub(super) unsafe fn fix(backend: sys::ggml_backend_t) -> Option<Bytes> {
    // SAFETY: the back end is alive and idle, and scratch.cpp gets only a CPU back end.
    unsafe {
        if !FIXES_ALIGNMENT || !sys::ggml_backend_is_cpu(backend) {
            return None;
        }
        let address = dyno_fix_scratch(backend);
        Some(Bytes((address % CACHE_LINE_BYTES) as u64))
    }
}

/// Fixes the alignment in every CPU back end that this process creates from now on. That is for
/// back ends that we never get to see, such as those inside llama.cpp's RPC server.
pub fn fix_in_later_backends() -> Result<()> {
    let cpu = backend::device_named(CPU)?;
    if FIXES_ALIGNMENT {
        // SAFETY: this is the CPU's device, which is never freed.
        unsafe { dyno_fix_scratch_of_later_backends(cpu) };
    }
    Ok(())
}
