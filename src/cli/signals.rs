//! Ctrl-C and SIGTERM, which end a study with what it has measured.
//!
//! SIGHUP is left alone, since handling it would defeat `nohup`.

use std::sync::OnceLock;

use anyhow::Result;

use super::outcome::Outcome;
use crate::native::signals;
use crate::worker::Interrupt;

/// Returns the flag that Ctrl-C and SIGTERM raise. The first call installs the handlers, and from
/// then on these signals no longer kill the program.
pub fn interrupt() -> Result<Interrupt> {
    static INTERRUPT: OnceLock<Interrupt> = OnceLock::new();
    if INTERRUPT.get().is_none() {
        ctrlc::set_handler(|| INTERRUPT.wait().raise())?;
        signals::treat_sigterm_as_ctrl_c();
    }
    Ok(INTERRUPT.get_or_init(Interrupt::default).clone())
}

/// Picks the exit code by the shell's convention, which is 128 plus the number of the signal.
pub fn outcome_of_interruption() -> Outcome {
    if signals::has_received_sigterm() { Outcome::Terminated } else { Outcome::Interrupted }
}
