//! The tables and the JSON of `run`.

use serde_json::{Value, json};

use super::{Table, add_settings, interval, model_label, or_absent, plain};
use crate::formats::{Fields, fields, llama_bench};
use crate::record::{Check, Drafts, Outcome, Record, Row, Run, Series, Speculation, Transcript};
use crate::stats::{DEFAULT_MARGIN, Summary};
use crate::units::{Nanos, Tokens};

type Figure = fn(&Transcript) -> Option<f64>;

/// Each figure's key in JSON, its name in the table, and how it follows from a run.
#[rustfmt::skip]
const FIGURES: [(&str, &str, Figure); 13] = [
    ("ttft_ms", "first token, ms", |run| run.first_token().map(Nanos::millis)),
    ("first_content_ms", "first content token, ms", |run| run.first_content().map(Nanos::millis)),
    ("latency_ms", "whole request, ms", |run| run.latency().map(Nanos::millis)),
    ("prefill_tok_s", "prefill t/s", |run| Some(run.prefill_rate()?.0)),
    ("decode_tok_s", "decode t/s", |run| Some(run.decode_rate()?.0)),
    ("decode_tok_s_per_stream", "decode t/s per stream", |run| Some(run.per_stream_rate()?.0)),
    ("engine_decode_tok_s", "decode t/s without sampling", |run| Some(run.engine_decode_rate()?.0)),
    ("inter_token_ms_p50", "between tokens p50, ms", |run| run.inter_token_millis(50)),
    ("inter_token_ms_p90", "between tokens p90, ms", |run| run.inter_token_millis(90)),
    ("inter_token_ms_p99", "between tokens p99, ms", |run| run.inter_token_millis(99)),
    ("outside_engine_percent", "outside the engine, %", |run| Some(100.0 * run.share_outside_engine()?)),
    ("grammar_setup_ms", "grammar set-up, ms", |run| if_any(run.costs.grammar_setup_ns)),
    ("grammar_ms", "grammar, ms", |run| if_any(run.costs.grammar_ns)),
];

fn if_any(time: Nanos) -> Option<f64> {
    (time > Nanos::ZERO).then(|| time.millis())
}

fn summary(record: &Record, series: &Series, figure: Figure) -> Option<Summary> {
    Summary::of(&Vec::from_iter(series.valid(record).filter_map(figure)))
}

/// Random weights accept drafts by chance or by repeating themselves.
fn is_acceptance_meaningless(record: &Record, series: &Series, row: &Row) -> bool {
    series.draft_model.into_iter().chain([row.model]).any(|it| record.models[it].facts.synthetic)
}

fn pooled_drafts(record: &Record, series: &Series) -> Drafts {
    let mut pooled = Drafts::default();
    series.valid(record).for_each(|run| pooled += &run.drafts);
    pooled
}

fn schema_check(run: &Run) -> Option<&Check> {
    run.checks.iter().find(|check| check.name == Check::SCHEMA)
}

fn schema_result(check: &Check) -> &'static str {
    match check.status {
        Outcome::Ok => "valid",
        Outcome::Failed => "invalid",
        Outcome::Skipped => "cut off",
    }
}

/// `stop`, or `2 stop, 1 length`.
fn tally(values: impl Iterator<Item = impl ToString>) -> Option<String> {
    let mut counts = std::collections::BTreeMap::<_, usize>::new();
    values.for_each(|value| *counts.entry(value.to_string()).or_default() += 1);
    let each = counts.iter().map(|(value, count)| {
        if counts.len() == 1 { value.clone() } else { format!("{count} {value}") }
    });
    (!counts.is_empty()).then(|| Vec::from_iter(each).join(", "))
}

fn transcripts(series: &Series) -> impl Iterator<Item = &Transcript> {
    series.measured().flat_map(|run| &run.transcript)
}

fn span(counts: impl Iterator<Item = Tokens>) -> Option<String> {
    let counts = Vec::from_iter(counts);
    let (least, most) = (counts.iter().min()?, counts.iter().max()?);
    Some(if least == most { least.to_string() } else { format!("{least} to {most}") })
}

fn overview(record: &Record) -> Table {
    let shown = record.measured_series();
    let (all, rows) = (|| shown.iter().map(|it| it.0), Vec::from_iter(shown.iter().map(|it| it.1)));
    let mut table = Table::default();
    table.sparse("#", (1..=shown.len()).map(|number| Some(number).filter(|_| shown.len() > 1)));
    table.left("model", rows.iter().map(|row| model_label(&record.models, row.model)));
    table.left("engine", rows.iter().map(|row| row.settings.engine));
    table.right("threads", rows.iter().map(|row| row.settings.n_threads));
    add_settings(&mut table, &rows);
    table.left("workload", all().map(|series| &series.workload));
    if all().any(|series| series.baseline.is_some()) {
        table.left("speculate", all().map(|series| series.drafting.mode));
    }
    let counts =
        |count: fn(&Transcript) -> Tokens| all().map(move |it| span(transcripts(it).map(count)));
    table.right("prompt", counts(|run| run.prompt_tokens).map(or_absent));
    table.sparse("cached", counts(|run| run.cached_tokens).map(|it| it.filter(|it| it != "0")));
    table.right("output", counts(Transcript::output_tokens).map(or_absent));
    let finishes =
        |series| tally(transcripts(series).flat_map(|run| &run.streams).map(|it| it.finish_reason));
    table.left("finish", all().map(finishes).map(or_absent));
    table.sparse(
        "schema",
        all().map(|it| tally(it.measured().filter_map(schema_check).map(schema_result))),
    );
    table.right(
        "valid runs",
        all().map(|it| format!("{} of {}", it.valid(record).count(), it.measured().count())),
    );
    let interruption = |series: &Series| {
        let (done, planned) = (series.measured().count(), series.repetitions);
        series.is_interrupted(record).then(|| format!("interrupted after {done} of {planned} runs"))
    };
    table.sparse("status", all().map(interruption));
    for (_, heading, figure) in [FIGURES[0], FIGURES[3], FIGURES[4]] {
        let cell = |Summary { mean, sd, .. }| super::mean_and_deviation(mean, sd);
        table.right(
            heading,
            all().map(|series| or_absent(summary(record, series, figure).map(cell))),
        );
    }
    table
}

fn speculation(record: &Record) -> Option<Table> {
    let numbered = record.measured_series().into_iter().zip(1..);
    let shown = Vec::from_iter(numbered.filter(|((series, _), _)| series.baseline.is_some()));
    let all = || shown.iter().map(|((series, _), _)| *series);
    let drafts = || all().map(|series| pooled_drafts(record, series));
    let percent = |share: f64| format!("{:.0}%", 100.0 * share);
    let mut table = Table::default();
    table.right("#", shown.iter().map(|(_, number): &(_, usize)| number));
    table.left("speculate", all().map(|series| series.drafting.mode));
    table.right(
        "speed-up",
        all().map(|it| or_absent(it.speed_up(record).map(|it| format!("{:.3}", it.value)))),
    );
    table.right(
        "95% interval",
        all().map(|series| or_absent(series.speed_up(record).and_then(interval))),
    );
    table.left(
        "verdict",
        all().map(|it| or_absent(it.speed_up(record).map(|it| it.verdict(DEFAULT_MARGIN)))),
    );
    table.right("longest", all().map(|series| series.drafting.most));
    table.right("drafted", drafts().map(|drafts| drafts.totals().0));
    table.right(
        "accepted",
        shown.iter().zip(drafts()).map(|(((series, row), _), drafts)| {
            let mark =
                if is_acceptance_meaningless(record, series, row) { ", meaningless" } else { "" };
            or_absent(
                drafts
                    .acceptance()
                    .map(|share| format!("{} ({}{mark})", drafts.totals().1, percent(share))),
            )
        }),
    );
    table.left(
        "by position",
        drafts().map(|it| {
            Vec::from_iter(it.acceptance_by_position().into_iter().map(percent)).join(" ")
        }),
    );
    table.left("text", all().map(|series| or_absent(sameness(record, series))));
    (!shown.is_empty()).then_some(table)
}

fn sameness(record: &Record, series: &Series) -> Option<String> {
    let Some(divergence) = series.measured().find_map(|run| run.divergence) else {
        let mut measured = (0..series.runs.len()).filter(|&run| !series.runs[run].is_warm_up);
        return measured
            .any(|run| series.is_identical(record, run) == Some(true))
            .then(|| "identical".into());
    };
    let gap = divergence.logit_gap.map(|gap| format!(", where the logits are {gap:.3} apart"));
    Some(format!("differs after {} tokens{}", divergence.common_tokens, gap.unwrap_or_default()))
}

fn statistics(record: &Record) -> Option<Table> {
    let (shown, mut lines) = (record.measured_series(), Vec::new());
    for ((series, _), number) in shown.iter().zip(1..) {
        let mut own: Vec<(usize, &str, Summary)> = Vec::new();
        for (_, name, figure) in FIGURES {
            // Such as the rate per stream of one stream.
            let is_new = |new: &Summary| own.last().is_none_or(|(.., last)| last != new);
            let found = summary(record, series, figure).filter(is_new);
            own.extend(found.map(|summary| (number, name, summary)));
        }
        lines.extend(own);
    }
    let mut table = Table::default();
    table.sparse("#", lines.iter().map(|(number, ..)| Some(number).filter(|_| shown.len() > 1)));
    table.left("figure", lines.iter().map(|(_, name, _)| name));
    table.right("runs", lines.iter().map(|(.., summary)| summary.count));
    let mut column = |heading, value: fn(&Summary) -> Option<f64>| {
        table.sparse(heading, lines.iter().map(|(.., it)| value(it).map(|it| format!("{it:.2}"))));
    };
    column("mean", |it| Some(it.mean));
    column("SD", |it| it.sd);
    column("CV, %", |it| it.cv_percent);
    column("min", |it| Some(it.min));
    column("median", |it| Some(it.median));
    column("max", |it| Some(it.max));
    (!lines.is_empty()).then_some(table)
}

/// The tables, then the first reply as a block of code.
pub fn text(record: &Record) -> String {
    let tables = [Some(overview(record)), speculation(record), statistics(record)];
    let reply = record.series.iter().flat_map(transcripts).flat_map(|run| &run.streams).next();
    let reply =
        reply.map(|it| it.text.lines().map(|line| format!("    {}\n", plain(line))).collect());
    let parts = tables.into_iter().flatten().map(|table| table.to_string()).chain(reply);
    Vec::from_iter(parts).join("\n")
}

fn identity(record: &Record, series: &Series, run: &Run, repetition: usize) -> Value {
    let row = run.row(record);
    let (model, samplers) = (&record.models[row.model], series.samplers);
    // Through text, or 0.6 would print as 0.6000000238.
    let short = |value: f32| value.to_string().parse::<f64>().ok();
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
        "temperature": short(samplers.temperature),
        "top_k": samplers.top_k,
        "top_p": short(samplers.top_p),
        "min_p": short(samplers.min_p),
        "seed": run.seed,
        "user_bytes": series.user_bytes,
        "user_sha256": series.user_sha256,
    })
}

fn reply(run: &Run) -> Value {
    let transcript = run.transcript.as_ref();
    let streams = transcript.map_or(&[][..], |transcript| &transcript.streams);
    let each = streams.iter().map(|stream| {
        json!({
            "output_tokens": stream.tokens(),
            "decode_tok_s": stream.decode_rate(),
            "finish_reason": stream.finish_reason,
            "text": stream.text,
            "reasoning": stream.reasoning,
        })
    });
    json!({
        "prompt_tokens": transcript.map(|it| it.prompt_tokens),
        "prompt_sha256": transcript.map(|it| it.prompt_sha256),
        "cached_tokens": transcript.map(|it| it.cached_tokens),
        "output_tokens": transcript.map(Transcript::output_tokens),
        "finish_reason": streams.first().map(|it| it.finish_reason),
        "text": streams.first().map(|it| &it.text),
        "text_sha256": streams.first().map(|it| it.text_sha256),
        "reasoning": streams.first().map(|it| &it.reasoning),
        "schema_result": schema_check(run).map(schema_result),
        "costs": transcript.map(|it| it.costs),
        "streams": Vec::from_iter(each),
    })
}

fn drafting(record: &Record, series: &Series, index: usize) -> Value {
    let run = &series.runs[index];
    let speculates = series.drafting.mode != Speculation::None;
    let drafts = run.transcript.as_ref().map(|it| &it.drafts).filter(|_| speculates);
    json!({
        "draft_model": series.draft_model.map(|model| &record.models[model].name),
        "draft_max": speculates.then_some(series.drafting.most),
        "drafted_tokens": drafts.map(|it| it.totals().0),
        "accepted_tokens": drafts.map(|it| it.totals().1),
        "draft_acceptance_rate": drafts.and_then(Drafts::acceptance),
        "acceptance_by_position": drafts.map(Drafts::acceptance_by_position),
        "acceptance_meaningless": drafts.map(|_| is_acceptance_meaningless(record, series, run.row(record))),
        "text_identical": series.is_identical(record, index),
        "first_difference_token": run.divergence.map(|it| it.common_tokens),
        "first_difference_logit_gap": run.divergence.and_then(|it| it.logit_gap),
    })
}

/// What holds for all of a series' runs.
fn overall(record: &Record, series: &Series) -> Value {
    let speed_up = series.speed_up(record);
    let (low, high) = speed_up.and_then(|ratio| ratio.interval).unzip();
    let summaries =
        FIGURES.map(|(key, _, figure)| (key.to_owned(), json!(summary(record, series, figure))));
    json!({
        "speedup": speed_up.map(|ratio| ratio.value),
        "speedup_ci_low": low,
        "speedup_ci_high": high,
        "speedup_verdict": speed_up.map(|ratio| ratio.verdict(DEFAULT_MARGIN)),
        "interrupted": series.is_interrupted(record),
        "summary": Fields::from_iter(summaries),
    })
}

/// An element for each measured run of the modes that were asked for.
pub fn rows(record: &Record) -> Vec<Fields> {
    let mut rows = Vec::new();
    for series in record.series.iter().filter(|series| series.is_asked) {
        let overall = overall(record, series);
        let measured = series.runs.iter().enumerate().filter(|(_, run)| !run.is_warm_up);
        for ((index, run), repetition) in measured.zip(1..) {
            let figures = FIGURES.map(|(key, _, figure)| {
                (key.to_owned(), json!(run.transcript.as_ref().and_then(figure)))
            });
            let parts = [
                identity(record, series, run, repetition),
                Fields::from_iter(figures).into(),
                reply(run),
                drafting(record, series, index),
                overall.clone(),
                llama_bench::settings(run.row(record)),
                llama_bench::conditions(record, run.row(record)),
            ];
            rows.push(parts.into_iter().flat_map(fields).collect());
        }
    }
    rows
}

/// The run that a row belongs to, in a few words.
pub(super) fn label(record: &Record, row: usize) -> Option<String> {
    record.series.iter().find_map(|series| {
        let index = series.runs.iter().position(|run| run.row == row)?;
        let is_warm_up = series.runs[index].is_warm_up;
        let number =
            series.runs[..=index].iter().filter(|run| run.is_warm_up == is_warm_up).count();
        let kind = if is_warm_up { "warm-up" } else { "run" };
        let mode =
            series.baseline.map(|_| format!(", {}", series.drafting.mode)).unwrap_or_default();
        let (name, row) = (&series.workload, &record.rows[row]);
        Some(format!(
            "{kind} {number} ({}, {}, {name}{mode})",
            model_label(&record.models, row.model),
            row.settings.engine
        ))
    })
}

pub(super) fn notes(record: &Record) -> Vec<String> {
    let about = |(series, row): (&Series, &Row)| {
        let streams = || transcripts(series).flat_map(|run| &run.streams);
        let shares_experts = record.models[row.model].facts.has_experts
            && row.settings.n_parallel > 1
            && series.samplers.is_greedy();
        let thinks_in_vain = series.thinking == Some(true)
            && streams().next().is_some()
            && streams().all(|stream| stream.reasoning.is_none());
        let is_cut_off =
            series.measured().filter_map(schema_check).any(|it| it.status == Outcome::Skipped);
        [
            shares_experts.then_some("greedy streams are alike and use the same experts, which flatters their rate; --temp makes them differ"),
            thinks_in_vain.then_some("thinking was on, but no reply holds reasoning"),
            is_cut_off.then_some("output that -n cut off is not whole JSON, and was not validated"),
        ]
    };
    record.measured_series().into_iter().flat_map(about).flatten().map(str::to_owned).collect()
}

/// A sentence for each mode that speculates.
pub(super) fn findings(record: &Record) -> impl Iterator<Item = String> {
    record.series.iter().filter_map(|series| {
        let (ratio, mode, name) =
            (series.speed_up(record)?, series.drafting.mode, &series.workload);
        let range = interval(ratio).map(|range| format!(" ({range})")).unwrap_or_default();
        Some(format!(
            "{mode} on {name} decodes at {:.3} times the plain rate{range}; text: {}.",
            ratio.value,
            sameness(record, series)?
        ))
    })
}
