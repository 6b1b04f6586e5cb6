//! The text and the JSON of `tune`.

use serde_json::{Value, json};

use super::{Table, add_settings, interval, model_label, or_absent, plain};
use crate::formats::{Fields, fields, flags, llama_bench};
use crate::record::{Fate, Ranked, Record, Row, Status, Tuning};
use crate::stats::{Ratio, Verdict};

fn add_rows(table: &mut Table, record: &Record, rows: &[&Row]) {
    table.left("model", rows.iter().map(|row| model_label(&record.models, row.model)));
    table.left("engine", rows.iter().map(|row| row.settings.engine));
    table.right("threads", rows.iter().map(|row| row.settings.n_threads));
    add_settings(table, rows);
    table.right("t/s", rows.iter().map(|row| or_absent(row.estimate(None).map(|it| it.mean))));
}

fn table(record: &Record, tuning: &Tuning) -> Table {
    let mut ranking = tuning.ranking(record);
    ranking.retain(|ranked| !ranked.is_repeat);
    let each = || ranking.iter();
    let share = |ratio: f64| format!("{ratio:.3}");
    let standing = |ranked: &Ranked| match ranked.is_default {
        true => format!("{} (the defaults)", ranked.standing()),
        false => ranked.standing(),
    };
    let mut table = Table::default();
    table.right("#", each().map(|ranked| or_absent(ranked.number)));
    add_rows(&mut table, record, &Vec::from_iter(each().map(|ranked| ranked.row.as_ref())));
    table.sparse("of the best", each().map(|ranked| Some(share(ranked.in_final?.value))));
    table.sparse("interval", each().map(|ranked| ranked.in_final.and_then(interval)));
    table.sparse("of the leader in screening", each().map(|ranked| ranked.in_screening.map(share)));
    table.left("standing", each().map(standing));
    table
}

/// Whether the recommended settings are worth a change.
fn advice(record: &Record, tuning: &Tuning) -> String {
    if let Some(reason) = record.rows[tuning.defaults].error() {
        return format!("The defaults fail: {reason}");
    }
    let Some(gain) = tuning.gain(record) else {
        let may_be_faster = |ranked: &Ranked| {
            let is_open =
                |ratio: Ratio| ratio.verdict(tuning.rules.margin) == Verdict::Inconclusive;
            ranked.in_final.is_some_and(|ratio| ratio.value > 1.0 && is_open(ratio))
        };
        let is_open = tuning.ranking(record).iter().any(may_be_faster);
        let hint = if is_open { " A larger --budget may tell the ties apart." } else { "" };
        return format!("Keep the defaults: no candidate is known to be faster.{hint}");
    };
    let change = |ratio: f64| format!("{:+.1}%", 100.0 * (ratio - 1.0));
    let range = gain.interval.map(|(low, high)| format!(" ({} to {})", change(low), change(high)));
    format!("Against the defaults: {}{}, faster.", change(gain.value), range.unwrap_or_default())
}

fn section(record: &Record, tuning: &Tuning) -> String {
    let mut lines = Vec::new();
    if let Some(best) = tuning.recommended(record) {
        lines.push(advice(record, tuning));
        lines.extend(flags::llama_cpp(best).map(|flags| format!("llama.cpp: {flags}")));
        lines.extend(flags::ollama(best).map(|lines| format!("Ollama: {}", lines.join("; "))));
    }
    let repeats = tuning.candidates.iter().filter(|it| matches!(it.fate, Fate::SameAs(_))).count();
    if repeats > 0 {
        lines.push(format!(
            "{repeats} more differ only in batch sizes that make no difference to this test."
        ));
    }
    let lines = String::from_iter(lines.iter().map(|line| format!("- {}\n", plain(line))));
    format!("## {}\n\n{lines}\n{}", record.rows[tuning.defaults].test, table(record, tuning))
}

/// A row of a test that was interrupted has no standing, even if its screening was over.
fn unranked_standing(row: &Row) -> &'static str {
    if row.error().is_some() { row.status.word() } else { Status::INTERRUPTED }
}

fn interrupted_section(record: &Record) -> Option<String> {
    let rows = record.unranked_rows();
    let test = rows.first()?.test;
    let mut table = Table::default();
    add_rows(&mut table, record, &rows);
    table.left("standing", rows.iter().map(|row| unranked_standing(row)));
    Some(format!(
        "## {test}\n\n- This test was interrupted, so no settings are recommended.\n\n{table}"
    ))
}

pub fn text(record: &Record) -> String {
    let mut sections = Vec::from_iter(record.tunings.iter().map(|tuning| section(record, tuning)));
    sections.extend(interrupted_section(record));
    sections.join("\n")
}

fn outcome(record: &Record, tuning: &Tuning) -> Value {
    let (best, gain) = (tuning.recommended(record), tuning.gain(record));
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

fn candidates(record: &Record) -> Vec<Fields> {
    let mut all = Vec::new();
    for ranked in record.tunings.iter().flat_map(|tuning| tuning.ranking(record)) {
        let mut row = llama_bench::row_fields(record, &ranked.row);
        row.extend(fields(json!({
            "number": ranked.number,
            "standing": ranked.rank,
            "reason": ranked.reason,
            "ratio_to_leader": ranked.ratio(),
        })));
        all.push(row);
    }
    for unranked in record.unranked_rows() {
        let mut row = llama_bench::row_fields(record, unranked);
        row.extend(fields(json!({
            "status": unranked_standing(unranked),
            "number": null,
            "standing": unranked_standing(unranked),
            "reason": unranked.error().unwrap_or_default(),
            "ratio_to_leader": null,
        })));
        all.push(row);
    }
    all
}

/// The last test's outcome, every test's candidates, and every test's outcome.
pub fn json(record: &Record) -> Fields {
    let tests = Vec::from_iter(record.tunings.iter().map(|tuning| outcome(record, tuning)));
    let mut all = fields(tests.last().cloned().unwrap_or(json!({ "best": null })));
    all.extend(fields(json!({ "candidates": candidates(record), "tests": tests })));
    all
}

/// A sentence for each test.
pub(super) fn findings(record: &Record) -> impl Iterator<Item = String> {
    record.tunings.iter().filter_map(|tuning| {
        let best = tuning.recommended(record)?;
        let flags =
            flags::llama_cpp(best).unwrap_or_else(|| format!("-t {}", best.settings.n_threads));
        let model = model_label(&record.models, best.model);
        Some(format!("Best for {} on {model}: {flags}. {}", best.test, advice(record, tuning)))
    })
}
