//! The text and the JSON of `tune`.

use serde_json::{Value, json};

use super::{Table, add_settings, interval, model_label, or_absent, plain};
use crate::formats::{Fields, fields, flags, llama_bench};
use crate::record::{Fate, Record, Row, Tuning};
use crate::stats::{Ratio, Verdict};

/// How a candidate ended.
struct Place<'a> {
    number: usize,
    /// Its fresh samples, if it has any.
    row: &'a Row,
    /// `best`, `tie`, `slower` or `failed`.
    standing: &'static str,
    reason: String,
    /// Its rate over the best's, or over the leader's when it was dropped.
    ratio: Option<Ratio>,
}

fn place<'a>(record: &'a Record, tuning: &Tuning, index: usize) -> Place<'a> {
    let (candidate, best) = (tuning.candidates[index], tuning.best(record));
    let row = tuning.final_row(record, index).unwrap_or(&record.rows[candidate.row]);
    let against_best = || tuning.rules.ratio(row, best?.1);
    let (standing, reason, ratio) = match (candidate.fate, row.error()) {
        (_, Some(reason)) => ("failed", reason.to_owned(), None),
        (Fate::Failed, None) => ("failed", String::new(), None),
        (Fate::SameAs(same), _) => {
            let Place { standing, ratio, .. } = place(record, tuning, same);
            (
                if standing == "best" { "tie" } else { standing },
                format!("the same work as #{}", same + 1),
                ratio,
            )
        }
        (Fate::Slower(value), _) => (
            "slower",
            "dropped in the heats".into(),
            value.map(|value| Ratio { value, interval: None }),
        ),
        (Fate::Close, _) => ("tie", "not told apart in the heats".into(), None),
        (Fate::Finalist(_), _) if best.is_some_and(|(best, _)| best == index) => {
            ("best", String::new(), None)
        }
        (Fate::Finalist(_), _) => {
            match against_best().map(|ratio| ratio.verdict(tuning.rules.margin)) {
                Some(Verdict::Slower) => ("slower", "in the final".into(), against_best()),
                Some(Verdict::Same) => ("tie", "the same in the final".into(), against_best()),
                _ => ("tie", "not told apart in the final".into(), against_best()),
            }
        }
    };
    Place { number: index + 1, row, standing, reason, ratio }
}

/// The best first.
fn places<'a>(record: &'a Record, tuning: &Tuning) -> Vec<Place<'a>> {
    let mut places =
        Vec::from_iter((0..tuning.candidates.len()).map(|index| place(record, tuning, index)));
    let order = |it: &Place| {
        ["best", "tie", "slower", "failed"].iter().position(|name| *name == it.standing)
    };
    let speed = |it: &Place| it.ratio.map_or(0.0, |ratio| ratio.value);
    places.sort_by(|a, b| order(a).cmp(&order(b)).then(speed(b).total_cmp(&speed(a))));
    places
}

fn table(record: &Record, tuning: &Tuning) -> Table {
    let mut places = places(record, tuning);
    places.retain(|place| !matches!(tuning.candidates[place.number - 1].fate, Fate::SameAs(_)));
    let rows = Vec::from_iter(places.iter().map(|place| place.row));
    let mut table = Table::default();
    table.right("#", places.iter().map(|place| place.number));
    table.left("model", rows.iter().map(|row| model_label(&record.models, row.model)));
    table.left("engine", rows.iter().map(|row| row.settings.engine));
    table.right("threads", rows.iter().map(|row| row.settings.n_threads));
    add_settings(&mut table, &rows);
    table.right("t/s", rows.iter().map(|row| or_absent(row.estimate(None).map(|it| it.mean))));
    table.sparse(
        "of the leader",
        places.iter().map(|it| it.ratio.map(|ratio| format!("{:.3}", ratio.value))),
    );
    table.sparse("interval", places.iter().map(|place| place.ratio.and_then(interval)));
    let standing = |it: &Place| {
        if it.reason.is_empty() {
            it.standing.into()
        } else {
            format!("{}: {}", it.standing, it.reason)
        }
    };
    table.left("standing", places.iter().map(standing));
    table
}

fn gain(record: &Record, tuning: &Tuning) -> String {
    let change = |ratio: f64| format!("{:+.1}%", 100.0 * (ratio - 1.0));
    match (tuning.gain(record), record.rows[tuning.defaults].error()) {
        (_, Some(reason)) => format!("The defaults fail: {reason}"),
        (None, _) => "The defaults are the best.".into(),
        (Some(ratio), _) => {
            let range =
                ratio.interval.map(|(low, high)| format!(" ({} to {})", change(low), change(high)));
            let verdict = match ratio.verdict(tuning.rules.margin) {
                Verdict::Same | Verdict::Inconclusive => "a tie".to_owned(),
                known => known.to_string(),
            };
            format!(
                "Against the defaults: {}{}, {verdict}.",
                change(ratio.value),
                range.unwrap_or_default()
            )
        }
    }
}

pub fn text(record: &Record) -> String {
    let section = |tuning: &Tuning| {
        let best = tuning.best(record).map(|(_, row)| row);
        let repeats =
            tuning.candidates.iter().filter(|it| matches!(it.fate, Fate::SameAs(_))).count();
        let lines = [
            best.map(|_| gain(record, tuning)),
            best.and_then(flags::llama_cpp).map(|flags| format!("llama.cpp: {flags}")),
            best.and_then(flags::ollama).map(|lines| format!("Ollama: {}", lines.join("; "))),
            (repeats > 0).then(|| format!("{repeats} more differ only in batch sizes that make no difference to this test.")),
        ];
        let lines = String::from_iter(
            lines.into_iter().flatten().map(|line| format!("- {}\n", plain(&line))),
        );
        format!("## {}\n\n{lines}\n{}", record.rows[tuning.defaults].test, table(record, tuning))
    };
    Vec::from_iter(record.tunings.iter().map(section)).join("\n")
}

fn outcome(record: &Record, tuning: &Tuning) -> Value {
    let (best, gain) = (tuning.best(record).map(|(_, row)| row), tuning.gain(record));
    let defaults = &record.rows[tuning.defaults];
    let is_default = best.is_some_and(|best| std::ptr::eq(best, defaults));
    json!({
        "test": defaults.test.to_string(),
        "best": best.map(|row| llama_bench::row_fields(record, row)),
        "defaults": llama_bench::row_fields(record, defaults),
        "defaults_are_best": is_default,
        "gain": gain.map(|it| it.value).or(is_default.then_some(1.0)),
        "gain_ci_low": gain.and_then(|it| it.interval).map(|it| it.0),
        "gain_ci_high": gain.and_then(|it| it.interval).map(|it| it.1),
        "gain_verdict": gain.map(|it| it.verdict(tuning.rules.margin)),
        "llama_cpp_flags": best.and_then(flags::llama_cpp),
        "ollama": best.and_then(flags::ollama),
    })
}

/// The last test's outcome, every test's candidates, and every test's outcome.
pub fn json(record: &Record) -> Fields {
    let candidate = |place: Place| {
        let mut row = llama_bench::row_fields(record, place.row);
        row.extend(fields(json!({
            "number": place.number,
            "standing": place.standing,
            "reason": place.reason,
            "ratio_to_leader": place.ratio.map(|it| it.value),
        })));
        row
    };
    let candidates = record.tunings.iter().flat_map(|tuning| places(record, tuning)).map(candidate);
    let tests = Vec::from_iter(record.tunings.iter().map(|tuning| outcome(record, tuning)));
    let mut all = fields(tests.last().cloned().unwrap_or(json!({ "best": null })));
    all.extend(fields(json!({ "candidates": Vec::from_iter(candidates), "tests": tests })));
    all
}

/// A sentence for each test.
pub(super) fn findings(record: &Record) -> impl Iterator<Item = String> {
    record.tunings.iter().filter_map(|tuning| {
        let (_, best) = tuning.best(record)?;
        let flags =
            flags::llama_cpp(best).unwrap_or_else(|| format!("-t {}", best.settings.n_threads));
        Some(format!("Best for {}: {flags}. {}", best.test, gain(record, tuning)))
    })
}
