//! Asks NVIDIA's driver about CUDA devices, measures their bandwidth, and times work by their clock.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{CudaContext, DriverError};
use serde::Serialize;

use crate::error::{Error, Result};
use crate::units::Bytes;

/// Bandwidth is measured by copying a buffer of this size, which is far beyond any GPU's cache.
const BUFFER_BYTES: usize = 512 << 20;
const TIMED_COPIES: u32 = 10;

/// What `llm-dyno devices` shows about a CUDA device.
#[derive(Clone, Debug, Serialize)]
pub struct CudaFacts {
    /// The name that `--device` takes, such as `CUDA0`.
    pub device: String,
    /// The name of the GPU's model.
    pub name: String,
    pub compute_capability: (i32, i32),
    pub free_bytes: Bytes,
    pub total_bytes: Bytes,
    /// The bandwidth of a copy within the device, counting both the bytes read and the bytes
    /// written. It is `None` if the device has no room for the buffers.
    pub copy_gb_per_s: Option<f64>,
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Unsupported(format!("no working NVIDIA driver and GPU: {:?}", error.0))
    }
}

/// Describes every CUDA device.
pub fn facts() -> Result<Vec<CudaFacts>> {
    (0..CudaContext::device_count()? as usize).map(facts_of).collect()
}

/// `ordinal` is CUDA's word for the index of a device.
pub fn facts_of(ordinal: usize) -> Result<CudaFacts> {
    let context = CudaContext::new(ordinal)?;
    let (free, total) = context.mem_get_info()?;
    // The copy needs two buffers. As much again as one of them is left to spare.
    let has_room = free > 3 * BUFFER_BYTES;
    Ok(CudaFacts {
        device: format!("CUDA{ordinal}"),
        name: context.name()?,
        compute_capability: context.compute_capability()?,
        free_bytes: Bytes(free as u64),
        total_bytes: Bytes(total as u64),
        copy_gb_per_s: if has_room { Some(copy_bandwidth(&context)?) } else { None },
    })
}

/// Returns GB a second. "dtod" is CUDA's abbreviation for "device to device".
fn copy_bandwidth(context: &Arc<CudaContext>) -> Result<f64> {
    let stream = context.default_stream();
    let source = stream.alloc_zeros::<u8>(BUFFER_BYTES)?;
    let mut target = stream.alloc_zeros::<u8>(BUFFER_BYTES)?;
    // The first copy is a warm-up.
    stream.memcpy_dtod(&source, &mut target)?;
    let ((), time) = time_on_device(context.ordinal(), || {
        for _ in 0..TIMED_COPIES {
            stream.memcpy_dtod(&source, &mut target)?;
        }
        Ok(())
    })?;
    // Each byte is read once and written once.
    let bytes = 2.0 * BUFFER_BYTES as f64 * f64::from(TIMED_COPIES);
    Ok(bytes / time.as_secs_f64() / 1e9)
}

/// Times `work` by the device's own clock. The time includes whatever `work` left queued there.
pub fn time_on_device<T>(
    ordinal: usize,
    work: impl FnOnce() -> Result<T>,
) -> Result<(T, Duration)> {
    let context = CudaContext::new(ordinal)?;
    // This waits until the device is idle, and then records the device's time in a CUDA event.
    let record_time = || {
        context.synchronize()?;
        // Without this flag, cudarc makes an event that keeps no time.
        let event = context.default_stream().record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))?;
        event.synchronize().map(|()| event)
    };
    let start = record_time()?;
    let result = work()?;
    let end = record_time()?;
    Ok((result, Duration::from_secs_f32(start.elapsed_ms(&end)? / 1e3)))
}
