//! The output of `profile`, which shows where the time of one step goes. A step is the decoding of one
//! token, or the prefill of one prompt.

mod changes;
mod json;
mod kernel_sets;
mod sentences;
mod tables;

pub use json::json;
pub(super) use kernel_sets::{DEFAULT_FACETS, slowest_first};
pub use sentences::breakdowns;
pub(super) use sentences::{what_limits, where_time_goes};
pub use tables::text;
