//! The JSON of `run`.

use serde_json::{Value, json};

use super::metrics::METRICS;
use super::series::{is_acceptance_meaningless, schema_result};
use crate::formats::{Fields, llama_bench, merged};
use crate::record::{Drafts, Record, Run, Series, Speculation, Stream, Transcript};
use crate::stats::DEFAULT_MARGIN;

/// Returns an object for each measured run. A series that ran only as a baseline is left out.
pub fn rows(record: &Record) -> Vec<Fields> {
    let mut rows = Vec::new();
    for series in record.series.iter().filter(|series| series.is_asked) {
        let about_series = series_fields(record, series);
        let measured = series.runs.iter().enumerate().filter(|(_, run)| !run.is_warm_up);
        for ((index, run), repetition) in measured.zip(1..) {
            rows.push(merged([
                request_fields(record, series, run, repetition),
                metric_fields(run),
                reply_fields(run),
                speculation_fields(record, series, index),
                about_series.clone(),
                llama_bench::external_build(record, run.row(record)),
                llama_bench::settings(run.row(record)),
                llama_bench::conditions(record, run.row(record)),
            ]));
        }
    }
    rows
}

/// Returns the fields that say what was requested of which model, and whether the run is valid.
fn request_fields(record: &Record, series: &Series, run: &Run, repetition: usize) -> Value {
    let row = run.row(record);
    let model = &record.models[row.model];
    let samplers = series.samplers;
    json!({
        "model_filename": model.name,
        "model_sha256": model.sha256,
        "synthetic": model.facts.synthetic,
        "layer_cut": model.facts.cut_text(),
        "engine": row.settings.engine,
        "workload": series.workload,
        "speculate": series.drafting.mode,
        "repetition": repetition,
        "status": row.status.word(),
        "error": row.error(),
        "checks": run.checks,
        "n_parallel": row.settings.n_parallel,
        "max_tokens": series.max_tokens,
        "temperature": shortest_decimal(samplers.temperature),
        "top_k": samplers.top_k,
        "top_p": shortest_decimal(samplers.top_p),
        "min_p": shortest_decimal(samplers.min_p),
        "seed": run.seed,
        "user_bytes": series.user_bytes,
        "user_sha256": series.user_sha256,
    })
}

/// Widens an `f32` by way of its text. A plain cast would print 0.6 as 0.6000000238.
fn shortest_decimal(value: f32) -> Option<f64> {
    value.to_string().parse().ok()
}

fn metric_fields(run: &Run) -> Value {
    let mut fields = json!({});
    for metric in METRICS {
        fields[metric.key] = json!(run.transcript.as_ref().and_then(metric.compute));
    }
    fields
}

/// Returns the fields about the reply. With several streams, the top level has the first one's text.
fn reply_fields(run: &Run) -> Value {
    let transcript = run.transcript.as_ref();
    let streams: &[Stream] = transcript.map_or(&[], |transcript| &transcript.streams);
    let first = streams.first();
    json!({
        "prompt_tokens": transcript.map(|transcript| transcript.prompt_tokens),
        "prompt_sha256": transcript.map(|transcript| transcript.prompt_sha256),
        "cached_tokens": transcript.map(|transcript| transcript.cached_tokens),
        "output_tokens": transcript.map(Transcript::output_tokens),
        "finish_reason": first.map(|stream| stream.finish_reason),
        "text": first.map(|stream| &stream.text),
        "text_sha256": first.map(|stream| stream.text_sha256),
        "reasoning": first.map(|stream| &stream.reasoning),
        "schema_result": schema_result(run),
        "costs": transcript.map(|transcript| transcript.costs),
        "streams": Vec::from_iter(streams.iter().map(stream_object)),
    })
}

fn stream_object(stream: &Stream) -> Value {
    json!({
        "output_tokens": stream.tokens(),
        "decode_tok_s": stream.decode_rate(),
        "finish_reason": stream.finish_reason,
        "text": stream.text,
        "reasoning": stream.reasoning,
    })
}

/// Returns the fields about speculative decoding, for the run at `index` in its series.
fn speculation_fields(record: &Record, series: &Series, index: usize) -> Value {
    let run = &series.runs[index];
    let speculates = series.drafting.mode != Speculation::None;
    let drafts = match &run.transcript {
        Some(transcript) if speculates => Some(&transcript.drafts),
        _ => None,
    };
    let (drafted, accepted) = drafts.map(Drafts::totals).unzip();
    let is_meaningless = is_acceptance_meaningless(record, series, run.row(record));
    json!({
        "draft_model": series.draft_model.map(|model| &record.models[model].name),
        "draft_max": speculates.then_some(series.drafting.most),
        "drafted_tokens": drafted,
        "accepted_tokens": accepted,
        "draft_acceptance_rate": drafts.and_then(Drafts::acceptance),
        "acceptance_by_position": drafts.map(Drafts::acceptance_by_position),
        "acceptance_meaningless": drafts.is_some().then_some(is_meaningless),
        "text_identical": series.is_identical(record, index),
        "first_difference_token": run.divergence.map(|divergence| divergence.common_tokens),
        "first_difference_logit_gap": run.divergence.and_then(|divergence| divergence.logit_gap),
    })
}

/// Returns the fields that are the same for all runs of a series.
fn series_fields(record: &Record, series: &Series) -> Value {
    let speed_up = series.speed_up(record);
    let (low, high) = speed_up.and_then(|ratio| ratio.interval).unzip();
    let mut summaries = json!({});
    for metric in METRICS {
        summaries[metric.key] = json!(metric.summary(record, series));
    }
    json!({
        "speedup": speed_up.map(|ratio| ratio.value),
        "speedup_ci_low": low,
        "speedup_ci_high": high,
        "speedup_verdict": speed_up.map(|ratio| ratio.verdict(DEFAULT_MARGIN)),
        "interrupted": series.is_interrupted(record),
        "summary": summaries,
    })
}
