//! The most that a device can read and compute in a second.

use std::sync::Barrier;
use std::time::Instant;

use memmap2::MmapMut;

use crate::native::{peak, system};
use crate::record::{CPU, Ceiling};
use crate::system::HostMemory;
use crate::units::Bytes;

/// The buffer is this many times the largest cache, within these bounds.
const CACHE_MULTIPLE: u64 = 8;
const BUFFER: (u64, u64) = (256 << 20, 2 << 30);

/// The sum of the CPUs' last-level caches.
pub fn largest_cache() -> Option<Bytes> {
    let mut caches = std::collections::BTreeMap::new();
    for cpu in std::fs::read_dir("/sys/devices/system/cpu").ok()?.flatten() {
        for cache in std::fs::read_dir(cpu.path().join("cache")).into_iter().flatten().flatten() {
            let read = |name| std::fs::read_to_string(cache.path().join(name)).ok();
            let size = read("size").and_then(|it| it.trim().strip_suffix('K')?.parse::<u64>().ok());
            caches.extend(read("level").zip(read("shared_cpu_list")).zip(size));
        }
    }
    let ((last, _), _) = caches.last_key_value()?;
    Some(
        caches
            .iter()
            .filter(|((level, _), _)| level == last)
            .map(|(_, kib)| Bytes(kib << 10))
            .sum(),
    )
}

/// A size that no CPU cache holds a useful part of.
pub fn beyond_caches() -> Bytes {
    Bytes((CACHE_MULTIPLE * largest_cache().unwrap_or_default().0).clamp(BUFFER.0, BUFFER.1))
}

/// Reads `STREAMS` parts side by side, as a kernel reads several rows. Returns the bytes read.
fn read<const STREAMS: usize>(memory: &[u8]) -> u64 {
    let lines = bytemuck::pod_align_to::<u8, [u64; 8]>(memory).1;
    let length = lines.len() / STREAMS;
    let parts: [_; STREAMS] = std::array::from_fn(|part| &lines[part * length..][..length]);
    for line in 0..length {
        // One word brings its whole line from memory. Each is consumed at once, or the compiler
        // would turn the loop into gathers, which are far slower than the memory.
        std::hint::black_box(parts.iter().fold(0, |mixed, part| mixed ^ part[line][0]));
    }
    (length * STREAMS * 64) as u64
}

/// The amount that all threads get through, in 10^9 a second.
fn together(threads: usize, work: impl Fn(usize) -> u64 + Sync) -> f64 {
    let barrier = Barrier::new(threads);
    let timed = |thread| {
        barrier.wait();
        (Instant::now(), work(thread), Instant::now())
    };
    let done = std::thread::scope(|scope| {
        let running = Vec::from_iter((0..threads).map(|thread| scope.spawn(move || timed(thread))));
        Vec::from_iter(running.into_iter().map(|it| it.join().expect("the loops do not panic")))
    });
    let (start, end) = (done.iter().map(|it| it.0).min(), done.iter().map(|it| it.2).max());
    let seconds = end.zip(start).map_or(0.0, |(end, start)| (end - start).as_secs_f64());
    done.iter().map(|it| it.1).sum::<u64>() as f64 / seconds / 1e9
}

pub struct CpuProbe {
    memory: MmapMut,
    cache: Option<Bytes>,
}

impl CpuProbe {
    /// `None` if memory is short, since a smaller buffer would measure the caches.
    pub fn new() -> Option<Self> {
        let size =
            Some(beyond_caches()).filter(|size| size.0 <= HostMemory::read().available.0 / 2)?;
        let mut memory = system::scratch_memory(size, None).ok()?;
        // Untouched pages would all be one page of zeros, and one thread's all on one socket.
        let share = memory.len().div_ceil(crate::system::default_threads() as usize);
        std::thread::scope(|scope| {
            memory.chunks_mut(share).for_each(|part| drop(scope.spawn(|| part.fill(1))))
        });
        Some(Self { memory, cache: largest_cache() })
    }

    /// One try at each limit, which takes some tens of milliseconds.
    pub fn measure(&self, threads: u32) -> Ceiling {
        let threads = threads as usize;
        let share = |thread| {
            &self.memory[self.memory.len() / threads * thread..][..self.memory.len() / threads]
        };
        let reads = [read::<1>, read::<2>, read::<4>, read::<8>]
            .map(|read| together(threads, |thread| read(share(thread))));
        let peak = |spin: peak::Spin| together(threads, |_| (0..8).map(|_| spin()).sum());
        let (float, integer) = peak::loops();
        Ceiling {
            device: CPU.into(),
            read_gb_per_s: reads.into_iter().fold(0.0, f64::max),
            float_gops: float.map(peak),
            integer_gops: integer.map(peak),
            cache_bytes: self.cache,
        }
    }
}

impl Ceiling {
    /// A disturbed try only ever reads low.
    pub(crate) fn raise_to(&mut self, other: &Self) {
        let best = |ours: Option<f64>, theirs: Option<f64>| Some(ours?.max(theirs?));
        self.read_gb_per_s = self.read_gb_per_s.max(other.read_gb_per_s);
        self.float_gops = best(self.float_gops, other.float_gops);
        self.integer_gops = best(self.integer_gops, other.integer_gops);
    }
}

/// Of the GPUs whose bandwidth this build can measure.
pub fn of_gpus() -> Vec<Ceiling> {
    #[cfg(feature = "cuda")]
    return Vec::from_iter(super::cuda::facts().into_iter().flatten().filter_map(|gpu| {
        let (device, read_gb_per_s) = (gpu.device, gpu.copy_gb_per_s?);
        Some(Ceiling {
            device,
            read_gb_per_s,
            float_gops: None,
            integer_gops: None,
            cache_bytes: None,
        })
    }));
    #[cfg(not(feature = "cuda"))]
    Vec::new()
}
