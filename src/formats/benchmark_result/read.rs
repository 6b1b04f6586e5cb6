//! A result as one entry, from its raw runs.

use serde_json::Value;

use super::summaries::{self, places};
use super::{INTERRUPTED, SETTINGS, VERSION};
use crate::formats::audit::Audit;
use crate::formats::document::{Document, Outcome};
use crate::formats::entry::{Entry, Figure};
use crate::formats::{Fields, setup_of};
use crate::stats;
use crate::units::Bytes;

/// An earlier name of the same runs and summaries.
const FORERUNNER: &str = "phase4-baseline-1.0";

fn check(audit: &mut Audit, result: &Value, runs: &[Value]) {
    for (index, run) in runs.iter().enumerate() {
        let timings = &run["server_measurements"]["timings"];
        if timings.is_object() {
            audit.compare(
                &format!("runs[{index}].timings"),
                timings,
                &summaries::rates(timings),
                places,
            );
        }
        let samples = run["telemetry_samples"].as_array().map_or(&[][..], Vec::as_slice);
        audit.compare(
            &format!("runs[{index}].telemetry_summary"),
            &run["telemetry_summary"],
            &summaries::telemetry(samples),
            places,
        );
    }
    audit.compare(
        "measured_summary",
        &result["measured_summary"],
        &summaries::measured(runs, &result["methodology"]),
        places,
    );
}

pub(in crate::formats) fn object(object: &Fields, document: &mut Document) -> Outcome {
    object.get("schema_version").filter(|it| *it == VERSION || *it == FORERUNNER)?;
    let result = Value::Object(object.clone());
    let Some(runs) = result["runs"].as_array() else {
        return Some(Err("the result has no list of runs".into()));
    };
    document.audit.iter_mut().for_each(|audit| check(audit, &result, runs));

    let all = |pointer: &str| {
        Vec::from_iter(summaries::counted(runs).filter_map(|run| run.pointer(pointer)?.as_f64()))
    };
    let rates = |key: &str| {
        let each = summaries::counted(runs)
            .map(|run| summaries::rates(&run["server_measurements"]["timings"]));
        Figure::of(&Vec::from_iter(each.filter_map(|rates| rates[key].as_f64())))
    };
    let least = |pointer: &str| all(pointer).into_iter().reduce(f64::min).map(|count| count as u64);
    let most = |pointer: &str| all(pointer).into_iter().reduce(f64::max);
    let (configuration, model) = (&result["configuration"], &result["model"]);
    let (decode, completed) = (rates("predicted_per_second"), summaries::counted(runs).count());
    let failure = result["outcome"]["status"].as_str().filter(|status| *status != "completed");
    let entry = Entry {
        format: "benchmark-result",
        model: model["filename"].as_str().map(str::to_owned),
        context_tokens: least("/server_measurements/usage/prompt_tokens"),
        concurrency: Some(1),
        output_tokens: least("/server_measurements/usage/completion_tokens"),
        cached_tokens: most("/server_measurements/timings/cache_n").map(|count| count as u64),
        // llama.cpp's prompt_n counts only the tokens that it computed.
        prefill: rates("prompt_per_second"),
        decode,
        decode_tok_s_per_stream: decode.map(|rate| rate.mean),
        ttft_ms: stats::median(&all("/client_measurements/time_to_first_content_token_ms")),
        memory_bytes: most("/telemetry_summary/peak_vram_used_mib")
            .map(|mib| Bytes((mib * Bytes::MIB) as u64)),
        samples: Some(completed as u64),
        synthetic: configuration["synthetic_model"] == true,
        layer_cut: configuration["layer_cut"].as_str().map(str::to_owned),
        interrupted: result["outcome"]["error_message"] == INTERRUPTED,
        error: (completed == 0).then(|| failure.unwrap_or("no run was completed").to_owned()),
        remark: failure.filter(|_| completed > 0).map(|status| format!("it ended as {status}")),
        ..Entry::default()
    };

    let mtp = if configuration["mtp_enabled"] == true { "mtp" } else { "none" };
    let suite = result["prompt_suite"]
        .as_str()
        .and_then(|path| path.rsplit('/').next()?.strip_suffix(".json"));
    let own = [
        ("model_sha256", model["sha256"].clone()),
        ("build_commit", result["runtime"]["release_tag"].clone()),
        ("backends", result["runtime"]["backend"].clone()),
        ("engine", if result["runtime"]["name"] == "candle" { "candle" } else { "llama" }.into()),
        ("workload", configuration["workload"].as_str().or(suite).into()),
        ("speculate", configuration["llm_dyno_speculate"].as_str().unwrap_or(mtp).into()),
    ];
    let settings = SETTINGS.map(|(theirs, ours)| (ours, configuration[theirs].clone()));
    document.push(
        entry,
        setup_of(
            &own.into_iter().chain(settings).map(|(key, value)| (key.to_owned(), value)).collect(),
        ),
    );
    Some(Ok(()))
}
