//! The table of `bench`, and the table and the JSON of `bench --dry-run`.

use serde_json::json;

use super::cells::{mean_and_deviation, model_label, or_absent};
use super::columns::{
    add_build, add_interruptions, add_model, add_setup, add_threads_and_settings,
};
use super::run;
use super::table::Table;
use crate::formats::{Fields, llama_bench};
use crate::record::{Fill, Input, Memory, Phase, Record, Row};
use crate::stats;
use crate::study::PlannedCache;
use crate::telemetry::{self, Conditions, Energy};
use crate::units::{Bytes, Rate, Tokens};

/// Returns the mean and the standard deviation of a row's passes, as llama-bench prints them.
pub fn rate(row: &Row) -> String {
    let Some(estimate) = row.estimate(None) else { return "failed".to_owned() };
    let Rate(mean) = estimate.mean;
    mean_and_deviation(mean, stats::deviation(&estimate.pass_rates))
}

/// Names the row at `index` in a message, such as `row 2 (m.gguf, llama, tg128)`.
pub fn label(record: &Record, index: usize) -> String {
    if let Some(label_of_run) = run::label(record, index) {
        return label_of_run;
    }
    let row = &record.rows[index];
    let model = model_label(&record.models, row.model);
    format!("row {} ({model}, {}, {})", index + 1, row.settings.engine_label(), row.test)
}

pub fn table(record: &Record) -> Table {
    let rows = Vec::from_iter(record.rows.iter().filter(|row| row.has_result()));
    let mut table = Table::default();
    add_model(&mut table, record, &rows);
    add_model_facts(&mut table, record, &rows);
    table.left("engine", rows.iter().map(|row| engine_and_compute_type(row)));
    add_build(&mut table, &rows);
    table.left("backend", rows.iter().map(|row| or_absent(placement(row))));
    add_threads_and_settings(&mut table, &rows);
    add_input_and_fill(&mut table, &rows);
    table.right("test", rows.iter().map(|row| row.test));
    add_rates(&mut table, &rows);
    add_memory(&mut table, &rows);
    add_conditions(&mut table, record, &rows);
    table
}

fn add_model_facts(table: &mut Table, record: &Record, rows: &[&Row]) {
    let facts = || rows.iter().map(|row| &record.models[row.model].facts);
    let weights =
        facts().map(|facts| format!("{}, {:.1} bpw", facts.types(), facts.bits_per_weight()));
    table.left("weights", weights);
    table.right("size", facts().map(|facts| facts.weight_bytes()));
    table.right("params", facts().map(|facts| parameters(facts.n_params)));
}

fn parameters(count: u64) -> String {
    let millions = count as f64 / 1e6;
    if millions < 1000.0 {
        format!("{millions:.2} M")
    } else {
        format!("{:.2} B", millions / 1000.0)
    }
}

fn engine_and_compute_type(row: &Row) -> String {
    match &row.effective {
        Some(effective) => format!("{} {}", row.settings.engine, effective.compute_type),
        None => row.settings.engine.to_string(),
    }
}

/// Says where the layers are: `CPU`, or with each device's layer count, as in `CUDA0 20, CPU 13`.
fn placement(row: &Row) -> Option<String> {
    let devices = Vec::from_iter(row.effective.as_ref()?.working());
    if let [only] = devices.as_slice() {
        return Some(only.device.clone());
    }
    let each = devices.iter().map(|placed| match placed.layers {
        0 => placed.device.clone(),
        layers => format!("{} {layers}", placed.device),
    });
    Some(Vec::from_iter(each).join(", "))
}

/// Adds a column if some row was fed real text, and one if some row's depth was a fast fill.
fn add_input_and_fill(table: &mut Table, rows: &[&Row]) {
    table.optional("input", rows.iter().map(|row| row.input.filter(|&input| input == Input::Text)));
    if rows.iter().any(|row| row.fill == Some(Fill::Fast)) {
        let fill = |row: &Row| if row.test.n_depth > Tokens::ZERO { row.fill } else { None };
        table.right("fill", rows.iter().map(|row| or_absent(fill(row))));
    }
}

fn add_rates(table: &mut Table, rows: &[&Row]) {
    let each = || rows.iter().copied();
    table.right("t/s", each().map(rate));
    add_interruptions(table, rows);
    table.right("95% interval", each().map(rate_interval).map(or_absent));
    table.optional("prefill t/s", each().map(|row| rate_of_phase(row, Phase::Prefill)));
    table.optional("decode t/s", each().map(|row| rate_of_phase(row, Phase::Decode)));
    if each().any(|row| row.settings.n_parallel > 1) {
        table.optional("per stream", each().map(rate_per_stream));
    }
}

fn rate_interval(row: &Row) -> Option<String> {
    let (low, high) = row.estimate(None)?.interval()?;
    Some(format!("{low} to {high}"))
}

/// Only a test with both a prompt and a generation has rates apart from its overall one.
fn rate_of_phase(row: &Row, phase: Phase) -> Option<Rate> {
    if row.test.n_prompt == Tokens::ZERO || row.test.n_gen == Tokens::ZERO {
        return None;
    }
    Some(row.estimate(Some(phase))?.mean)
}

fn rate_per_stream(row: &Row) -> Option<Rate> {
    let Rate(total) = row.estimate(None)?.mean;
    Some(Rate(total / f64::from(row.settings.n_parallel)))
}

fn add_memory(table: &mut Table, rows: &[&Row]) {
    let memories = || rows.iter().map(|row| memory_unless_failed(row));
    table.right("KV cache", memories().map(|memory| or_absent(memory.and_then(Memory::kv_bytes))));
    table.optional("recurrent", memories().map(|memory| memory.and_then(recurrent_state)));
}

fn memory_unless_failed(row: &Row) -> Option<&Memory> {
    if row.error().is_none() { row.memory.as_ref() } else { None }
}

/// Returns the size of the state that a model such as Mamba keeps in place of a KV cache.
fn recurrent_state(memory: &Memory) -> Option<Bytes> {
    memory.sum(|device| device.recurrent_bytes).filter(|&bytes| bytes > Bytes::ZERO)
}

/// Adds the columns that come from the telemetry.
fn add_conditions(table: &mut Table, record: &Record, rows: &[&Row]) {
    table.optional("VRAM", rows.iter().map(|row| peak_vram(record, row)));
    table.optional("unified memory", rows.iter().map(|row| peak_unified_memory(record, row)));
    table.optional("energy per token", rows.iter().map(|row| energy_per_token(record, row)));
    table.optional("doubts", rows.iter().map(|row| warning_kinds(record, row)));
}

fn peak_vram(record: &Record, row: &Row) -> Option<String> {
    let conditions = Conditions::of(record, row)?;
    let peak = format!("{} ({})", conditions.peak_vram_bytes?, conditions.vram_source?);
    Some(mark_if_shared(peak, row))
}

fn peak_unified_memory(record: &Record, row: &Row) -> Option<String> {
    let memory = Conditions::of(record, row)?.unified_memory?;
    Some(mark_if_shared(format!("{} + {}", memory.base_bytes, memory.increase_bytes), row))
}

/// A measured peak includes whatever was allocated for other rows at the same time.
fn mark_if_shared(peak: String, row: &Row) -> String {
    if row.shared_allocation { peak + ", with other rows'" } else { peak }
}

fn energy_per_token(record: &Record, row: &Row) -> Option<String> {
    let energy = Energy::of(record, row).ok()?;
    Some(format!("{} ({})", energy.per_token(), energy.sources()))
}

fn warning_kinds(record: &Record, row: &Row) -> Option<String> {
    let warnings = telemetry::warnings(record, row);
    if warnings.is_empty() {
        return None;
    }
    Some(Vec::from_iter(warnings.iter().map(|warning| warning.kind.to_string())).join(", "))
}

/// Where the plan puts a row. Both numbers count from 1.
#[derive(Clone, Copy)]
struct Place {
    /// The group of contexts that are in memory together. The output calls a group a `wave`.
    group: usize,
    /// The KV cache that the row runs in. Several rows may share one.
    cache: usize,
}

/// Returns each row's place in the plan. A row that cannot run has none.
fn places(record: &Record, plan: &[PlannedCache]) -> Vec<Option<Place>> {
    let mut places = vec![None; record.rows.len()];
    for (index, cache) in plan.iter().enumerate() {
        for &row in &cache.rows {
            if record.rows[row].error().is_none() {
                places[row] = Some(Place { group: cache.group + 1, cache: index + 1 });
            }
        }
    }
    places
}

pub fn plan_table(record: &Record, plan: &[PlannedCache]) -> Table {
    let rows = Vec::from_iter(&record.rows);
    let places = places(record, plan);
    let mut table = Table::default();
    table.right("wave", places.iter().map(|place| or_absent(place.map(|place| place.group))));
    table.right("cache", places.iter().map(|place| or_absent(place.map(|place| place.cache))));
    add_setup(&mut table, record, &rows);
    table.right("test", rows.iter().map(|row| row.test));
    add_memory(&mut table, &rows);
    table
}

pub fn plan_rows(record: &Record, plan: &[PlannedCache]) -> Vec<Fields> {
    let mut rows = Vec::new();
    for (row, place) in record.rows.iter().zip(places(record, plan)) {
        let mut fields = llama_bench::row_fields(record, row);
        fields.insert("wave".into(), json!(place.map(|place| place.group)));
        fields.insert("cache".into(), json!(place.map(|place| place.cache)));
        if place.is_some() {
            fields.insert("status".into(), "planned".into());
        }
        rows.push(fields);
    }
    rows
}
