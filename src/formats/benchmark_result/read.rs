//! Reads a `benchmark-result` file as one entry. Such a file holds several runs of one request, and
//! comes from the llama-server harness that `mod.rs` names, or from `llm-dyno export`. The entry's
//! figures are derived from the raw runs, not copied from the file's summaries.

use serde_json::{Value, json};

use super::keys::{INTERRUPTED, SETTINGS, VERSION};
use super::summaries::{self, numbers, places};
use crate::formats::audit::Audit;
use crate::formats::document::{Document, Outcome};
use crate::formats::entry::{Entry, Figure};
use crate::formats::json::{Fields, fields, maximum, minimum, string};
use crate::formats::setup::{Setup, setup_of};
use crate::stats;
use crate::units::Bytes;

/// The harness first wrote the same runs and summaries under this version.
const EARLIER_VERSION: &str = "phase4-baseline-1.0";

pub fn read_object(object: &Fields, document: &mut Document) -> Result<Outcome, String> {
    if !matches!(string(object, "schema_version"), Some(VERSION | EARLIER_VERSION)) {
        return Ok(Outcome::OtherFormat);
    }
    let result = Value::Object(object.clone());
    let Some(runs) = result["runs"].as_array() else {
        return Err("the result has no list of runs".into());
    };
    if let Some(audit) = &mut document.audit {
        check(audit, &result, runs);
    }
    document.push(entry(&result, runs), setup(&result));
    Ok(Outcome::Read)
}

fn check(audit: &mut Audit, result: &Value, runs: &[Value]) {
    for (index, run) in runs.iter().enumerate() {
        let timings = &run["server_measurements"]["timings"];
        if timings.is_object() {
            let path = format!("runs[{index}].timings");
            audit.compare(&path, timings, &summaries::rates(timings), places);
        }
        let samples: &[Value] = match &run["telemetry_samples"] {
            Value::Array(samples) => samples,
            _ => &[],
        };
        let path = format!("runs[{index}].telemetry_summary");
        audit.compare(&path, &run["telemetry_summary"], &summaries::telemetry(samples), places);
    }
    let derived = summaries::measured(runs, &result["methodology"]);
    audit.compare("measured_summary", &result["measured_summary"], &derived, places);
}

fn entry(result: &Value, all_runs: &[Value]) -> Entry {
    let runs = summaries::counted_runs(all_runs);
    let of_each_run = |pointer: &str| numbers(runs.iter().copied(), pointer);
    let prompt_tokens = of_each_run("/server_measurements/usage/prompt_tokens");
    let output_tokens = of_each_run("/server_measurements/usage/completion_tokens");
    let cached_tokens = of_each_run("/server_measurements/timings/cache_n");
    let first_token_ms = of_each_run("/client_measurements/time_to_first_content_token_ms");
    let vram_mib = of_each_run("/telemetry_summary/peak_vram_used_mib");
    let rates = Vec::from_iter(
        runs.iter().map(|run| summaries::rates(&run["server_measurements"]["timings"])),
    );
    let decode = Figure::of(&numbers(&rates, "/predicted_per_second"));
    let configuration = &result["configuration"];
    let mut entry = Entry {
        format: "benchmark-result",
        model: result["model"]["filename"].as_str().map(str::to_owned),
        context_tokens: minimum(&prompt_tokens).map(|count| count as u64),
        concurrency: Some(1),
        output_tokens: minimum(&output_tokens).map(|count| count as u64),
        cached_tokens: maximum(&cached_tokens).map(|count| count as u64),
        // A prompt cache cannot inflate this rate, since llama-server counts only computed tokens.
        prefill: Figure::of(&numbers(&rates, "/prompt_per_second")),
        decode,
        decode_tok_s_per_stream: decode.map(|rate| rate.mean),
        ttft_ms: stats::median(&first_token_ms),
        memory_bytes: maximum(&vram_mib).map(|mib| Bytes((mib * Bytes::MIB) as u64)),
        samples: Some(runs.len() as u64),
        synthetic: configuration["synthetic_model"] == true,
        layer_cut: configuration["layer_cut"].as_str().map(str::to_owned),
        interrupted: result["outcome"]["error_message"] == INTERRUPTED,
        ..Entry::default()
    };
    let failure = result["outcome"]["status"].as_str().filter(|status| *status != "completed");
    if runs.is_empty() {
        entry.error = Some(failure.unwrap_or("no run was completed").to_owned());
    } else if let Some(status) = failure {
        entry.add_remark(format!("it ended as {status}"));
    }
    entry
}

/// The keys `workload` and `llm_dyno_speculate` are only in results that llm-dyno exported.
fn setup(result: &Value) -> Setup {
    let configuration = &result["configuration"];
    let runtime = &result["runtime"];
    let speculation = match configuration["llm_dyno_speculate"].as_str() {
        Some(mode) => mode,
        None if configuration["mtp_enabled"] == true => "mtp",
        None => "none",
    };
    let mut row = fields(json!({
        "model_sha256": result["model"]["sha256"],
        "build_commit": runtime["release_tag"],
        "backends": runtime["backend"],
        "engine": if runtime["name"] == "candle" { "candle" } else { "llama" },
        "workload": configuration["workload"].as_str().or(suite_name(result)),
        "speculate": speculation,
    }));
    for (their_key, our_key) in SETTINGS {
        row.insert(our_key.into(), configuration[their_key].clone());
    }
    setup_of(&row)
}

/// Returns the file name of the result's prompt suite, without its folder and its extension.
fn suite_name(result: &Value) -> Option<&str> {
    let path = result["prompt_suite"].as_str()?;
    path.rsplit('/').next()?.strip_suffix(".json")
}
