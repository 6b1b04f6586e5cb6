//! One arm of a study of Ollama's thread counts. Its decode rate counts n tokens where we count n - 1.

use serde_json::{Value, json};

use super::audit::rounded;
use super::document::{Document, Outcome};
use super::entry::{Entry, Figure};
use super::export::{Export, series_of, slug};
use super::{Fields, count, fields, number, setup_of};
use crate::record::{Record, Row, Run, Series, Speculation};
use crate::stats::{self, Summary};
use crate::telemetry::{self, Concern, Conditions};
use crate::units::{Bytes, Nanos, Sha256};

/// Our own keys, for what was measured without a cached prefix.
const COLD_TTFT: &str = "ttft_ms_COLD";
const COLD_PREFILL: &str = "prefill_tok_s_COMPUTED";

fn places(field: &str) -> i32 {
    match field {
        "spread_pct" | "ttft_ms_CACHED_PREFIX" | COLD_TTFT => 2,
        "wall_s" => 4,
        _ => 3,
    }
}

/// `less` is the tokens that are not counted.
fn decode_rate(run: &Value, less: f64) -> Option<f64> {
    let run = run.as_object()?;
    let rate = 1e9 * (number(run, "eval_count")? - less) / number(run, "eval_duration_ns")?;
    (rate.is_finite() && rate > 0.0).then_some(rate)
}

fn numbers(runs: &[Value], key: &str) -> Vec<f64> {
    runs.iter().filter_map(|run| number(run.as_object()?, key)).collect()
}

/// Before rounding.
fn derived(runs: &[Value]) -> Value {
    let of = |key| {
        Summary::of(&numbers(runs, key)).map(|Summary { count, mean, min, median, max, .. }| {
            json!({ "min": min, "median": median, "max": max, "mean": mean, "n": count, "spread_pct": 100.0 * (max - min) / median })
        })
    };
    let thinking: u64 = runs.iter().filter_map(|run| run["thinking_chars"].as_u64()).sum();
    json!({ "decode_tok_s": of("decode_tok_s"), "wall_s": of("wall_s"), "eval_count": of("eval_count"), "thinking_chars_total": thinking })
}

/// The least, middle and greatest are copied from the runs, with their digits.
fn derived_places(field: &str) -> i32 {
    if ["min", "median", "max"].contains(&field) { 4 } else { places(field) }
}

pub(super) fn read(arm: &Fields, document: &mut Document) -> Outcome {
    arm.get("arm_label").and(arm.get("num_thread"))?;
    let Some(runs) = arm.get("runs").and_then(Value::as_array) else {
        return Some(Err("the arm has no list of runs".into()));
    };
    let get = |key: &str| arm.get(key).unwrap_or(&Value::Null);
    if let Some(audit) = &mut document.audit {
        let named =
            runs.iter().zip(0..).map(|(run, index): (_, u32)| (format!("runs[{index}]"), run));
        for (name, run) in named
            .chain([("warmup_discarded".into(), get("warmup_discarded"))])
            .filter(|it| it.1.is_object())
        {
            audit.compare(&name, run, &json!({ "decode_tok_s": decode_rate(run, 0.0) }), places);
        }
        audit.compare("derived", get("derived"), &derived(runs), derived_places);
    }
    let least = |key| numbers(runs, key).into_iter().reduce(f64::min).map(|count| count as u64);
    let decode = Figure::of(&Vec::from_iter(runs.iter().filter_map(|run| decode_rate(run, 1.0))));
    let ttft_ms = stats::median(&numbers(runs, COLD_TTFT));
    let remarks = [
        ttft_ms.is_none().then_some("its prompt was cached, so its time to the first token is left out, and its prefill rate too"),
        (get("contention_suspected") == true).then_some("doubts: contention"),
    ];
    let remarks = Vec::from_iter(remarks.into_iter().flatten());
    let entry = Entry {
        format: "thread-arm",
        model: get("model_tag").as_str().map(str::to_owned),
        context_tokens: least("prompt_eval_count"),
        concurrency: Some(1),
        output_tokens: least("eval_count"),
        prefill: Figure::of(&numbers(runs, COLD_PREFILL)).filter(|_| ttft_ms.is_some()),
        decode,
        decode_tok_s_per_stream: decode.map(|rate| rate.mean),
        ttft_ms,
        memory_bytes: count(arm, "size_total").map(Bytes),
        samples: Some(runs.len() as u64),
        synthetic: get("synthetic_model") == true,
        layer_cut: get("layer_cut").as_str().map(str::to_owned),
        interrupted: get("interrupted") == true,
        error: decode.is_none().then(|| "no run has a rate".into()),
        remark: (!remarks.is_empty()).then(|| remarks.join("; ")),
        ..Entry::default()
    };
    let setup = json!({ "model_name": get("model_tag"), "quant": get("quantization"), "n_threads": get("num_thread"), "build_commit": get("ollama_version"), "cpu_info": get("box_class") });
    document.push(entry, setup_of(&fields(setup)));
    Some(Ok(()))
}

fn run(record: &Record, run: &Run) -> Option<Value> {
    let (row, transcript) = (run.row(record), run.transcript.as_ref()?);
    let (stream, first) =
        (transcript.streams.first().filter(|_| row.error().is_none())?, transcript.first_token()?);
    let (is_cached, reasoning) =
        (transcript.cached_tokens.0 > 0, stream.reasoning.as_deref().unwrap_or_default());
    let mut written = json!({
        "num_thread": row.settings.n_threads,
        "ttft_ms_CACHED_PREFIX": is_cached.then(|| first.millis()),
        COLD_TTFT: (!is_cached).then(|| first.millis()),
        "first_token_was_thinking": stream.reasoning.is_some(),
        "wall_s": transcript.latency()?.seconds(),
        "eval_count": stream.tokens(),
        "eval_duration_ns": transcript.latency()? - first,
        "prompt_eval_count": transcript.prompt_tokens,
        "prefill_tok_s_CACHE_ARTIFACT": is_cached.then(|| f64::from(transcript.prompt_tokens.0) / transcript.costs.prefill_ns.seconds()),
        COLD_PREFILL: transcript.prefill_rate(),
        "response_chars": stream.text.chars().count(),
        "thinking_chars": reasoning.chars().count(),
        "done_reason": stream.finish_reason,
    });
    written["decode_tok_s"] = json!(decode_rate(&written, 0.0));
    Some(rounded(written, "", places))
}

fn arm(record: &Record, series: &Series, row: &Row) -> Value {
    let (model, rows) =
        (&record.models[row.model], Vec::from_iter(series.measured().map(|it| it.row(record))));
    let numbered = series.measured().zip(1..).filter_map(|(it, number): (_, u32)| {
        run(record, it).map(|written| {
            Value::from_iter(fields(written).into_iter().chain([("run".into(), number.into())]))
        })
    });
    let (runs, readings) =
        (Vec::from_iter(numbered), || rows.iter().flat_map(|row| &row.telemetry));
    let load =
        Summary::of(&Vec::from_iter(readings().filter_map(|reading| reading.host.load_average)));
    let load = load.map(|it| json!({ "min": it.min, "median": it.median, "max": it.max, "mean": it.mean, "samples": it.count, "nproc": record.machine.usable_cpus }));
    let is_judged = rows
        .iter()
        .any(|row| Conditions::of(record, row).is_some_and(|it| it.other_processes_cpus.is_some()));
    let is_contended = rows
        .iter()
        .flat_map(|row| telemetry::warnings(record, row))
        .any(|it| it.kind == Concern::Contention);
    let on_gpus = row.memory.as_ref().map(|it| {
        it.devices
            .iter()
            .filter(|it| it.device != crate::record::CPU)
            .map(|it| it.total())
            .sum::<Bytes>()
    });
    let mode =
        Some(series.drafting.mode).filter(|&it| it != Speculation::None).map(|it| format!(" {it}"));
    let end =
        rows.iter().flat_map(|row| row.passes.iter().flatten()).map(|sample| sample.at_ns).max();
    json!({
        "model_tag": model.short_name(),
        "arm_label": format!("{} t={}{}", row.settings.engine, row.settings.n_threads, mode.unwrap_or_default()),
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
        "derived": rounded(derived(&runs), "", derived_places),
        "runs": runs,
        "errors": Vec::from_iter(rows.iter().filter_map(|row| row.error())),
        "quantization": model.facts.quant,
        "context_length": model.facts.trained_context,
        "think_mode": series.thinking,
        "warmup_discarded": series.runs.iter().rfind(|it| it.is_warm_up).and_then(|it| run(record, it)),
        "size_vram": on_gpus,
        "size_total": row.memory.as_ref().map(|memory| memory.total()),
        "cpu_only_receipt": row.effective.as_ref().map(|it| it.is_cpu_only()),
        "peak_runner_rss_gib": rounded(json!(readings().filter_map(|it| it.process.resident_bytes).max().map(|it| it.0 as f64 / Bytes::GIB)), "", |_| 2),
        "peak_runner_threads": readings().filter_map(|reading| reading.process.threads).max(),
        "loadavg_during_runs": rounded(json!(load), "", |_| 2),
        "contention_suspected": is_judged.then_some(is_contended),
        "finished_utc": end.and_then(|end: Nanos| record.time_at(end)).map(|time| format!("{time:.0}")),
    })
}

pub(super) fn write(record: &Record, export: &mut Export) -> Result<(), String> {
    for (series, row) in series_of(record)? {
        if row.settings.n_parallel > 1 {
            return Err(
                "an arm holds single requests; `llm-dyno run` without -np measures those".into()
            );
        }
        let arm = arm(record, series, row);
        let name =
            slug(&format!("{} t{}", record.models[row.model].short_name(), row.settings.n_threads));
        export.files.push((format!("{name}-{}.json", Sha256::of(arm.to_string()).short()), arm));
    }
    Ok(())
}
