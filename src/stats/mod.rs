//! Means, confidence intervals and ratios for timings.
//!
//! Timings are skewed by stalls, and each resembles those just before it. The textbook interval for
//! independent, normal values would be too narrow for them.

mod margin;
mod ratio;
mod sign_test;
#[cfg(test)]
pub(crate) mod simulation;
mod summary;

pub use margin::Margin;
pub use ratio::{DEFAULT_DRIFT, DEFAULT_MARGIN, Ratio, Risk, Verdict};
pub(crate) use sign_test::is_usually_true;
pub(crate) use summary::{Summary, median, percentile, relative_error, trimmed_mean};
pub use summary::{deviation, mean};
