//! Calls to the operating system, for memory maps, priorities, CPU affinity and processes.
//! Most of them are `unsafe`, which is why they are in this folder.

use std::fs::File;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use memmap2::{Mmap, MmapMut};

use super::limits;
use crate::error::{Error, IoContext, Result};
use crate::units::Bytes;

/// Maps a model file into memory. If another program shrinks the file while it is mapped, reading
/// the map kills this process. The engines' own maps have the same risk.
pub fn map(path: &Path) -> Result<Mmap> {
    let file = File::open(path).cannot("read", path)?;
    // SAFETY: we never write to an existing model. We replace the file, which leaves a map intact.
    match unsafe { Mmap::map(&file) } {
        Ok(map) => Ok(map),
        Err(cause) => {
            let explained = limits::explain(cause.to_string());
            Err(std::io::Error::new(cause.kind(), explained)).cannot("read", path)
        }
    }
}

/// Maps the files of a safetensors checkpoint, for candle to read tensors from.
pub fn map_safetensors(
    shards: &[PathBuf],
    number_type: DType,
    device: &Device,
) -> candle_core::Result<VarBuilder<'static>> {
    // SAFETY: as in `map`, we never write to an existing model.
    unsafe { VarBuilder::from_mmaped_safetensors(shards, number_type, device) }
}

/// Allocates a large buffer of zeros. With a `spill` folder, the buffer is backed by a temporary
/// file there, so that the system can write it out if memory runs short.
pub fn scratch_memory(size: Bytes, spill: Option<&Path>) -> Result<MmapMut> {
    let Some(folder) = spill else {
        let memory = MmapMut::map_anon(size.0 as usize).map_err(|cause| {
            Error::Engine(limits::explain(format!("cannot allocate {size}: {cause}")))
        })?;
        // Huge pages make the first write to the buffer faster. It does no harm if they are refused.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        return Ok(memory);
    };
    std::fs::create_dir_all(folder).cannot("create the folder", folder)?;
    crate::files::require_space(folder, size)?;
    let file = tempfile::tempfile_in(folder).cannot("write to the folder", folder)?;
    file.set_len(size.0).cannot("write to the folder", folder)?;
    // SAFETY: the temporary file has no name, so nothing else can open and change it.
    unsafe { MmapMut::map_mut(&file) }.cannot("write to the folder", folder)
}

/// Whether this is known to be the process's only thread. Only Linux tells that.
pub fn is_single_threaded() -> bool {
    std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1)
}

/// Sets an environment variable, for a library that takes a setting in no other way.
pub fn set_variable(name: &str, value: &str) {
    if std::env::var(name).as_deref() != Ok(value) {
        // SAFETY: the callers make sure that no other thread is reading the environment from C code.
        unsafe { std::env::set_var(name, value) }
    }
}

/// Sets the priority of this process as llama-bench's `--prio` does, from -1 (low) to 3 (real time).
/// The normal priority, 0, changes nothing.
pub fn set_priority(priority: i32) -> Result<()> {
    if priority == 0 {
        return Ok(());
    }
    set_nice_value(priority)
        .map_err(|cause| Error::Unsupported(format!("cannot set priority {priority}: {cause}")))
}

#[cfg(unix)]
fn set_nice_value(priority: i32) -> std::io::Result<()> {
    // These are the values that llama.cpp uses.
    let nice = match priority {
        ..=0 => 5,
        1 => -5,
        2 => -10,
        _ => -20,
    };
    let this_process = 0;
    // SAFETY: the call takes no pointers.
    if unsafe { libc::setpriority(libc::PRIO_PROCESS, this_process, nice) } != 0 {
        return Err(std::io::Error::last_os_error());
    }
    Ok(())
}

#[cfg(not(unix))]
fn set_nice_value(_priority: i32) -> std::io::Result<()> {
    Err(std::io::Error::other("only Unix is supported"))
}

/// Whether the system grants the real-time scheduling that ggml asks for at a priority from 1 to 3.
/// To find out, this starts a thread that makes the same request and ends.
#[cfg(unix)]
pub(super) fn allows_real_time(priority: i32) -> bool {
    // These are the levels that ggml uses.
    let level = match priority {
        1 => 40,
        2 => 80,
        _ => 90,
    };
    // SAFETY: all zeros is a valid value, and the call changes only the new thread.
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
        for &cpu in cpus {
            libc::CPU_SET(cpu, &mut set);
        }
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

/// The most memory that this process has had resident. Only Linux tells it.
#[cfg(target_os = "linux")]
pub fn peak_resident() -> Option<Bytes> {
    // `getrusage` would not do, because a child's peak there starts from its parent's.
    let status = procfs::process::Process::myself().ok()?.status().ok()?;
    // "VmHWM" is the high-water mark of resident memory, in KiB.
    Some(Bytes(status.vmhwm? * 1024))
}

#[cfg(not(target_os = "linux"))]
pub fn peak_resident() -> Option<Bytes> {
    None
}

/// Ends the process at once. A normal exit would run C++'s static destructors, which free things
/// that another thread may still be using.
pub fn exit_now() -> ! {
    // SAFETY: `_exit` may be called at any time.
    unsafe { libc::_exit(0) }
}

/// Freezes a child process with all its threads, even those that busy-wait, or lets it continue.
#[cfg(target_os = "linux")]
pub fn set_stopped(child: &std::process::Child, is_stopped: bool) {
    let signal = if is_stopped { libc::SIGSTOP } else { libc::SIGCONT };
    // SAFETY: the call takes no pointers.
    unsafe { libc::kill(child.id() as i32, signal) };
}

/// Asks the system to kill this process when its parent ends. That works even while this process
/// is frozen by `set_stopped`.
#[cfg(target_os = "linux")]
pub fn end_with_parent() {
    // SAFETY: the call takes no pointers.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
}
