//! The signals that would end the program before it has saved its results. Only Unix has them.

use std::sync::atomic::{AtomicBool, Ordering};

static HAS_RECEIVED_SIGTERM: AtomicBool = AtomicBool::new(false);

/// Passes SIGTERM on to the handler of Ctrl-C, which must already be set.
pub fn treat_sigterm_as_ctrl_c() {
    #[cfg(unix)]
    {
        extern "C" fn on_sigterm(_: libc::c_int) {
            HAS_RECEIVED_SIGTERM.store(true, Ordering::Relaxed);
            // SAFETY: takes a plain number, and POSIX allows `raise` in a signal handler.
            unsafe { libc::raise(libc::SIGINT) };
        }
        // SAFETY: the handler lives as long as the program, and does only what a handler may.
        unsafe { libc::signal(libc::SIGTERM, on_sigterm as *const () as libc::sighandler_t) };
    }
}

pub fn has_received_sigterm() -> bool {
    HAS_RECEIVED_SIGTERM.load(Ordering::Relaxed)
}

/// Makes a write beyond `ulimit -f` fail as it does on a full disk. By default it ends the program.
pub fn survive_file_size_limit() {
    #[cfg(unix)]
    // SAFETY: takes plain numbers.
    unsafe {
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN)
    };
}
