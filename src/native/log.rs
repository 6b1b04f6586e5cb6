//! llama.cpp's log, which is the only place where it gives reasons and resolved settings.

use std::cell::RefCell;
use std::ffi::{c_char, c_void};
use std::io::Write;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{limits, owned, sys};

static VERBOSE: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// llama.cpp logs on the thread that called it.
    static CAPTURED: RefCell<Option<Log>> = const { RefCell::new(None) };
}

#[derive(Debug, Default)]
pub struct Log {
    pub text: String,
    errors: Vec<String>,
}

impl Log {
    /// The first error that was logged: later ones only say that the caller failed too.
    pub fn reason(&self) -> String {
        let first = self.errors.iter().flat_map(|error| error.lines());
        let line = first.map(str::trim).find(|line| line.contains(char::is_alphabetic));
        let line = line.unwrap_or("llama.cpp gave no reason");
        let message = match line.split_once(": ") {
            Some((function, message)) if function.contains('_') && !function.contains(' ') => {
                message
            }
            _ => line,
        };
        limits::explain(message.to_owned())
    }
}

/// Copies the log to stderr from now on.
pub fn set_verbose(verbose: bool) {
    VERBOSE.store(verbose, Ordering::Relaxed);
}

pub(super) fn install() {
    static INSTALL: Once = Once::new();
    // SAFETY: `receive` lives as long as the program and uses no user data.
    INSTALL.call_once(|| unsafe { sys::llama_log_set(Some(receive), std::ptr::null_mut()) });
}

/// Runs `call`, and returns what llama.cpp logged meanwhile. Allocates only if it logs.
pub(super) fn capture<T>(call: impl FnOnce() -> T) -> (T, Log) {
    install();
    let outer = CAPTURED.replace(Some(Log::default()));
    let result = call();
    (result, CAPTURED.replace(outer).unwrap_or_default())
}

unsafe extern "C" fn receive(level: sys::ggml_log_level, text: *const c_char, _: *mut c_void) {
    // SAFETY: llama.cpp passes a C string.
    let text = unsafe { owned(text) };
    if VERBOSE.load(Ordering::Relaxed) {
        let _ = std::io::stderr().write_all(text.as_bytes());
    }
    // Destructors log too, possibly after this thread's storage is gone.
    let _ = CAPTURED.try_with(|captured| {
        if let Some(log) = captured.borrow_mut().as_mut() {
            log.text.push_str(&text);
            if level == sys::GGML_LOG_LEVEL_ERROR {
                log.errors.push(text);
            }
        }
    });
}
