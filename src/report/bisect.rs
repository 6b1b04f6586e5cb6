//! The table, the conclusion and the JSON of `bisect`.

use serde_json::{Value, json};

use super::cells::interval;
use super::findings::add_ratios;
use super::table::{Table, plain};
use crate::record::{
    BisectAnswer, BisectStage, BisectState, BisectStep, Bisection, Record, Status,
};
use crate::stats::Ratio;

fn verdict(step: &BisectStep) -> &'static str {
    match step.answer {
        BisectAnswer::Skipped(_) => "skipped",
        BisectAnswer::Timed { is_slow: true, .. } => "slow",
        BisectAnswer::Timed { .. } if step.question.stage == BisectStage::Search => "fast",
        BisectAnswer::Timed { .. } => "not shown to be slow",
    }
}

fn reason_for_skipping(step: &BisectStep) -> Option<&str> {
    match &step.answer {
        BisectAnswer::Skipped(reason) => Some(reason),
        BisectAnswer::Timed { .. } => None,
    }
}

fn with_interval(ratio: Ratio) -> String {
    format!("{:.3} ({})", ratio.value, interval(ratio).unwrap_or("no interval".into()))
}

/// Describes one step in a line, to show progress.
pub fn step_line(record: &Record, bisection: &Bisection, step: &BisectStep) -> String {
    if let Some(reason) = reason_for_skipping(step) {
        return format!("skipped, since {reason}");
    }
    let question = step.question;
    let [commit, baseline] =
        [question.commit, question.baseline].map(|it| bisection.commits[it].short_hash());
    let ratio = step.ratio(&record.rows).map(with_interval).unwrap_or_default();
    format!("{commit} against {baseline}, {}: {ratio}, {}", question.test, verdict(step))
}

/// Returns a table of the steps, and a sentence with the result.
pub fn text(record: &Record, bisection: &Bisection) -> String {
    let steps = || bisection.steps.iter();
    let commit = |step: &BisectStep| &bisection.commits[step.question.commit];
    let mut table = Table::default();
    table.left("commit", steps().map(|step| commit(step).short_hash()));
    table.left(
        "against",
        steps().map(|step| bisection.commits[step.question.baseline].short_hash()),
    );
    table.right("test", steps().map(|step| step.question.test));
    add_ratios(&mut table, &Vec::from_iter(steps().map(|step| step.ratio(&record.rows))));
    table.left("verdict", steps().map(verdict));
    table.left("subject", steps().map(|step| format!("{:.60}", commit(step).subject)));
    format!("{table}\n{}\n", plain(&conclusion(record, bisection)))
}

fn conclusion(record: &Record, bisection: &Bisection) -> String {
    let regression = bisection.regression(&record.rows);
    match (bisection.state(&record.rows), regression) {
        (BisectState::Asking(_), _) => "The search was interrupted. The same command goes on from here.".into(),
        (BisectState::Found { suspects, ratio }, Some((test, whole))) => {
            let commits = &bisection.commits[suspects];
            let finding = match commits {
                [only] => format!("{} is the first slow commit: {}.", only.hash, only.subject.trim_end_matches('.')),
                _ => {
                    let hashes = Vec::from_iter(commits.iter().map(|commit| commit.short_hash()));
                    format!("The first slow commit is one of {}, of which only the last could be run.", hashes.join(", "))
                }
            };
            format!(
                "{finding} {test} runs at {} of its rate just before. Over the whole range it fell to {:.3}.",
                with_interval(ratio),
                whole.value
            )
        }
        (BisectState::Unconfirmed, _) => "The bad commit is slower, but no single commit is known to be \
            slower than its parent. The slowdown may be spread over several; a larger --budget finds smaller steps."
            .into(),
        _ => "The bad commit is not known to be slower than the good one, so nothing was searched. \
            A larger --budget finds a smaller slowdown."
            .into(),
    }
}

fn ratio_fields(ratio: Option<Ratio>) -> Value {
    let (low, high) = ratio.and_then(|ratio| ratio.interval).unzip();
    json!({ "ratio": ratio.map(|ratio| ratio.value), "ratio_ci_low": low, "ratio_ci_high": high })
}

pub fn json(record: &Record, bisection: &Bisection) -> Value {
    let (status, suspects, ratio) = match bisection.state(&record.rows) {
        BisectState::Asking(_) => (Status::INTERRUPTED, &[][..], None),
        BisectState::NoRegression => ("no regression", &[][..], None),
        BisectState::Unconfirmed => ("unconfirmed", &[][..], None),
        BisectState::Found { suspects, ratio } => {
            let status = if suspects.start() == suspects.end() { "found" } else { "ambiguous" };
            (status, &bisection.commits[suspects], Some(ratio))
        }
    };
    let first_slow = if let [only] = suspects { Some(only) } else { None };
    let mut steps = Vec::new();
    for step in &bisection.steps {
        let question = step.question;
        let about_step = json!({
            "stage": question.stage,
            "commit": bisection.commits[question.commit].hash,
            "baseline": bisection.commits[question.baseline].hash,
            "test": question.test.to_string(),
            "verdict": verdict(step),
            "error": reason_for_skipping(step),
        });
        steps.push(crate::formats::merged([about_step, ratio_fields(step.ratio(&record.rows))]));
    }
    let about_result = json!({
        "status": status,
        "first_slow_commit": first_slow.map(|commit| &commit.hash),
        "subject": first_slow.map(|commit| &commit.subject),
        "suspects": Vec::from_iter(suspects.iter().map(|commit| &commit.hash)),
        "test": bisection.regression(&record.rows).map(|(test, _)| test.to_string()),
    });
    crate::formats::merged([about_result, ratio_fields(ratio), json!({ "steps": steps })]).into()
}
