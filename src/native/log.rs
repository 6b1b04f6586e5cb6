//! Captures llama.cpp's log. Only there does llama.cpp say why a call failed, and what it chose for
//! a setting such as `-fa auto`.

use std::cell::RefCell;
use std::ffi::{c_char, c_void};
use std::io::Write;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use super::c_strings::from_c_string;
use super::{limits, sys};

static VERBOSE: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The log of the `capture` that is running on this thread. llama.cpp logs on its caller's thread.
    static CAPTURED: RefCell<Option<Log>> = const { RefCell::new(None) };
}

/// What llama.cpp logged during one call.
#[derive(Debug, Default)]
pub struct Log {
    /// The messages of every level.
    pub text: String,
    errors: Vec<String>,
}

impl Log {
    /// Returns why the call failed. That is the first error, since the later ones only say that
    /// each calling function failed too.
    pub fn reason(&self) -> String {
        let mut lines = self.errors.iter().flat_map(|error| error.lines());
        let message = match lines.find(|line| line.contains(char::is_alphabetic)) {
            Some(line) => without_function_name(line.trim()),
            None => "llama.cpp gave no reason",
        };
        limits::explain(message.to_owned())
    }
}

/// Removes a prefix such as "llama_model_load: ".
fn without_function_name(line: &str) -> &str {
    match line.split_once(": ") {
        Some((prefix, message)) if prefix.contains('_') && !prefix.contains(' ') => message,
        _ => line,
    }
}

/// Finds the first line such as `llama_context: NAME    = VALUE`, and returns its value.
pub(super) fn value_of<'a>(name: &str, log: &'a str) -> Option<&'a str> {
    log.lines().find_map(|line| {
        let (logged_name, value) = without_function_name(line).split_once('=')?;
        (logged_name.trim() == name).then_some(value.trim())
    })
}

/// Sets whether the log is also copied to stderr.
pub fn set_verbose(verbose: bool) {
    VERBOSE.store(verbose, Ordering::Relaxed);
}

/// Sends the bundled llama.cpp's log to `receive`. By default it goes to stderr.
pub(super) fn install() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| install_in(sys::llama_log_set));
}

/// Does the same for the build whose `llama_log_set` this is.
pub(super) fn install_in(log_set: unsafe extern "C" fn(sys::ggml_log_callback, *mut c_void)) {
    // SAFETY: `receive` lives as long as the program and uses no user data.
    unsafe { log_set(Some(receive), std::ptr::null_mut()) };
}

/// Runs `call`, and returns its result with what llama.cpp logged meanwhile. This allocates only if
/// something is logged, so a timed step can use it.
pub(super) fn capture<T>(call: impl FnOnce() -> T) -> (T, Log) {
    install();
    // Captures can be nested. The outer one's log is set aside, and put back afterwards.
    let outer_log = CAPTURED.replace(Some(Log::default()));
    let result = call();
    let log = CAPTURED.replace(outer_log).unwrap_or_default();
    (result, log)
}

unsafe extern "C" fn receive(level: sys::ggml_log_level, text: *const c_char, _: *mut c_void) {
    // SAFETY: llama.cpp passes a C string.
    let text = unsafe { from_c_string(text) };
    if VERBOSE.load(Ordering::Relaxed) {
        let _ = std::io::stderr().write_all(text.as_bytes());
    }
    // A destructor may log after this thread's variables have been dropped, so this uses `try_with`.
    let _ = CAPTURED.try_with(|captured| {
        if let Some(log) = captured.borrow_mut().as_mut() {
            log.text.push_str(&text);
            if level == sys::GGML_LOG_LEVEL_ERROR {
                log.errors.push(text);
            }
        }
    });
}
