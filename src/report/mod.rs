//! Pure functions from results to text.

pub mod bench;
pub mod compare;
pub mod html;
pub mod machine;
pub mod memory;
pub mod models;
pub mod notes;
pub mod profile;
pub mod run;
pub mod saved;
pub mod show;
mod table;
pub mod tune;

pub use table::{Table, plain};

use serde_json::Value;

use crate::formats::{fields, llama_bench};
use crate::record::{EngineKind, ModelInfo, Row, Settings, Test};
use crate::stats::Ratio;
use crate::units::Rate;

const ABSENT: &str = "-";

fn or_absent(value: Option<impl ToString>) -> String {
    value.map_or_else(|| ABSENT.to_owned(), |value| value.to_string())
}

fn mean_and_deviation(mean: f64, deviation: Option<f64>) -> String {
    let spread = deviation.map(|deviation| format!(" ± {deviation:.2}"));
    format!("{}{}", Rate(mean), spread.unwrap_or_default())
}

fn interval(ratio: Ratio) -> Option<String> {
    let end = |end: f64| if end < 1000.0 { format!("{end:.3}") } else { "over 1000".into() };
    ratio.interval.map(|(low, high)| format!("{} to {}", end(low), end(high)))
}

/// The last part of a model's name, unless another model ends the same.
fn model_label(models: &[ModelInfo], index: usize) -> String {
    let model = &models[index];
    let is_ambiguous = models
        .iter()
        .any(|other| other.name != model.name && other.short_name() == model.short_name());
    let name = if is_ambiguous { &model.name } else { model.short_name() };
    model.facts.marked(name)
}

/// Adds a column, only if the run stopped before some of these rows were finished.
fn add_interruptions(table: &mut Table, rows: &[&Row]) {
    table
        .sparse("status", rows.iter().map(|row| row.is_interrupted().then_some(row.status.word())));
}

/// Adds a column for each setting that some row was asked to change.
fn add_settings(table: &mut Table, rows: &[&Row]) {
    let asked = |settings: &Settings| {
        fields(llama_bench::settings(&Row::new(0, settings.clone(), Test::default())))
    };
    let defaults =
        Vec::from_iter(EngineKind::ALL.iter().map(|&engine| asked(&Settings::new(engine))));
    let all: Vec<_> = rows
        .iter()
        .map(|row| {
            (
                asked(&row.settings),
                &defaults[row.settings.engine as usize],
                llama_bench::settings(row),
            )
        })
        .collect();
    for (field, heading) in llama_bench::HEADINGS {
        if all.iter().any(|(asked, default, _)| asked[field] != default[field]) {
            table.right(
                heading,
                all.iter().map(|(.., resolved)| match &resolved[field] {
                    Value::String(text) => text.clone(),
                    Value::Bool(flag) => u8::from(*flag).to_string(),
                    number => number.to_string(),
                }),
            );
        }
    }
    if rows.iter().any(|row| row.settings.n_parallel > 1) {
        table.right("np", rows.iter().map(|row| row.settings.n_parallel));
    }
}
