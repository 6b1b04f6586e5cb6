//! llama.cpp's threads: the CPUs that they run on, and which of their settings take effect.

use std::cell::Cell;

use super::{backend, sys, system};
use crate::error::{Error, Result};
use crate::record::{Scheduling, Settings, Unapplied};

/// `GGML_MAX_N_THREADS`.
const MAX_THREADS: usize = 512;

/// Whether each CPU may be used.
type Mask = [bool; MAX_THREADS];

/// ggml pins the thread that calls it, and that thread's OpenMP team, and never undoes this.
#[derive(Clone, Copy)]
struct Pinned {
    earlier_cpus: Mask,
    threads: u32,
}

thread_local! {
    static PINNED: Cell<Option<Pinned>> = const { Cell::new(None) };
    /// A priority cannot be taken back without privileges.
    static PRIORITY: Cell<i32> = const { Cell::new(0) };
}

fn mask_of(cpus: &[usize]) -> Mask {
    std::array::from_fn(|cpu| cpus.contains(&cpu))
}

/// The CPUs that this thread could use before any mask of ours.
fn allowed_cpus() -> Mask {
    match PINNED.get() {
        Some(pinned) => pinned.earlier_cpus,
        None => mask_of(&system::affinity()),
    }
}

fn uses_openmp() -> bool {
    backend::instructions().iter().any(|option| option == "OPENMP")
}

fn list(cpus: impl Iterator<Item = usize>) -> String {
    Vec::from_iter(cpus.map(|cpu| cpu.to_string())).join(",")
}

/// Refuses threads and CPUs that cannot be had. ggml would run without the mask, or with a part of it.
pub fn check(settings: &Settings) -> Result<()> {
    let cpus = &settings.scheduling.cpus;
    if settings.n_threads as usize > MAX_THREADS || cpus.iter().any(|&cpu| cpu >= MAX_THREADS) {
        return Err(Error::Unsupported(format!(
            "llama.cpp handles at most {MAX_THREADS} threads and CPUs"
        )));
    }
    if cpus.is_empty() {
        return Ok(());
    }
    if !cfg!(any(target_os = "linux", windows)) {
        return Err(Error::Unsupported("llama.cpp cannot apply a CPU mask (-C) here".into()));
    }
    let allowed = allowed_cpus();
    let missing = list(cpus.iter().copied().filter(|&cpu| !allowed[cpu]));
    if missing.is_empty() {
        return Ok(());
    }
    let allowed = list((0..MAX_THREADS).filter(|&cpu| allowed[cpu]));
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

/// The threads that really compute when this many are asked for.
pub fn granted(asked: u32) -> u32 {
    let limit = std::env::var("OMP_THREAD_LIMIT").ok().and_then(|text| text.trim().parse().ok());
    match limit {
        Some(limit @ 1..) if uses_openmp() => asked.min(limit),
        _ => asked,
    }
}

/// The settings of threads that llama.cpp takes without an error, and does not follow.
pub fn unapplied(settings: &Settings) -> Vec<Unapplied> {
    let (scheduling, threads) = (&settings.scheduling, granted(settings.n_threads));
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
        add("-C", "--numa moves the threads after the mask has");
    }
    found
}

/// The threads of one context.
pub(super) struct Pool {
    raw: *mut sys::ggml_threadpool,
    threads: u32,
    /// The CPUs of the first thread, which is the calling one. Empty without a mask.
    own_cpus: Vec<usize>,
}

impl Pool {
    pub fn new(settings: &Settings) -> Result<Self> {
        check(settings)?;
        let scheduling = &settings.scheduling;
        let mut own_cpus = scheduling.cpus.clone();
        if scheduling.cpu_strict {
            own_cpus = Vec::from_iter(own_cpus.into_iter().min());
        }
        let mut pool = Self { raw: std::ptr::null_mut(), threads: settings.n_threads, own_cpus };
        pool.enter()?;

        // SAFETY: returns plain data.
        let mut params = unsafe { sys::ggml_threadpool_params_default(pool.threads as i32) };
        params.cpumask = mask_of(&scheduling.cpus);
        params.strict_cpu = scheduling.cpu_strict;
        params.poll = scheduling.poll;
        params.prio = scheduling.priority;
        // SAFETY: the parameters are within its limits, and it copies them.
        pool.raw = unsafe { sys::ggml_threadpool_new(&mut params) };
        if pool.raw.is_null() {
            return Err(Error::Engine("llama.cpp could not start its threads".into()));
        }
        Ok(pool)
    }

    pub fn raw(&self) -> *mut sys::ggml_threadpool {
        self.raw
    }

    /// Called before each computation, so that it runs under this pool's mask and no other.
    pub fn enter(&self) -> Result<()> {
        if self.own_cpus.is_empty() {
            unpin();
            return Ok(());
        }
        let threads = PINNED.get().map_or(0, |pinned| pinned.threads).max(self.threads);
        PINNED.set(Some(Pinned { earlier_cpus: allowed_cpus(), threads }));
        // With OpenMP, ggml applies a mask only where it has several threads.
        if self.threads == 1 {
            system::set_affinity(&self.own_cpus)?;
        }
        Ok(())
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: it is ours alone, and freeing a null pool does nothing.
        unsafe { sys::ggml_threadpool_free(self.raw) };
        unpin();
    }
}

/// Gives pinned threads their earlier CPUs back. Only a graph reaches OpenMP's, so an empty one is run.
fn unpin() {
    let Some(Pinned { earlier_cpus, threads }) = PINNED.take() else { return };
    // SAFETY: the context has room for one graph, which needs no scratch buffer.
    unsafe {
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
        plan.n_threads = params.n_threads;
        sys::ggml_graph_compute(graph, &mut plan);
        sys::ggml_free(context);
        sys::ggml_threadpool_free(pool);
    }
}
