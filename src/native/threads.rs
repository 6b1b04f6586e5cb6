//! llama.cpp's threads: the CPUs that they run on, and which of their settings take effect.

use std::cell::Cell;

use super::api::{Pools, api, lacks};
use super::{backend, sys, system};
use crate::error::{Error, Result};
use crate::record::{Scheduling, Settings, Unapplied};

/// ggml's `GGML_MAX_N_THREADS`, which is also the length of its CPU masks.
const MAX_THREADS: usize = 512;

/// For each CPU, whether threads may run on it.
type CpuMask = [bool; MAX_THREADS];

/// What is needed to undo a CPU mask.
///
/// ggml pins the thread that calls it, and that thread's OpenMP threads, and never unpins them.
/// A later context without a mask would stay on the same CPUs, so we unpin the threads ourselves.
#[derive(Clone, Copy)]
struct Pinned {
    /// The CPUs that the threads could use before they were pinned.
    earlier_cpus: CpuMask,
    /// The number of threads that may have been pinned.
    threads: u32,
}

thread_local! {
    static PINNED: Cell<Option<Pinned>> = const { Cell::new(None) };
    /// The last priority other than 0 that was set. It stays in force when a later context asks
    /// for 0, because going back can take privileges.
    static PRIORITY: Cell<i32> = const { Cell::new(0) };
}

fn mask_of(cpus: &[usize]) -> CpuMask {
    std::array::from_fn(|cpu| cpus.contains(&cpu))
}

/// The CPUs that this thread could use before we applied any mask.
fn unpinned_cpus() -> CpuMask {
    match PINNED.get() {
        Some(pinned) => pinned.earlier_cpus,
        None => mask_of(&system::affinity()),
    }
}

fn uses_openmp() -> bool {
    backend::instructions().iter().any(|option| option == "OPENMP")
}

fn comma_separated(cpus: impl Iterator<Item = usize>) -> String {
    Vec::from_iter(cpus.map(|cpu| cpu.to_string())).join(",")
}

/// Refuses a number of threads or a CPU mask that cannot be applied. ggml would go on without the
/// mask, or with only a part of it.
pub fn check(settings: &Settings) -> Result<()> {
    let cpus = &settings.scheduling.cpus;
    if settings.n_threads as usize > MAX_THREADS || cpus.iter().any(|&cpu| cpu >= MAX_THREADS) {
        return Err(Error::Unsupported(format!(
            "llama.cpp handles at most {MAX_THREADS} threads and CPUs"
        )));
    }
    let usual = Scheduling { priority: settings.scheduling.priority, ..Scheduling::default() };
    if api().pools.is_none() && settings.scheduling != usual {
        return Err(lacks("-C, --cpu-strict or --poll", "thread pools"));
    }
    if cpus.is_empty() {
        return Ok(());
    }
    if !cfg!(any(target_os = "linux", windows)) {
        return Err(Error::Unsupported("llama.cpp cannot apply a CPU mask (-C) here".into()));
    }
    let allowed = unpinned_cpus();
    let missing = comma_separated(cpus.iter().copied().filter(|&cpu| !allowed[cpu]));
    if missing.is_empty() {
        return Ok(());
    }
    let allowed = comma_separated((0..MAX_THREADS).filter(|&cpu| allowed[cpu]));
    Err(Error::Unsupported(format!(
        "the CPU mask (-C) names CPU {missing}, but this process may use only CPU {allowed}"
    )))
}

/// Sets the priority of this process as llama-bench does.
pub fn set_priority(priority: i32) -> Result<()> {
    system::set_priority(priority)?;
    if priority != 0 {
        PRIORITY.set(priority);
    }
    Ok(())
}

/// Returns how many threads really compute when `asked` are asked for. OpenMP can limit them.
pub fn granted(asked: u32) -> u32 {
    if let Ok(text) = std::env::var("OMP_THREAD_LIMIT")
        && let Ok(limit) = text.trim().parse::<u32>()
        && limit > 0
        && uses_openmp()
    {
        return asked.min(limit);
    }
    asked
}

/// Lists the thread settings that llama.cpp accepts without an error, but does not follow.
pub fn unapplied(settings: &Settings) -> Vec<Unapplied> {
    let scheduling = &settings.scheduling;
    let threads = granted(settings.n_threads);
    let mut found = Vec::new();
    let mut add = |flag: &str, reason: &str| found.push(Unapplied::new(flag, reason));

    if threads < settings.n_threads {
        add("-t", &format!("OMP_THREAD_LIMIT is {threads}"));
    }
    if scheduling.cpu_strict && scheduling.cpus.is_empty() {
        add("--cpu-strict", "there is no CPU mask (-C)");
    }
    if scheduling.poll != Scheduling::default().poll && uses_openmp() {
        add("--poll", "this build's threads are OpenMP's, which follow OMP_WAIT_POLICY instead");
    }
    if scheduling.priority != PRIORITY.get() {
        add("--prio", &format!("this process already has priority {}", PRIORITY.get()));
    } else if scheduling.priority > 0 && !system::allows_real_time(scheduling.priority) {
        add("--prio", "the nice value was set, but the system refuses real-time scheduling");
    }
    if settings.load.numa != backend::numa_strategy() {
        add("--numa", "the first strategy that was used holds for the whole process");
    } else if settings.load.numa.is_some() && !backend::uses_numa() {
        add("--numa", "llama.cpp found only one NUMA node");
    }
    if backend::uses_numa() && !scheduling.cpus.is_empty() {
        add("-C", "--numa moves the threads to other CPUs again");
    }
    found
}

/// The threads of one context.
pub(super) struct ThreadPool {
    functions: &'static Pools,
    raw: *mut sys::ggml_threadpool,
    threads: u32,
    /// The CPUs for the calling thread, which ggml uses as the pool's first thread. The list is
    /// empty if there is no CPU mask.
    first_thread_cpus: Vec<usize>,
}

impl ThreadPool {
    /// Returns `None` for a build without thread pools.
    pub fn new(settings: &Settings) -> Result<Option<Self>> {
        check(settings)?;
        let Some(functions) = &api().pools else { return Ok(None) };
        let scheduling = &settings.scheduling;
        let first_thread_cpus = match scheduling.cpus.iter().min() {
            // With `--cpu-strict`, each thread gets one CPU of the mask, starting from the lowest.
            Some(&lowest) if scheduling.cpu_strict => vec![lowest],
            _ => scheduling.cpus.clone(),
        };
        let mut pool = Self {
            functions,
            raw: std::ptr::null_mut(),
            threads: settings.n_threads,
            first_thread_cpus,
        };
        // Creating the pool may already pin this thread, so its earlier CPUs are noted first.
        pool.apply_cpu_mask()?;

        // SAFETY: the function only returns plain data.
        let mut params = unsafe { (functions.ggml_threadpool_params_default)(pool.threads as i32) };
        params.cpumask = mask_of(&scheduling.cpus);
        params.strict_cpu = scheduling.cpu_strict;
        params.poll = scheduling.poll;
        params.prio = scheduling.priority;
        // SAFETY: `check` has kept the parameters within ggml's limits, and ggml copies them.
        pool.raw = unsafe { (functions.ggml_threadpool_new)(&mut params) };
        if pool.raw.is_null() {
            return Err(Error::Engine("llama.cpp could not start its threads".into()));
        }
        Ok(Some(pool))
    }

    /// # Safety
    /// `context` is alive, and is freed before this pool.
    pub unsafe fn attach_to(&self, context: *mut sys::llama_context) {
        // SAFETY: the caller guarantees the lifetimes. Without a second pool, prompts use this one too.
        unsafe { (self.functions.llama_attach_threadpool)(context, self.raw, std::ptr::null_mut()) }
    }

    /// Call this before each computation, so that it runs under this pool's mask, and not under
    /// one that another context left behind.
    pub fn apply_cpu_mask(&self) -> Result<()> {
        if self.first_thread_cpus.is_empty() {
            unpin();
            return Ok(());
        }
        let pinned_before = PINNED.get().map_or(0, |pinned| pinned.threads);
        let threads = pinned_before.max(self.threads);
        PINNED.set(Some(Pinned { earlier_cpus: unpinned_cpus(), threads }));
        // ggml applies the mask itself, except to a single thread in a build with OpenMP.
        if self.threads == 1 {
            system::set_affinity(&self.first_thread_cpus)?;
        }
        Ok(())
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        // SAFETY: nothing else holds the pointer, and freeing a null pool does nothing.
        unsafe { (self.functions.ggml_threadpool_free)(self.raw) };
        unpin();
    }
}

/// Gives pinned threads their earlier CPUs back.
///
/// We cannot reach OpenMP's threads directly, but ggml applies a pool's mask to them whenever it
/// computes. So this computes an empty graph, on a pool whose mask is the earlier CPUs.
fn unpin() {
    let Some(Pinned { earlier_cpus, threads }) = PINNED.take() else { return };
    // SAFETY: the ggml context has room for one graph, and an empty graph needs no scratch buffer.
    unsafe {
        // With OpenMP, ggml applies a mask only if there are at least two threads.
        let mut params = sys::ggml_threadpool_params_default(threads.max(2) as i32);
        params.cpumask = earlier_cpus;
        let pool = sys::ggml_threadpool_new(&mut params);
        let context = sys::ggml_init(sys::ggml_init_params {
            mem_size: sys::ggml_graph_overhead_custom(1, false),
            mem_buffer: std::ptr::null_mut(),
            no_alloc: true,
        });
        let graph = sys::ggml_new_graph_custom(context, 1, false);
        let mut plan = sys::ggml_graph_plan(graph, params.n_threads, pool);
        // The plan for an empty graph would use fewer threads than were pinned.
        plan.n_threads = params.n_threads;
        sys::ggml_graph_compute(graph, &mut plan);
        sys::ggml_free(context);
        sys::ggml_threadpool_free(pool);
    }
}
