//! The labels of profiles, and the sentences that sum a profile up.
//!
//! A kernel's "bound" is the speed that the device's measured peaks allow it: either memory bandwidth
//! or arithmetic sets that limit. An "observed" step is one in which each kernel was timed.

use super::kernel_sets::slowest_first;
use crate::record::{Bound, Breakdown, Facet, Method, Phase, Record};
use crate::report::cells::{model_label, percent_change};
use crate::units::Rate;

/// If a step reaches less than this share of its bound, we blame the kernels, not the hardware.
const FAR_FROM_BOUND: f64 = 1.0 / 3.0;
/// The summary names at most this many operations, each with at least this share of the time.
const MOST_OPERATIONS: usize = 3;
const LEAST_SHARE_OF_TIME: f64 = 0.05;
/// A smaller share of a bound would be printed as 0%.
const LEAST_SHARE_OF_BOUND: f64 = 0.005;

/// Returns the breakdown of each profile that has a result, with a label such as
/// `#1 m.gguf, llama, decode at depth 0`.
pub fn breakdowns(record: &Record) -> Vec<(String, Breakdown<'_>)> {
    let mut labelled = Vec::new();
    for profile in &record.profiles {
        let Some(breakdown) = Breakdown::of(record, profile) else { continue };
        let row = breakdown.row;
        let number = labelled.len() + 1;
        let model = model_label(&record.models, row.model);
        let mut label =
            format!("#{number} {model}, {}, {}", row.settings.engine_label(), step(&breakdown));
        if row.is_interrupted() {
            label += ", interrupted";
        }
        labelled.push((label, breakdown));
    }
    labelled
}

/// Names the step that was profiled.
pub fn step(breakdown: &Breakdown) -> String {
    let test = breakdown.row.test;
    if breakdown.profile.phase == Phase::Decode {
        format!("decode at depth {}", test.n_depth)
    } else {
        format!("prefill of {} at depth {}", test.n_prompt, test.n_depth)
    }
}

/// Names the few operations that take most of the time.
pub fn where_time_goes(breakdown: &Breakdown) -> String {
    let whole_ns = breakdown.total().time_ns;
    let mut parts = Vec::new();
    for set in slowest_first(breakdown, &[Facet::Op]).iter().take(MOST_OPERATIONS) {
        let time_ns = set.total.time_ns;
        if time_ns < LEAST_SHARE_OF_TIME * whole_ns {
            continue;
        }
        let mut part = format!("{:.0}% in {}", 100.0 * time_ns / whole_ns, set.cell(Facet::Op));
        if let Some((bound, share)) = set.total.bound()
            && share >= LEAST_SHARE_OF_BOUND
        {
            part += &format!(" (at {:.0}% of its {bound} bound)", 100.0 * share);
        }
        parts.push(part);
    }
    format!("Time: {}.", parts.join(", "))
}

/// Says what rate the hardware would allow, and how near the step comes to it.
pub fn what_limits(breakdown: &Breakdown) -> String {
    let (Some(bytes), Some(speed)) = (breakdown.profile.listing.bytes, breakdown.gb_per_s()) else {
        return "Limit: unknown, since what this engine reads of this model cannot be counted."
            .into();
    };
    let reads = format!("a step reads {bytes} at {speed:.1} GB/s");
    let (Some((bound, best_rate)), Some(peaks)) = (breakdown.limit(), breakdown.ceiling()) else {
        return format!(
            "Limit: unknown, since its devices' bandwidth or arithmetic peak is; {reads}."
        );
    };
    let limiter = if bound == Bound::Memory { "memory bandwidth" } else { "arithmetic" };
    let Rate(rate) = breakdown.rate();
    let reached = rate / best_rate.0;
    let bandwidth = peaks.read_gb_per_s;
    let mut text = format!(
        "Limit: {limiter} allows {best_rate} t/s, and it reaches {:.0}% of that; {reads}, {:.0}% of the {bandwidth:.1} GB/s measured here.",
        100.0 * reached,
        100.0 * speed / bandwidth,
    );
    if reached < FAR_FROM_BOUND {
        text += " So the kernels limit it more than the hardware does.";
    }
    if let Some(size) = peaks.cache_bytes
        && breakdown.fits_in_cache() == Some(true)
    {
        text += &format!(" That fits in the CPU's cache of {size}, so it can beat this limit.");
    }
    text
}

/// Says how the kernels were timed, and by how much that slowed the step down.
pub fn how_observed(breakdown: &Breakdown) -> String {
    let method = match breakdown.profile.listing.method {
        Method::Ticks if breakdown.row.settings.n_threads > 1 => {
            "a tick after each kernel, so that waiting for other threads counts as part of the next kernel"
        }
        Method::Ticks => "a tick after each kernel",
        Method::Spans => "candle's tracing spans",
        Method::Synchronized => {
            "waiting for each node, which defeats fusion and overstates small ones"
        }
        Method::DeviceTimestamps => "the device's timestamps, which name no layer, role or bytes",
    };
    let share_of_unobserved = breakdown.total().time_ns / breakdown.step_ns;
    format!(
        "Rows sum to {:.1}% of an unobserved step. Observer: {method}; overhead {}.",
        100.0 * share_of_unobserved,
        percent_change(breakdown.overhead),
    )
}
