//! The table and the findings of `compare` on result files, which were measured at different times.

use std::collections::BTreeSet;

use serde_json::json;

use super::cells::or_absent;
use super::findings::{Finding, Findings, add_ratios, percent};
use super::show;
use super::table::{Table, escape};
use crate::error::{Error, Result};
use crate::formats::entry::{Entry, Figure};
use crate::formats::{Document, fields, matching};
use crate::stats::{Ratio, Risk, Verdict};
use crate::units::Rate;

/// One line of the table: one kind of rate, of an entry and of its match in the baseline.
struct Line<'a> {
    /// The name of the file that `other` is from.
    file: &'a str,
    /// `prefill`, `decode` or `both`.
    kind: &'static str,
    baseline: Side<'a>,
    other: Side<'a>,
}

#[derive(Clone, Copy)]
struct Side<'a> {
    entry: &'a Entry,
    /// This is `None` if the entry failed.
    rate: Option<Figure>,
}

impl Side<'_> {
    fn has_rate_or_failed(self) -> bool {
        self.rate.is_some() || self.entry.error.is_some()
    }

    fn lacks_spread(self) -> bool {
        self.rate.is_some_and(|rate| rate.noise.is_none())
    }

    fn rate_cell(self) -> String {
        or_absent(self.rate.map(|rate| Rate(rate.mean)))
    }
}

/// Compares each of `others` with `baseline`. It is an error if one has nothing in common with it.
///
/// Rates within the share `margin` of each other count as the same. `drift` is the share by which
/// one run may be slower than another of the same thing, because the machine's speed changed.
pub fn compare(
    baseline: &Document,
    others: &[Document],
    margin: f64,
    drift: f64,
) -> Result<Findings> {
    let mut notes = show::notes(baseline);
    notes.extend(others.iter().flat_map(show::notes));
    let mut lines = Vec::new();
    let mut missing = Vec::new();
    for other in others {
        let matches = matching::matches(&baseline.entries, &other.entries);
        let matched = matches.iter().flatten().count();
        let new_lines = lines_of_file(baseline, other, &matches);
        if new_lines.is_empty() {
            return Err(nothing_to_compare(baseline, other, matched));
        }
        lines.extend(new_lines);

        let lacking = baseline.entries.len() - matched;
        if lacking > 0 {
            missing.push(format!("{} lacks {lacking} of the baseline's rows", other.name));
        }
        for Document { name, entries, .. } in [baseline, other] {
            if entries.len() > matched {
                notes.push(format!(
                    "{} of the {} rows of {name} have no match, and were not compared",
                    entries.len() - matched,
                    entries.len()
                ));
            }
        }
    }
    notes.extend(notes_on_entries(&lines));
    notes.extend(notes_on_intervals(&lines, drift));

    // The risk of a false alarm is divided among the lines, so that all intervals hold together.
    let risk = Risk::USUAL.shared_by(lines.len());
    let all = Vec::from_iter(lines.iter().map(|line| finding(line, risk, margin, drift)));
    // The notes are part of the text too, so that they are pasted into a pull request with the table.
    let mut text = format!("{}\n", table(&lines, &all));
    for note in &notes {
        text += &format!("- {}\n", escape(note));
    }
    Ok(Findings { all, text, notes, missing })
}

/// Returns a line for each rate that two matched entries both have, or that one lacks only because it
/// failed. `matches` has the index of the baseline's entry for each entry of `other`.
fn lines_of_file<'a>(
    baseline: &'a Document,
    other: &'a Document,
    matches: &[Option<usize>],
) -> Vec<Line<'a>> {
    let mut lines = Vec::new();
    for (entry, matched) in other.entries.iter().zip(matches) {
        let Some(index) = *matched else { continue };
        let baseline_entry = &baseline.entries[index];
        for ((kind, baseline_rate), (_, rate)) in
            baseline_entry.rates().into_iter().zip(entry.rates())
        {
            let line = Line {
                file: &other.name,
                kind,
                baseline: Side { entry: baseline_entry, rate: baseline_rate },
                other: Side { entry, rate },
            };
            let either_has_rate = baseline_rate.is_some() || rate.is_some();
            if either_has_rate
                && line.baseline.has_rate_or_failed()
                && line.other.has_rate_or_failed()
            {
                lines.push(line);
            }
        }
    }
    lines
}

/// Returns the error for a file that gave no line. `matched` counts its entries that had a match.
fn nothing_to_compare(baseline: &Document, other: &Document, matched: usize) -> Error {
    let mut reason = "one holds no rows with a rate".to_owned();
    if matched == 0
        && let Some(first) = other.entries.first()
        && let Some(differences) = matching::mismatch(&baseline.entries, first)
    {
        reason = format!("the nearest differ in {differences}");
    }
    Error::Usage(format!(
        "no row of {} has the model, test and settings of one of {}; {reason}",
        other.name, baseline.name
    ))
}

fn finding(line: &Line, risk: Risk, margin: f64, drift: f64) -> Finding {
    let baseline = line.baseline.entry;
    let other = line.other.entry;
    let ratio = match (line.other.rate, line.baseline.rate) {
        (Some(rate), Some(baseline_rate)) if rate.mean > 0.0 && baseline_rate.mean > 0.0 => {
            let mean_and_noise = |rate: Figure| (rate.mean, rate.noise);
            Some(Ratio::of_separate_runs(
                mean_and_noise(rate),
                mean_and_noise(baseline_rate),
                drift,
                risk,
            ))
        }
        _ => None,
    };
    let details = json!({
        "test": other.work(),
        "rate": line.kind,
        "file": line.file,
        "error": other.error.as_ref().or(baseline.error.as_ref()),
        "confidence": 1.0 - risk.0,
        "margin": margin,
        "drift": drift,
        "interleaved": false,
        "other_differences": matching::other_differences(baseline, other),
        "a": baseline,
        "b": other,
    });
    Finding {
        label: format!("{} of {} at {}", line.kind, model(other), other.work()),
        ratio,
        verdict: ratio.map_or(Verdict::Inconclusive, |ratio| ratio.verdict(margin)),
        is_interrupted: ratio.is_some() && (baseline.interrupted || other.interrupted),
        details: fields(details),
    }
}

/// Names an entry's model. If the model has only some of the real one's layers, the name says so,
/// because a line may be copied without the notes.
fn model(entry: &Entry) -> String {
    let name = or_absent(entry.model.as_ref());
    match &entry.layer_cut {
        Some(cut) if !name.contains(cut) => format!("{name} ({cut})"),
        _ => name,
    }
}

fn table(lines: &[Line], findings: &[Finding]) -> Table {
    let entries = Vec::from_iter(lines.iter().map(|line| line.other.entry));
    let mut table = Table::default();
    if lines.iter().any(|line| line.file != lines[0].file) {
        table.left("file", lines.iter().map(|line| line.file));
    }
    table.left("model", entries.iter().map(|entry| model(entry)));
    show::add_varying_settings(&mut table, &entries);
    let streams = entries.iter().map(|entry| entry.concurrency.filter(|&count| count > 1));
    table.optional("streams", streams);
    table.right("test", entries.iter().map(|entry| entry.work()));
    table.left("rate", lines.iter().map(|line| line.kind));
    table.right("baseline t/s", lines.iter().map(|line| line.baseline.rate_cell()));
    table.right("t/s", lines.iter().map(|line| line.other.rate_cell()));
    add_ratios(&mut table, &Vec::from_iter(findings.iter().map(|finding| finding.ratio)));
    table.left("verdict", findings.iter().map(Finding::verdict_text));
    table
}

/// Returns notes on what else differs between the compared entries, and on their caveats.
fn notes_on_entries(lines: &[Line]) -> Vec<String> {
    let mut differences = BTreeSet::new();
    let mut caveats = BTreeSet::new();
    for Line { baseline, other, .. } in lines {
        differences.extend(matching::other_differences(baseline.entry, other.entry));
        caveats.extend(baseline.entry.caveats());
        caveats.extend(other.entry.caveats());
    }
    let mut notes = Vec::new();
    for difference in differences {
        notes.push(format!("the runs also differ in {difference}"));
    }
    for caveat in caveats {
        notes.push(format!("some rows are marked: {caveat}"));
    }
    notes
}

/// Returns notes on the assumptions behind the intervals.
fn notes_on_intervals(lines: &[Line], drift: f64) -> Vec<String> {
    let mut notes = vec![format!(
        "the runs did not take turns, so each interval allows for a drift of {} between them; a live comparison tells smaller changes apart, and so does a lower --drift on a machine that is known to be steady",
        percent(drift)
    )];
    let count = lines
        .iter()
        .filter(|line| line.baseline.lacks_spread() || line.other.lacks_spread())
        .count();
    if count > 0 {
        notes.push(format!(
            "for {count} of {} rates a file has no samples and no deviation, so it cannot tell how noisy they were; their intervals assume a noisy machine",
            lines.len()
        ));
    }
    notes
}
