//! Counts allocations, since candle keeps its caches private and accounts for nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use crate::units::Bytes;

/// The system allocator, with a count per thread.
///
/// Without it candle's memory is reported as unmeasured:
///
/// ```
/// #[global_allocator]
/// static ALLOCATOR: llm_dyno::CountingAllocator = llm_dyno::CountingAllocator;
/// # fn main() {}
/// ```
pub struct CountingAllocator;

/// Changes since the innermost [`watch`] began.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    net: i64,
    net_floats: i64,
    peak: i64,
}

impl Usage {
    pub fn kept(&self) -> Bytes {
        Bytes(self.net.max(0) as u64)
    }

    pub fn peak(&self) -> Bytes {
        Bytes(self.peak.max(0) as u64)
    }

    /// Freed arrays of 16-bit and 32-bit values: tensors' data, without their shapes or byte masks.
    pub fn freed_floats(&self) -> Bytes {
        Bytes((-self.net_floats).max(0) as u64)
    }
}

thread_local! {
    static USAGE: Cell<Option<Usage>> = const { Cell::new(None) };
}

fn count(layout: Layout, change: i64) {
    if let Some(mut usage) = USAGE.get() {
        usage.net += change;
        usage.peak = usage.peak.max(usage.net);
        if matches!(layout.align(), 2 | 4) {
            usage.net_floats += change;
        }
        USAGE.set(Some(usage));
    }
}

/// What `work` allocates and frees on this thread; `None` if the allocator is not installed.
pub fn watch<T>(work: impl FnOnce() -> T) -> (T, Option<Usage>) {
    let outer = USAGE.replace(Some(Usage::default()));
    drop(std::hint::black_box(Box::new(0u8)));
    let installed = USAGE.replace(Some(Usage::default())).is_some_and(|probe| probe.peak > 0);
    let result = work();
    (result, USAGE.replace(outer).filter(|_| installed))
}

/// The arrays of 16-bit and 32-bit values that `work` leaves allocated. It starts no count of its own,
/// so it costs a timed span nothing, and gives `None` outside a [`watch`].
pub fn floats_kept_by<T>(work: impl FnOnce() -> T) -> (T, Option<Bytes>) {
    let before = USAGE.get();
    let result = work();
    let change =
        before.zip(USAGE.get()).map(|(before, after)| after.net_floats - before.net_floats);
    (result, change.map(|change| Bytes(change.max(0) as u64)))
}

// SAFETY: every call goes unchanged to the system allocator, and counting does not allocate.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout, layout.size() as i64);
        // SAFETY: the caller's promises are the same, as in each call below.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout, layout.size() as i64);
        // SAFETY: see `alloc`.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(layout, size as i64 - layout.size() as i64);
        // SAFETY: see `alloc`.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(layout, -(layout.size() as i64));
        // SAFETY: see `alloc`.
        unsafe { System.dealloc(block, layout) }
    }
}
