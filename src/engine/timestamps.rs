//! Times kernels on a CUDA device by the device's own clock, under either engine. The timestamps
//! come from CUPTI, NVIDIA's profiling library.

use std::ops::Range;
use std::time::Instant;

use super::observer::Observer;
use crate::error::{Error, Result};
use crate::native::cupti::Session;
use crate::record::{Kernel, Listing, Method, Role};
use crate::units::Tokens;

/// CUPTI does not know how many bytes a step reads, but the engine's own observer does. That
/// observer changes how a step runs, so the two cannot watch the same step. The first kernel list
/// therefore comes from the engine's observer, and every later one from CUPTI.
pub struct DeviceObserver {
    engine_observer: Box<dyn Observer>,
    /// The first kernel list, which the engine's observer made.
    engine_list: Option<Listing>,
    /// This is `Some` while CUPTI is recording.
    session: Option<Session>,
    /// The names of the kernels that CUPTI listed. Every timed step must run the same kernels.
    kernel_names: Vec<String>,
}

impl DeviceObserver {
    pub fn new(engine_observer: Box<dyn Observer>) -> Self {
        Self { engine_observer, engine_list: None, session: None, kernel_names: Vec::new() }
    }

    fn start_session(&mut self) -> Result<()> {
        self.detach();
        self.session = Some(Session::start()?);
        Ok(())
    }

    fn take_session(&mut self) -> Result<Session> {
        self.session.take().ok_or_else(|| Error::Engine("CUPTI is off".into()))
    }
}

impl Observer for DeviceObserver {
    fn start_kernel_list(&mut self) -> Result<()> {
        if self.engine_list.is_none() {
            return self.engine_observer.start_kernel_list();
        }
        self.start_session()
    }

    fn finish_kernel_list(&mut self, positions: Range<Tokens>) -> Result<Listing> {
        let Some(engine_list) = &self.engine_list else {
            let list = self.engine_observer.finish_kernel_list(positions)?;
            self.engine_list = Some(list.clone());
            return Ok(list);
        };
        let bytes = engine_list.bytes;

        // An activity is CUPTI's record of one kernel or memory transfer.
        let activities = self.take_session()?.stop()?;
        self.kernel_names = activities.iter().map(|activity| activity.name.clone()).collect();
        let kernels = activities.into_iter().map(|activity| Kernel {
            stored_type: activity.stored_type,
            device: Some(format!("CUDA{}", activity.device)),
            ..Kernel::new(activity.name, Role::Other)
        });
        Ok(Listing { method: Method::DeviceTimestamps, kernels: Kernel::with_gaps(kernels), bytes })
    }

    fn start_timing(&mut self, _kernel_count: usize) -> Result<()> {
        self.start_session()
    }

    fn finish_timing(&mut self) -> Result<Vec<Instant>> {
        let session = self.take_session()?;
        let activities = session.stop()?;
        let names = activities.iter().map(|activity| &activity.name);
        if !names.eq(&self.kernel_names) {
            return Err(Error::Check(
                "the device ran other kernels than in the listed step".into(),
            ));
        }
        // The kernel list has an entry for the gap before each kernel, which ends as the kernel starts.
        let mut ends = Vec::new();
        for activity in &activities {
            ends.push(session.instant(activity.start));
            ends.push(session.instant(activity.end));
        }
        Ok(ends)
    }

    fn detach(&mut self) {
        self.engine_observer.detach();
    }
}
