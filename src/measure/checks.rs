//! Checks that an engine really did the work that was timed. An engine that skips work is fast.

use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::units::Tokens;

/// Fails unless the cache holds exactly `expected` tokens for each sequence.
pub fn check_position(engine: &dyn Engine, expected: Tokens) -> Result<()> {
    let found = engine.position()?;
    if found != expected {
        return Err(Error::Check(format!("the cache holds {found} tokens, not {expected}")));
    }
    Ok(())
}

/// Fails if there are no logits, or if any of them is NaN or infinite.
pub fn check_finite(logits: &[f32]) -> Result<()> {
    // Unlike `Iterator::all`, this loop has no early exit, so the compiler can vectorize it.
    let mut all_finite = true;
    for logit in logits {
        all_finite &= logit.is_finite();
    }
    if logits.is_empty() || !all_finite {
        return Err(Error::Check("the logits are not finite".into()));
    }
    Ok(())
}
