//! Facts about a series or a run that the tables, the JSON and the messages of `run` have in common.

use crate::record::{Check, Outcome, Record, Row, Run, Series, Stream, Transcript};

/// Returns the transcripts of a series' measured runs, including those that failed a check.
pub fn transcripts(series: &Series) -> impl Iterator<Item = &Transcript> {
    series.measured().filter_map(|run| run.transcript.as_ref())
}

/// Returns the replies of a series' measured runs. A run has one for each parallel stream.
pub fn streams(series: &Series) -> impl Iterator<Item = &Stream> {
    transcripts(series).flat_map(|transcript| &transcript.streams)
}

/// If the model or the draft model has random weights, then drafts are accepted only by chance or
/// because the output repeats itself.
pub fn is_acceptance_meaningless(record: &Record, series: &Series, row: &Row) -> bool {
    let is_synthetic = |model: usize| record.models[model].facts.synthetic;
    is_synthetic(row.model) || series.draft_model.is_some_and(is_synthetic)
}

/// Returns the outcome of validating a run's reply against the request's JSON schema, if it had one.
pub fn schema_outcome(run: &Run) -> Option<Outcome> {
    let check = run.checks.iter().find(|check| check.name == Check::SCHEMA)?;
    Some(check.status)
}

pub fn schema_result(run: &Run) -> Option<&'static str> {
    Some(match schema_outcome(run)? {
        Outcome::Ok => "valid",
        Outcome::Failed => "invalid",
        Outcome::Skipped => "cut off",
    })
}

/// Says whether speculative decoding gave the same text as plain decoding. Returns `None` if the two
/// could not be compared.
pub fn text_against_baseline(record: &Record, series: &Series) -> Option<String> {
    if let Some(divergence) = series.measured().find_map(|run| run.divergence) {
        let mut text = format!("differs after {} tokens", divergence.common_tokens);
        if let Some(gap) = divergence.logit_gap {
            text += &format!(", where the logits are {gap:.3} apart");
        }
        return Some(text);
    }
    for (index, run) in series.runs.iter().enumerate() {
        if !run.is_warm_up && series.is_identical(record, index) == Some(true) {
            return Some("identical".into());
        }
    }
    None
}
