//! The verdicts of `compare` on saved results.

use std::collections::BTreeSet;

use serde_json::json;

use super::compare::{Finding, Findings, add_verdicts, percent};
use super::{Table, or_absent, show};
use crate::error::{Error, Result};
use crate::formats::entry::{Entry, Figure};
use crate::formats::{Document, fields, matching};
use crate::stats::{Ratio, Risk, Verdict};
use crate::units::Rate;

/// One kind of rate of two entries that match.
struct Line<'a> {
    file: &'a str,
    kind: &'static str,
    /// The baseline's, then the other's.
    sides: [(&'a Entry, Option<Figure>); 2],
}

/// A row that is copied into a pull request must still say that its model is a cut.
fn model(entry: &Entry) -> String {
    let name = or_absent(entry.model.as_ref());
    match &entry.layer_cut {
        Some(cut) if !name.contains(cut) => format!("{name} ({cut})"),
        _ => name,
    }
}

fn table(lines: &[Line], findings: &[Finding]) -> Table {
    let entries = Vec::from_iter(lines.iter().map(|line| line.sides[1].0));
    let mut table = Table::default();
    if lines.iter().any(|line| line.file != lines[0].file) {
        table.left("file", lines.iter().map(|line| line.file));
    }
    table.left("model", entries.iter().map(|entry| model(entry)));
    for (key, heading) in show::varying(&entries) {
        table.right(heading, entries.iter().map(|entry| or_absent(entry.setup.get(key))));
    }
    table.sparse("streams", entries.iter().map(|entry| entry.concurrency.filter(|&it| it > 1)));
    table.right("test", entries.iter().map(|entry| entry.work()));
    table.left("rate", lines.iter().map(|line| line.kind));
    for (side, heading) in ["baseline t/s", "t/s"].into_iter().enumerate() {
        table.right(
            heading,
            lines.iter().map(|line| or_absent(line.sides[side].1.map(|it| Rate(it.mean)))),
        );
    }
    add_verdicts(
        &mut table,
        &Vec::from_iter(findings.iter().map(|it| (it.ratio, it.verdict_text()))),
    );
    table
}

fn finding(line: &Line, risk: Risk, margin: f64, drift: f64) -> Finding {
    let [(a, first), (b, second)] = line.sides;
    let estimate =
        |rate: Option<Figure>| rate.filter(|it| it.mean > 0.0).map(|it| (it.mean, it.noise));
    let ratio = estimate(second)
        .zip(estimate(first))
        .map(|(b, a)| Ratio::of_separate_runs(b, a, drift, risk));
    let details = json!({
        "test": b.work(),
        "rate": line.kind,
        "file": line.file,
        "error": b.error.as_ref().or(a.error.as_ref()),
        "confidence": 1.0 - risk.0,
        "margin": margin,
        "drift": drift,
        "interleaved": false,
        "other_differences": matching::other_differences(a, b),
        "a": a,
        "b": b,
    });
    let label = format!("{} of {} at {}", line.kind, model(b), b.work());
    let verdict = ratio.map_or(Verdict::Inconclusive, |ratio| ratio.verdict(margin));
    let is_interrupted = ratio.is_some() && (a.interrupted || b.interrupted);
    Finding { label, ratio, verdict, is_interrupted, details: fields(details) }
}

/// The rates that both have, and those that one lacks because it failed.
fn lines_of<'a>(file: &'a str, a: &'a Entry, b: &'a Entry) -> impl Iterator<Item = Line<'a>> {
    a.rates().into_iter().zip(b.rates()).filter_map(move |((kind, first), (_, second))| {
        let is_due = |rate: Option<Figure>, entry: &Entry| rate.is_some() || entry.error.is_some();
        let is_compared = first.or(second).is_some() && is_due(first, a) && is_due(second, b);
        is_compared.then_some(Line { file, kind, sides: [(a, first), (b, second)] })
    })
}

/// What the intervals rest on.
fn notes_on_intervals(lines: &[Line], drift: f64) -> Vec<String> {
    let mut notes = vec![format!(
        "the runs did not take turns, so each interval allows for a drift of {} between them; a live comparison tells smaller changes apart, and so does a lower --drift on a machine that is known to be steady",
        percent(drift)
    )];
    let lacks_spread =
        |line: &&Line| line.sides.iter().any(|(_, rate)| rate.is_some_and(|it| it.noise.is_none()));
    let count = lines.iter().filter(lacks_spread).count();
    if count > 0 {
        notes.push(format!(
            "for {count} of {} rates a file has no samples and no deviation, so it cannot tell how noisy they were; their intervals assume a noisy machine",
            lines.len()
        ));
    }
    notes
}

/// Each of `others` must match some of the baseline. `drift` is the share by which a run may be
/// slower than another of the same thing.
pub fn compare(
    baseline: &Document,
    others: &[Document],
    margin: f64,
    drift: f64,
) -> Result<Findings> {
    let (mut lines, mut missing) = (Vec::new(), Vec::new());
    let mut notes = Vec::from_iter([baseline].into_iter().chain(others).flat_map(show::notes));
    for other @ Document { name, entries, .. } in others {
        let (matches, before) = (matching::matches(&baseline.entries, entries), lines.len());
        let matched = matches.iter().flatten().count();
        let pairs = entries
            .iter()
            .zip(matches)
            .filter_map(|(entry, it)| Some((&baseline.entries[it?], entry)));
        lines.extend(pairs.flat_map(|(a, b)| lines_of(name, a, b)));
        if lines.len() == before {
            let reason = entries.first().and_then(|it| matching::mismatch(&baseline.entries, it));
            let reason = reason
                .filter(|_| matched == 0)
                .map_or("one holds no rows with a rate".into(), |it| {
                    format!("the nearest differ in {it}")
                });
            return Err(Error::Usage(format!(
                "no row of {name} has the model, test and settings of one of {}; {reason}",
                baseline.name
            )));
        }
        let lacking = baseline.entries.len() - matched;
        missing.extend(
            (lacking > 0).then(|| format!("{name} lacks {lacking} of the baseline's rows")),
        );
        for Document { name, entries, .. } in
            [baseline, other].into_iter().filter(|it| it.entries.len() > matched)
        {
            notes.push(format!(
                "{} of the {} rows of {name} have no match, and were not compared",
                entries.len() - matched,
                entries.len()
            ));
        }
    }
    let risk = Risk::USUAL.shared_by(lines.len());
    let all = Vec::from_iter(lines.iter().map(|line| finding(line, risk, margin, drift)));
    let differences = BTreeSet::from_iter(
        lines.iter().flat_map(|it| matching::other_differences(it.sides[0].0, it.sides[1].0)),
    );
    let marks = BTreeSet::from_iter(
        lines.iter().flat_map(|line| line.sides).flat_map(|(entry, _)| entry.marks()),
    );
    notes.extend(differences.into_iter().map(|it| format!("the runs also differ in {it}")));
    notes.extend(marks.into_iter().map(|mark| format!("some rows are marked: {mark}")));
    notes.extend(notes_on_intervals(&lines, drift));
    // In the text too, since that is what a pull request gets.
    let remarks =
        String::from_iter(notes.iter().map(|note| format!("- {}\n", super::table::escape(note))));
    Ok(Findings { text: format!("{}\n{remarks}", table(&lines, &all)), all, notes, missing })
}
