//! The columns that the tables of several commands have in common.

use serde_json::Value;

use super::cells::model_label;
use super::table::Table;
use crate::formats::llama_bench;
use crate::record::{EngineKind, Record, Row, Settings, Test};

pub fn add_model(table: &mut Table, record: &Record, rows: &[&Row]) {
    table.left("model", rows.iter().map(|row| model_label(&record.models, row.model)));
}

/// Adds a column with the tensor types of each row's model.
pub fn add_weight_types(table: &mut Table, record: &Record, rows: &[&Row]) {
    table.left("weights", rows.iter().map(|row| record.models[row.model].facts.types()));
}

pub fn add_engine(table: &mut Table, rows: &[&Row]) {
    table.left("engine", rows.iter().map(|row| row.settings.engine));
    add_build(table, rows);
}

/// Adds a column with the label of each row's build, if any is a user's own.
pub fn add_build(table: &mut Table, rows: &[&Row]) {
    if rows.iter().any(|row| row.settings.llama_cpp.is_some()) {
        table.left("build", rows.iter().map(|row| row.settings.build_label()));
    }
}

pub fn add_threads_and_settings(table: &mut Table, rows: &[&Row]) {
    table.right("threads", rows.iter().map(|row| row.settings.n_threads));
    add_settings(table, rows);
}

/// Adds the columns that say what ran: the model, the engine, the threads and any changed settings.
pub fn add_setup(table: &mut Table, record: &Record, rows: &[&Row]) {
    add_model(table, record, rows);
    add_engine(table, rows);
    add_threads_and_settings(table, rows);
}

/// Adds a column for each setting that some row was asked to change from its engine's default. The
/// cells show what the engine really used.
pub fn add_settings(table: &mut Table, rows: &[&Row]) {
    let defaults =
        Vec::from_iter(EngineKind::ALL.iter().map(|&engine| as_asked(&Settings::new(engine))));
    let asked = Vec::from_iter(rows.iter().map(|row| as_asked(&row.settings)));
    let used = Vec::from_iter(rows.iter().map(|row| llama_bench::settings(row)));
    for (field, heading) in llama_bench::HEADINGS {
        let is_changed = rows.iter().zip(&asked).any(|(row, asked)| {
            let default = &defaults[row.settings.engine as usize];
            asked[field] != default[field]
        });
        if is_changed {
            table.right(heading, used.iter().map(|settings| setting_cell(&settings[field])));
        }
    }
    if rows.iter().any(|row| !row.settings.load.fields.is_empty()) {
        table.left("set", rows.iter().map(|row| row.settings.load.fields_text()));
    }
    if rows.iter().any(|row| row.settings.n_parallel > 1) {
        table.right("np", rows.iter().map(|row| row.settings.n_parallel));
    }
}

/// Returns settings as llama-bench's fields. They go through a row that never ran, so that no value is
/// replaced by what an engine made of it.
fn as_asked(settings: &Settings) -> Value {
    llama_bench::settings(&Row::new(0, settings.clone(), Test::default()))
}

fn setting_cell(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Bool(flag) => u8::from(*flag).to_string(),
        number => number.to_string(),
    }
}

/// Adds a `status` column, if the run stopped before some of these rows were finished.
pub fn add_interruptions(table: &mut Table, rows: &[&Row]) {
    let statuses = rows.iter().map(|row| row.is_interrupted().then_some(row.status.word()));
    table.optional("status", statuses);
}
