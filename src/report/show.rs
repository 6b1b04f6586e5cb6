//! The table and the JSON of `show`, which lists the entries of any mix of result files.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use serde::Serialize;

use super::cells::or_absent;
use super::table::Table;
use crate::formats::entry::{Entry, Figure};
use crate::formats::setup::{CIRCUMSTANCE_KEYS, SETTING_KEYS};
use crate::formats::{Document, llama_bench};
use crate::units::Rate;

/// An entry, with the name of the file that it came from.
#[derive(Serialize)]
pub struct Shown<'a> {
    pub file: &'a str,
    #[serde(flatten)]
    pub entry: &'a Entry,
}

pub fn rows(documents: &[Document]) -> Vec<Shown<'_>> {
    let mut rows = Vec::new();
    for document in documents {
        rows.extend(document.entries.iter().map(|entry| Shown { file: &document.name, entry }));
    }
    rows
}

/// Returns the set-up keys in which entries of the same format and model differ from each other.
pub(super) fn varying_keys(entries: &[&Entry]) -> Vec<&'static str> {
    // Each entry is compared with the first of its format and model. Equal set-ups of one file share
    // one allocation, so their address lets us skip the repeats without comparing them.
    let mut seen = HashSet::new();
    let mut first_of_model = HashMap::new();
    let mut pairs = Vec::new();
    for entry in entries {
        if seen.insert((Rc::as_ptr(&entry.setup), &entry.model)) {
            let first = *first_of_model.entry((entry.format, &entry.model)).or_insert(entry);
            pairs.push((&first.setup, &entry.setup));
        }
    }
    let varies = |key: &str| pairs.iter().any(|(first, other)| first.get(key) != other.get(key));
    let keys = SETTING_KEYS.into_iter().chain(CIRCUMSTANCE_KEYS);
    // One column is enough to tell builds apart: their labels, or else their commits.
    let repeats = ["build_number", "build_sha256"];
    let mut varying = Vec::from_iter(keys.filter(|key| !repeats.contains(key) && varies(key)));
    if varying.contains(&"build_label") {
        varying.retain(|&key| key != "build_commit");
    }
    varying
}

/// Returns the column heading for a set-up key.
pub(super) fn heading(key: &'static str) -> &'static str {
    match key {
        "n_threads" => "threads",
        "build_commit" | "build_label" => "build",
        _ => match llama_bench::HEADINGS.into_iter().find(|&(field, _)| field == key) {
            Some((_, heading)) => heading,
            None => key,
        },
    }
}

/// Adds a column for each set-up key that tells entries of one model apart.
pub(super) fn add_varying_settings(table: &mut Table, entries: &[&Entry]) {
    for key in varying_keys(entries) {
        table.right(heading(key), entries.iter().map(|entry| or_absent(entry.setup.get(key))));
    }
}

pub fn table(rows: &[Shown]) -> Table {
    let entries = Vec::from_iter(rows.iter().map(|row| row.entry));
    let each = || entries.iter().copied();
    let rate = |figure: Option<Figure>| figure.map(|figure| Rate(figure.mean));
    let first_token = |entry: &Entry| entry.ttft_ms.map(|millis| format!("{millis:.1}"));

    let mut table = Table::default();
    table.left("model", each().map(|entry| or_absent(entry.model.as_ref())));
    add_varying_settings(&mut table, &entries);
    table.optional("test", each().map(|entry| entry.test));
    table.right("context", each().map(|entry| or_absent(entry.context_tokens)));
    table.right("streams", each().map(|entry| or_absent(entry.concurrency)));
    table.optional("output", each().map(output_tokens));
    table.right("prefill t/s", each().map(|entry| or_absent(rate(entry.prefill))));
    table.right("decode t/s", each().map(|entry| or_absent(rate(entry.decode))));
    table.optional("per stream", each().map(rate_per_stream));
    table.optional("both t/s", each().map(|entry| rate(entry.combined)));
    table.optional("first token, ms", each().map(first_token));
    table.optional("memory", each().map(|entry| entry.memory_bytes));
    table.optional("must be resident", each().map(|entry| entry.required_bytes));
    let remarks = Vec::from_iter(each().map(|entry| entry.caveats().join("; ")));
    if remarks.iter().any(|remark| !remark.is_empty()) {
        table.left("remarks", remarks);
    }
    if rows.iter().any(|row| row.file != rows[0].file) {
        table.left("file", rows.iter().map(|row| without_folders(row.file)));
    }
    table
}

/// A test such as `tg128` already shows its output tokens, so they are given only without a test.
fn output_tokens(entry: &Entry) -> Option<u64> {
    if entry.test.is_none() { entry.output_tokens } else { None }
}

/// With one stream, this rate would only repeat the decode rate.
fn rate_per_stream(entry: &Entry) -> Option<Rate> {
    if entry.concurrency? > 1 { entry.decode_tok_s_per_stream.map(Rate) } else { None }
}

fn without_folders(path: &str) -> &str {
    path.rsplit(['/', '\\']).next().unwrap_or(path)
}

/// Returns a line for each summary that `--check` found to disagree with its raw runs.
pub fn disagreements(document: &Document) -> Vec<String> {
    let Some(audit) = &document.audit else { return Vec::new() };
    let mut lines = Vec::new();
    for found in &audit.disagreements {
        lines.push(format!(
            "{}: {} is {}, and the runs give {}",
            document.name, found.field, found.stated, found.derived
        ));
    }
    lines
}

/// Returns the notes about a file, and the outcome of `--check`. Each begins with the file's name.
pub fn notes(document: &Document) -> Vec<String> {
    let mut notes = document.notes.clone();
    if let Some(audit) = &document.audit {
        let agreeing = audit.checked - audit.disagreements.len();
        notes.push(match audit.checked {
            0 => "it has no summaries with raw runs behind them, so nothing was checked".to_owned(),
            checked => format!("{agreeing} of {checked} figures agree with the raw runs"),
        });
    }
    notes.iter().map(|note| format!("{}: {note}", document.name)).collect()
}
