//! The limits that `ulimit` puts on memory, which an allocation that fails does not name.

use crate::units::Bytes;

/// How ggml, C++, Rust, OpenMP and the system each say that they got no memory, in lower case.
const SIGNS: [&str; 7] = [
    "alloc",
    "mem_buffer",
    "out of memory",
    "insufficient memory",
    "!= null",
    "thread creation failed",
    "temporarily unavailable",
];

/// The lowest limit, with its flag for `ulimit`.
#[cfg(unix)]
fn lowest_limit() -> Option<(Bytes, &'static str)> {
    let mut limits = Vec::new();
    for (resource, flag) in [(libc::RLIMIT_AS, "-v"), (libc::RLIMIT_DATA, "-d")] {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: it writes only to `limit`.
        unsafe { libc::getrlimit(resource, &mut limit) };
        if limit.rlim_cur != libc::RLIM_INFINITY {
            limits.push((Bytes(limit.rlim_cur), flag));
        }
    }
    limits.into_iter().min()
}

#[cfg(not(unix))]
fn lowest_limit() -> Option<(Bytes, &'static str)> {
    None
}

/// Puts the limit before the reason for a failure, if there is a limit and memory is what ran out.
/// A worker has the limits of its parent.
pub fn explain(reason: String) -> String {
    let lower_case = reason.to_lowercase();
    match lowest_limit() {
        Some((limit, flag)) if SIGNS.iter().any(|sign| lower_case.contains(sign)) => format!(
            "out of memory: `ulimit {flag}` allows each process {limit}, which counts memory that is \
             reserved and never used ({reason})"
        ),
        _ => reason,
    }
}

/// Has a panic name the limit too. Rust panics when a thread's stack cannot be mapped.
pub fn explain_panics() {
    let usual_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let reason = panic.payload_as_str().unwrap_or_default();
        match explain(reason.to_owned()) {
            explained if explained != reason => eprintln!("error: {explained}"),
            _ => usual_hook(panic),
        }
    }));
}
