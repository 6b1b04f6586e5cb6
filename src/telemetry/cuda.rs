//! CUDA devices through the driver: their facts, bandwidth and clock.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{CudaContext, DriverError};
use serde::Serialize;

use crate::error::{Error, Result};
use crate::units::Bytes;

/// Far above any GPU's cache.
const PROBE: usize = 512 << 20;
const COPIES: u32 = 10;

#[derive(Clone, Debug, Serialize)]
pub struct CudaFacts {
    pub device: String,
    pub name: String,
    pub compute_capability: (i32, i32),
    pub free_bytes: Bytes,
    pub total_bytes: Bytes,
    /// Read and written together. Absent if the buffers do not fit.
    pub copy_gb_per_s: Option<f64>,
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Unsupported(format!("no working NVIDIA driver and GPU: {:?}", error.0))
    }
}

pub fn facts() -> Result<Vec<CudaFacts>> {
    let of = |ordinal| {
        let context = CudaContext::new(ordinal)?;
        let (free, total) = context.mem_get_info()?;
        Ok(CudaFacts {
            device: format!("CUDA{ordinal}"),
            name: context.name()?,
            compute_capability: context.compute_capability()?,
            free_bytes: Bytes(free as u64),
            total_bytes: Bytes(total as u64),
            copy_gb_per_s: (free > 3 * PROBE).then(|| bandwidth(&context)).transpose()?,
        })
    };
    (0..CudaContext::device_count()? as usize).map(of).collect()
}

fn bandwidth(context: &Arc<CudaContext>) -> Result<f64> {
    let stream = context.default_stream();
    let (source, mut target) = (stream.alloc_zeros::<u8>(PROBE)?, stream.alloc_zeros::<u8>(PROBE)?);
    stream.memcpy_dtod(&source, &mut target)?;
    let ((), time) = time_on_device(context.ordinal(), || {
        Ok((0..COPIES).try_for_each(|_| stream.memcpy_dtod(&source, &mut target))?)
    })?;
    Ok(2.0 * PROBE as f64 * f64::from(COPIES) / time.as_secs_f64() / 1e9)
}

/// Times `work`, and all that it left queued on any stream, by the device's own clock.
pub fn time_on_device<T>(
    ordinal: usize,
    work: impl FnOnce() -> Result<T>,
) -> Result<(T, Duration)> {
    let context = CudaContext::new(ordinal)?;
    let mark = || {
        context.synchronize()?;
        // Without this flag, an event keeps no time.
        let event = context.default_stream().record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))?;
        event.synchronize().map(|()| event)
    };
    let start = mark()?;
    let result = work()?;
    Ok((result, Duration::from_secs_f32(start.elapsed_ms(&mark()?)? / 1e3)))
}
