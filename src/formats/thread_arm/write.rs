//! Writes each series (the repetitions of one request) of a record of `run` as a `thread-arm` file,
//! to be set beside those of the experiment on Ollama's thread count that `mod.rs` describes.

use serde_json::{Value, json};

use super::summaries::{self, COLD_PREFILL, COLD_TTFT, derived_places, places};
use crate::formats::audit::rounded;
use crate::formats::export::{Export, required_series, slug};
use crate::record::{CPU, Memory, Reading, Record, Row, Run, Series, Speculation};
use crate::stats::Summary;
use crate::telemetry::{self, Concern, Conditions};
use crate::units::{Bytes, Sha256};

pub fn add_files(record: &Record, export: &mut Export) -> Result<(), String> {
    for (series, row) in required_series(record)? {
        if row.settings.n_parallel > 1 {
            return Err(
                "an arm holds single requests; `llm-dyno run` without -np measures those".into()
            );
        }
        let arm = arm(record, series, row);
        let model = record.models[row.model].short_name();
        let name = slug(&format!("{model} t{}", row.settings.n_threads));
        let hash = Sha256::of(arm.to_string()).short();
        export.files.push((format!("{name}-{hash}.json"), arm));
    }
    Ok(())
}

/// Returns the whole file for one series. `row` has the series' settings.
fn arm(record: &Record, series: &Series, row: &Row) -> Value {
    let model = &record.models[row.model];
    let runs = measured_runs(record, series);
    let warm_up = series.runs.iter().rfind(|run| run.is_warm_up);
    let measured_rows = Vec::from_iter(series.measured().map(|run| run.row(record)));
    let readings = Vec::from_iter(measured_rows.iter().flat_map(|row| &row.telemetry));
    json!({
        "model_tag": model.short_name(),
        "arm_label": label(series, row),
        "num_thread": row.settings.n_threads,
        "box_class": record.machine.cpu,
        "started_utc": row.started.map(|time| format!("{time:.0}")),
        "nproc": record.machine.usable_cpus,
        "num_predict": series.max_tokens,
        "prompt_sha256": series.user_sha256,
        "ollama_version": null,
        "engine_version": record.build_for(row).map(|build| &build.version),
        "synthetic_model": model.facts.synthetic,
        "layer_cut": model.facts.cut_text(),
        "interrupted": series.is_interrupted(record),
        "derived": rounded(summaries::derived(&runs), derived_places),
        "runs": runs,
        "errors": Vec::from_iter(measured_rows.iter().filter_map(|row| row.error())),
        "quantization": model.facts.quant,
        "context_length": model.facts.trained_context,
        "think_mode": series.thinking,
        "warmup_discarded": warm_up.and_then(|run| run_object(record, run)),
        "size_vram": row.memory.as_ref().map(bytes_on_gpus),
        "size_total": row.memory.as_ref().map(Memory::total),
        "cpu_only_receipt": row.effective.as_ref().map(|effective| effective.is_cpu_only()),
        "peak_runner_rss_gib": peak_resident_gib(&readings),
        "peak_runner_threads": readings.iter().filter_map(|reading| reading.process.threads).max(),
        "loadavg_during_runs": load_averages(record, &readings),
        "contention_suspected": is_contention_suspected(record, &measured_rows),
        "finished_utc": finish_time(record, &measured_rows),
    })
}

/// Returns a label such as `llama t=8` or `llama t=8 ngram`.
fn label(series: &Series, row: &Row) -> String {
    let label = format!("{} t={}", row.settings.engine, row.settings.n_threads);
    match series.drafting.mode {
        Speculation::None => label,
        mode => format!("{label} {mode}"),
    }
}

fn measured_runs(record: &Record, series: &Series) -> Vec<Value> {
    let mut objects = Vec::new();
    for (index, run) in series.measured().enumerate() {
        if let Some(mut object) = run_object(record, run) {
            object["run"] = json!(index + 1);
            objects.push(object);
        }
    }
    objects
}

/// Returns `None` for a run that failed or gave no token.
fn run_object(record: &Record, run: &Run) -> Option<Value> {
    let row = run.row(record);
    if row.error().is_some() {
        return None;
    }
    let transcript = run.transcript.as_ref()?;
    let stream = transcript.streams.first()?;
    let first_token = transcript.first_token()?;
    let latency = transcript.latency()?;
    let is_cached = transcript.cached_tokens.0 > 0;
    // The format's prefill rate counts cached tokens as if they had been computed.
    let rate_with_cached_tokens =
        f64::from(transcript.prompt_tokens.0) / transcript.costs.prefill_ns.seconds();
    let mut object = json!({
        "num_thread": row.settings.n_threads,
        "ttft_ms_CACHED_PREFIX": is_cached.then_some(first_token.millis()),
        COLD_TTFT: (!is_cached).then_some(first_token.millis()),
        "first_token_was_thinking": stream.reasoning.is_some(),
        "wall_s": latency.seconds(),
        "eval_count": stream.tokens(),
        "eval_duration_ns": latency - first_token,
        "prompt_eval_count": transcript.prompt_tokens,
        "prefill_tok_s_CACHE_ARTIFACT": is_cached.then_some(rate_with_cached_tokens),
        COLD_PREFILL: transcript.prefill_rate(),
        "response_chars": stream.text.chars().count(),
        "thinking_chars": stream.reasoning.as_deref().unwrap_or_default().chars().count(),
        "done_reason": stream.finish_reason,
    });
    object["decode_tok_s"] = json!(summaries::their_decode_rate(&object));
    Some(rounded(object, places))
}

fn bytes_on_gpus(memory: &Memory) -> Bytes {
    let gpus = memory.devices.iter().filter(|device| device.device != CPU);
    gpus.map(|gpu| gpu.total()).sum()
}

fn peak_resident_gib(readings: &[&Reading]) -> Option<Value> {
    let Bytes(peak) = readings.iter().filter_map(|reading| reading.process.resident_bytes).max()?;
    Some(rounded(json!(peak as f64 / Bytes::GIB), two_places))
}

fn load_averages(record: &Record, readings: &[&Reading]) -> Option<Value> {
    let loads = Vec::from_iter(readings.iter().filter_map(|reading| reading.host.load_average));
    let summary = Summary::of(&loads)?;
    let object = json!({
        "min": summary.min,
        "median": summary.median,
        "max": summary.max,
        "mean": summary.mean,
        "samples": summary.count,
        "nproc": record.machine.usable_cpus,
    });
    Some(rounded(object, two_places))
}

fn two_places(_field: &str) -> i32 {
    2
}

/// Returns `None` if the CPU use of other processes was not measured for any of the rows.
fn is_contention_suspected(record: &Record, rows: &[&Row]) -> Option<bool> {
    let mut conditions = rows.iter().filter_map(|row| Conditions::of(record, row));
    if conditions.all(|conditions| conditions.other_processes_cpus.is_none()) {
        return None;
    }
    let mut warnings = rows.iter().flat_map(|row| telemetry::warnings(record, row));
    Some(warnings.any(|warning| warning.kind == Concern::Contention))
}

/// Returns the time of the rows' last sample, in whole seconds.
fn finish_time(record: &Record, rows: &[&Row]) -> Option<String> {
    let samples = rows.iter().flat_map(|row| row.passes.iter().flatten());
    let last = samples.map(|sample| sample.at_ns).max()?;
    Some(format!("{:.0}", record.time_at(last)?))
}
