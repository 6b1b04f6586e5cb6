//! Times kernels on a CUDA device by its own clock, under either engine.

use std::ops::Range;
use std::time::Instant;

use super::Observer;
use crate::error::{Error, Result};
use crate::native::cupti::{Activity, Session};
use crate::record::{Kernel, Listing, Method, Role};
use crate::units::Tokens;

pub struct DeviceObserver {
    /// The engine's own, which knows what a step reads.
    own: Box<dyn Observer>,
    session: Option<Session>,
    /// Until the engine's own has listed a step, which may change how that step runs.
    bytes: Option<crate::units::Bytes>,
}

impl DeviceObserver {
    pub fn new(own: Box<dyn Observer>) -> Self {
        Self { own, session: None, bytes: None }
    }

    fn stop(&mut self) -> Result<(Session, Vec<Activity>)> {
        let session = self.session.take().ok_or_else(|| Error::Engine("CUPTI is off".into()))?;
        session.stop().map(|activities| (session, activities))
    }
}

impl Observer for DeviceObserver {
    fn start_listing(&mut self) -> Result<()> {
        if self.bytes.is_none() { self.own.start_listing() } else { self.start_timing(0) }
    }

    fn listing(&mut self, step: Range<Tokens>) -> Result<Listing> {
        let Some(bytes) = self.bytes else {
            return self.own.listing(step).inspect(|listing| self.bytes = Some(listing.bytes));
        };
        let kernels = self.stop()?.1.into_iter().map(|activity| Kernel {
            stored_type: activity.stored_type,
            device: Some(format!("CUDA{}", activity.device)),
            ..Kernel::new(activity.name, Role::Other)
        });
        Ok(Listing { method: Method::DeviceTimestamps, kernels: Kernel::with_gaps(kernels), bytes })
    }

    fn start_timing(&mut self, _: usize) -> Result<()> {
        self.session = Some(Session::start()?);
        Ok(())
    }

    fn boundaries(&mut self) -> Result<Vec<Instant>> {
        let (session, activities) = self.stop()?;
        Ok(activities
            .iter()
            .flat_map(|it| [it.start, it.end])
            .map(|it| session.instant(it))
            .collect())
    }
}
