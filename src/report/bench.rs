//! The tables of `bench`.

use serde_json::{Value, json};

use super::{Table, add_interruptions, add_settings, model_label, or_absent};
use crate::formats::llama_bench;
use crate::record::{Fill, Input, Memory, Phase, Record, Row};
use crate::stats;
use crate::study::PlannedCache;
use crate::telemetry::{self, Conditions, Energy};
use crate::units::{Bytes, Rate, Tokens};

fn parameters(count: u64) -> String {
    match count as f64 / 1e6 {
        millions if millions < 1000.0 => format!("{millions:.2} M"),
        millions => format!("{:.2} B", millions / 1000.0),
    }
}

/// Where the layers are: `CPU`, or `CUDA0 20, CPU 13`.
fn placement(row: &Row) -> Option<String> {
    let working = Vec::from_iter(row.effective.as_ref()?.working());
    let each = working.iter().map(|placed| {
        if working.len() == 1 {
            placed.device.clone()
        } else {
            format!("{} {}", placed.device, placed.layers)
        }
    });
    Some(Vec::from_iter(each).join(", "))
}

/// The mean and the standard deviation of the passes, as llama-bench prints them.
pub fn rate(row: &Row) -> String {
    match row.estimate(None) {
        None => "failed".to_owned(),
        Some(estimate) => {
            super::mean_and_deviation(estimate.mean.0, stats::deviation(&estimate.pass_rates))
        }
    }
}

/// A row in a few words, for messages.
pub fn label(record: &Record, index: usize) -> String {
    if let Some(run) = super::run::label(record, index) {
        return run;
    }
    let row = &record.rows[index];
    format!(
        "row {} ({}, {}, {})",
        index + 1,
        model_label(&record.models, row.model),
        row.settings.engine,
        row.test
    )
}

fn add_memory(table: &mut Table, rows: &[&Row]) {
    let memory = || rows.iter().map(|row| row.memory.as_ref().filter(|_| row.error().is_none()));
    table.right("KV cache", memory().map(|memory| or_absent(memory.and_then(Memory::kv_bytes))));
    table.sparse(
        "recurrent",
        memory().map(|memory| {
            memory?.sum(|device| device.recurrent_bytes).filter(|&bytes| bytes > Bytes::ZERO)
        }),
    );
}

pub fn table(record: &Record) -> Table {
    let rows: Vec<_> = record.rows.iter().filter(|row| row.has_result()).collect();
    let each = || rows.iter().copied();
    let facts = |row: &Row| &record.models[row.model].facts;
    let mut table = Table::default();
    table.left("model", each().map(|row| model_label(&record.models, row.model)));
    table.left(
        "weights",
        each()
            .map(|row| format!("{}, {:.1} bpw", facts(row).types(), facts(row).bits_per_weight())),
    );
    table.right("size", each().map(|row| facts(row).weight_bytes()));
    table.right("params", each().map(|row| parameters(facts(row).n_params)));
    table.left(
        "engine",
        each().map(|row| match &row.effective {
            Some(effective) => format!("{} {}", row.settings.engine, effective.compute_type),
            None => row.settings.engine.to_string(),
        }),
    );
    table.left("backend", each().map(|row| or_absent(placement(row))));
    table.right("threads", each().map(|row| row.settings.n_threads));
    add_settings(&mut table, &rows);
    table.sparse("input", each().map(|row| row.input.filter(|&input| input == Input::Text)));
    if each().any(|row| row.fill == Some(Fill::Fast)) {
        table.right(
            "fill",
            each().map(|row| or_absent(row.fill.filter(|_| row.test.n_depth > Tokens::ZERO))),
        );
    }
    table.right("test", each().map(|row| row.test));
    table.right("t/s", each().map(rate));
    add_interruptions(&mut table, &rows);
    table.right(
        "95% interval",
        each().map(|row| {
            or_absent(
                row.estimate(None)
                    .and_then(|estimate| estimate.interval())
                    .map(|(low, high)| format!("{low} to {high}")),
            )
        }),
    );
    for (heading, phase) in [("prefill t/s", Phase::Prefill), ("decode t/s", Phase::Decode)] {
        let has_both = |row: &&Row| row.test.n_prompt.min(row.test.n_gen) > Tokens::ZERO;
        table.sparse(
            heading,
            each().map(|row| Some(Some(row).filter(has_both)?.estimate(Some(phase))?.mean)),
        );
    }
    if each().any(|row| row.settings.n_parallel > 1) {
        table.sparse(
            "per stream",
            each().map(|row| {
                Some(Rate(row.estimate(None)?.mean.0 / f64::from(row.settings.n_parallel)))
            }),
        );
    }
    add_memory(&mut table, &rows);
    add_conditions(&mut table, record, &rows);
    table
}

fn add_conditions(table: &mut Table, record: &Record, rows: &[&Row]) {
    let peak = |show: fn(&Conditions) -> Option<String>| {
        rows.iter().map(move |row| {
            let figure = show(&Conditions::of(record, row)?)?;
            Some(if row.shared_allocation { figure + ", with other rows'" } else { figure })
        })
    };
    table.sparse(
        "VRAM",
        peak(|conditions| {
            Some(format!("{} ({})", conditions.peak_vram_bytes?, conditions.vram_source?))
        }),
    );
    table.sparse(
        "unified memory",
        peak(|conditions| {
            conditions
                .unified_memory
                .map(|memory| format!("{} + {}", memory.base_bytes, memory.increase_bytes))
        }),
    );
    let energy = rows.iter().map(|row| Energy::of(record, row).ok());
    table.sparse(
        "energy per token",
        energy.map(|energy| {
            energy.map(|energy| format!("{} ({})", energy.per_token(), energy.sources()))
        }),
    );
    table.sparse(
        "doubts",
        rows.iter().map(|row| {
            let kinds = Vec::from_iter(
                telemetry::warnings(record, row).iter().map(|warning| warning.kind.to_string()),
            );
            (!kinds.is_empty()).then(|| kinds.join(", "))
        }),
    );
}

/// Each row's group and cache, counted from 1. A row that cannot run has neither.
fn places(record: &Record, plan: &[PlannedCache]) -> Vec<Option<(usize, usize)>> {
    let mut places = vec![None; record.rows.len()];
    for (index, cache) in plan.iter().enumerate() {
        for &row in &cache.rows {
            if record.rows[row].error().is_none() {
                places[row] = Some((cache.group + 1, index + 1));
            }
        }
    }
    places
}

pub fn plan_table(record: &Record, plan: &[PlannedCache]) -> Table {
    let (rows, places) = (Vec::from_iter(&record.rows), places(record, plan));
    let mut table = Table::default();
    table.right("wave", places.iter().map(|place| or_absent(place.map(|(wave, _)| wave))));
    table.right("cache", places.iter().map(|place| or_absent(place.map(|(_, cache)| cache))));
    table.left("model", rows.iter().map(|row| model_label(&record.models, row.model)));
    table.left("engine", rows.iter().map(|row| row.settings.engine));
    table.right("threads", rows.iter().map(|row| row.settings.n_threads));
    add_settings(&mut table, &rows);
    table.right("test", rows.iter().map(|row| row.test));
    add_memory(&mut table, &rows);
    table
}

pub fn plan_rows(record: &Record, plan: &[PlannedCache]) -> Vec<crate::formats::Fields> {
    let planned = record.rows.iter().zip(places(record, plan)).map(|(row, place)| {
        let mut fields = llama_bench::row_fields(record, row);
        let (wave, cache) = place.unzip();
        fields.extend([("wave".to_owned(), json!(wave)), ("cache".to_owned(), json!(cache))]);
        fields.extend(place.map(|_| ("status".to_owned(), Value::from("planned"))));
        fields
    });
    planned.collect()
}
