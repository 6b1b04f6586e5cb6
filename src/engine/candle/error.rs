//! candle's errors as ours.

use crate::error::Error;

/// candle's message, without the backtrace that it may carry.
pub fn reason(error: candle_core::Error) -> String {
    error.to_string().lines().next().unwrap_or_default().to_owned()
}

pub fn failed(error: candle_core::Error) -> Error {
    Error::Engine(reason(error))
}
