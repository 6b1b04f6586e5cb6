//! The Markdown that `run` prints.

use std::collections::BTreeMap;

use super::metrics::{DECODE, FIRST_TOKEN, METRICS, Metric, PREFILL};
use super::series::{
    is_acceptance_meaningless, schema_result, streams, text_against_baseline, transcripts,
};
use crate::record::{Drafts, Record, Series, Transcript};
use crate::report::cells::{interval, mean_and_deviation, or_absent};
use crate::report::columns::add_setup;
use crate::report::table::{Table, plain};
use crate::stats::{DEFAULT_MARGIN, Ratio, Summary};
use crate::units::Tokens;

/// Returns an overview of the series, a table about speculative decoding, the statistics of every
/// metric, and the first reply.
pub fn text(record: &Record) -> String {
    let mut parts = vec![overview_table(record).to_string()];
    if let Some(table) = speculation_table(record) {
        parts.push(table.to_string());
    }
    if let Some(table) = statistics_table(record) {
        parts.push(table.to_string());
    }
    if let Some(reply) = record.series.iter().flat_map(streams).next() {
        // An indent of four spaces makes a block of code in Markdown.
        parts.push(reply.text.lines().map(|line| format!("    {}\n", plain(line))).collect());
    }
    parts.join("\n")
}

/// Returns a table with a line for each series.
fn overview_table(record: &Record) -> Table {
    let (all_series, rows): (Vec<_>, Vec<_>) = record.measured_series().into_iter().unzip();
    let each = || all_series.iter().copied();
    let token_counts =
        |count: fn(&Transcript) -> Tokens| each().map(move |series| token_range(series, count));
    let unless_zero = |range: Option<String>| range.filter(|range| range != "0");

    let mut table = Table::default();
    if all_series.len() > 1 {
        table.right("#", 1..=all_series.len());
    }
    add_setup(&mut table, record, &rows);
    table.left("workload", each().map(|series| &series.workload));
    if each().any(|series| series.baseline.is_some()) {
        table.left("speculate", each().map(|series| series.drafting.mode));
    }
    table.right("prompt", token_counts(|run| run.prompt_tokens).map(or_absent));
    table.optional("cached", token_counts(|run| run.cached_tokens).map(unless_zero));
    table.right("output", token_counts(Transcript::output_tokens).map(or_absent));
    table.left("finish", each().map(finish_reasons).map(or_absent));
    table.optional(
        "schema",
        each().map(|series| tally(series.measured().filter_map(schema_result))),
    );
    table.right("valid runs", each().map(|series| valid_runs(record, series)));
    table.optional("status", each().map(|series| interruption(record, series)));
    for metric in [FIRST_TOKEN, PREFILL, DECODE] {
        table.right(metric.name, each().map(|series| or_absent(mean_cell(record, series, metric))));
    }
    table
}

/// Returns a count of tokens over a series' runs: `128` if all agree, or else `120 to 128`.
fn token_range(series: &Series, count: fn(&Transcript) -> Tokens) -> Option<String> {
    let least = transcripts(series).map(count).min()?;
    let most = transcripts(series).map(count).max()?;
    Some(if least == most { least.to_string() } else { format!("{least} to {most}") })
}

fn finish_reasons(series: &Series) -> Option<String> {
    tally(streams(series).map(|stream| stream.finish_reason))
}

/// Returns `stop` if all values are that, or else counts such as `1 length, 2 stop`.
fn tally(values: impl Iterator<Item = impl ToString>) -> Option<String> {
    let mut counts: BTreeMap<String, usize> = BTreeMap::new();
    for value in values {
        *counts.entry(value.to_string()).or_default() += 1;
    }
    if counts.len() <= 1 {
        return counts.into_keys().next();
    }
    let each = counts.iter().map(|(value, count)| format!("{count} {value}"));
    Some(Vec::from_iter(each).join(", "))
}

fn valid_runs(record: &Record, series: &Series) -> String {
    format!("{} of {}", series.valid(record).count(), series.measured().count())
}

fn interruption(record: &Record, series: &Series) -> Option<String> {
    if !series.is_interrupted(record) {
        return None;
    }
    Some(format!("interrupted after {} of {} runs", series.measured().count(), series.repetitions))
}

fn mean_cell(record: &Record, series: &Series, metric: Metric) -> Option<String> {
    let summary = metric.summary(record, series)?;
    Some(mean_and_deviation(summary.mean, summary.sd))
}

/// A series that used speculative decoding.
struct SpeculationLine<'a> {
    /// The series' number in the overview.
    number: usize,
    series: &'a Series,
    /// Its decode rate divided by that of plain decoding.
    speed_up: Option<Ratio>,
    /// The drafts of all its valid runs together.
    drafts: Drafts,
    is_acceptance_meaningless: bool,
}

impl SpeculationLine<'_> {
    fn drafted(&self) -> u32 {
        let (drafted, _) = self.drafts.totals();
        drafted
    }

    fn accepted(&self) -> Option<String> {
        let (_, accepted) = self.drafts.totals();
        let share = whole_percent(self.drafts.acceptance()?);
        let caveat = if self.is_acceptance_meaningless { ", meaningless" } else { "" };
        Some(format!("{accepted} ({share}{caveat})"))
    }

    /// Says how often the first token of a draft was accepted, how often the second, and so on.
    fn acceptance_by_position(&self) -> String {
        let shares = self.drafts.acceptance_by_position();
        Vec::from_iter(shares.into_iter().map(whole_percent)).join(" ")
    }
}

fn whole_percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

fn speculation_lines(record: &Record) -> Vec<SpeculationLine<'_>> {
    let mut lines = Vec::new();
    for (index, (series, row)) in record.measured_series().into_iter().enumerate() {
        // Only a series that speculates has a baseline.
        if series.baseline.is_none() {
            continue;
        }
        let mut drafts = Drafts::default();
        for transcript in series.valid(record) {
            drafts += &transcript.drafts;
        }
        lines.push(SpeculationLine {
            number: index + 1,
            series,
            speed_up: series.speed_up(record),
            drafts,
            is_acceptance_meaningless: is_acceptance_meaningless(record, series, row),
        });
    }
    lines
}

fn speculation_table(record: &Record) -> Option<Table> {
    let lines = speculation_lines(record);
    if lines.is_empty() {
        return None;
    }
    let speed_ups = || lines.iter().map(|line| line.speed_up);
    let value = |ratio: Ratio| format!("{:.3}", ratio.value);
    let verdict = |ratio: Ratio| ratio.verdict(DEFAULT_MARGIN);
    let texts = lines.iter().map(|line| text_against_baseline(record, line.series));

    let mut table = Table::default();
    table.right("#", lines.iter().map(|line| line.number));
    table.left("speculate", lines.iter().map(|line| line.series.drafting.mode));
    table.right("speed-up", speed_ups().map(|ratio| or_absent(ratio.map(value))));
    table.right("95% interval", speed_ups().map(|ratio| or_absent(ratio.and_then(interval))));
    table.left("verdict", speed_ups().map(|ratio| or_absent(ratio.map(verdict))));
    table.right("longest", lines.iter().map(|line| line.series.drafting.most));
    table.right("drafted", lines.iter().map(SpeculationLine::drafted));
    table.right("accepted", lines.iter().map(SpeculationLine::accepted).map(or_absent));
    table.left("by position", lines.iter().map(SpeculationLine::acceptance_by_position));
    table.left("text", texts.map(or_absent));
    Some(table)
}

/// The statistics of one metric in one series.
struct StatisticsLine {
    /// The series' number in the overview.
    number: usize,
    metric_name: &'static str,
    summary: Summary,
}

fn statistics_lines(record: &Record) -> Vec<StatisticsLine> {
    let mut lines = Vec::new();
    for (index, (series, _)) in record.measured_series().into_iter().enumerate() {
        let mut previous = None;
        for metric in METRICS {
            let Some(summary) = metric.summary(record, series) else { continue };
            // A metric that only repeats the line above is left out. For example, the decode rate
            // per stream equals the decode rate if there is one stream.
            if previous != Some(summary) {
                lines.push(StatisticsLine { number: index + 1, metric_name: metric.name, summary });
            }
            previous = Some(summary);
        }
    }
    lines
}

fn statistics_table(record: &Record) -> Option<Table> {
    let lines = statistics_lines(record);
    if lines.is_empty() {
        return None;
    }
    let mut table = Table::default();
    if record.measured_series().len() > 1 {
        table.right("#", lines.iter().map(|line| line.number));
    }
    table.left("figure", lines.iter().map(|line| line.metric_name));
    table.right("runs", lines.iter().map(|line| line.summary.count));
    let mut add_column = |heading, statistic: fn(&Summary) -> Option<f64>| {
        let values = lines.iter().map(|line| statistic(&line.summary));
        table.optional(heading, values.map(|value| value.map(|value| format!("{value:.2}"))));
    };
    add_column("mean", |summary| Some(summary.mean));
    add_column("SD", |summary| summary.sd);
    // The coefficient of variation is the standard deviation divided by the mean.
    add_column("CV, %", |summary| summary.cv_percent);
    add_column("min", |summary| Some(summary.min));
    add_column("median", |summary| Some(summary.median));
    add_column("max", |summary| Some(summary.max));
    Some(table)
}
