//! Derives an arm's figures from its raw runs. The writer stores them, and the reader checks them.

use serde_json::{Value, json};

use crate::formats::json::number;
use crate::stats::Summary;

/// The original experiment always had its prompt cached. We add these two keys for the time to the
/// first token and the prefill rate of a run without a cached prompt.
pub const COLD_TTFT: &str = "ttft_ms_COLD";
pub const COLD_PREFILL: &str = "prefill_tok_s_COMPUTED";

/// Returns the decimal places to which the format rounds a field of a run.
pub fn places(field: &str) -> i32 {
    match field {
        "spread_pct" | "ttft_ms_CACHED_PREFIX" | COLD_TTFT => 2,
        "wall_s" => 4,
        _ => 3,
    }
}

/// Returns the decimal places of a field of the `derived` object.
pub fn derived_places(field: &str) -> i32 {
    match field {
        // These are copied from a run, where a field has up to four places.
        "min" | "median" | "max" => 4,
        _ => places(field),
    }
}

/// Returns a run's decode rate by the format's definition, which counts every generated token.
pub fn their_decode_rate(run: &Value) -> Option<f64> {
    decode_rate(run, 0.0)
}

/// Returns a run's decode rate without the first token, which the prompt's pass produces.
pub fn our_decode_rate(run: &Value) -> Option<f64> {
    decode_rate(run, 1.0)
}

fn decode_rate(run: &Value, uncounted_tokens: f64) -> Option<f64> {
    let run = run.as_object()?;
    let tokens = number(run, "eval_count")? - uncounted_tokens;
    let rate = 1e9 * tokens / number(run, "eval_duration_ns")?;
    (rate.is_finite() && rate > 0.0).then_some(rate)
}

/// Collects one field from all the runs that have it.
pub fn numbers(runs: &[Value], key: &str) -> Vec<f64> {
    runs.iter().filter_map(|run| number(run.as_object()?, key)).collect()
}

/// Returns the arm's `derived` object, before rounding.
pub fn derived(runs: &[Value]) -> Value {
    let thinking_chars: u64 = runs.iter().filter_map(|run| run["thinking_chars"].as_u64()).sum();
    json!({
        "decode_tok_s": statistics(runs, "decode_tok_s"),
        "wall_s": statistics(runs, "wall_s"),
        "eval_count": statistics(runs, "eval_count"),
        "thinking_chars_total": thinking_chars,
    })
}

fn statistics(runs: &[Value], key: &str) -> Option<Value> {
    let Summary { count, mean, min, median, max, .. } = Summary::of(&numbers(runs, key))?;
    Some(json!({
        "min": min,
        "median": median,
        "max": max,
        "mean": mean,
        "n": count,
        "spread_pct": 100.0 * (max - min) / median,
    }))
}
