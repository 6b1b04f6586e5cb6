//! Gathers the content of the HTML page, and fills the template `page.html` with it.

use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment};
use serde_json::{Value, json};

use super::entry_charts::{self, NamedEntry};
use super::record_charts;
use crate::formats::entry::{Entry, Figure};
use crate::formats::{Document, flags};
use crate::record::Record;
use crate::report::cells::interval_in_parentheses;
use crate::report::findings::Findings;
use crate::report::{compare, notes, profile, run, show, tune};
use crate::units::Rate;

/// Only this many files get their warnings, their own charts and their set-up on the page.
const MOST_DETAILED: usize = 20;
/// The table of all results is cut off after this many rows.
const MOST_ROWS: usize = 5000;

/// A file that llm-dyno wrote, about which the page can say more than about other tools' files.
struct RecordFile<'a> {
    name: &'a str,
    record: &'a Record,
    /// These are empty unless the record is one of `compare`.
    findings: Findings,
}

pub fn page(documents: &[Document]) -> String {
    let entries = entry_charts::named_entries(documents);
    let rows = show::rows(documents);
    let detailed = &documents[..documents.len().min(MOST_DETAILED)];
    let mut records = Vec::new();
    for document in detailed {
        if let Some(record) = &document.record {
            let findings = compare::live(record);
            records.push(RecordFile { name: &document.name, record, findings });
        }
    }

    let mut warnings = Vec::new();
    for file in &records {
        for line in warnings_of_record(file) {
            warnings.push(if documents.len() > 1 {
                format!("{}: {line}", file.name)
            } else {
                line
            });
        }
    }
    warnings.extend(detailed.iter().flat_map(show::notes));
    if rows.len() > MOST_ROWS {
        warnings.push(format!(
            "the table has the first {MOST_ROWS} of {} rows; `llm-dyno show` prints all",
            rows.len()
        ));
    }
    if documents.len() > MOST_DETAILED {
        warnings.push(format!(
            "only the first {MOST_DETAILED} files have their warnings, details and set-up here"
        ));
    }

    render(json!({
        "headlines": headlines(&entries),
        "findings": Vec::from_iter(records.iter().flat_map(conclusions)),
        "warnings": warnings,
        "charts": entry_charts::charts(&entries),
        "details": Vec::from_iter(records.iter().map(details)),
        "table": show::table(&rows[..rows.len().min(MOST_ROWS)]),
        "setups": Vec::from_iter(detailed.iter().map(setup)),
    }))
}

/// Fills the template. All text in `content` is escaped, and only our own style and scripts are not.
fn render(content: Value) -> String {
    let mut environment = Environment::new();
    environment.set_auto_escape_callback(|_| AutoEscape::Html);
    for (name, source) in [
        ("style", include_str!("page.css")),
        ("library", include_str!("vendor/chart.umd.min.js")),
        ("script", include_str!("page.js")),
    ] {
        environment.add_global(name, minijinja::Value::from_safe_string(source.to_owned()));
    }
    environment
        .render_str(include_str!("page.html"), minijinja::Value::from(Serde(content)))
        .expect("our template is valid")
}

/// Returns the large figures at the top of the page: the highest rate of each kind.
fn headlines(entries: &[NamedEntry]) -> Vec<Value> {
    let mut headlines = Vec::new();
    let mut add = |title, rate_of: fn(&Entry) -> Option<Figure>| {
        if let Some(headline) = headline(title, entries, rate_of) {
            headlines.push(headline);
        }
    };
    add("decode", |entry| if entry.is_single_stream() { entry.decode } else { None });
    add("prefill", |entry| entry.prefill);
    add(
        "decode of several streams",
        |entry| if entry.is_single_stream() { None } else { entry.decode },
    );
    headlines
}

fn headline(
    title: &str,
    entries: &[NamedEntry],
    rate_of: fn(&Entry) -> Option<Figure>,
) -> Option<Value> {
    let rated =
        Vec::from_iter(entries.iter().filter_map(|named| Some((rate_of(named.entry)?, named))));
    let (rate, fastest) = rated.iter().max_by(|(a, _), (b, _)| a.mean.total_cmp(&b.mean))?;
    let NamedEntry { name, entry } = fastest;

    let mut description = vec![name.clone(), entry.work()];
    if let Some(streams @ 2..) = entry.concurrency {
        description.push(format!("{streams} streams"));
    }
    description.extend(entry.caveats().into_iter().filter(|caveat| !name.contains(caveat)));
    Some(json!({
        "title": if rated.len() > 1 { format!("Fastest {title}") } else { title.to_owned() },
        "rate": Rate(rate.mean).to_string(),
        "interval": rate.interval().map(|(low, high)| format!("{} to {}", Rate(low), Rate(high))),
        "what": description.join(" · "),
    }))
}

/// Returns the sentences that sum up a record of `compare`, `profile`, `tune` or `run`.
fn conclusions(file: &RecordFile) -> Vec<String> {
    let mut sentences = Vec::new();
    for finding in &file.findings.all {
        if let Some(ratio) = finding.ratio {
            sentences.push(format!(
                "{}: {}, at {:.3} times the baseline's rate{}.",
                finding.label,
                finding.verdict_text(),
                ratio.value,
                interval_in_parentheses(ratio),
            ));
        }
    }
    for (label, breakdown) in profile::breakdowns(file.record) {
        let time = profile::where_time_goes(&breakdown);
        let limit = profile::what_limits(&breakdown);
        sentences.push(format!("{label}. {time} {limit}"));
    }
    sentences.extend(tune::conclusions(file.record));
    sentences.extend(run::conclusions(file.record));
    sentences
}

fn warnings_of_record(file: &RecordFile) -> Vec<String> {
    let mut lines = notes::errors(file.record);
    lines.extend(notes::warnings(file.record));
    lines.extend(notes::notes(file.record));
    lines.extend(file.findings.notes.clone());
    lines
}

/// Returns the section of the page that has a record's own charts, and its comparison's table.
fn details(file: &RecordFile) -> Value {
    let record = file.record;
    json!({
        "name": file.name,
        "command": record.command.first(),
        "charts": record_charts::charts(record, &file.findings.all),
        "table": record.comparison.as_ref().map(|comparison| compare::table(record, comparison)),
    })
}

/// Describes how a file's results were measured. Its `facts` are pairs of a name and a value.
fn setup(document: &Document) -> Value {
    let Some(record) = &document.record else {
        return json!({ "name": document.name, "facts": facts_of_entries(&document.entries) });
    };
    let mut command = vec!["llm-dyno".to_owned()];
    command.extend(record.command.iter().map(|word| flags::quoted(word)));
    json!({ "name": document.name, "facts": facts_of_record(record), "command": command.join(" ") })
}

/// For another tool's file, returns its format and the set-up values that all its entries share.
fn facts_of_entries(entries: &[Entry]) -> Vec<(&'static str, String)> {
    let Some(first) = entries.first() else { return Vec::new() };
    let mut facts = vec![("format", first.format.to_owned())];
    for (&key, value) in first.setup.iter() {
        if entries.iter().all(|entry| entry.setup.get(key) == Some(value)) {
            facts.push((key, value.clone()));
        }
    }
    facts
}

fn facts_of_record(record: &Record) -> Vec<(&'static str, String)> {
    let machine = &record.machine;
    let measured = format!("{:.0} by llm-dyno {}", record.created, record.dyno_version);
    let cpu = format!(
        "{}, {} usable, with {} of memory",
        machine.cpu, machine.usable_cpus, machine.memory_bytes
    );
    let mut facts = vec![("measured", measured), ("CPU", cpu)];
    if let Some(os) = &machine.os {
        facts.push(("system", os.clone()));
    }
    for build in &record.builds {
        facts.push(("engine", build.summary()));
    }
    for model in &record.models {
        let name = model.facts.marked(&model.name);
        facts.push(("model", format!("{name}, {}, sha256 {}", model.facts.types(), model.sha256)));
    }
    for (name, value) in &machine.environment {
        facts.push(("variable", format!("{name}={value}")));
    }
    facts
}
