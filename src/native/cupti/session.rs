//! Turns CUPTI's tracing on and off, and collects the records that it writes meanwhile.

use std::mem::offset_of;
use std::ptr;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use cudarc::cupti::result::{CuptiError, activity, get_timestamp};
use cudarc::cupti::sys::{self, CUpti_ActivityKind as Kind};
use cudarc::driver::sys::CUcontext;

use super::records::{self, Activity};
use crate::error::{Error, Result};
use crate::native::c_strings::from_c_string;

/// The kinds of activity that are traced.
const KINDS: [Kind; 3] = [
    Kind::CUPTI_ACTIVITY_KIND_MEMCPY,
    Kind::CUPTI_ACTIVITY_KIND_MEMSET,
    Kind::CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
];
/// The length of a buffer for records. It is made of `u64`, since records are aligned to 8 bytes.
const BUFFER_WORDS: usize = 1 << 18;
/// `CUPTI_ACTIVITY_FLAG_FLUSH_FORCED`, which also delivers the buffers that are not yet complete.
const FLUSH_FORCED: u32 = 1;

// This checks at compile time that the numbers in records.rs match the toolkit's headers.
const _: () = {
    use sys::{
        CUpti_ActivityKernel9 as Kernel, CUpti_ActivityMemcpy5 as Memcpy,
        CUpti_ActivityMemset4 as Memset,
    };
    assert!(Kind::CUPTI_ACTIVITY_KIND_MEMCPY as u32 == records::KIND_MEMCPY);
    assert!(offset_of!(Memcpy, start) == records::START_OFFSET);
    assert!(offset_of!(Memcpy, end) == records::END_OFFSET);
    assert!(offset_of!(Memcpy, deviceId) == records::TRANSFER_DEVICE_OFFSET);

    assert!(Kind::CUPTI_ACTIVITY_KIND_MEMSET as u32 == records::KIND_MEMSET);
    assert!(offset_of!(Memset, start) == records::START_OFFSET);
    assert!(offset_of!(Memset, end) == records::END_OFFSET);
    assert!(offset_of!(Memset, deviceId) == records::TRANSFER_DEVICE_OFFSET);

    assert!(Kind::CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL as u32 == records::KIND_KERNEL);
    assert!(offset_of!(Kernel, start) == records::START_OFFSET);
    assert!(offset_of!(Kernel, end) == records::END_OFFSET);
    assert!(offset_of!(Kernel, deviceId) == records::KERNEL_DEVICE_OFFSET);
    assert!(offset_of!(Kernel, name) == records::KERNEL_NAME_OFFSET);
};

/// What CUPTI has delivered since the last session stopped.
#[derive(Default)]
struct Delivered {
    activities: Vec<Activity>,
    /// The number of records that CUPTI dropped for lack of room.
    lost_records: usize,
}

/// This is a global because CUPTI's callbacks take no user data. They run on CUPTI's own thread.
static DELIVERED: Mutex<Delivered> =
    Mutex::new(Delivered { activities: Vec::new(), lost_records: 0 });

impl From<CuptiError> for Error {
    fn from(error: CuptiError) -> Self {
        Self::Engine(format!("CUPTI fails: {:?}", error.0))
    }
}

/// Gives CUPTI an empty buffer to write records to.
unsafe extern "C" fn on_buffer_requested(
    buffer: *mut *mut u8,
    size: *mut usize,
    most_records: *mut usize,
) {
    let words = Box::into_raw(vec![0u64; BUFFER_WORDS].into_boxed_slice());
    // SAFETY: CUPTI passes three valid places to write to.
    unsafe {
        *buffer = words.cast();
        *size = BUFFER_WORDS * size_of::<u64>();
        // Zero means as many records as fit.
        *most_records = 0;
    }
}

/// Reads the records in a buffer that CUPTI has filled, and frees the buffer.
unsafe extern "C" fn on_buffer_completed(
    context: CUcontext,
    stream: u32,
    buffer: *mut u8,
    _size: usize,
    used_bytes: usize,
) {
    let mut delivered = DELIVERED.lock().unwrap_or_else(PoisonError::into_inner);
    let mut record = ptr::null_mut();
    let mut lost_records = 0;
    // SAFETY: the buffer came from `on_buffer_requested`, and holds `used_bytes` bytes of records.
    // CUPTI keeps the names of kernels alive.
    unsafe {
        while activity::get_next_record(buffer, used_bytes, &mut record).is_ok() {
            let remaining_bytes = used_bytes - record.cast::<u8>().offset_from_unsigned(buffer);
            let bytes = std::slice::from_raw_parts(record.cast(), remaining_bytes);
            let text_at = |address| from_c_string(ptr::with_exposed_provenance(address));
            if let Some(decoded) = records::decode(bytes, text_at) {
                delivered.activities.push(decoded);
            }
        }
        let _ = activity::get_num_dropped_records(context, stream, &mut lost_records);
        drop(Box::from_raw(ptr::slice_from_raw_parts_mut(buffer.cast::<u64>(), BUFFER_WORDS)));
    }
    delivered.lost_records += lost_records;
}

/// A period of tracing. It holds its start on both CUPTI's clock and ours, to convert between them.
pub struct Session {
    start_timestamp: u64,
    start_instant: Instant,
}

impl Session {
    pub fn start() -> Result<Self> {
        activity::register_callbacks(Some(on_buffer_requested), Some(on_buffer_completed))?;
        for kind in KINDS {
            activity::enable(kind)?;
        }
        let mut start_timestamp = 0;
        // SAFETY: the call writes only to `start_timestamp`.
        unsafe { get_timestamp(&mut start_timestamp) }?;
        Ok(Self { start_timestamp, start_instant: Instant::now() })
    }

    /// Stops tracing, and returns what ran, in order. The device must be idle by now.
    pub fn stop(&self) -> Result<Vec<Activity>> {
        for kind in KINDS {
            activity::disable(kind)?;
        }
        activity::flush_all(FLUSH_FORCED)?;
        let Delivered { activities, lost_records } =
            std::mem::take(&mut *DELIVERED.lock().unwrap_or_else(PoisonError::into_inner));
        if lost_records > 0 {
            return Err(Error::Check(format!("CUPTI lost {lost_records} records")));
        }
        records::sort_and_check(activities).map_err(Error::Check)
    }

    /// Converts a time on CUPTI's clock to one on ours.
    pub fn instant(&self, timestamp: u64) -> Instant {
        self.start_instant + Duration::from_nanos(timestamp.saturating_sub(self.start_timestamp))
    }
}
