//! Measures a device's peaks: the most bytes that it can read, and the most operations that it can
//! do, in a second. `profile` compares kernels with them. A record stores them as a [`Ceiling`].

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Barrier;
use std::time::Instant;

use memmap2::MmapMut;

use crate::native::peak::{self, PeakLoop};
use crate::native::system::scratch_memory;
use crate::record::{CPU, Ceiling};
use crate::system::{HostMemory, default_threads};
use crate::units::Bytes;

/// The buffer for measuring bandwidth is this many times the size of the last-level caches, within
/// the two limits below.
const CACHE_MULTIPLE: u64 = 8;
const SMALLEST_BUFFER_BYTES: u64 = 256 << 20;
const LARGEST_BUFFER_BYTES: u64 = 2 << 30;
/// Each thread runs a loop of arithmetic this many times, so that there is enough to time.
const LOOP_REPEATS: usize = 8;

type CacheLine = [u64; 8];

/// One CPU cache, as Linux describes it.
struct Cache {
    level: u32,
    /// The list of CPUs that share the cache, which tells it apart from others of its level.
    cpus: String,
    size: Bytes,
}

impl Cache {
    /// Reads a folder such as `/sys/devices/system/cpu/cpu0/cache/index3`.
    fn read(folder: &Path) -> Option<Self> {
        let read = |name: &str| std::fs::read_to_string(folder.join(name)).ok();
        let kib: u64 = read("size")?.trim().strip_suffix('K')?.parse().ok()?;
        Some(Self {
            level: read("level")?.trim().parse().ok()?,
            cpus: read("shared_cpu_list")?,
            size: Bytes(kib * 1024),
        })
    }
}

/// Lists what is in a folder. A folder that cannot be read counts as empty.
fn paths_in(folder: &Path) -> Vec<PathBuf> {
    match std::fs::read_dir(folder) {
        Ok(entries) => entries.flatten().map(|entry| entry.path()).collect(),
        Err(_) => Vec::new(),
    }
}

/// Returns the size of all the machine's last-level caches together. Only Linux tells it.
fn last_level_cache_size() -> Option<Bytes> {
    let mut caches = Vec::new();
    for cpu in paths_in(Path::new("/sys/devices/system/cpu")) {
        for folder in paths_in(&cpu.join("cache")) {
            if let Some(cache) = Cache::read(&folder) {
                caches.push(cache);
            }
        }
    }
    let last_level = caches.iter().map(|cache| cache.level).max()?;
    // A shared cache is listed under each of its CPUs, and must count only once.
    let mut sizes_by_cpus = BTreeMap::new();
    for cache in caches {
        if cache.level == last_level {
            sizes_by_cpus.insert(cache.cpus, cache.size);
        }
    }
    Some(sizes_by_cpus.into_values().sum())
}

/// Returns a size so large that reading that much data measures main memory, and not the caches.
pub fn beyond_caches() -> Bytes {
    let cache = last_level_cache_size().unwrap_or_default();
    Bytes((CACHE_MULTIPLE * cache.0).clamp(SMALLEST_BUFFER_BYTES, LARGEST_BUFFER_BYTES))
}

/// Cuts the memory into `STREAMS` parts and reads them side by side, as a kernel reads several rows
/// of a matrix. Returns the number of bytes read.
fn read_memory<const STREAMS: usize>(memory: &[u8]) -> u64 {
    let (_, lines, _) = bytemuck::pod_align_to::<u8, CacheLine>(memory);
    let part_length = lines.len() / STREAMS;
    let parts: [&[CacheLine]; STREAMS] =
        std::array::from_fn(|part| &lines[part * part_length..][..part_length]);
    for line in 0..part_length {
        // Reading one word brings its whole cache line from memory.
        let combined = parts.iter().fold(0, |combined, part| combined ^ part[line][0]);
        // The result is consumed in each iteration. Otherwise the compiler would vectorize the loop
        // with gather instructions, which are far slower than the memory.
        std::hint::black_box(combined);
    }
    (part_length * STREAMS * size_of::<CacheLine>()) as u64
}

/// What one thread did, and when.
struct TimedWork {
    start: Instant,
    amount: u64,
    end: Instant,
}

/// Runs `work` on all threads at once. It gets the thread's index, and returns the bytes or the
/// operations that it got through. The result is the rate of all threads, in billions a second.
fn billions_per_second(threads: usize, work: impl Fn(usize) -> u64 + Sync) -> f64 {
    let barrier = Barrier::new(threads);
    let time_work = |thread: usize| {
        barrier.wait();
        let start = Instant::now();
        let amount = work(thread);
        TimedWork { start, amount, end: Instant::now() }
    };
    let results: Vec<TimedWork> = std::thread::scope(|scope| {
        let mut handles = Vec::new();
        for thread in 0..threads {
            handles.push(scope.spawn(move || time_work(thread)));
        }
        handles.into_iter().map(|handle| handle.join().expect("the loops do not panic")).collect()
    });

    let first_start = results.iter().map(|result| result.start).min();
    let last_end = results.iter().map(|result| result.end).max();
    let seconds = match (first_start, last_end) {
        (Some(start), Some(end)) => (end - start).as_secs_f64(),
        _ => 0.0,
    };
    let amount: u64 = results.iter().map(|result| result.amount).sum();
    amount as f64 / seconds / 1e9
}

/// Measures the CPU's peaks. It keeps its large buffer, so that it can measure many times.
pub struct CpuProbe {
    memory: MmapMut,
    cache_size: Option<Bytes>,
}

impl CpuProbe {
    /// Returns `None` if memory is short, since a smaller buffer would measure the caches.
    pub fn new() -> Option<Self> {
        let size = beyond_caches();
        if size.0 > HostMemory::read().available.0 / 2 {
            return None;
        }
        let mut memory = scratch_memory(size, None).ok()?;
        // The pages must be written, or the system maps them all to one shared page of zeros.
        // Several threads write them, because a page is placed on the socket of its first writer.
        let part_length = memory.len().div_ceil(default_threads() as usize);
        std::thread::scope(|scope| {
            for part in memory.chunks_mut(part_length) {
                scope.spawn(move || part.fill(1));
            }
        });
        Some(Self { memory, cache_size: last_level_cache_size() })
    }

    /// Measures each peak once, which takes some tens of milliseconds.
    pub fn measure(&self, threads: u32) -> Ceiling {
        let threads = threads as usize;
        let read_gb_per_s = self.read_bandwidth(threads);
        let loops = peak::loops();
        Ceiling {
            device: CPU.into(),
            read_gb_per_s,
            float_gops: loops.float.map(|peak_loop| operation_rate(peak_loop, threads)),
            integer_gops: loops.integer.map(|peak_loop| operation_rate(peak_loop, threads)),
            cache_bytes: self.cache_size,
        }
    }

    /// Returns GB a second. CPUs differ in how many streams suit them, so the best of four counts.
    fn read_bandwidth(&self, threads: usize) -> f64 {
        let part_length = self.memory.len() / threads;
        let part_for = |thread: usize| &self.memory[thread * part_length..][..part_length];
        let mut best: f64 = 0.0;
        for read in [read_memory::<1>, read_memory::<2>, read_memory::<4>, read_memory::<8>] {
            best = best.max(billions_per_second(threads, |thread| read(part_for(thread))));
        }
        best
    }
}

/// Returns billions of operations a second.
fn operation_rate(peak_loop: PeakLoop, threads: usize) -> f64 {
    billions_per_second(threads, |_| (0..LOOP_REPEATS).map(|_| peak_loop()).sum())
}

impl Ceiling {
    /// Keeps the higher of two measurements of each peak. Noise can only make one too low.
    pub(crate) fn raise_to(&mut self, other: &Self) {
        let higher = |ours: Option<f64>, theirs: Option<f64>| Some(ours?.max(theirs?));
        self.read_gb_per_s = self.read_gb_per_s.max(other.read_gb_per_s);
        self.float_gops = higher(self.float_gops, other.float_gops);
        self.integer_gops = higher(self.integer_gops, other.integer_gops);
    }
}

/// Measures the memory bandwidth of the GPU with this name, if it is a CUDA device.
#[cfg(feature = "cuda")]
pub fn of_gpu(name: &str) -> Option<Ceiling> {
    let facts = super::cuda::facts_of(name.strip_prefix("CUDA")?.parse().ok()?).ok()?;
    Some(Ceiling {
        device: facts.device,
        read_gb_per_s: facts.copy_gb_per_s?,
        float_gops: None,
        integer_gops: None,
        cache_bytes: None,
    })
}

/// Only a CUDA build can measure a GPU's peaks.
#[cfg(not(feature = "cuda"))]
pub fn of_gpu(_name: &str) -> Option<Ceiling> {
    None
}
