//! Converts between Rust's strings and C's.

use std::ffi::{CStr, CString, c_char};
use std::path::Path;

use crate::error::{Error, Result};

pub fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::Usage(format!("{text:?} holds a NUL character")))
}

/// Converts a path for llama.cpp, which takes paths as UTF-8 on every system.
pub fn c_path(path: &Path) -> Result<CString> {
    match path.to_str() {
        Some(text) => c_string(text),
        None => Err(Error::bad_file(path, "the path is not valid UTF-8")),
    }
}

/// Copies a C string. A null pointer gives an empty string.
///
/// # Safety
/// `text` is null or ends with NUL.
pub unsafe fn from_c_string(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller guarantees the NUL.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}
