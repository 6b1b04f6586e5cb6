//! The labels, notes and sentences about a record of `run`.

use super::series::{schema_outcome, streams, text_against_baseline};
use crate::record::{Outcome, Record};
use crate::report::cells::{interval_in_parentheses, model_label};

/// Names the run that the row at `row_index` belongs to, such as `run 2 (m.gguf, llama, chat, ngram)`.
/// Returns `None` if the record is not one of `run`.
pub fn label(record: &Record, row_index: usize) -> Option<String> {
    for series in &record.series {
        let Some(index) = series.runs.iter().position(|run| run.row == row_index) else { continue };
        // Warm-ups and measured runs are numbered separately.
        let is_warm_up = series.runs[index].is_warm_up;
        let kind = if is_warm_up { "warm-up" } else { "run" };
        let number =
            series.runs[..=index].iter().filter(|run| run.is_warm_up == is_warm_up).count();

        let row = &record.rows[row_index];
        let model = model_label(&record.models, row.model);
        let mut setup = format!("{model}, {}, {}", row.settings.engine_label(), series.workload);
        if series.baseline.is_some() {
            setup += &format!(", {}", series.drafting.mode);
        }
        return Some(format!("{kind} {number} ({setup})"));
    }
    None
}

/// Returns the notes that apply to the record's series. The same note may appear more than once.
pub fn notes(record: &Record) -> Vec<String> {
    let mut notes = Vec::new();
    for (series, row) in record.measured_series() {
        let has_experts = record.models[row.model].facts.has_experts;
        if has_experts && row.settings.n_parallel > 1 && series.samplers.is_greedy() {
            notes.push("greedy streams are alike and use the same experts, which flatters their rate; --temp makes them differ".into());
        }
        let has_replies = streams(series).next().is_some();
        let has_reasoning = streams(series).any(|stream| stream.reasoning.is_some());
        if series.thinking == Some(true) && has_replies && !has_reasoning {
            notes.push("thinking was on, but no reply holds reasoning".into());
        }
        if series.measured().any(|run| schema_outcome(run) == Some(Outcome::Skipped)) {
            notes.push("output that -n cut off is not whole JSON, and was not validated".into());
        }
    }
    notes
}

/// Returns a sentence about each series that used speculative decoding, for the HTML page.
pub fn conclusions(record: &Record) -> Vec<String> {
    let mut sentences = Vec::new();
    for series in &record.series {
        let Some(speed_up) = series.speed_up(record) else { continue };
        let Some(text) = text_against_baseline(record, series) else { continue };
        sentences.push(format!(
            "{} on {} decodes at {:.3} times the plain rate{}; text: {text}.",
            series.drafting.mode,
            series.workload,
            speed_up.value,
            interval_in_parentheses(speed_up),
        ));
    }
    sentences
}
