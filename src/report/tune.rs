//! The text and the JSON of `tune`. A record of `tune` has one `Tuning` for each test. In each, a
//! screening drops the clearly slower candidates, and the rest are compared in a final.

use serde_json::{Value, json};

use super::cells::{interval, model_label, or_absent, percent_change};
use super::columns::add_setup;
use super::table::{Table, plain};
use crate::formats::{Fields, fields, flags, llama_bench};
use crate::record::{Fate, Ranked, Record, Row, Status, Tuning};
use crate::stats::Verdict;

/// Returns a section for each test, with advice and a table of the candidates.
pub fn text(record: &Record) -> String {
    let mut sections = Vec::from_iter(record.tunings.iter().map(|tuning| section(record, tuning)));
    if let Some(section) = interrupted_section(record) {
        sections.push(section);
    }
    sections.join("\n")
}

fn section(record: &Record, tuning: &Tuning) -> String {
    let mut bullets = Vec::new();
    if let Some(best) = tuning.recommended(record) {
        bullets.push(advice(record, tuning));
        if let Some(flags) = flags::llama_cpp(best) {
            bullets.push(format!("llama.cpp: {flags}"));
        }
        if let Some(settings) = flags::ollama(best) {
            bullets.push(format!("Ollama: {}", settings.join("; ")));
        }
    }
    let candidates = tuning.candidates.iter();
    let repeats = candidates.filter(|candidate| matches!(candidate.fate, Fate::SameAs(_))).count();
    if repeats > 0 {
        bullets.push(format!(
            "{repeats} more differ only in settings that make no difference to this test."
        ));
    }
    let list = String::from_iter(bullets.iter().map(|bullet| format!("- {}\n", plain(bullet))));
    let test = record.rows[tuning.defaults].test;
    format!("## {test}\n\n{list}\n{}", ranking_table(record, tuning))
}

/// Says whether the recommended settings are worth a change from the defaults.
fn advice(record: &Record, tuning: &Tuning) -> String {
    if let Some(reason) = record.rows[tuning.defaults].error() {
        return format!("The defaults fail: {reason}");
    }
    if let Some(gain) = tuning.gain(record) {
        return format!("Against the defaults: {}, faster.", percent_change(gain));
    }
    let mut advice = "Keep the defaults: no candidate is known to be faster.".to_owned();
    if has_promising_tie(record, tuning) {
        advice += " A larger --budget may tell the ties apart.";
    }
    advice
}

/// Whether some finalist seemed faster than the recommended settings, but not by enough for a verdict.
fn has_promising_tie(record: &Record, tuning: &Tuning) -> bool {
    let mut ratios = tuning.ranking(record).into_iter().filter_map(|ranked| ranked.in_final);
    ratios.any(|ratio| {
        ratio.value > 1.0 && ratio.verdict(tuning.rules.margin) == Verdict::Inconclusive
    })
}

fn ranking_table(record: &Record, tuning: &Tuning) -> Table {
    let mut ranking = tuning.ranking(record);
    ranking.retain(|ranked| !ranked.is_repeat);
    let rows = Vec::from_iter(ranking.iter().map(|ranked| ranked.row.as_ref()));
    let in_final = || ranking.iter().map(|ranked| ranked.in_final);
    let in_screening = ranking.iter().map(|ranked| ranked.in_screening);
    let three_places = |ratio: f64| format!("{ratio:.3}");

    let mut table = Table::default();
    table.right("#", ranking.iter().map(|ranked| or_absent(ranked.number)));
    add_setup_and_rate(&mut table, record, &rows);
    table.optional("of the best", in_final().map(|ratio| Some(three_places(ratio?.value))));
    table.optional("interval", in_final().map(|ratio| ratio.and_then(interval)));
    table.optional("of the leader in screening", in_screening.map(|ratio| ratio.map(three_places)));
    table.left("standing", ranking.iter().map(standing));
    table
}

fn add_setup_and_rate(table: &mut Table, record: &Record, rows: &[&Row]) {
    add_setup(table, record, rows);
    let rates = rows.iter().map(|row| row.estimate(None).map(|estimate| estimate.mean));
    table.right("t/s", rates.map(or_absent));
}

fn standing(ranked: &Ranked) -> String {
    if ranked.is_default {
        format!("{} (the defaults)", ranked.standing())
    } else {
        ranked.standing()
    }
}

/// Returns the section for the test that was running when `tune` was stopped, if there is one.
fn interrupted_section(record: &Record) -> Option<String> {
    let rows = record.unranked_rows();
    let test = rows.first()?.test;
    let mut table = Table::default();
    add_setup_and_rate(&mut table, record, &rows);
    table.left("standing", rows.iter().map(|row| unranked_standing(row)));
    Some(format!(
        "## {test}\n\n- This test was interrupted, so no settings are recommended.\n\n{table}"
    ))
}

/// A candidate of an interrupted test gets no rank, even if its screening was over.
fn unranked_standing(row: &Row) -> &'static str {
    if row.error().is_some() { row.status.word() } else { Status::INTERRUPTED }
}

/// Returns one JSON object. Its top level is the outcome of the last test, `candidates` lists the
/// candidates of all tests, and `tests` lists the outcome of each test.
pub fn json(record: &Record) -> Fields {
    let outcomes = Vec::from_iter(record.tunings.iter().map(|tuning| outcome(record, tuning)));
    let mut object = fields(outcomes.last().cloned().unwrap_or(json!({ "best": null })));
    object.insert("candidates".into(), candidates(record).into());
    object.insert("tests".into(), outcomes.into());
    object
}

fn outcome(record: &Record, tuning: &Tuning) -> Value {
    let best = tuning.recommended(record);
    let defaults = &record.rows[tuning.defaults];
    let defaults_are_best = best.is_some_and(|best| std::ptr::eq(best, defaults));
    let gain = tuning.gain(record);
    let gain_value = match gain {
        Some(gain) => Some(gain.value),
        None if defaults_are_best => Some(1.0),
        None => None,
    };
    let (low, high) = gain.and_then(|gain| gain.interval).unzip();
    json!({
        "test": defaults.test.to_string(),
        "best": best.map(|row| llama_bench::row_fields(record, row)),
        "defaults": llama_bench::row_fields(record, defaults),
        "defaults_are_best": defaults_are_best,
        "gain": gain_value,
        "gain_ci_low": low,
        "gain_ci_high": high,
        "gain_verdict": gain.map(|gain| gain.verdict(tuning.rules.margin)),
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

/// Returns a sentence about the best settings for each test, for the HTML page.
pub(super) fn conclusions(record: &Record) -> Vec<String> {
    let mut sentences = Vec::new();
    for tuning in &record.tunings {
        let Some(best) = tuning.recommended(record) else { continue };
        let flags =
            flags::llama_cpp(best).unwrap_or_else(|| format!("-t {}", best.settings.n_threads));
        let model = model_label(&record.models, best.model);
        let advice = advice(record, tuning);
        sentences.push(format!("Best for {} on {model}: {flags}. {advice}", best.test));
    }
    sentences
}
