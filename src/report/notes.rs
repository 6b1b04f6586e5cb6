//! What a reader must know beside the figures.

use std::collections::{BTreeMap, BTreeSet};

use super::bench::label;
use super::model_label;
use crate::record::{DriftProbe, Fill, LayerCut, Record, Row, Status};
use crate::telemetry::{self, Warning};

/// A line for each kind of doubt, with the evidence of the first row that has it.
pub fn warnings(record: &Record) -> Vec<String> {
    let mut by_kind = BTreeMap::new();
    for (index, row) in record.rows.iter().enumerate() {
        for warning in telemetry::warnings(record, row) {
            by_kind.entry(warning.kind).or_insert((index, warning, 0)).2 += 1;
        }
    }
    let line = |(index, Warning { kind, evidence, remedy }, rows)| {
        let more = if rows > 1 { format!(" and {} more", rows - 1) } else { String::new() };
        format!("{kind} in {}{more}: {evidence}; {remedy}", label(record, index))
    };
    by_kind.into_values().map(line).collect()
}

/// A line for each failed row.
pub fn errors(record: &Record) -> Vec<String> {
    let rows = record
        .rows
        .iter()
        .enumerate()
        .filter_map(|(index, row)| Some(format!("{}: {}", label(record, index), row.error()?)));
    let memory = record.memory.iter().filter_map(|row| match &row.status {
        Status::Failed(reason) => Some(format!(
            "{} at {} tokens: {reason}",
            model_label(&record.models, row.model),
            row.n_ctx
        )),
        _ => None,
    });
    rows.chain(memory).collect()
}

pub fn notes(record: &Record) -> Vec<String> {
    let rows = record.rows.iter().filter(|row| row.estimate(None).is_some());
    let about_rows: BTreeSet<String> =
        rows.flat_map(|row| about_row(record, row)).chain(super::run::notes(record)).collect();
    about_models(record).into_iter().chain(about_rows).chain(drift(record)).collect()
}

/// A note for each synthetic model that has a rate or a size.
fn about_models(record: &Record) -> BTreeSet<String> {
    let timed = record.rows.iter().filter(|row| row.estimate(None).is_some()).map(|row| row.model);
    let mut notes = BTreeSet::new();
    for model in BTreeSet::from_iter(timed.chain(record.memory.iter().map(|row| row.model))) {
        let (facts, name) = (&record.models[model].facts, record.models[model].short_name());
        if let Some(cut) = facts.cut {
            notes.insert(about_cut(name, cut));
        } else if facts.synthetic {
            notes.insert(format!(
                "{name} has random weights: its rates and memory are those of its shapes and types, and its output means nothing"
            ));
        }
    }
    notes
}

pub fn about_cut(name: &str, cut: LayerCut) -> String {
    format!(
        "{name} has random weights and only {cut}: its rates, its memory and the context that fits are not the real model's"
    )
}

fn about_row(record: &Record, row: &Row) -> Vec<String> {
    let (facts, name) = (&record.models[row.model].facts, model_label(&record.models, row.model));
    let (context, engine, effective) =
        (row.test.context(), row.settings.engine, row.effective.as_ref());
    let is_passed = |limit: &_| context > *limit;
    let notes = [
        (row.fill == Some(Fill::Fast)).then(|| "fast fill: depths were filled with copies of a few computed tokens; --fill computed computes them all".to_owned()),
        facts.trained_context.filter(is_passed).map(|trained| format!("{name} was trained on {trained} tokens; deeper rows time work whose output would be of no use")),
        (effective.and_then(|effective| effective.ignored_window).filter(is_passed))
            .map(|window| format!("{engine} ignores the sliding window of {name} when it decodes, and reads past {window} tokens")),
        (row.timed_tokens().filter(|&timed| record.sampling.is_some() && timed < row.test.length()))
            .map(|_| "deep generations timed only their first tokens, whose rate is within 1% of the whole's; -r times them all".to_owned()),
        (row.settings.load.n_gpu_layers > 0 && effective.is_some_and(|effective| effective.gpu_layers() == 0))
            .then(|| format!("-ngl was given, but {engine} put every layer on the CPU")),
        row.is_interrupted().then(|| format!("{} was interrupted, and shows the passes that it had", row.test)),
    ];
    notes.into_iter().flatten().collect()
}

/// The largest change between a first row and its repetition at the end.
fn drift(record: &Record) -> Option<String> {
    let change = |probe: &DriftProbe| Some((probe.row, record.drift_ratio(probe)? - 1.0));
    let (row, change) =
        record.drift.iter().filter_map(change).max_by(|a, b| a.1.abs().total_cmp(&b.1.abs()))?;
    Some(format!(
        "drift: {} ran {:+.1}% at the end of the sweep",
        label(record, row),
        100.0 * change
    ))
}
