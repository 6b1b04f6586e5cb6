//! Turns CUPTI's tracing on and off, and collects its buffers.

use std::mem::offset_of;
use std::ptr;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use cudarc::cupti::result::{CuptiError, activity, get_timestamp};
use cudarc::cupti::sys::{self, CUpti_ActivityKind as Kind};
use cudarc::driver::sys::CUcontext;

use super::{Activity, decode, in_order};
use crate::error::{Error, Result};

const KINDS: [Kind; 3] = [
    Kind::CUPTI_ACTIVITY_KIND_MEMCPY,
    Kind::CUPTI_ACTIVITY_KIND_MEMSET,
    Kind::CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
];
/// In words, since records are aligned to 8 bytes.
const BUFFER: usize = 1 << 18;

const _: () = {
    use sys::{
        CUpti_ActivityKernel9 as Kernel, CUpti_ActivityMemcpy5 as Copy,
        CUpti_ActivityMemset4 as Fill,
    };
    assert!(
        KINDS[0] as u32 == super::COPY
            && KINDS[1] as u32 == super::FILL
            && KINDS[2] as u32 == super::KERNEL
    );
    assert!(offset_of!(Kernel, start) == super::START && offset_of!(Kernel, end) == super::END);
    assert!(offset_of!(Copy, start) == super::START && offset_of!(Copy, end) == super::END);
    assert!(offset_of!(Fill, start) == super::START && offset_of!(Fill, end) == super::END);
    assert!(
        offset_of!(Kernel, deviceId) == super::KERNEL_DEVICE
            && offset_of!(Kernel, name) == super::KERNEL_NAME
    );
    assert!(
        offset_of!(Copy, deviceId) == super::TRANSFER_DEVICE
            && offset_of!(Fill, deviceId) == super::TRANSFER_DEVICE
    );
};

/// CUPTI delivers from a thread of its own, and takes no user data. The number is of lost records.
static DELIVERED: Mutex<(Vec<Activity>, usize)> = Mutex::new((Vec::new(), 0));

impl From<CuptiError> for Error {
    fn from(error: CuptiError) -> Self {
        Self::Engine(format!("CUPTI fails: {:?}", error.0))
    }
}

unsafe extern "C" fn lend(buffer: *mut *mut u8, size: *mut usize, most_records: *mut usize) {
    let words = Box::into_raw(vec![0u64; BUFFER].into_boxed_slice());
    // SAFETY: CUPTI passes three places to write to.
    unsafe { (*buffer, *size, *most_records) = (words.cast(), 8 * BUFFER, 0) };
}

unsafe extern "C" fn take_back(
    context: CUcontext,
    stream: u32,
    buffer: *mut u8,
    _: usize,
    valid: usize,
) {
    let mut delivered = DELIVERED.lock().unwrap_or_else(PoisonError::into_inner);
    let (mut record, mut lost) = (ptr::null_mut(), 0);
    // SAFETY: the buffer is one from `lend` with `valid` bytes of records, whose names stay alive.
    unsafe {
        while activity::get_next_record(buffer, valid, &mut record).is_ok() {
            let rest = valid - record.cast::<u8>().offset_from_unsigned(buffer);
            let text_at = |address| crate::native::owned(ptr::with_exposed_provenance(address));
            delivered.0.extend(decode(std::slice::from_raw_parts(record.cast(), rest), text_at));
        }
        let _ = activity::get_num_dropped_records(context, stream, &mut lost);
        drop(Box::from_raw(ptr::slice_from_raw_parts_mut(buffer.cast::<u64>(), BUFFER)));
    }
    delivered.1 += lost;
}

/// One moment on both clocks.
pub struct Session {
    anchor: (u64, Instant),
}

impl Session {
    pub fn start() -> Result<Self> {
        activity::register_callbacks(Some(lend), Some(take_back))?;
        KINDS.into_iter().try_for_each(activity::enable)?;
        let mut theirs = 0;
        // SAFETY: it writes one number.
        unsafe { get_timestamp(&mut theirs) }?;
        Ok(Self { anchor: (theirs, Instant::now()) })
    }

    /// Call it once the device is idle.
    pub fn stop(&self) -> Result<Vec<Activity>> {
        KINDS.into_iter().try_for_each(activity::disable)?;
        activity::flush_all(1)?; // CUPTI_ACTIVITY_FLAG_FLUSH_FORCED
        match std::mem::take(&mut *DELIVERED.lock().unwrap_or_else(PoisonError::into_inner)) {
            (activities, 0) => in_order(activities).map_err(Error::Check),
            (_, lost) => Err(Error::Check(format!("CUPTI lost {lost} records"))),
        }
    }

    pub fn instant(&self, timestamp: u64) -> Instant {
        self.anchor.1 + Duration::from_nanos(timestamp.saturating_sub(self.anchor.0))
    }
}
