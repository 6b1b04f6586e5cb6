//! The trait through which `profile` sees the kernels that an engine runs.

use std::ops::Range;
use std::time::Instant;

use crate::error::Result;
use crate::record::Listing;
use crate::units::Tokens;

/// Watches an engine run one step, which is a prompt or one token of decode. The caller calls a
/// `start_` method, runs the step on the engine, and then calls the matching `finish_` method.
///
/// Describing the kernels slows a step down. So they are listed once, and later steps record only
/// the times at which the kernels end.
pub trait Observer {
    fn start_kernel_list(&mut self) -> Result<()>;

    /// Returns the kernels that ran, in order. `positions` are those of the step's tokens.
    fn finish_kernel_list(&mut self, positions: Range<Tokens>) -> Result<Listing>;

    /// `kernel_count` is the length of the kernel list. The observer reserves room for that many
    /// timestamps, so that nothing is allocated during the step.
    fn start_timing(&mut self, kernel_count: usize) -> Result<()>;

    /// Returns the time at which each listed kernel ended. The last kernel is left out, since it
    /// ends when the step does.
    fn finish_timing(&mut self) -> Result<Vec<Instant>>;

    /// Removes the observer's hooks from the engine, so that the next step runs at full speed.
    fn detach(&mut self) {}
}
