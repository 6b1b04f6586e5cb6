//! The errors, warnings and notes that are printed beside a record's figures.

use std::collections::{BTreeMap, BTreeSet};

use super::bench::label;
use super::cells::model_label;
use super::run;
use crate::record::{EngineBuild, Fill, FillCheck, LayerCut, LogitCheck, Record, Row, Status};
use crate::telemetry::{self, Warning};

/// The rows that have one kind of warning.
struct Affected {
    first_row: usize,
    first_warning: Warning,
    more_rows: usize,
}

/// Returns a line for each kind of warning, with the evidence from the first row that has it.
pub fn warnings(record: &Record) -> Vec<String> {
    let mut by_kind: BTreeMap<_, Affected> = BTreeMap::new();
    for (index, row) in record.rows.iter().enumerate() {
        for warning in telemetry::warnings(record, row) {
            by_kind
                .entry(warning.kind)
                .and_modify(|affected| affected.more_rows += 1)
                .or_insert(Affected { first_row: index, first_warning: warning, more_rows: 0 });
        }
    }
    let mut lines = Vec::new();
    for affected in by_kind.into_values() {
        let mut rows = label(record, affected.first_row);
        if affected.more_rows > 0 {
            rows += &format!(" and {} more", affected.more_rows);
        }
        let Warning { kind, evidence, remedy } = affected.first_warning;
        lines.push(format!("{kind} in {rows}: {evidence}; {remedy}"));
    }
    lines
}

/// Returns a line for each row that failed, and for each build whose logits are wrong.
pub fn errors(record: &Record) -> Vec<String> {
    let mut lines = Vec::new();
    for (index, row) in record.rows.iter().enumerate() {
        if let Some(error) = row.error() {
            lines.push(format!("{}: {error}", label(record, index)));
        }
    }
    for row in &record.memory {
        if let Status::Failed(reason) = &row.status {
            let model = model_label(&record.models, row.model);
            lines.push(format!("{model} at {} tokens: {reason}", row.n_ctx));
        }
    }
    for variant in record.comparison.iter().flat_map(|comparison| &comparison.variants) {
        if let Some(check @ LogitCheck::Differences { prefill, decode, limit }) = &variant.logits
            && check.have_parted()
        {
            let build = record.rows[variant.rows[0]].settings.build_label();
            lines.push(format!(
                "the logits of {build} differ from its baseline's by {:.1}% in prefill and {:.1}% in \
                 decode, and rounding explains at most {:.1}%: one of the two builds computes wrongly",
                100.0 * prefill,
                100.0 * decode,
100.0 * limit
            ));
        }
    }
    lines
}

/// Returns what a reader needs to know to interpret the figures. No note appears twice.
pub fn notes(record: &Record) -> Vec<String> {
    let mut about_rows = BTreeSet::from_iter(run::notes(record));
    for row in rows_with_rates(record) {
        about_rows.extend(about_row(record, row));
    }
    let mut notes = Vec::from_iter(about_models(record));
    notes.extend(about_rows);
    // The outputs of `compare` and `bisect` list their builds themselves.
    if record.comparison.is_none() && record.bisection.is_none() {
        let external = record.builds.iter().filter(|build| build.external.is_some());
        notes.extend(external.map(EngineBuild::summary));
    }
    if let Some(note) = about_drift(record) {
        notes.push(note);
    }
    notes
}

fn rows_with_rates(record: &Record) -> impl Iterator<Item = &Row> {
    record.rows.iter().filter(|row| row.estimate(None).is_some())
}

/// Returns a note for each synthetic model whose rate or memory was measured.
fn about_models(record: &Record) -> BTreeSet<String> {
    let mut measured = BTreeSet::from_iter(rows_with_rates(record).map(|row| row.model));
    measured.extend(record.memory.iter().map(|row| row.model));
    let mut notes = BTreeSet::new();
    for index in measured {
        let model = &record.models[index];
        let name = model.short_name();
        if let Some(cut) = model.facts.cut {
            notes.insert(about_cut(name, cut));
        } else if model.facts.synthetic {
            notes.insert(format!(
                "{name} has random weights: its rates and memory are those of its shapes and types, and its output means nothing"
            ));
        }
    }
    notes
}

/// Returns the note for a synthetic model that has only some of the real model's layers.
pub fn about_cut(name: &str, cut: LayerCut) -> String {
    format!(
        "{name} has random weights and only {cut}: its rates, its memory and the context that fits are not the real model's"
    )
}

fn about_row(record: &Record, row: &Row) -> Vec<String> {
    let name = model_label(&record.models, row.model);
    let engine = row.settings.engine;
    let context = row.test.context();
    let mut notes = Vec::new();
    if row.fill == Some(Fill::Fast) {
        notes.push("fast fill: depths were filled with copies of a few computed tokens; --fill computed computes them all".into());
    }
    if let Some(FillCheck { depth, prefill, decode, is_passed }) = row.fill_check {
        let outcome = if is_passed {
            "within 2%"
        } else {
            "not known to be within 2%, so depths were computed"
        };
        notes.push(format!(
            "at a depth of {depth}, a fast fill gave {name} {prefill:.3} of a computed cache's prefill rate and {decode:.3} of its decode rate: {outcome}"
        ));
    }
    if let Some(trained) = record.models[row.model].facts.trained_context
        && context > trained
    {
        notes.push(format!(
            "{name} was trained on {trained} tokens; deeper rows time work whose output would be of no use"
        ));
    }
    if let Some(effective) = &row.effective {
        if let Some(window) = effective.ignored_window
            && context > window
        {
            notes.push(format!(
                "{engine} ignores the sliding window of {name} when it decodes, and reads past {window} tokens"
            ));
        }
        if row.settings.load.n_gpu_layers > 0 && effective.gpu_layers() == 0 {
            notes.push(format!("-ngl was given, but {engine} put every layer on the CPU"));
        }
    }
    let is_from_bench = record.sampling.is_some();
    if is_from_bench && row.timed_tokens().is_some_and(|timed| timed < row.test.length()) {
        notes.push("deep generations timed only their first tokens, whose rate is within 1% of the whole's; -r times them all".into());
    }
    if row.is_interrupted() {
        notes.push(format!("{} was interrupted, and shows the passes that it had", row.test));
    }
    notes
}

/// A sweep ends by timing early rows again, to see whether the machine's speed has changed. This
/// returns a note about the largest change.
fn about_drift(record: &Record) -> Option<String> {
    let changes =
        record.drift.iter().filter_map(|probe| Some((probe.row, record.drift_ratio(probe)? - 1.0)));
    let (row, change) = changes.max_by(|(_, a), (_, b)| a.abs().total_cmp(&b.abs()))?;
    let percent = 100.0 * change;
    Some(format!("drift: {} ran {percent:+.1}% at the end of the sweep", label(record, row)))
}
