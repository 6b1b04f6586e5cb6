//! Counts allocations, which is how candle's memory is measured. candle keeps its KV caches
//! private, and does not report their size.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use crate::units::Bytes;

/// A global allocator that passes every call to the system's, and counts the bytes for each thread.
///
/// A program must install it as below, or candle's memory is reported as unmeasured:
///
/// ```
/// #[global_allocator]
/// static ALLOCATOR: llm_dyno::CountingAllocator = llm_dyno::CountingAllocator;
/// # fn main() {}
/// ```
pub struct CountingAllocator;

/// How this thread's memory has changed since the innermost [`watch`] began.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// The bytes allocated, less the bytes freed.
    net_bytes: i64,
    /// The part of `net_bytes` that is in arrays of 16-bit and 32-bit values. Those are the data of
    /// tensors. A tensor's shape, and a mask of bytes, do not count.
    net_float_bytes: i64,
    /// The highest value that `net_bytes` has had.
    peak_bytes: i64,
}

impl Usage {
    /// The bytes that are still allocated.
    pub fn kept(&self) -> Bytes {
        at_least_zero(self.net_bytes)
    }

    pub fn peak(&self) -> Bytes {
        at_least_zero(self.peak_bytes)
    }

    /// The bytes of tensor data that were freed. Dropping a KV cache shows its size in this way.
    pub fn freed_floats(&self) -> Bytes {
        at_least_zero(-self.net_float_bytes)
    }
}

fn at_least_zero(bytes: i64) -> Bytes {
    Bytes(bytes.max(0) as u64)
}

thread_local! {
    /// This is `None` outside a [`watch`], and nothing is counted then.
    static USAGE: Cell<Option<Usage>> = const { Cell::new(None) };
}

/// Notes that a block with this layout has grown by `change` bytes, which is negative for freeing.
fn count(layout: Layout, change: i64) {
    if let Some(mut usage) = USAGE.get() {
        usage.net_bytes += change;
        usage.peak_bytes = usage.peak_bytes.max(usage.net_bytes);
        // An allocator sees no types, but an array is aligned to the size of its elements.
        if matches!(layout.align(), 2 | 4) {
            usage.net_float_bytes += change;
        }
        USAGE.set(Some(usage));
    }
}

/// Runs `work`, and returns its result with what it allocated and freed on this thread.
/// The usage is `None` if the program has not installed [`CountingAllocator`].
pub fn watch<T>(work: impl FnOnce() -> T) -> (T, Option<Usage>) {
    let outer_usage = USAGE.replace(Some(Usage::default()));
    // If the allocator is installed, this trial allocation is counted.
    drop(std::hint::black_box(Box::new(0u8)));
    let is_installed = USAGE.get().is_some_and(|trial| trial.peak_bytes > 0);

    USAGE.set(Some(Usage::default()));
    let result = work();
    let usage = USAGE.replace(outer_usage);
    (result, if is_installed { usage } else { None })
}

/// Runs `work`, and returns its result with the bytes of tensor data that it left allocated.
///
/// This only reads the count of an enclosing [`watch`], and gives `None` if there is none. So it
/// costs nothing in a timed step, where nothing is watched.
pub fn floats_kept_by<T>(work: impl FnOnce() -> T) -> (T, Option<Bytes>) {
    let before = USAGE.get();
    let result = work();
    let (Some(before), Some(after)) = (before, USAGE.get()) else {
        return (result, None);
    };
    (result, Some(at_least_zero(after.net_float_bytes - before.net_float_bytes)))
}

// SAFETY: every call goes unchanged to the system allocator, and counting does not allocate.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout, layout.size() as i64);
        // SAFETY: the caller meets the same requirements that `System` has.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout, layout.size() as i64);
        // SAFETY: the caller meets the same requirements that `System` has.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(layout, size as i64 - layout.size() as i64);
        // SAFETY: the caller meets the same requirements that `System` has.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(layout, -(layout.size() as i64));
        // SAFETY: the caller meets the same requirements that `System` has.
        unsafe { System.dealloc(block, layout) }
    }
}
