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
    /// From a step of its own, since listing changes how a step runs.
    own_listing: Option<Listing>,
    names: Vec<String>,
}

impl DeviceObserver {
    pub fn new(own: Box<dyn Observer>) -> Self {
        Self { own, session: None, own_listing: None, names: Vec::new() }
    }

    fn stop(&mut self) -> Result<(Session, Vec<Activity>)> {
        let session = self.session.take().ok_or_else(|| Error::Engine("CUPTI is off".into()))?;
        session.stop().map(|activities| (session, activities))
    }
}

impl Observer for DeviceObserver {
    fn start_listing(&mut self) -> Result<()> {
        if self.own_listing.is_none() { self.own.start_listing() } else { self.start_timing(0) }
    }

    fn listing(&mut self, step: Range<Tokens>) -> Result<Listing> {
        let Some(bytes) = self.own_listing.as_ref().map(|listing| listing.bytes) else {
            return self
                .own
                .listing(step)
                .inspect(|listing| self.own_listing = Some(listing.clone()));
        };
        let (_, activities) = self.stop()?;
        self.names = activities.iter().map(|it| it.name.clone()).collect();
        let kernels = activities.into_iter().map(|activity| Kernel {
            stored_type: activity.stored_type,
            device: Some(format!("CUDA{}", activity.device)),
            ..Kernel::new(activity.name, Role::Other)
        });
        Ok(Listing { method: Method::DeviceTimestamps, kernels: Kernel::with_gaps(kernels), bytes })
    }

    fn start_timing(&mut self, _: usize) -> Result<()> {
        self.stand_aside();
        self.session = Some(Session::start()?);
        Ok(())
    }

    fn stand_aside(&mut self) {
        self.own.stand_aside();
    }

    fn boundaries(&mut self) -> Result<Vec<Instant>> {
        let (session, activities) = self.stop()?;
        if !activities.iter().map(|it| &it.name).eq(&self.names) {
            return Err(Error::Check(
                "the device ran other kernels than in the listed step".into(),
            ));
        }
        Ok(activities
            .iter()
            .flat_map(|it| [it.start, it.end])
            .map(|it| session.instant(it))
            .collect())
    }
}
