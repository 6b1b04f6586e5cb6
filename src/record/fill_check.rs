//! The check, made while a command runs, of whether a fast fill gives the rates of a computed cache.

use serde::{Deserialize, Serialize};

use crate::units::Tokens;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct FillCheck {
    /// The depth at which the two caches were timed.
    pub depth: Tokens,
    /// The prefill rate after a fast fill, over that after computing.
    pub prefill: f64,
    /// The same ratio for decode.
    pub decode: f64,
    /// Whether both ratios are known to be within 2% of 1. Only then is fast fill used.
    pub is_passed: bool,
}
