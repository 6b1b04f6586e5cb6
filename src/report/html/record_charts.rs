//! The charts that only a record of llm-dyno has the data for: verdicts, kernels and telemetry.

use super::chart::{Chart, Kind, MOST_BARS, PhaseBand, Point, Series, SeriesBuilder};
use crate::record::{Breakdown, Reading, Record};
use crate::report::cells::model_label;
use crate::report::findings::Finding;
use crate::report::profile::{self, DEFAULT_FACETS};
use crate::units::{Bytes, Nanos};

/// Only this many profiles of a record get charts.
const MOST_PROFILES: usize = 4;
const MOST_KERNEL_BARS: usize = 12;
/// The roofline leaves out kernels that take less than this share of a step.
const LEAST_SHARE_OF_STEP: f64 = 0.01;
/// A longer list of sensor readings is thinned out to at most this many.
const MOST_READINGS: usize = 2000;
/// The system counts CPU time in ticks of 10 ms, which is too coarse for a shorter interval.
const LEAST_CPU_INTERVAL_MS: f64 = 50.0;

/// Returns every chart that the record has data for. `findings` are those of its comparison.
pub fn charts(record: &Record, findings: &[Finding]) -> Vec<Chart> {
    let mut charts = vec![verdicts(findings), speed_against_quality(record)];
    charts.retain(|chart| chart.series.iter().any(|series| !series.points.is_empty()));
    for (label, breakdown) in profile::breakdowns(record).iter().take(MOST_PROFILES) {
        charts.push(kernel_times(label, breakdown));
        if let Some(roofline) = roofline(breakdown) {
            charts.push(roofline);
        }
    }
    charts.extend(telemetry(record));
    charts
}

fn verdicts(findings: &[Finding]) -> Chart {
    let mut points = Vec::new();
    for finding in findings.iter().take(MOST_BARS) {
        if let Some(ratio) = finding.ratio {
            let label = format!("{}: {}", finding.label, finding.verdict_text());
            points.push(Point { x: ratio.value, y: 0.0, interval: ratio.interval, label });
        }
    }
    let series = vec![Series { name: "ratio".into(), points }];
    Chart { x_title: "rate over the baseline's", ..Chart::new(Kind::Verdicts, "Verdicts", series) }
}

/// Has a dot for each variant of `compare --quality`, at its rate in the last test.
fn speed_against_quality(record: &Record) -> Chart {
    let mut series = Vec::new();
    let variants = record.comparison.iter().flat_map(|comparison| &comparison.variants);
    for (index, variant) in variants.enumerate() {
        if let Some(quality) = variant.quality
            && let Some(&last_row) = variant.rows.last()
            && let Some(row) = record.rows.get(last_row)
            && let Some(estimate) = row.estimate(None)
        {
            let name = format!("#{} {}", index + 1, model_label(&record.models, row.model));
            let point = Point::new(quality.kl_divergence(), estimate.mean.0, row.test.to_string());
            series.push(Series { name, points: vec![point] });
        }
    }
    Chart {
        caption: "Up is faster, and left is closer to the baseline's predictions.".into(),
        x_title: "KL divergence",
        y_title: "tokens per second",
        ..Chart::new(Kind::Dots, "Speed against quality", series)
    }
}

fn kernel_times(label: &str, breakdown: &Breakdown) -> Chart {
    let mut bars = Vec::new();
    for set in profile::slowest_first(breakdown, &DEFAULT_FACETS).iter().take(MOST_KERNEL_BARS) {
        bars.push(Point::new(set.total.time_ns / 1e6, 0.0, set.name(&DEFAULT_FACETS)));
    }
    let series = vec![Series { name: "time".into(), points: bars }];
    Chart {
        caption: label.into(),
        x_title: "milliseconds",
        ..Chart::new(Kind::Bars, "Where a step's time goes", series)
    }
}

/// A roofline chart plots each kernel's speed, in billions of operations per second (Gop/s), against
/// its intensity, in operations per byte read. A "roof" above the kernels shows the device's peaks.
fn roofline(breakdown: &Breakdown) -> Option<Chart> {
    let peaks = breakdown.ceiling()?;
    let mut kernels = SeriesBuilder::default();
    for set in profile::slowest_first(breakdown, &DEFAULT_FACETS) {
        if set.total.time_ns >= LEAST_SHARE_OF_STEP * breakdown.step_ns
            && let Some(gb_per_s) = set.total.gb_per_s()
            && let Some(gops) = set.total.gops()
            && gops > 0.0
        {
            let name = set.name(&DEFAULT_FACETS);
            kernels.add(&name, Point::new(gops / gb_per_s, gops, &name));
        }
    }
    let mut series = kernels.finish();
    if series.is_empty() {
        return None;
    }
    // The roofs reach a factor of two beyond the outermost kernels, and beyond an intensity of 1.
    let intensities = || series.iter().map(|kernel| kernel.points[0].x);
    let left = intensities().fold(1.0, f64::min) / 2.0;
    let right = intensities().fold(1.0, f64::max) * 2.0;
    for (name, peak_gops) in [("f32 roof", peaks.float_gops), ("8-bit roof", peaks.integer_gops)] {
        if let Some(peak_gops) = peak_gops {
            series.push(roof(name, peak_gops, peaks.read_gb_per_s, left, right));
        }
    }
    Some(Chart {
        caption:
            "A kernel under the slope is bound by memory, and under the flat part by arithmetic."
                .into(),
        x_title: "operations per byte",
        y_title: "Gop/s",
        ..Chart::new(Kind::Roofline, "Roofline", series)
    })
}

/// Returns a line that rises with the memory bandwidth until it meets the arithmetic peak, and is flat
/// from there on. It covers at least the intensities from `left` to `right`.
fn roof(name: &str, peak_gops: f64, gb_per_s: f64, left: f64, right: f64) -> Series {
    let bend = peak_gops / gb_per_s;
    // The flat part is always drawn long enough to be seen.
    let intensities = [left.min(bend), bend, right.max(4.0 * bend)];
    let points = intensities.map(|x| Point::new(x, peak_gops.min(x * gb_per_s), name));
    Series { name: name.into(), points: points.into() }
}

/// One line in a chart over time.
struct Sensor {
    name: &'static str,
    value: fn(&Reading) -> Option<f64>,
}

const CPU_SENSORS: [Sensor; 2] = [
    Sensor { name: "the engine", value: |reading| busy_cpus(reading, reading.process.cpu_ns?) },
    Sensor {
        name: "the whole machine",
        value: |reading| busy_cpus(reading, reading.host.busy_ns?),
    },
];
const MEMORY_SENSORS: [Sensor; 2] = [
    Sensor { name: "resident", value: |reading| reading.process.resident_bytes.map(gib) },
    Sensor { name: "on the GPU", value: |reading| reading.gpus.first()?.used_bytes.map(gib) },
];
const POWER_SENSORS: [Sensor; 1] =
    [Sensor { name: "power", value: |reading| reading.gpus.first()?.power_watts }];

/// Returns the mean number of busy CPUs, given the CPU time that was used in a reading's interval.
fn busy_cpus(reading: &Reading, cpu_time: Nanos) -> Option<f64> {
    if reading.interval_ns.millis() < LEAST_CPU_INTERVAL_MS {
        return None;
    }
    Some(cpu_time.seconds() / reading.interval_ns.seconds())
}

fn gib(Bytes(bytes): Bytes) -> f64 {
    bytes as f64 / Bytes::GIB
}

/// Returns the charts of CPU use, memory and GPU power over the time of the whole record.
fn telemetry(record: &Record) -> Vec<Chart> {
    let mut readings = Vec::from_iter(record.rows.iter().flat_map(|row| &row.telemetry));
    readings.sort_by_key(|reading| reading.at_ns);
    let phases = phase_bands(&readings);
    let mut charts = Vec::new();
    let mut add = |title: &str, y_title, sensors: &[Sensor]| {
        let series = series_over_time(&readings, sensors);
        // A single point makes no line.
        if series.iter().any(|series| series.points.len() > 1) {
            let chart = Chart::new(Kind::Time, title, series);
            charts.push(Chart { x_title: "seconds", y_title, phases: phases.clone(), ..chart });
        }
    };
    add("CPU over time", "CPUs kept busy", &CPU_SENSORS);
    add("Memory over time", "GiB", &MEMORY_SENSORS);
    add("GPU power over time", "watts", &POWER_SENSORS);
    charts
}

/// Joins consecutive readings of the same phase into one band.
fn phase_bands(readings: &[&Reading]) -> Vec<PhaseBand> {
    let mut bands: Vec<PhaseBand> = Vec::new();
    for reading in readings {
        let end_seconds = reading.at_ns.seconds();
        match bands.last_mut() {
            Some(band) if band.phase == reading.phase => band.end_seconds = end_seconds,
            _ => bands.push(PhaseBand {
                start_seconds: reading.start().seconds(),
                end_seconds,
                phase: reading.phase,
            }),
        }
    }
    bands
}

fn series_over_time(readings: &[&Reading], sensors: &[Sensor]) -> Vec<Series> {
    let stride = readings.len().div_ceil(MOST_READINGS).max(1);
    let mut series = SeriesBuilder::default();
    for sensor in sensors {
        for reading in readings.iter().step_by(stride) {
            if let Some(value) = (sensor.value)(reading) {
                series.add(sensor.name, Point::new(reading.at_ns.seconds(), value, ""));
            }
        }
    }
    series.finish()
}
