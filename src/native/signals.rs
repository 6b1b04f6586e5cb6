//! Handles the Unix signals that would end the program before it has saved its results.
//! On other systems these functions do nothing.

use std::sync::atomic::{AtomicBool, Ordering};

static HAS_RECEIVED_SIGTERM: AtomicBool = AtomicBool::new(false);

/// Passes SIGTERM on to the handler of Ctrl-C, which must already be set.
pub fn treat_sigterm_as_ctrl_c() {
    #[cfg(unix)]
    {
        extern "C" fn on_sigterm(_: libc::c_int) {
            HAS_RECEIVED_SIGTERM.store(true, Ordering::Relaxed);
            // SAFETY: the call takes no pointer, and POSIX allows `raise` in a signal handler.
            unsafe { libc::raise(libc::SIGINT) };
        }
        // SAFETY: the handler lives as long as the program, and is async-signal-safe.
        unsafe { libc::signal(libc::SIGTERM, on_sigterm as *const () as libc::sighandler_t) };
    }
}

pub fn has_received_sigterm() -> bool {
    HAS_RECEIVED_SIGTERM.load(Ordering::Relaxed)
}

/// Makes a write beyond `ulimit -f` return an error, as a full disk does. By default, such a write
/// raises SIGXFSZ, which ends the program.
pub fn survive_file_size_limit() {
    #[cfg(unix)]
    // SAFETY: ignoring a signal installs no handler, and involves no pointer.
    unsafe {
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN)
    };
}
