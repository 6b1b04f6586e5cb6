//! Each series of a record of `run` as a result, with the five files that it refers to.

use serde_json::{Value, json};

use super::summaries::{self, places};
use super::{INTERRUPTED, SETTINGS, VERSION};
use crate::formats::audit::rounded;
use crate::formats::export::{Export, series_of, slug};
use crate::formats::{Fields, fields, llama_bench};
use crate::record::{Origin, Outcome, Reading, Record, Row, Run, Series, Speculation, Transcript};
use crate::units::{Bytes, Nanos, Sha256};

/// The commits that the engines' crates were published from. llama-cpp-rs's pins llama.cpp's.
const ENGINE_COMMITS: [(&str, &str, &str); 2] = [
    (
        "llama-cpp-sys-2 0.1.161",
        "llama.cpp (llama-cpp-rs)",
        "e7af607ebd5ec2932709ef918c17cca2f9b0fce4",
    ),
    ("candle 0.11.1", "candle", "59f8e903ca80a32ea7f8514b39748fc979e69e82"),
];
const LEAST_INTERVAL: Nanos = Nanos::from_millis(100);

fn sample(record: &Record, reading: &Reading, start: Nanos) -> Option<Value> {
    let (process, mib) = (&reading.process, |bytes: Bytes| bytes.0 as f64 / Bytes::MIB);
    let machine_seconds = reading.interval_ns.seconds() * record.machine.usable_cpus as f64;
    let gpu = reading.gpus.first().map(|gpu| {
        json!({
            "vram_used_mib": gpu.used_bytes.map(mib),
            "utilization_percent": gpu.utilization_percent,
            "temperature_c": gpu.temperature_celsius,
            "power_draw_w": gpu.power_watts,
        })
    });
    let sample = json!({
        "timestamp_utc": record.time_at(reading.at_ns),
        "monotonic_elapsed_milliseconds": (reading.at_ns - start).millis(),
        "target_process_id": process.id?,
        "process_running": process.resident_bytes.is_some(),
        "gpu": gpu,
        "process": {
            "working_set_bytes": process.resident_bytes,
            "private_memory_bytes": process.private_bytes,
            // CPU time comes in ticks of 10 ms.
            "cpu_percent_of_machine": process.cpu_ns.filter(|_| reading.interval_ns >= LEAST_INTERVAL).map(|it| 100.0 * it.seconds() / machine_seconds),
        },
    });
    Some(rounded(sample, "", places))
}

fn timings(transcript: &Transcript, speculates: bool) -> Value {
    let generation =
        transcript.latency().zip(transcript.first_token()).map(|(last, first)| last - first);
    let counted = json!({
        "cache_n": transcript.cached_tokens,
        "prompt_n": transcript.prompt_tokens,
        "prompt_ms": transcript.costs.prefill_ns.millis(),
        "predicted_n": transcript.output_tokens(),
        "predicted_ms": generation.map(Nanos::millis),
    });
    let (drafted, accepted) = transcript.drafts.totals();
    let drafts = if speculates {
        json!({ "draft_n": drafted, "draft_n_accepted": accepted })
    } else {
        json!({})
    };
    Fields::from_iter([summaries::rates(&counted), counted, drafts].into_iter().flat_map(fields))
        .into()
}

fn run(record: &Record, series: &Series, run: &Run, number: usize, interval: u64) -> Value {
    let (row, transcript) = (run.row(record), run.transcript.as_ref());
    let stream = transcript.and_then(|it| it.streams.first());
    let during =
        row.telemetry.iter().filter(|reading| reading.phase != crate::record::Activity::Load);
    let start = during.clone().next().map(Reading::start).unwrap_or_default();
    let samples = Vec::from_iter(during.filter_map(|reading| sample(record, reading, start)));
    let mut telemetry = rounded(summaries::telemetry(&samples), "", places);
    telemetry["target_interval_milliseconds"] = interval.into();

    let checks = run
        .checks
        .iter()
        .map(|it| (it.name.replace(' ', "_"), json!(it.status != Outcome::Failed)));
    let usage = transcript.map(|it| {
        json!({
            "completion_tokens": it.output_tokens(),
            "prompt_tokens": it.prompt_tokens,
            "total_tokens": it.prompt_tokens + it.output_tokens(),
        })
    });
    let client = json!({
        "response_headers_ms": null,
        "time_to_first_content_token_ms": transcript.and_then(Transcript::first_content).map(Nanos::millis),
        "total_latency_ms": transcript.and_then(Transcript::latency).map(Nanos::millis),
    });
    json!({
        "run_label": format!("{}-{number}", if run.is_warm_up { "warmup" } else { "measured" }),
        "warmup": run.is_warm_up,
        "repetition": number,
        "status": if row.error().is_some() { "failed_validation" } else { "completed" },
        "error": row.error().filter(|_| transcript.is_none()).map(|it| json!({ "type": "EngineError", "message": it })),
        "client_measurements": rounded(client, "", places),
        "server_measurements": {
            "usage": usage,
            "timings": transcript.map(|it| timings(it, series.drafting.mode != Speculation::None)),
            "system_fingerprint": null,
        },
        "response": {
            "finish_reason": stream.map(|it| it.finish_reason),
            "content": stream.map_or("", |it| &it.text),
            "reasoning_content": stream.and_then(|it| it.reasoning.as_ref()),
        },
        "telemetry_summary": telemetry,
        "telemetry_samples": samples,
        "telemetry_errors": [],
        "validation": Fields::from_iter([("request_succeeded".into(), transcript.is_some().into())].into_iter().chain(checks)),
    })
}

fn configuration(record: &Record, series: &Series, row: &Row) -> Value {
    let (ours, mode) = (llama_bench::settings(row), series.drafting.mode);
    let mut all =
        Fields::from_iter(SETTINGS.map(|(theirs, key)| (theirs.to_owned(), ours[key].clone())));
    let sampling = rounded(json!(series.samplers), "", |_| 6);
    all.extend(fields(sampling).into_iter().chain(fields(json!({
        "flash_attention": if ours["flash_attn"] == 1 { "on" } else { "off" },
        "context_size": row.effective.as_ref().and_then(|it| it.n_ctx),
        "parallel_slots": 1,
        "max_output_tokens": series.max_tokens,
        "thinking_mode": series.thinking,
        "prompt_cache": false,
        "mtp_enabled": mode == Speculation::Mtp,
        "speculative_draft_n_max": series.drafting.most,
        "llm_dyno_speculate": mode,
        "workload": series.workload,
        "synthetic_model": record.models[row.model].facts.synthetic,
        "layer_cut": record.models[row.model].facts.cut_text(),
    }))));
    all.into()
}

fn result(record: &Record, series: &Series, row: &Row, export: &mut Export) -> Result<(), String> {
    if row.settings.n_parallel > 1
        || series.runs.iter().flat_map(|it| &it.transcript).any(|it| it.cached_tokens.0 > 0)
    {
        return Err("the format holds single, cold requests; `llm-dyno run` without -np and --cached-prefix measures those".into());
    }
    let interval =
        series.telemetry_ns.filter(|&it| it >= LEAST_INTERVAL).map(|it| it.millis() as u64);
    let interval = interval.ok_or(
        "the format needs readings 100 ms or more apart; `llm-dyno run --telemetry 250` takes them",
    )?;
    let model = &record.models[row.model];
    let Origin { repository, revision } = model.origin.clone().or(export.origin.clone()).ok_or(
        "the format needs the model's hub repository and commit; `llm-dyno run -hf OWNER/REPO` records them, or give --origin",
    )?;
    let commit = record.dyno_commit.as_ref().ok_or(
        "the format needs llm-dyno's commit; run again with one built from git or a package",
    )?;
    let build = record.build_for(row).ok_or("the record names no engine build")?;
    let known = ENGINE_COMMITS.iter().find(|(version, ..)| build.version.ends_with(version));
    let (_, engine, engine_commit) = known.ok_or_else(|| {
        format!("the commit of {} is not known; run again with this llm-dyno", build.version)
    })?;
    let size = model.file_bytes.ok_or("the record lacks the model's file size; run again")?;

    let mode = series.drafting.mode;
    let key =
        Sha256::of(format!("{:?}{:?}{}", row.settings, model.sha256, series.user_sha256)).short();
    let prefix = slug(&format!("{} {} {mode}", model.short_name(), series.workload));
    let id = format!("{prefix}-{}-{}", record.created.strftime("%Y%m%dT%H%M%S%6fZ"), &key[..8]);
    let count = |is_warm_up| series.runs.iter().filter(|run| run.is_warm_up == is_warm_up).count();
    let numbered = series.runs.iter().enumerate().map(|(index, it)| {
        run(
            record,
            series,
            it,
            index + 1 - if it.is_warm_up { 0 } else { count(true).min(index) },
            interval,
        )
    });
    let runs = Vec::from_iter(numbered);
    let methodology = json!({
        "warmup_runs": count(true),
        "measured_repetitions": series.repetitions,
        "streaming": true,
        "ttft_definition": "In-process time from before templating until the first content token is sampled.",
        "total_latency_definition": "In-process time from before templating until the last token is sampled.",
        "prompt_cache_disabled": true,
        "telemetry_target_interval_milliseconds": interval,
        "telemetry_scope": "The engine's process and its first GPU, also read whenever a phase or a turn ends",
        "inter_run_delay_seconds": series.delay_ns.seconds(),
    });
    let summary = rounded(summaries::measured(&runs, &methodology), "", |_| 3);
    let failure = series.runs.iter().find_map(|run| run.row(record).error());
    let failure =
        failure.or((summary["all_expected_runs_completed"] != true).then_some(INTERRUPTED));
    let (configuration, name) = (configuration(record, series, row), model.short_name());
    let backend =
        llama_bench::row_fields(record, row)["backends"].as_str().unwrap_or("unknown").to_owned();

    let mut companion = |folder: &str, kind: &str, content: Value| {
        let path = format!("{folder}/{id}-{kind}.json");
        export.files.push((path.clone(), content));
        path
    };
    let manifest = json!({
        "repository": repository, "repository_commit": revision, "filename": name,
        "relative_local_path": format!("models/{name}"), "sha256": model.sha256, "size_bytes": size,
        "synthetic": model.facts.synthetic, "layer_cut": model.facts.cut_text(),
        "notes": ["The hash and size are of the file that ran, which llm-dyno may have converted from this repository's."],
    });
    let suite = json!({
        "suite_id": series.workload, "user_utf8_bytes": series.user_bytes, "user_sha256": series.user_sha256,
        "acceptance": series.acceptance, "notes": ["llm-dyno's records hold a prompt's hash, not its text."],
    });
    let result = json!({
        "schema_version": VERSION,
        "run_id": id,
        "timestamp": record.created,
        "git_commit": commit,
        "classification": if model.facts.synthetic { "llm_dyno_run_synthetic_model" } else { "llm_dyno_run" },
        "hardware_snapshot": companion("environment", "machine", json!(record.machine)),
        "runtime_record": companion("environment", "runtime", json!({ "build": build, "effective": row.effective })),
        "model_manifest": companion("environment", "model", manifest),
        "prompt_suite": companion("prompts", "suite", suite),
        "benchmark_config": companion("configs", "config", json!({ "command": record.command, "configuration": configuration })),
        "python_runtime": {
            "implementation": "none (llm-dyno, in Rust)", "version": record.dyno_version,
            "isolated_environment": false, "runtime_dependencies": [],
        },
        "runtime": { "name": engine, "release_tag": build.version, "commit": engine_commit, "backend": backend, "system_fingerprint": null },
        "model": {
            "repository": repository, "revision": revision, "filename": name, "quantization": model.facts.quant,
            "file_size_bytes": size, "sha256": model.sha256, "served_alias": name,
        },
        "configuration": configuration,
        "methodology": methodology,
        "server_preflight": { "status": "passed", "checks": { "context_holds_prompt_and_output": true }, "served_model_alias": null },
        "runs": runs,
        "measured_summary": summary,
        "outcome": {
            "status": if failure.is_some() { "failed_run" } else { "completed" },
            "error_type": failure.map(|_| "RunFailed"),
            "error_message": failure,
        },
    });
    export.files.push((format!("results/raw/{id}.json"), result));
    Ok(())
}

pub(in crate::formats) fn write(record: &Record, export: &mut Export) -> Result<(), String> {
    series_of(record)?.into_iter().try_for_each(|(series, row)| result(record, series, row, export))
}
