//! Adds to an out-of-memory error the `ulimit` that may have caused it. A failed allocation does
//! not mention the limit, and is puzzling on a machine with plenty of free memory.

use crate::units::Bytes;

/// Parts of the messages, in lower case, with which ggml, C++, Rust, OpenMP and the system report
/// that they got no memory.
const OUT_OF_MEMORY_PHRASES: [&str; 7] = [
    "alloc",
    "mem_buffer",
    "out of memory",
    "insufficient memory",
    "!= null",
    "thread creation failed",
    "temporarily unavailable",
];

/// Returns the lowest limit on this process's memory, and the flag of `ulimit` that sets it.
#[cfg(unix)]
fn lowest_limit() -> Option<(Bytes, &'static str)> {
    let mut limits = Vec::new();
    for (resource, flag) in [(libc::RLIMIT_AS, "-v"), (libc::RLIMIT_DATA, "-d")] {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: the call writes only to `limit`.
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

/// Adds the limit to the reason for a failure, if there is a limit and memory is what ran out.
/// This also serves for a worker's failure, since a worker inherits the limits of this process.
pub fn explain(reason: String) -> String {
    let lower_case = reason.to_lowercase();
    let is_out_of_memory = OUT_OF_MEMORY_PHRASES.iter().any(|phrase| lower_case.contains(phrase));
    match lowest_limit() {
        Some((limit, flag)) if is_out_of_memory => format!(
            "out of memory: `ulimit {flag}` allows each process {limit}, which counts memory that is \
             reserved and never used ({reason})"
        ),
        _ => reason,
    }
}

/// Makes panics name the limit too. Rust panics when it gets no memory for a new thread's stack.
pub fn explain_panics() {
    let usual_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let reason = panic.payload_as_str().unwrap_or_default();
        let explained = explain(reason.to_owned());
        if explained == reason {
            usual_hook(panic);
        } else {
            eprintln!("error: {explained}");
        }
    }));
}
