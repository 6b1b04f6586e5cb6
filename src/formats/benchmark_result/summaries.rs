//! Derives the summaries of a `benchmark-result` from its raw runs, by the format's own definitions.
//! The writer rounds and stores them, and the reader checks a file's summaries against them.

use serde_json::{Value, json};

use crate::formats::json::{maximum, minimum};
use crate::stats::{self, Summary};

/// Each key of `measured_summary`, with the path in a run of the value that it sums up.
#[rustfmt::skip]
const SUMMARIZED: [(&str, &str); 14] = [
    ("time_to_first_content_token_ms", "/client_measurements/time_to_first_content_token_ms"),
    ("total_latency_ms", "/client_measurements/total_latency_ms"),
    ("server_prompt_tokens_per_second", "/server_measurements/timings/prompt_per_second"),
    ("server_generation_tokens_per_second", "/server_measurements/timings/predicted_per_second"),
    ("server_draft_tokens", "/server_measurements/timings/draft_n"),
    ("server_accepted_draft_tokens", "/server_measurements/timings/draft_n_accepted"),
    ("peak_vram_used_mib", "/telemetry_summary/peak_vram_used_mib"),
    ("minimum_vram_free_mib", "/telemetry_summary/minimum_vram_free_mib"),
    ("peak_gpu_utilization_percent", "/telemetry_summary/peak_gpu_utilization_percent"),
    ("peak_process_working_set_bytes", "/telemetry_summary/peak_process_working_set_bytes"),
    ("peak_process_private_memory_bytes", "/telemetry_summary/peak_process_private_memory_bytes"),
    ("peak_process_cpu_percent_of_machine", "/telemetry_summary/peak_process_cpu_percent_of_machine"),
    ("prompt_tokens", "/server_measurements/usage/prompt_tokens"),
    ("completion_tokens", "/server_measurements/usage/completion_tokens"),
];

/// Returns the decimal places to which the format rounds a field.
pub fn places(field: &str) -> i32 {
    if field.ends_with("_per_second") || field.ends_with("_per_token_ms") { 9 } else { 3 }
}

/// Collects the number at `pointer`, a path such as `/gpu/vram_used_mib`, from each item that has one.
pub fn numbers<'a>(items: impl IntoIterator<Item = &'a Value>, pointer: &str) -> Vec<f64> {
    items.into_iter().filter_map(|item| item.pointer(pointer)?.as_f64()).collect()
}

/// The tokens of prefill or of decode, and the time that they took.
#[derive(Clone, Copy)]
struct Timed {
    tokens: f64,
    millis: f64,
}

impl Timed {
    /// Returns `None` unless both values are there and positive.
    fn new(tokens: Option<f64>, millis: Option<f64>) -> Option<Self> {
        let timed = Self { tokens: tokens?, millis: millis? };
        (timed.tokens > 0.0 && timed.millis > 0.0).then_some(timed)
    }

    fn millis_per_token(self) -> f64 {
        self.millis / self.tokens
    }

    fn tokens_per_second(self) -> f64 {
        1e3 * self.tokens / self.millis
    }
}

/// Derives the rates in llama-server's `timings` object from its counts and times.
pub fn rates(timings: &Value) -> Value {
    let prompt = Timed::new(timings["prompt_n"].as_f64(), timings["prompt_ms"].as_f64());
    // The first generated token comes out of the prompt's pass, so it does not count for decode.
    let decoded_tokens = timings["predicted_n"].as_f64().map(|tokens| tokens - 1.0);
    let generation = Timed::new(decoded_tokens, timings["predicted_ms"].as_f64());
    json!({
        "prompt_per_token_ms": prompt.map(Timed::millis_per_token),
        "prompt_per_second": prompt.map(Timed::tokens_per_second),
        "predicted_per_token_ms": generation.map(Timed::millis_per_token),
        "predicted_per_second": generation.map(Timed::tokens_per_second),
    })
}

/// Derives a run's `telemetry_summary` from its `telemetry_samples`.
pub fn telemetry(samples: &[Value]) -> Value {
    let peak = |pointer| maximum(&numbers(samples, pointer));
    let mut summary = json!({
        "sample_count": samples.len(),
        "peak_vram_used_mib": peak("/gpu/vram_used_mib"),
        "minimum_vram_free_mib": minimum(&numbers(samples, "/gpu/vram_free_mib")),
        "peak_gpu_utilization_percent": peak("/gpu/utilization_percent"),
        "peak_gpu_temperature_c": peak("/gpu/temperature_c"),
        "peak_gpu_power_draw_w": peak("/gpu/power_draw_w"),
        "peak_process_working_set_bytes": peak("/process/working_set_bytes"),
        "peak_process_private_memory_bytes": peak("/process/private_memory_bytes"),
        "peak_process_cpu_percent_of_machine": peak("/process/cpu_percent_of_machine"),
    });
    // The samples of the format's earlier version have no elapsed time.
    let times = numbers(samples, "/monotonic_elapsed_milliseconds");
    if times.len() == samples.len() {
        let gaps = Vec::from_iter(times.windows(2).map(|pair| pair[1] - pair[0]));
        let span = if gaps.is_empty() { None } else { Some(gaps.iter().sum::<f64>()) };
        summary["observed_span_milliseconds"] = json!(span);
        summary["observed_mean_interval_milliseconds"] = json!(stats::mean(&gaps));
        summary["observed_minimum_interval_milliseconds"] = json!(minimum(&gaps));
        summary["observed_maximum_interval_milliseconds"] = json!(maximum(&gaps));
    }
    summary
}

/// Returns the runs that count in the statistics: those that completed and are not warm-ups.
pub fn counted_runs(runs: &[Value]) -> Vec<&Value> {
    runs.iter().filter(|run| run["warmup"] == false && run["status"] == "completed").collect()
}

/// Derives the `measured_summary` of a result. `methodology` says how many runs were planned.
pub fn measured(runs: &[Value], methodology: &Value) -> Value {
    let counted = counted_runs(runs);
    let mut summary = json!({
        "expected_repetitions": methodology["measured_repetitions"],
        "completed_repetitions": counted.len(),
    });
    for (key, pointer) in SUMMARIZED {
        summary[key] = statistics(&numbers(counted.iter().copied(), pointer));
    }
    let acceptance = Vec::from_iter(counted.iter().copied().filter_map(draft_acceptance_percent));
    summary["server_draft_acceptance_percent"] = statistics(&acceptance);

    let warm_ups = runs.iter().filter(|run| run["warmup"] == true).count();
    let is_complete = methodology["measured_repetitions"] == counted.len()
        && methodology["warmup_runs"] == warm_ups
        && runs.iter().all(|run| run["status"] == "completed");
    summary["all_expected_runs_completed"] = is_complete.into();
    summary
}

fn draft_acceptance_percent(run: &Value) -> Option<f64> {
    let timings = &run["server_measurements"]["timings"];
    let accepted = timings["draft_n_accepted"].as_f64()?;
    let drafted = timings["draft_n"].as_f64()?;
    (drafted > 0.0).then(|| 100.0 * accepted / drafted)
}

fn statistics(values: &[f64]) -> Value {
    let Some(Summary { count, mean, sd, min, max, .. }) = Summary::of(values) else {
        return Value::Null;
    };
    // The format gives a single value a standard deviation of 0.
    let deviation = sd.unwrap_or(0.0);
    json!({
        "count": count,
        "mean": mean,
        "sample_standard_deviation": deviation,
        "coefficient_of_variation_percent": (mean != 0.0).then(|| 100.0 * deviation / mean),
        "minimum": min,
        "maximum": max,
    })
}
