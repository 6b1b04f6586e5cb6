//! Our own records, as entries.

use serde_json::Value;

use super::document::{Document, Outcome};
use super::entry::{Entry, Figure, Setup};
use super::{Fields, llama_bench};
use crate::record::{Memory, Rank, Ranked, Record, Row, Series, Status, Test, Transcript};
use crate::stats;
use crate::units::{Nanos, Rate, Tokens};

pub(super) fn row_entry(record: &Record, row: &Row) -> Result<(Entry, Setup), String> {
    let (entry, setup) = llama_bench::read::entry(&llama_bench::row_fields(record, row))?;
    let is_cold_prompt =
        row.test == Test::prefill(row.test.n_prompt.0) && row.settings.n_parallel == 1;
    let millis = |rate: &f64| 1e3 * f64::from(row.test.n_prompt.0) / rate;
    let times = row
        .estimate(None)
        .filter(|_| is_cold_prompt)
        .map(|it| Vec::from_iter(it.pass_rates.iter().map(millis)));
    let entry = Entry {
        format: "llm-dyno",
        model: Some(record.models[row.model].short_name().to_owned()),
        ttft_ms: times.and_then(|times| stats::median(&times)),
        memory_bytes: row.memory.as_ref().filter(|_| row.error().is_none()).map(Memory::total),
        ..entry
    };
    Ok((entry, setup))
}

pub(super) fn series_entry(
    record: &Record,
    series: &Series,
) -> Option<Result<(Entry, Setup), String>> {
    let row = series.typical_row(record)?;
    let all = |figure: fn(&Transcript) -> Option<f64>| {
        Vec::from_iter(series.valid(record).filter_map(figure))
    };
    let (first, streams) = (series.valid(record).next(), row.settings.n_parallel);
    let mean = |rate: Option<Rate>| rate.map(|rate| rate.0);
    Some(row_entry(record, row).map(|(entry, mut setup)| {
        setup.extend([
            ("workload", series.workload.clone()),
            ("speculate", series.drafting.mode.to_string()),
        ]);
        let rates = |rate: fn(&Transcript) -> Option<Rate>| {
            Vec::from_iter(series.valid(record).filter_map(|it| mean(rate(it))))
        };
        let entry = Entry {
            test: None,
            context_tokens: first.map(|run| run.prompt_tokens.0.into()),
            output_tokens: series
                .valid(record)
                .map(|run| u64::from(run.output_tokens().0 / streams.max(1)))
                .min(),
            cached_tokens: first.map(|run| run.cached_tokens.0.into()),
            prefill: Figure::of(&rates(Transcript::prefill_rate)),
            decode: Figure::of(&rates(Transcript::decode_rate)),
            combined: None,
            decode_tok_s_per_stream: stats::mean(&rates(Transcript::per_stream_rate)),
            ttft_ms: stats::median(&all(|run| run.first_token().map(Nanos::millis))),
            samples: Some(series.valid(record).count() as u64),
            interrupted: series.is_interrupted(record),
            ..entry
        };
        (entry, setup)
    }))
}

fn ranked_entry(record: &Record, ranked: &Ranked) -> Result<(Entry, Setup), String> {
    let (mut entry, setup) = row_entry(record, &ranked.row)?;
    if let Some(ratio) = ranked.in_screening {
        entry.add_remark(format!("{}, at {ratio:.3} of the leader", ranked.standing()));
    } else if ranked.rank != Rank::Failed {
        entry.add_remark(ranked.standing());
    }
    if ranked.is_default {
        entry.add_remark("the defaults".into());
    }
    Ok((entry, setup))
}

/// One entry for each set-up and test, as `tune` itself printed them.
fn tuned_entries(record: &Record) -> Result<Vec<(Entry, Setup)>, String> {
    let mut entries = Vec::new();
    for tuning in &record.tunings {
        for ranked in tuning.ranking(record).iter().filter(|ranked| !ranked.is_repeat) {
            entries.push(ranked_entry(record, ranked)?);
        }
    }
    for row in record.unranked_rows() {
        let (entry, setup) = row_entry(record, row)?;
        entries.push((Entry { interrupted: entry.error.is_none(), ..entry }, setup));
    }
    Ok(entries)
}

pub(super) fn entries(record: &Record) -> Result<Vec<(Entry, Setup)>, String> {
    if record.is_of_tune() {
        return tuned_entries(record);
    }
    let timed = record
        .rows
        .iter()
        .filter(|row| record.series.is_empty() && (row.error().is_some() || row.rounds() > 0));
    let memory = record.memory.iter().map(|sized| {
        let status =
            if sized.status == Status::Pending { Status::Ok } else { sized.status.clone() };
        let test = Test { n_depth: sized.n_ctx, n_prompt: Tokens::ZERO, n_gen: Tokens::ZERO };
        let row = Row {
            status,
            memory: sized.memory.clone(),
            ..Row::new(sized.model, sized.settings.clone(), test)
        };
        let (entry, setup) = row_entry(record, &row)?;
        let memory = sized.memory.as_ref().filter(|_| entry.error.is_none());
        let required_bytes = memory.map(|memory| memory.required(&sized.settings).total());
        Ok((Entry { test: None, required_bytes, ..entry }, setup))
    });
    let series = record.series.iter().filter_map(|series| series_entry(record, series));
    timed.map(|row| row_entry(record, row)).chain(series).chain(memory).collect()
}

pub(super) fn object(object: &Fields, document: &mut Document) -> Outcome {
    object.get("dyno_version").and(object.get("format"))?;
    Some(Record::from_json(Value::Object(object.clone())).and_then(|record| {
        entries(&record)?.into_iter().for_each(|(entry, setup)| document.push(entry, setup));
        let unmeasured = record.rows.iter().filter(|row| !row.has_result()).count();
        if unmeasured > 0 && !record.is_of_tune() {
            let all = record.rows.len();
            document.note(format!(
                "the run was interrupted, and {unmeasured} of its {all} rows have no result"
            ));
        }
        match document.record.replace(record) {
            None => Ok(()),
            Some(_) => Err("a file holds one record, and this is a second".into()),
        }
    }))
}
