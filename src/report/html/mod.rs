//! One page that needs nothing else, from any mix of results.

mod charts;

use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, Value};
use serde_json::json;

use super::compare::{self, Findings};
use super::{notes, profile, run, show, tune};
use crate::formats::entry::{Entry, Figure};
use crate::formats::{Document, flags};
use crate::record::Record;
use crate::units::Rate;

/// A page holds the details of this many files, and this many rows. `show` has no such limit.
const MOST_DETAILED: usize = 20;
const MOST_ROWS: usize = 5000;

/// The highest of one figure, with what reached it.
fn headline(
    title: &str,
    entries: &[(String, &Entry)],
    figure: impl Fn(&Entry) -> Option<Figure>,
) -> Option<serde_json::Value> {
    let all = Vec::from_iter(
        entries.iter().filter_map(|(name, entry)| Some((figure(entry)?, name, entry))),
    );
    let (rate, name, entry) = all.iter().max_by(|a, b| a.0.mean.total_cmp(&b.0.mean))?;
    let streams =
        entry.concurrency.filter(|&count| count > 1).map(|count| format!("{count} streams"));
    let marks = entry.marks().into_iter().filter(|mark| !name.contains(mark));
    Some(json!({
        "title": if all.len() > 1 { format!("Fastest {title}") } else { title.to_owned() },
        "rate": Rate(rate.mean).to_string(),
        "interval": rate.interval().map(|(low, high)| format!("{} to {}", Rate(low), Rate(high))),
        "what": Vec::from_iter([name.to_string(), entry.work()].into_iter().chain(streams).chain(marks)).join(" · "),
    }))
}

fn findings(record: &Record, compared: &Findings) -> Vec<String> {
    let verdicts = compared.all.iter().filter_map(|finding| {
        let ratio = finding.ratio?;
        let range = super::interval(ratio).map(|range| format!(" ({range})")).unwrap_or_default();
        Some(format!(
            "{}: {}, at {:.3} times the baseline's rate{range}.",
            finding.label,
            finding.verdict_text(),
            ratio.value
        ))
    });
    let profiles = profile::breakdowns(record);
    let limits = profiles.iter().map(|(label, it)| {
        format!("{label}. {} {}", profile::where_time_goes(it), profile::what_limits(it))
    });
    verdicts.chain(limits).chain(tune::findings(record)).chain(run::findings(record)).collect()
}

fn setup(document: &Document) -> serde_json::Value {
    let Some(record) = &document.record else {
        let first = document.entries.first();
        let is_common = |(key, value): &(&&str, &String)| {
            document.entries.iter().all(|it| it.setup.get(*key) == Some(value))
        };
        let facts = first.into_iter().flat_map(|entry| entry.setup.iter()).filter(is_common);
        let facts = first
            .map(|it| json!(["format", it.format]))
            .into_iter()
            .chain(facts.map(|fact| json!(fact)));
        return json!({ "name": document.name, "facts": Vec::from_iter(facts) });
    };
    let machine = &record.machine;
    let mut facts = vec![
        ("measured", format!("{:.0} by llm-dyno {}", record.created, record.dyno_version)),
        (
            "CPU",
            format!(
                "{}, {} usable, with {} of memory",
                machine.cpu, machine.usable_cpus, machine.memory_bytes
            ),
        ),
    ];
    facts.extend(machine.os.clone().map(|os| ("system", os)));
    facts.extend(
        record
            .builds
            .iter()
            .map(|it| ("engine", format!("{}: {}", it.version, it.instructions.join(" ")))),
    );
    facts.extend(record.models.iter().map(|it| {
        (
            "model",
            format!("{}, {}, sha256 {}", it.facts.marked(&it.name), it.facts.types(), it.sha256),
        )
    }));
    facts.extend(
        machine.environment.iter().map(|(name, value)| ("variable", format!("{name}={value}"))),
    );
    let words = ["llm-dyno".to_owned()]
        .into_iter()
        .chain(record.command.iter().map(|word| flags::quoted(word)));
    json!({ "name": document.name, "facts": facts, "command": Vec::from_iter(words).join(" ") })
}

pub fn page(documents: &[Document]) -> String {
    let (entries, detailed) =
        (charts::named(documents), &documents[..documents.len().min(MOST_DETAILED)]);
    let records =
        detailed.iter().filter_map(|document| Some((&document.name, document.record.as_ref()?)));
    let records =
        Vec::from_iter(records.map(|(name, record)| (name, record, compare::live(record))));

    let headlines = [
        headline("decode", &entries, |entry| entry.decode.filter(|_| entry.is_single_stream())),
        headline("prefill", &entries, |entry| entry.prefill),
        headline("decode of several streams", &entries, |entry| {
            entry.decode.filter(|_| !entry.is_single_stream())
        }),
    ];
    let rows = show::rows(documents);
    let limits = [
        (rows.len() > MOST_ROWS).then(|| {
            format!(
                "the table has the first {MOST_ROWS} of {} rows; `llm-dyno show` prints all",
                rows.len()
            )
        }),
        (documents.len() > MOST_DETAILED).then(|| {
            format!(
                "only the first {MOST_DETAILED} files have their warnings, details and set-up here"
            )
        }),
    ];
    let of_records = records.iter().flat_map(|(name, record, compared)| {
        let all = [
            notes::errors(record),
            notes::warnings(record),
            notes::notes(record),
            compared.notes.clone(),
        ];
        all.into_iter()
            .flatten()
            .map(move |line| if documents.len() > 1 { format!("{name}: {line}") } else { line })
    });
    let warnings =
        of_records.chain(detailed.iter().flat_map(show::notes)).chain(limits.into_iter().flatten());
    let details = records.iter().map(|(name, record, compared)| json!({ "name": name, "command": record.command.first(), "charts": charts::of_record(record, &compared.all), "table": compare::live_cells(record) }));
    let context = json!({
        "files": Vec::from_iter(detailed.iter().map(|document| &document.name)),
        "headlines": Vec::from_iter(headlines.into_iter().flatten()),
        "findings": Vec::from_iter(records.iter().flat_map(|(_, record, compared)| findings(record, compared))),
        "warnings": Vec::from_iter(warnings),
        "charts": charts::of_entries(&entries),
        "details": Vec::from_iter(details),
        "table": show::table(&rows[..rows.len().min(MOST_ROWS)]),
        "setups": Vec::from_iter(detailed.iter().map(setup)),
    });

    let mut environment = Environment::new();
    environment.set_auto_escape_callback(|_| AutoEscape::Html);
    for (name, source) in [
        ("style", include_str!("page.css")),
        ("library", include_str!("vendor/chart.umd.min.js")),
        ("script", include_str!("page.js")),
    ] {
        environment.add_global(name, Value::from_safe_string(source.to_owned()));
    }
    environment
        .render_str(include_str!("page.html"), Value::from(Serde(context)))
        .expect("our template is valid")
}
