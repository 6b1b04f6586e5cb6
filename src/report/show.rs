//! The entries of any result files, as one table.

use serde::Serialize;

use super::{Table, or_absent};
use crate::formats::entry::{CIRCUMSTANCE_KEYS, Entry, Figure, SETTING_KEYS};
use crate::formats::{Document, llama_bench};
use crate::units::Rate;

#[derive(Serialize)]
pub struct Shown<'a> {
    pub file: &'a str,
    #[serde(flatten)]
    pub entry: &'a Entry,
}

pub fn rows(documents: &[Document]) -> Vec<Shown<'_>> {
    let each =
        documents.iter().map(|it| it.entries.iter().map(|entry| Shown { file: &it.name, entry }));
    each.flatten().collect()
}

/// The keys of the set-up in which entries of one model differ, each with a heading.
pub(super) fn varying(entries: &[&Entry]) -> Vec<(&'static str, &'static str)> {
    let mut seen = std::collections::HashSet::new();
    let mut firsts = std::collections::HashMap::new();
    let distinct =
        entries.iter().filter(|it| seen.insert((std::rc::Rc::as_ptr(&it.setup), &it.model)));
    let pairs = Vec::from_iter(
        distinct.map(|entry| (*firsts.entry((entry.format, &entry.model)).or_insert(entry), entry)),
    );
    let keys =
        SETTING_KEYS.into_iter().chain(CIRCUMSTANCE_KEYS).filter(|key| *key != "build_number");
    let keys = keys.filter(|key| {
        pairs.iter().any(|(first, entry)| first.setup.get(key) != entry.setup.get(key))
    });
    let own = [("n_threads", "threads"), ("build_commit", "build")];
    keys.map(|key| {
        (
            key,
            llama_bench::HEADINGS.iter().chain(&own).find(|it| it.0 == key).map_or(key, |it| it.1),
        )
    })
    .collect()
}

pub fn table(rows: &[Shown]) -> Table {
    let entries = Vec::from_iter(rows.iter().map(|row| row.entry));
    let each = || entries.iter();
    let rate = |rate: Option<Figure>| rate.map(|rate| Rate(rate.mean));
    let mut table = Table::default();
    table.left("model", each().map(|entry| or_absent(entry.model.as_ref())));
    for (key, heading) in varying(&entries) {
        table.right(heading, each().map(|entry| or_absent(entry.setup.get(key))));
    }
    table.sparse("test", each().map(|entry| entry.test));
    table.right("context", each().map(|entry| or_absent(entry.context_tokens)));
    table.right("streams", each().map(|entry| or_absent(entry.concurrency)));
    table
        .sparse("output", each().map(|entry| entry.output_tokens.filter(|_| entry.test.is_none())));
    table.right("prefill t/s", each().map(|entry| or_absent(rate(entry.prefill))));
    table.right("decode t/s", each().map(|entry| or_absent(rate(entry.decode))));
    table.sparse(
        "per stream",
        each().map(|it| it.decode_tok_s_per_stream.filter(|_| it.concurrency > Some(1)).map(Rate)),
    );
    table.sparse("both t/s", each().map(|entry| rate(entry.combined)));
    table.sparse(
        "first token, ms",
        each().map(|entry| entry.ttft_ms.map(|millis| format!("{millis:.1}"))),
    );
    table.sparse("memory", each().map(|entry| entry.memory_bytes));
    table.sparse("must be resident", each().map(|entry| entry.required_bytes));
    let marks = Vec::from_iter(each().map(|entry| entry.marks().join("; ")));
    if marks.iter().any(|marks| !marks.is_empty()) {
        table.left("remarks", marks);
    }
    if rows.iter().any(|row| row.file != rows[0].file) {
        table.left(
            "file",
            rows.iter().map(|row| row.file.rsplit(['/', '\\']).next().unwrap_or(row.file)),
        );
    }
    table
}

/// A line for each summary that disagrees with its raw runs.
pub fn disagreements(document: &Document) -> impl Iterator<Item = String> {
    let all = document.audit.iter().flat_map(|audit| &audit.disagreements);
    all.map(|it| {
        format!(
            "{}: {} is {}, and the runs give {}",
            document.name, it.field, it.stated, it.derived
        )
    })
}

pub fn notes(document: &Document) -> impl Iterator<Item = String> {
    let audit = document.audit.as_ref().map(|audit| match audit.checked {
        0 => "it has no summaries with raw runs behind them, so nothing was checked".to_owned(),
        checked => format!(
            "{} of {checked} figures agree with the raw runs",
            checked - audit.disagreements.len()
        ),
    });
    document.notes.iter().cloned().chain(audit).map(|note| format!("{}: {note}", document.name))
}
