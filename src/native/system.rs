//! The calls to the operating system that have no safe form.

use std::fs::File;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use memmap2::{Mmap, MmapMut};

use super::limits;
use crate::error::{Error, IoContext, Result};
use crate::units::Bytes;

/// Maps a model file. As in the engines, shrinking the file meanwhile ends the process.
pub fn map(path: &Path) -> Result<Mmap> {
    let file = File::open(path).cannot("read", path)?;
    // SAFETY: we never write to a model that exists; we replace it, which leaves a map intact.
    let map = unsafe { Mmap::map(&file) };
    map.map_err(|cause| std::io::Error::new(cause.kind(), limits::explain(cause.to_string())))
        .cannot("read", path)
}

pub fn map_safetensors(
    shards: &[PathBuf],
    number_type: DType,
    device: &Device,
) -> candle_core::Result<VarBuilder<'static>> {
    // SAFETY: see `map`.
    unsafe { VarBuilder::from_mmaped_safetensors(shards, number_type, device) }
}

/// A large buffer. With a `spill` folder, the system may write it out to a nameless file there.
pub fn scratch_memory(size: Bytes, spill: Option<&Path>) -> Result<MmapMut> {
    let Some(folder) = spill else {
        let memory = MmapMut::map_anon(size.0 as usize).map_err(|cause| {
            Error::Engine(limits::explain(format!("cannot allocate {size}: {cause}")))
        })?;
        // Only a hint: large pages make the first touch cheaper.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        return Ok(memory);
    };
    std::fs::create_dir_all(folder).cannot("create the folder", folder)?;
    crate::files::require_space(folder, size)?;
    let file = tempfile::tempfile_in(folder).cannot("write to the folder", folder)?;
    file.set_len(size.0).cannot("write to the folder", folder)?;
    // SAFETY: nothing else can open a nameless file.
    unsafe { MmapMut::map_mut(&file) }.cannot("write to the folder", folder)
}

/// Sets a variable that a library reads only from the environment.
pub fn set_variable(name: &str, value: &str) {
    if std::env::var(name).as_deref() != Ok(value) {
        // SAFETY: Rust's own readers take a lock. C code reads the environment while it loads a
        // model or resolves a name, which we do on the calling thread or have finished.
        unsafe { std::env::set_var(name, value) }
    }
}

/// Sets the priority of this process as llama-bench does, from -1 (low) to 3 (real time).
pub fn set_priority(priority: i32) -> Result<()> {
    if priority == 0 {
        return Ok(());
    }
    let refused =
        |cause: String| Error::Unsupported(format!("cannot set priority {priority}: {cause}"));
    #[cfg(unix)]
    {
        let nice = match priority {
            ..=0 => 5,
            1 => -5,
            2 => -10,
            _ => -20,
        };
        // SAFETY: takes plain numbers.
        match unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, nice) } {
            0 => Ok(()),
            _ => Err(refused(std::io::Error::last_os_error().to_string())),
        }
    }
    #[cfg(not(unix))]
    Err(refused("only Unix is supported".into()))
}

/// Whether a thread may have the real-time policy that ggml asks for at a priority from 1 to 3.
#[cfg(unix)]
pub(super) fn allows_real_time(priority: i32) -> bool {
    let level = match priority {
        1 => 40,
        2 => 80,
        _ => 90,
    };
    // SAFETY: all zeros is a valid value, and only the thread that is made for this is changed.
    let trial = std::thread::Builder::new().spawn(move || unsafe {
        let mut parameters: libc::sched_param = std::mem::zeroed();
        parameters.sched_priority = level;
        libc::pthread_setschedparam(libc::pthread_self(), libc::SCHED_FIFO, &parameters) == 0
    });
    trial.is_ok_and(|thread| thread.join().unwrap_or(false))
}

#[cfg(not(unix))]
pub(super) fn allows_real_time(_priority: i32) -> bool {
    false
}

/// The CPUs that the calling thread may use.
#[cfg(target_os = "linux")]
pub(super) fn affinity() -> Vec<usize> {
    // SAFETY: all zeros is an empty set, and each index is within it.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&set), &mut set);
        (0..libc::CPU_SETSIZE as usize).filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect()
    }
}

#[cfg(not(target_os = "linux"))]
pub(super) fn affinity() -> Vec<usize> {
    (0..num_cpus::get()).collect()
}

/// Keeps the calling thread on these CPUs.
#[cfg(target_os = "linux")]
pub(super) fn set_affinity(cpus: &[usize]) -> Result<()> {
    // SAFETY: all zeros is an empty set, and `CPU_SET` checks its index.
    let status = unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        cpus.iter().for_each(|&cpu| libc::CPU_SET(cpu, &mut set));
        libc::sched_setaffinity(0, size_of_val(&set), &set)
    };
    if status != 0 {
        let cause = std::io::Error::last_os_error();
        return Err(Error::Engine(format!("cannot apply the CPU mask (-C): {cause}")));
    }
    Ok(())
}

#[cfg(not(target_os = "linux"))]
pub(super) fn set_affinity(_cpus: &[usize]) -> Result<()> {
    Err(Error::Unsupported("a CPU mask (-C) for a single thread needs Linux".into()))
}

/// The most memory that this process has had resident, where the system tells.
pub fn peak_resident() -> Option<Bytes> {
    // Not getrusage: on Linux it starts from the parent's peak.
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(Bytes(peak.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024))
}

/// Ends the process without running destructors, which another thread may be in the middle of using.
pub fn exit_now() -> ! {
    // SAFETY: no preconditions.
    unsafe { libc::_exit(0) }
}

/// Stops a child process where it is, spinning threads and all, or lets it go on.
#[cfg(target_os = "linux")]
pub fn set_stopped(child: &std::process::Child, is_stopped: bool) {
    // SAFETY: takes plain numbers.
    unsafe {
        libc::kill(child.id() as i32, if is_stopped { libc::SIGSTOP } else { libc::SIGCONT })
    };
}

/// Has the system end this process with its parent, even while it is stopped.
#[cfg(target_os = "linux")]
pub fn end_with_parent() {
    // SAFETY: takes plain numbers.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
}
