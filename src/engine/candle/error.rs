//! Converts candle's errors to this library's.

use crate::error::Error;

/// Returns candle's message, without the backtrace that may follow the first line.
pub fn reason(error: candle_core::Error) -> String {
    error.to_string().lines().next().unwrap_or_default().to_owned()
}

pub fn engine_error(error: candle_core::Error) -> Error {
    Error::Engine(reason(error))
}
