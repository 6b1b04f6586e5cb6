//! Stopping a study before its end.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::units::Nanos;

/// Stops a study from another thread, such as a signal handler's.
#[derive(Clone, Debug, Default)]
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// Ends the study after its current sample, with what it has measured.
    pub fn raise(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Sleeps, but fails as soon as the study is interrupted.
    pub(crate) fn sleep(&self, time: Nanos) -> Result<()> {
        let start = Instant::now();
        while Nanos::from(start.elapsed()) < time {
            self.check()?;
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }

    /// Fails if the study has been interrupted.
    pub(crate) fn check(&self) -> Result<()> {
        if self.0.load(Ordering::Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
    }
}
