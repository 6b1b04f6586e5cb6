//! Writes the `runs` list of a `benchmark-result`. The format expects an HTTP client and llama-server,
//! so our in-process times fill both its `client_measurements` and its `server_measurements`.

use serde_json::{Value, json};

use super::summaries::{self, places};
use crate::formats::audit::rounded;
use crate::formats::json::merged;
use crate::record::{
    Activity, Outcome, Reading, Record, Row, Run, Series, Speculation, Transcript,
};
use crate::units::{Bytes, Nanos};

/// The format allows no shorter interval between telemetry samples.
pub const LEAST_INTERVAL: Nanos = Nanos::from_millis(100);

pub fn count_warm_ups(series: &Series) -> usize {
    series.runs.iter().filter(|run| run.is_warm_up).count()
}

/// Returns an object for each run. `interval_ms` is the planned time between telemetry samples.
pub fn runs(record: &Record, series: &Series, interval_ms: u64) -> Vec<Value> {
    let warm_ups = count_warm_ups(series);
    let mut objects = Vec::new();
    for (index, run) in series.runs.iter().enumerate() {
        // The warm-ups come first, and the measured runs are numbered from 1 again.
        let number = 1 + if run.is_warm_up { index } else { index.saturating_sub(warm_ups) };
        objects.push(run_object(record, series, run, number, interval_ms));
    }
    objects
}

fn run_object(
    record: &Record,
    series: &Series,
    run: &Run,
    number: usize,
    interval_ms: u64,
) -> Value {
    let row = run.row(record);
    let transcript = run.transcript.as_ref();
    let stream = transcript.and_then(|transcript| transcript.streams.first());

    let samples = telemetry_samples(record, row);
    let mut telemetry_summary = rounded(summaries::telemetry(&samples), places);
    telemetry_summary["target_interval_milliseconds"] = interval_ms.into();

    // A run that has a transcript and an error only failed a check, which `validation` shows.
    let engine_error = match (transcript, row.error()) {
        (None, Some(message)) => json!({ "type": "EngineError", "message": message }),
        _ => Value::Null,
    };
    let client_measurements = json!({
        "response_headers_ms": null,
        "time_to_first_content_token_ms":
            transcript.and_then(Transcript::first_content).map(Nanos::millis),
        "total_latency_ms": transcript.and_then(Transcript::latency).map(Nanos::millis),
    });
    json!({
        "run_label": format!("{}-{number}", if run.is_warm_up { "warmup" } else { "measured" }),
        "warmup": run.is_warm_up,
        "repetition": number,
        "status": if row.error().is_some() { "failed_validation" } else { "completed" },
        "error": engine_error,
        "client_measurements": rounded(client_measurements, places),
        "server_measurements": {
            "usage": transcript.map(usage),
            "timings": transcript.map(|transcript| timings(transcript, series.drafting.mode)),
            "system_fingerprint": null,
        },
        "response": {
            "finish_reason": stream.map(|stream| stream.finish_reason),
            "content": stream.map_or("", |stream| &stream.text),
            "reasoning_content": stream.and_then(|stream| stream.reasoning.as_ref()),
        },
        "telemetry_summary": telemetry_summary,
        "telemetry_samples": samples,
        "telemetry_errors": [],
        "validation": validation(run),
    })
}

/// Returns the `usage` object of llama-server's reply.
fn usage(transcript: &Transcript) -> Value {
    json!({
        "completion_tokens": transcript.output_tokens(),
        "prompt_tokens": transcript.prompt_tokens,
        "total_tokens": transcript.prompt_tokens + transcript.output_tokens(),
    })
}

/// Returns the `timings` object of llama-server's reply.
fn timings(transcript: &Transcript, speculation: Speculation) -> Value {
    let generation_ms = match (transcript.first_token(), transcript.latency()) {
        (Some(first_token), Some(last_token)) => Some((last_token - first_token).millis()),
        _ => None,
    };
    let counts_and_times = json!({
        "cache_n": transcript.cached_tokens,
        "prompt_n": transcript.prompt_tokens,
        "prompt_ms": transcript.costs.prefill_ns.millis(),
        "predicted_n": transcript.output_tokens(),
        "predicted_ms": generation_ms,
    });
    let mut timings = merged([summaries::rates(&counts_and_times), counts_and_times]);
    if speculation != Speculation::None {
        let (drafted, accepted) = transcript.drafts.totals();
        timings.insert("draft_n".into(), drafted.into());
        timings.insert("draft_n_accepted".into(), accepted.into());
    }
    timings.into()
}

/// Says for each check of the run whether it passed. A skipped check counts as passed.
fn validation(run: &Run) -> Value {
    let mut validation = json!({ "request_succeeded": run.transcript.is_some() });
    for check in &run.checks {
        validation[check.name.replace(' ', "_")] = json!(check.status != Outcome::Failed);
    }
    validation
}

/// Returns the sensor readings of a run, without those taken while the model was loading.
fn telemetry_samples(record: &Record, row: &Row) -> Vec<Value> {
    let readings =
        Vec::from_iter(row.telemetry.iter().filter(|reading| reading.phase != Activity::Load));
    let Some(first) = readings.first() else { return Vec::new() };
    readings.iter().filter_map(|reading| sample(record, reading, first.start())).collect()
}

/// Returns `None` for a reading without a process id, which the format requires.
fn sample(record: &Record, reading: &Reading, run_start: Nanos) -> Option<Value> {
    let process = &reading.process;
    let gpu = reading.gpus.first().map(|gpu| {
        json!({
            "vram_used_mib": gpu.used_bytes.map(|Bytes(used)| used as f64 / Bytes::MIB),
            "utilization_percent": gpu.utilization_percent,
            "temperature_c": gpu.temperature_celsius,
            "power_draw_w": gpu.power_watts,
        })
    });
    let sample = json!({
        "timestamp_utc": record.time_at(reading.at_ns),
        "monotonic_elapsed_milliseconds": (reading.at_ns - run_start).millis(),
        "target_process_id": process.id?,
        "process_running": process.resident_bytes.is_some(),
        "gpu": gpu,
        "process": {
            "working_set_bytes": process.resident_bytes,
            "private_memory_bytes": process.private_bytes,
            "cpu_percent_of_machine": cpu_percent_of_machine(record, reading),
        },
    });
    Some(rounded(sample, places))
}

fn cpu_percent_of_machine(record: &Record, reading: &Reading) -> Option<f64> {
    // The system counts CPU time in ticks of 10 ms, which is too coarse for a short interval.
    if reading.interval_ns < LEAST_INTERVAL {
        return None;
    }
    let available_seconds = reading.interval_ns.seconds() * record.machine.usable_cpus as f64;
    Some(100.0 * reading.process.cpu_ns?.seconds() / available_seconds)
}
