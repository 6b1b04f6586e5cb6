//! Safe wrappers over llama.cpp's C interface and the system. The home of `unsafe`.
#![allow(unsafe_code)]

pub mod allocations;
pub mod backend;
pub mod buffers;
pub mod context;
#[cfg(any(feature = "cupti", test))]
pub mod cupti;
pub mod gguf;
pub mod graph;
mod heads;
pub mod limits;
pub mod log;
pub mod model;
pub mod peak;
pub mod product;
pub mod quantizer;
pub mod rope_tables;
pub mod rpc;
pub mod scratch;
pub mod signals;
pub mod system;
pub mod tensor;
pub mod threads;
pub mod vocabulary;

use std::ffi::{CStr, CString, c_char};
use std::path::Path;

use llama_cpp_sys_2 as sys;

use crate::error::{Error, Result};

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::Usage(format!("{text:?} holds a NUL character")))
}

/// llama.cpp takes paths as UTF-8 on every system.
fn c_path(path: &Path) -> Result<CString> {
    c_string(path.to_str().ok_or_else(|| Error::bad_file(path, "the path is not valid UTF-8"))?)
}

/// # Safety
/// `text` is null or ends with NUL.
unsafe fn owned(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}
