//! Gives the scratch buffer of ggml's CPU back end a fixed alignment, so that rates are repeatable.
//!
//! ggml takes that buffer from `new[]`, which aligns it to only 16 bytes. With AVX-512, attention
//! takes 40% longer unless the buffer happens to start on a cache line. So a rate would depend on
//! what the process had allocated before.
//!
//! In llama.cpp's own programs, the buffer usually starts 16 bytes into a page, because glibc puts a
//! block there when it maps new memory for it. To measure what their users get, we give each new
//! back end a block so large that glibc always maps it. Pages that ggml never touches cost nothing,
//! and if ggml needs a still larger block, that one is mapped too.
//! The usual place is known only for Linux, so on other systems nothing is changed.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use super::api::api;
use super::{backend, sys};
use crate::error::Result;
use crate::record::CPU;
use crate::units::Bytes;

const FIXES_ALIGNMENT: bool = cfg!(target_os = "linux");
const CACHE_LINE_BYTES: usize = 64;
const PAGE_BYTES: usize = 4096;
const USUAL_OFFSET_IN_PAGE: usize = 16;
/// glibc raises the size from which it maps blocks as a program runs, but never beyond 32 MiB.
const BLOCK_BYTES: usize = (32 << 20) + PAGE_BYTES;

/// The start of ggml's `ggml_backend_cpu_context`, which no header declares.
#[repr(C)]
struct CpuState {
    n_threads: c_int,
    threadpool: *mut c_void,
    /// This is the scratch buffer.
    work_data: *mut c_void,
    work_size: usize,
    abort_callback: *mut c_void,
    abort_callback_data: *mut c_void,
}

/// Finds a CPU back end's state. A back end starts with a table of functions, whose length differs
/// between versions. The pointers to its device and to its state follow.
///
/// # Safety
/// `backend` is alive.
unsafe fn state_of(backend: sys::ggml_backend_t) -> Option<*mut CpuState> {
    const MOST_FUNCTIONS: usize = 64;
    let cpu = backend::device_named(CPU).ok()?.raw;
    let words = backend.cast::<*mut c_void>();
    // SAFETY: the back end holds the pointer to its device, so the search ends within it.
    unsafe {
        if (api().registry.as_ref()?.ggml_backend_get_device)(backend) != cpu {
            return None;
        }
        let device_index = (0..MOST_FUNCTIONS).find(|&index| *words.add(index) == cpu.cast())?;
        Some((*words.add(device_index + 1)).cast())
    }
}

/// Gives a back end that has not yet computed its scratch buffer, which it frees when it ends.
/// Returns the buffer's offset within a cache line.
fn give_buffer(state: &mut CpuState) -> Option<Bytes> {
    const MOST_TRIES: usize = 8;
    if !state.work_data.is_null() || state.work_size != 0 {
        return None;
    }
    // glibc prefers a free stretch of its heap to a new mapping. Such blocks are set aside until
    // none is left.
    let mut blocks = Vec::new();
    // SAFETY: each block is freed once, either here or by ggml's `delete[]`, which calls `free`.
    unsafe {
        let mut block = libc::malloc(BLOCK_BYTES);
        while block.addr() % PAGE_BYTES != USUAL_OFFSET_IN_PAGE && blocks.len() < MOST_TRIES {
            blocks.push(block);
            block = libc::malloc(BLOCK_BYTES);
        }
        for unused in blocks {
            libc::free(unused);
        }
        if block.is_null() {
            return None;
        }
        (state.work_data, state.work_size) = (block, BLOCK_BYTES);
        Some(Bytes((block.addr() % CACHE_LINE_BYTES) as u64))
    }
}

/// Fixes the alignment in a new context of any build, and returns the buffer's offset within a
/// cache line. Returns `None`, and changes nothing, if the build's back end is not laid out as expected.
///
/// # Safety
/// `context` is alive, has no abort callback, and has not yet computed.
pub(super) unsafe fn fix_in_context(context: *mut sys::llama_context) -> Option<Bytes> {
    let api = api();
    let registry = api.registry.as_ref().filter(|_| FIXES_ALIGNMENT)?;
    // SAFETY: the context owns its scheduler and its back ends, and is idle.
    unsafe {
        let scheduler = api.scheduler_of?(context);
        // llama.cpp always puts the CPU's back end last.
        let last = (registry.ggml_backend_sched_get_n_backends)(scheduler) - 1;
        let state = state_of((registry.ggml_backend_sched_get_backend)(scheduler, last))?;

        // If a value that llama.cpp stores turns up in the expected field, the layout is right.
        let marker = context.cast();
        (api.llama_set_abort_callback)(context, None, marker);
        let is_as_expected = (*state).abort_callback_data == marker;
        (api.llama_set_abort_callback)(context, None, ptr::null_mut());
        if is_as_expected { give_buffer(&mut *state) } else { None }
    }
}

/// Creates a CPU back end of the bundled llama.cpp, with its alignment fixed.
pub(super) extern "C" fn new_cpu_backend(
    _device: sys::ggml_backend_dev_t,
    _options: *const c_char,
) -> sys::ggml_backend_t {
    // SAFETY: the back end is new, and its layout is that of the pinned version.
    unsafe {
        let backend = sys::ggml_backend_cpu_init();
        if FIXES_ALIGNMENT && let Some(state) = state_of(backend) {
            give_buffer(&mut *state);
        }
        backend
    }
}

/// Fixes the alignment in every CPU back end that the bundled llama.cpp creates from now on. That is
/// for back ends that we never get to see, such as those inside its RPC server.
pub fn fix_in_later_backends() -> Result<()> {
    /// The start of ggml's `ggml_backend_device` in the pinned version.
    #[repr(C)]
    struct DeviceFunctions {
        earlier: [*const c_void; 5],
        init_backend: extern "C" fn(sys::ggml_backend_dev_t, *const c_char) -> sys::ggml_backend_t,
    }
    assert!(backend::is_bundled(), "only the bundled llama.cpp has a known layout of devices");
    let cpu = backend::device_named(CPU)?.raw.cast::<DeviceFunctions>();
    // SAFETY: the CPU's device is never freed, and no other thread is creating a back end.
    unsafe { (*cpu).init_backend = new_cpu_backend };
    Ok(())
}
