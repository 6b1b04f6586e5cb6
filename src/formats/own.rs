//! Reads llm-dyno's own records, which every measuring command saves, as entries.

use serde_json::Value;

use super::document::{Document, Outcome};
use super::entry::{Entry, Figure};
use super::json::Fields;
use super::llama_bench;
use super::setup::Setup;
use crate::record::{
    Memory, MemoryRow, Rank, Ranked, Record, Row, Series, Status, Test, Transcript,
};
use crate::stats;
use crate::units::{Nanos, Rate, Tokens};

pub fn read_object(object: &Fields, document: &mut Document) -> Result<Outcome, String> {
    if !object.contains_key("dyno_version") || !object.contains_key("format") {
        return Ok(Outcome::OtherFormat);
    }
    let record = Record::from_json(Value::Object(object.clone()))?;
    for (entry, setup) in entries(&record)? {
        document.push(entry, setup);
    }
    // `tune` leaves rows unmeasured on purpose, and marks its interrupted entries one by one.
    let unmeasured = record.rows.iter().filter(|row| !row.has_result()).count();
    if unmeasured > 0 && !record.is_of_tune() {
        let all = record.rows.len();
        document.note(format!(
            "the run was interrupted, and {unmeasured} of its {all} rows have no result"
        ));
    }
    if document.record.is_some() {
        return Err("a file holds one record, and this is a second".into());
    }
    document.record = Some(record);
    Ok(Outcome::Read)
}

/// Returns every result of a record, each with its set-up.
pub fn entries(record: &Record) -> Result<Vec<(Entry, Setup)>, String> {
    if record.is_of_tune() {
        return tune_entries(record);
    }
    let mut entries = Vec::new();
    // In a record of `run`, a row is one repetition of a request, and its series stands for it.
    if record.series.is_empty() {
        for row in &record.rows {
            if row.error().is_some() || row.rounds() > 0 {
                entries.push(row_entry(record, row)?);
            }
        }
    }
    for (series, row) in record.measured_series() {
        entries.push(series_entry(record, series, row)?);
    }
    for memory_row in &record.memory {
        entries.push(memory_entry(record, memory_row)?);
    }
    Ok(entries)
}

/// Converts a row by way of its llama-bench fields, so that a record and the `bench -o json` of the
/// same run give the same figures.
fn row_entry(record: &Record, row: &Row) -> Result<(Entry, Setup), String> {
    let (mut entry, setup) = llama_bench::read::entry(&llama_bench::row_fields(record, row))?;
    entry.format = "llm-dyno";
    entry.model = Some(record.models[row.model].short_name().to_owned());
    entry.ttft_ms = time_to_first_token_ms(row);
    if row.error().is_none() {
        entry.memory_bytes = row.memory.as_ref().map(Memory::total);
    }
    Ok((entry, setup))
}

/// The time of a single prompt at depth 0 is a time to the first token. No other test gives one.
fn time_to_first_token_ms(row: &Row) -> Option<f64> {
    let Tokens(n_prompt) = row.test.n_prompt;
    if row.test != Test::prefill(n_prompt) || row.settings.n_parallel != 1 {
        return None;
    }
    let rates = row.estimate(None)?.pass_rates;
    stats::median(&Vec::from_iter(rates.iter().map(|rate| 1e3 * f64::from(n_prompt) / rate)))
}

/// Sums up a series, which is the repetitions of one request of `run`. `row` has its settings.
fn series_entry(record: &Record, series: &Series, row: &Row) -> Result<(Entry, Setup), String> {
    let (entry_of_row, mut setup) = row_entry(record, row)?;
    setup.insert("workload", series.workload.clone());
    setup.insert("speculate", series.drafting.mode.to_string());

    let runs = Vec::from_iter(series.valid(record));
    let rates = |rate_of: fn(&Transcript) -> Option<Rate>| {
        Vec::from_iter(runs.iter().filter_map(|run| rate_of(run)).map(|Rate(rate)| rate))
    };
    let first_token_ms =
        Vec::from_iter(runs.iter().filter_map(|run| run.first_token()).map(Nanos::millis));
    let streams = row.settings.n_parallel.max(1);
    let entry = Entry {
        test: None,
        context_tokens: runs.first().map(|run| run.prompt_tokens.0.into()),
        output_tokens: runs.iter().map(|run| u64::from(run.output_tokens().0 / streams)).min(),
        cached_tokens: runs.first().map(|run| run.cached_tokens.0.into()),
        prefill: Figure::of(&rates(Transcript::prefill_rate)),
        decode: Figure::of(&rates(Transcript::decode_rate)),
        combined: None,
        decode_tok_s_per_stream: stats::mean(&rates(Transcript::per_stream_rate)),
        ttft_ms: stats::median(&first_token_ms),
        samples: Some(runs.len() as u64),
        interrupted: series.is_interrupted(record),
        ..entry_of_row
    };
    Ok((entry, setup))
}

/// Converts a row of the `memory` command, by treating it as a test that has a depth and no tokens.
fn memory_entry(record: &Record, memory_row: &MemoryRow) -> Result<(Entry, Setup), String> {
    let test = Test { n_depth: memory_row.n_ctx, n_prompt: Tokens::ZERO, n_gen: Tokens::ZERO };
    let mut row = Row::new(memory_row.model, memory_row.settings.clone(), test);
    row.memory = memory_row.memory.clone();
    row.status = match &memory_row.status {
        Status::Pending => Status::Ok,
        status => status.clone(),
    };
    let (mut entry, setup) = row_entry(record, &row)?;
    entry.test = None;
    if let Some(memory) = &memory_row.memory
        && entry.error.is_none()
    {
        entry.required_bytes = Some(memory.required(&memory_row.settings).total());
    }
    Ok((entry, setup))
}

/// Returns one entry for each candidate and test, as `tune` itself printed them.
fn tune_entries(record: &Record) -> Result<Vec<(Entry, Setup)>, String> {
    let mut entries = Vec::new();
    for tuning in &record.tunings {
        for ranked in tuning.ranking(record) {
            if !ranked.is_repeat {
                entries.push(ranked_entry(record, &ranked)?);
            }
        }
    }
    // Rows are left without a rank only if the tuning of their test was interrupted.
    for row in record.unranked_rows() {
        let (mut entry, setup) = row_entry(record, row)?;
        entry.interrupted = entry.error.is_none();
        entries.push((entry, setup));
    }
    Ok(entries)
}

/// Converts a candidate of `tune`. Its rank becomes a remark.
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
