//! What each chart of a report shows.

use serde::Serialize;

use crate::formats::Document;
use crate::formats::entry::Entry;
use crate::record::{Activity, Breakdown, Facet, Phase, Reading, Record, Status};
use crate::report::compare::Finding;
use crate::report::{model_label, profile, show};
use crate::units::{Bytes, Nanos};

/// More lines than this cannot be told apart.
const MOST_SERIES: usize = 10;
const MOST_BARS: usize = 24;
const MOST_READINGS: usize = 2000;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Point {
    x: f64,
    y: f64,
    /// Of the value, which is `x` in a bar or a verdict.
    interval: Option<(f64, f64)>,
    label: String,
}

#[derive(Debug, Serialize)]
pub struct Series {
    name: String,
    points: Vec<Point>,
}

#[derive(Debug, Default, Serialize)]
pub struct Chart {
    /// `lines`, `dots`, `bars`, `verdicts`, `roofline` or `time`.
    kind: &'static str,
    title: String,
    caption: String,
    x: &'static str,
    y: &'static str,
    series: Vec<Series>,
    /// Stretches of time, each with its start, its end and its phase.
    phases: Vec<(f64, f64, Activity)>,
}

fn point(x: f64, y: f64, label: impl Into<String>) -> Point {
    Point { x, y, interval: None, label: label.into() }
}

/// Points with one name make a series, in the order in which the names first come.
fn grouped(points: impl Iterator<Item = (String, Point)>) -> Vec<Series> {
    let (mut places, mut all) = (std::collections::HashMap::new(), Vec::<Series>::new());
    for (name, point) in points {
        let place = *places.entry(name.clone()).or_insert(all.len());
        all.extend((place == all.len()).then(|| Series { name, points: Vec::new() }));
        all[place].points.push(point);
    }
    all.iter_mut().for_each(|series| series.points.sort_by(|a, b| a.x.total_cmp(&b.x)));
    all
}

/// Lines, or bars if nothing changes along `x`.
fn curves(title: &str, x: &'static str, y: &'static str, mut series: Vec<Series>) -> Option<Chart> {
    let is_curve = |series: &Series| series.points.iter().any(|it| it.x != series.points[0].x);
    let (has_curves, count) = (series.iter().any(is_curve), series.len());
    series.sort_by_key(|series| !is_curve(series));
    series.truncate(if has_curves { MOST_SERIES } else { MOST_BARS });
    let caption = if series.len() < count {
        format!("{} of {count} series are drawn; the table has all.", series.len())
    } else {
        String::new()
    };
    if has_curves {
        return Some(Chart {
            kind: "lines",
            title: format!("{title} against {x}"),
            caption,
            x,
            y,
            series,
            ..Chart::default()
        });
    }
    let bar = |Series { name, mut points }| Point {
        x: points[0].y,
        label: name,
        ..points.swap_remove(0)
    };
    let series = vec![Series { name: title.into(), points: series.into_iter().map(bar).collect() }];
    (count > 0).then(|| Chart {
        kind: "bars",
        title: title.into(),
        caption,
        x: y,
        series,
        ..Chart::default()
    })
}

/// Each entry with a name that it shares with those of the same model and set-up.
pub fn named(documents: &[Document]) -> Vec<(String, &Entry)> {
    let entries =
        Vec::from_iter(documents.iter().flat_map(|it| &it.entries).filter(|it| it.error.is_none()));
    let keys = show::varying(&entries);
    let name = |entry: &Entry| {
        let settings = keys
            .iter()
            .filter_map(|(key, heading)| Some(format!("{heading} {}", entry.setup.get(key)?)));
        let model = entry.model.as_deref().unwrap_or(entry.format);
        let mut parts = vec![model.to_owned()];
        if entry.synthetic && !model.contains("synthetic") {
            parts.push("synthetic".to_owned());
        }
        parts.extend(entry.layer_cut.clone().filter(|cut| !model.contains(cut)));
        parts.extend(settings);
        // A bar shows only its name, and a line must not run on through an unfinished point.
        if entry.interrupted {
            parts.push(Status::INTERRUPTED.to_owned());
        }
        parts.join(", ")
    };
    entries.into_iter().map(|entry| (name(entry), entry)).collect()
}

pub fn of_entries(entries: &[(String, &Entry)]) -> Vec<Chart> {
    let label =
        |entry: &Entry| Vec::from_iter([entry.work()].into_iter().chain(entry.marks())).join("; ");
    let single = || entries.iter().filter(|(_, entry)| entry.is_single_stream());
    let has_depths = single().any(|(_, entry)| entry.test.is_some_and(|it| it.n_depth.0 > 0));
    let against_context = |title, phase: Phase| {
        let points = single().filter_map(|(name, entry)| {
            let rate = if phase == Phase::Prefill { entry.prefill } else { entry.decode }?;
            // A prompt's rate depends on its length as well as on the depth below it.
            let length =
                entry.test.filter(|it| phase == Phase::Prefill && it.n_gen.0 == 0 && has_depths);
            let name = length.map_or(name.clone(), |test| format!("{name}, pp{}", test.n_prompt));
            Some((
                name,
                Point {
                    interval: rate.interval(),
                    ..point(entry.context_tokens? as f64, rate.mean, label(entry))
                },
            ))
        });
        curves(title, "context tokens", "tokens per second", grouped(points))
    };
    let memory = single().filter_map(|(name, entry)| {
        Some((
            name.clone(),
            point(
                entry.context_tokens? as f64,
                entry.memory_bytes?.0 as f64 / Bytes::GIB,
                label(entry),
            ),
        ))
    });
    let mut throughput = grouped(entries.iter().filter_map(|(name, entry)| {
        let (rate, name) = (entry.decode?, format!("{name}, {}", entry.work()));
        Some((
            name,
            Point {
                interval: rate.interval(),
                ..point(entry.concurrency? as f64, rate.mean, label(entry))
            },
        ))
    }));
    throughput.retain(|series| series.points.iter().any(|point| point.x > 1.0));
    let charts = [
        against_context("Decode", Phase::Decode),
        against_context("Prefill", Phase::Prefill),
        curves("Memory", "context tokens", "GiB", grouped(memory)),
        curves("Total decode", "streams", "tokens per second", throughput),
    ];
    charts.into_iter().flatten().collect()
}

fn telemetry(record: &Record) -> Vec<Chart> {
    let mut readings = Vec::from_iter(record.rows.iter().flat_map(|row| &row.telemetry));
    readings.sort_by_key(|reading| reading.at_ns);
    let mut phases: Vec<(f64, f64, Activity)> = Vec::new();
    for reading in &readings {
        match phases.last_mut() {
            Some(last) if last.2 == reading.phase => last.1 = reading.at_ns.seconds(),
            _ => phases.push((reading.start().seconds(), reading.at_ns.seconds(), reading.phase)),
        }
    }
    // CPU time comes in ticks of 10 ms.
    fn cpus(reading: &Reading, time: Option<Nanos>) -> Option<f64> {
        Some(
            time.filter(|_| reading.interval_ns.millis() >= 50.0)?.seconds()
                / reading.interval_ns.seconds(),
        )
    }
    type Quantity = (&'static str, fn(&Reading) -> Option<f64>);
    let panels: [(&str, &'static str, &[Quantity]); 3] = [
        (
            "CPU",
            "CPUs kept busy",
            &[
                ("the engine", |it| cpus(it, it.process.cpu_ns)),
                ("the whole machine", |it| cpus(it, it.host.busy_ns)),
            ],
        ),
        (
            "Memory",
            "GiB",
            &[
                ("resident", |it| Some(it.process.resident_bytes?.0 as f64 / Bytes::GIB)),
                ("on the GPU", |it| Some(it.gpus.first()?.used_bytes?.0 as f64 / Bytes::GIB)),
            ],
        ),
        ("GPU power", "watts", &[("power", |it| it.gpus.first()?.power_watts)]),
    ];
    let chart = |(title, y, quantities): (&str, _, &[Quantity])| {
        let shown = || readings.iter().step_by(readings.len().div_ceil(MOST_READINGS).max(1));
        let points = quantities.iter().flat_map(|(name, value)| {
            shown().filter_map(|it| {
                Some((name.to_string(), point(it.at_ns.seconds(), value(it)?, "")))
            })
        });
        let series = grouped(points);
        let is_drawable = series.iter().any(|series| series.points.len() > 1);
        is_drawable.then(|| Chart {
            kind: "time",
            title: format!("{title} over time"),
            x: "seconds",
            y,
            series,
            phases: phases.clone(),
            ..Chart::default()
        })
    };
    panels.into_iter().filter_map(chart).collect()
}

fn kernels(label: &str, breakdown: &Breakdown) -> Vec<Chart> {
    let groups = profile::named_totals(breakdown, &[Facet::Op, Facet::Type, Facet::Role]);
    let bars = groups.iter().take(12).map(|(name, total)| point(total.time_ns / 1e6, 0.0, name));
    let series = vec![Series { name: "time".into(), points: bars.collect() }];
    let mut charts = vec![Chart {
        kind: "bars",
        title: "Where a step's time goes".into(),
        caption: label.into(),
        x: "milliseconds",
        series,
        ..Chart::default()
    }];

    let major = groups.iter().filter(|(_, total)| total.time_ns >= 0.01 * breakdown.step_ns);
    let mut series = grouped(major.filter_map(|(name, total)| {
        let (speed, gops) = (total.gb_per_s()?, total.gops().filter(|&it| it > 0.0)?);
        Some((name.clone(), point(gops / speed, gops, name)))
    }));
    if let Some(ceiling) = breakdown.ceiling().filter(|_| !series.is_empty()) {
        let intensities = || series.iter().map(|series| series.points[0].x);
        let (least, most) =
            (intensities().fold(1.0, f64::min) / 2.0, intensities().fold(1.0, f64::max) * 2.0);
        let roofs = [("f32 roof", ceiling.float_gops), ("8-bit roof", ceiling.integer_gops)]
            .into_iter()
            .filter_map(|(name, peak)| {
                let (peak, bandwidth) = (peak?, ceiling.read_gb_per_s);
                let corners = [
                    least.min(peak / bandwidth),
                    peak / bandwidth,
                    most.max(4.0 * peak / bandwidth),
                ];
                Some(Series {
                    name: name.into(),
                    points: corners.map(|x| point(x, peak.min(x * bandwidth), name)).into(),
                })
            });
        series.extend(Vec::from_iter(roofs));
        let caption =
            "A kernel under the slope is bound by memory, and under the flat part by arithmetic."
                .into();
        charts.push(Chart {
            kind: "roofline",
            title: "Roofline".into(),
            caption,
            x: "operations per byte",
            y: "Gop/s",
            series,
            ..Chart::default()
        });
    }
    charts
}

fn comparison(record: &Record, findings: &[Finding]) -> Vec<Chart> {
    let verdicts = findings.iter().take(MOST_BARS).filter_map(|finding| {
        let label = format!("{}: {}", finding.label, finding.verdict_text());
        finding
            .ratio
            .map(|ratio| Point { interval: ratio.interval, ..point(ratio.value, 0.0, label) })
    });
    let series = vec![Series { name: "ratio".into(), points: verdicts.collect() }];
    let verdicts = Chart {
        kind: "verdicts",
        title: "Verdicts".into(),
        x: "rate over the baseline's",
        series,
        ..Chart::default()
    };

    let variants = record.comparison.iter().flat_map(|it| &it.variants).zip(1..);
    let series = grouped(variants.filter_map(|(variant, number): (_, u32)| {
        let row = record.rows.get(*variant.rows.last()?)?;
        let name = format!("#{number} {}", model_label(&record.models, row.model));
        Some((
            name,
            point(
                variant.quality?.kl_divergence(),
                row.estimate(None)?.mean.0,
                row.test.to_string(),
            ),
        ))
    }));
    let caption = "Up is faster, and left is closer to the baseline's predictions.".into();
    let quality = Chart {
        kind: "dots",
        title: "Speed against quality".into(),
        caption,
        x: "KL divergence",
        y: "tokens per second",
        series,
        ..Chart::default()
    };
    [verdicts, quality]
        .into_iter()
        .filter(|chart| chart.series.iter().any(|it| !it.points.is_empty()))
        .collect()
}

pub fn of_record(record: &Record, findings: &[Finding]) -> Vec<Chart> {
    let profiles = profile::breakdowns(record);
    let kernels = profiles.iter().take(4).flat_map(|(label, breakdown)| kernels(label, breakdown));
    comparison(record, findings).into_iter().chain(kernels).chain(telemetry(record)).collect()
}
