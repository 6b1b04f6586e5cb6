//! The charts of rates and memory, which draw the entries of all files together.

use super::chart::{Chart, Kind, MOST_BARS, Point, Series, SeriesBuilder};
use crate::formats::Document;
use crate::formats::entry::{Entry, Figure};
use crate::record::{Status, Test};
use crate::report::show;
use crate::units::{Bytes, Tokens};

/// More lines than this cannot be told apart by colour.
const MOST_LINES: usize = 10;

/// An entry, with a name that it shares with the other entries of the same model and set-up.
pub struct NamedEntry<'a> {
    pub name: String,
    pub entry: &'a Entry,
}

/// Names the entries of all files, and leaves out those that failed.
pub fn named_entries(documents: &[Document]) -> Vec<NamedEntry<'_>> {
    let all = documents.iter().flat_map(|document| &document.entries);
    let entries = Vec::from_iter(all.filter(|entry| entry.error.is_none()));
    let keys = show::varying_keys(&entries);
    entries.into_iter().map(|entry| NamedEntry { name: name(entry, &keys), entry }).collect()
}

/// Names an entry by its model and by its values for `varying_keys`.
fn name(entry: &Entry, varying_keys: &[&'static str]) -> String {
    let model = entry.model.as_deref().unwrap_or(entry.format);
    let mut parts = vec![model.to_owned()];
    if entry.synthetic && !model.contains("synthetic") {
        parts.push("synthetic".to_owned());
    }
    if let Some(cut) = &entry.layer_cut
        && !model.contains(cut)
    {
        parts.push(cut.clone());
    }
    for &key in varying_keys {
        if let Some(value) = entry.setup.get(key) {
            parts.push(format!("{} {value}", show::heading(key)));
        }
    }
    // This marks an unfinished result's bar, and keeps its point off the line of the finished ones.
    if entry.interrupted {
        parts.push(Status::INTERRUPTED.to_owned());
    }
    parts.join(", ")
}

/// Returns those of the four charts for which the entries have data.
pub fn charts(entries: &[NamedEntry]) -> Vec<Chart> {
    let single = Vec::from_iter(entries.iter().filter(|named| named.entry.is_single_stream()));
    let mut charts = Vec::new();
    let mut add = |title, x_title, y_title, series: Vec<Series>| {
        if !series.is_empty() {
            charts.push(lines_or_bars(title, x_title, y_title, series));
        }
    };
    add("Decode", "context tokens", "tokens per second", decode_by_context(&single));
    add("Prefill", "context tokens", "tokens per second", prefill_by_context(&single));
    add("Memory", "context tokens", "GiB", memory_by_context(&single));
    add("Total decode", "streams", "tokens per second", decode_by_streams(entries));
    charts
}

fn decode_by_context(entries: &[&NamedEntry]) -> Vec<Series> {
    let mut series = SeriesBuilder::default();
    for NamedEntry { name, entry } in entries {
        if let (Some(context), Some(rate)) = (entry.context_tokens, entry.decode) {
            series.add(name, rate_point(context, rate, entry));
        }
    }
    series.finish()
}

fn prefill_by_context(entries: &[&NamedEntry]) -> Vec<Series> {
    let has_depth = |test: Test| test.n_depth > Tokens::ZERO;
    let has_depths = entries.iter().any(|named| named.entry.test.is_some_and(has_depth));
    let mut series = SeriesBuilder::default();
    for NamedEntry { name, entry } in entries {
        let (Some(context), Some(rate)) = (entry.context_tokens, entry.prefill) else { continue };
        let point = rate_point(context, rate, entry);
        match entry.test {
            // A prompt's rate depends on its length as well as on its depth, so where depths were
            // measured, each length gets a line of its own.
            Some(test) if has_depths && test.n_gen == Tokens::ZERO => {
                series.add(&format!("{name}, pp{}", test.n_prompt), point);
            }
            _ => series.add(name, point),
        }
    }
    series.finish()
}

fn memory_by_context(entries: &[&NamedEntry]) -> Vec<Series> {
    let mut series = SeriesBuilder::default();
    for NamedEntry { name, entry } in entries {
        if let (Some(context), Some(Bytes(bytes))) = (entry.context_tokens, entry.memory_bytes) {
            series.add(name, Point::new(context as f64, bytes as f64 / Bytes::GIB, tooltip(entry)));
        }
    }
    series.finish()
}

/// Returns a series for each set-up and test that was measured with more than one stream.
fn decode_by_streams(entries: &[NamedEntry]) -> Vec<Series> {
    let mut series = SeriesBuilder::default();
    for NamedEntry { name, entry } in entries {
        if let (Some(streams), Some(rate)) = (entry.concurrency, entry.decode) {
            series.add(&format!("{name}, {}", entry.work()), rate_point(streams, rate, entry));
        }
    }
    let mut series = series.finish();
    series.retain(|series| series.points.iter().any(|point| point.x > 1.0));
    series
}

fn rate_point(x: u64, rate: Figure, entry: &Entry) -> Point {
    Point { x: x as f64, y: rate.mean, interval: rate.interval(), label: tooltip(entry) }
}

fn tooltip(entry: &Entry) -> String {
    let mut parts = vec![entry.work()];
    parts.extend(entry.caveats());
    parts.join("; ")
}

/// Makes a chart of lines. If no series has points at more than one `x`, it makes one of bars instead.
fn lines_or_bars(
    title: &str,
    x_title: &'static str,
    y_title: &'static str,
    mut series: Vec<Series>,
) -> Chart {
    let is_line = |series: &Series| series.points.iter().any(|point| point.x != series.points[0].x);
    let has_lines = series.iter().any(is_line);
    let count = series.len();
    // Lines come first, so that they are kept in preference to single points.
    series.sort_by_key(|series| !is_line(series));
    series.truncate(if has_lines { MOST_LINES } else { MOST_BARS });
    let mut caption = String::new();
    if series.len() < count {
        caption = format!("{} of {count} series are drawn; the table has all.", series.len());
    }
    if has_lines {
        let title = format!("{title} against {x_title}");
        return Chart { caption, x_title, y_title, ..Chart::new(Kind::Lines, title, series) };
    }
    // Bars are horizontal, so the measured value moves to the x axis.
    let bars = Series { name: title.into(), points: series.into_iter().map(bar).collect() };
    Chart { caption, x_title: y_title, ..Chart::new(Kind::Bars, title, vec![bars]) }
}

/// Turns the first point of a series into a bar that has the series' name.
fn bar(series: Series) -> Point {
    let Point { y, interval, .. } = series.points[0];
    Point { x: y, y, interval, label: series.name }
}
