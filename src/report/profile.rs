//! The text and the JSON of `profile`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Table, add_interruptions, add_settings, model_label, or_absent, plain};
use crate::formats::{Fields, fields, llama_bench};
use crate::record::{Bound, Breakdown, Facet, Kernel, Method, Phase, Record, Total};

const FAR_FROM_BOUND: f64 = 1.0 / 3.0;

impl Facet {
    fn of(self, kernel: &Kernel) -> Value {
        match self {
            Self::Op => json!(kernel.op),
            Self::Type => json!(kernel.stored_type),
            Self::Name => json!(kernel.name),
            Self::Shape => json!(
                kernel
                    .shape
                    .as_ref()
                    .map(|it| Vec::from_iter(it.iter().map(u64::to_string)).join("x"))
            ),
            Self::Layer => json!(kernel.layer),
            Self::Role => json!(kernel.role),
            Self::Device => json!(kernel.device),
        }
    }
}

/// Kernels that agree in some facets.
struct Group<'a> {
    members: Vec<&'a Kernel>,
    total: Total,
}

impl Group<'_> {
    /// Null unless all members have the same.
    fn facet(&self, facet: Facet) -> Value {
        let first = facet.of(self.members[0]);
        if self.members.iter().all(|it| facet.of(it) == first) { first } else { Value::Null }
    }

    fn cell(&self, facet: Facet) -> String {
        match self.facet(facet) {
            Value::String(text) => text,
            other => or_absent(other.as_u64()),
        }
    }
}

fn groups<'a>(breakdown: &Breakdown<'a>, by: &[Facet]) -> BTreeMap<String, Group<'a>> {
    let mut groups = BTreeMap::new();
    for (kernel, time) in breakdown.kernels() {
        let key = Value::from_iter(by.iter().map(|facet| facet.of(kernel))).to_string();
        let group =
            groups.entry(key).or_insert(Group { members: Vec::new(), total: Total::default() });
        group.members.push(kernel);
        breakdown.add(&mut group.total, kernel, time);
    }
    groups
}

fn slowest_first<'a>(breakdown: &Breakdown<'a>, by: &[Facet]) -> Vec<Group<'a>> {
    let mut groups = Vec::from_iter(groups(breakdown, by).into_values());
    groups.sort_by(|a, b| b.total.time_ns.total_cmp(&a.total.time_ns));
    groups
}

/// The slowest first.
pub(super) fn named_totals(breakdown: &Breakdown, by: &[Facet]) -> Vec<(String, Total)> {
    let name = |group: &Group| {
        Vec::from_iter(by.iter().map(|&it| group.cell(it)).filter(|it| it != super::ABSENT))
            .join(" ")
    };
    slowest_first(breakdown, by).iter().map(|group| (name(group), group.total)).collect()
}

/// Each group with its time in every profile, by how much those times differ.
fn differences<'a>(
    all: &[(String, Breakdown<'a>)],
    by: &[Facet],
) -> Vec<(Group<'a>, Vec<Option<f64>>)> {
    let mut merged = BTreeMap::new();
    for (index, (_, breakdown)) in all.iter().enumerate() {
        for (key, group) in groups(breakdown, by) {
            let time = Some(group.total.time_ns);
            merged.entry(key).or_insert((group, vec![None; all.len()])).1[index] = time;
        }
    }
    let largest = |times: &[Option<f64>]| {
        (1..times.len()).map(|it| change(times, it).abs()).fold(0.0, f64::max)
    };
    let mut merged = Vec::from_iter(merged.into_values());
    merged.sort_by(|a, b| largest(&b.1).total_cmp(&largest(&a.1)));
    merged
}

/// A group that a profile lacks takes no time there.
fn change(times: &[Option<f64>], index: usize) -> f64 {
    times[index].unwrap_or(0.0) - times[0].unwrap_or(0.0)
}

fn step(breakdown: &Breakdown) -> String {
    let test = breakdown.row.test;
    let work = if breakdown.profile.phase == Phase::Decode {
        "decode".into()
    } else {
        format!("prefill of {}", test.n_prompt)
    };
    format!("{work} at depth {}", test.n_depth)
}

/// The profiles that have a result, each with a label.
pub fn breakdowns(record: &Record) -> Vec<(String, Breakdown<'_>)> {
    let all = record.profiles.iter().filter_map(|profile| Breakdown::of(record, profile));
    let label = |(breakdown, number): (Breakdown, u32)| {
        let (model, settings) =
            (model_label(&record.models, breakdown.row.model), &breakdown.row.settings);
        let mark = if breakdown.row.is_interrupted() { ", interrupted" } else { "" };
        format!("#{number} {model}, {}, {}{mark}", settings.engine, step(&breakdown))
    };
    let labels = Vec::from_iter(all.clone().zip(1..).map(label));
    labels.into_iter().zip(all).collect()
}

fn millis(nanos: f64) -> String {
    format!("{:.3}", nanos / 1e6)
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

fn overview(record: &Record, all: &[(String, Breakdown)]) -> Table {
    let each = || all.iter().map(|(_, breakdown)| breakdown);
    let rows = Vec::from_iter(each().map(|breakdown| breakdown.row));
    let mut table = Table::default();
    table.sparse("#", (1..=all.len()).map(|number| Some(number).filter(|_| all.len() > 1)));
    table.left("model", rows.iter().map(|row| model_label(&record.models, row.model)));
    table.left("weights", rows.iter().map(|row| record.models[row.model].facts.types()));
    table.left("engine", rows.iter().map(|row| row.settings.engine));
    table.right("threads", rows.iter().map(|row| row.settings.n_threads));
    add_settings(&mut table, &rows);
    table.left("step", each().map(step));
    table.right("ms", each().map(|breakdown| millis(breakdown.step_ns)));
    table.right("t/s", each().map(Breakdown::rate));
    add_interruptions(&mut table, &rows);
    table.sparse("at most", each().map(|breakdown| Some(breakdown.limit()?.1)));
    table
}

pub(super) fn what_limits(breakdown: &Breakdown) -> String {
    let Some((bytes, speed)) = breakdown.profile.listing.bytes.zip(breakdown.gb_per_s()) else {
        return "Limit: unknown, since what this engine reads of this model cannot be counted."
            .into();
    };
    let reads = format!("a step reads {bytes} at {speed:.1} GB/s");
    let (Some((bound, most)), Some(ceiling)) = (breakdown.limit(), breakdown.ceiling()) else {
        return format!(
            "Limit: unknown, since its devices' bandwidth or arithmetic peak is; {reads}."
        );
    };
    let (bandwidth, share) = (ceiling.read_gb_per_s, 100.0 * speed / ceiling.read_gb_per_s);
    let reads = format!("{reads}, {share:.0}% of the {bandwidth:.1} GB/s measured here");
    let reached = breakdown.rate().0 / most.0;
    let bound = if bound == Bound::Memory { "memory bandwidth" } else { "arithmetic" };
    let blame = if reached < FAR_FROM_BOUND {
        " So the kernels limit it more than the hardware does."
    } else {
        ""
    };
    let limit = format!(
        "Limit: {bound} allows {most} t/s, and it reaches {:.0}% of that; {reads}.{blame}",
        100.0 * reached
    );
    let cached = ceiling.cache_bytes.filter(|_| breakdown.fits_in_cache() == Some(true));
    let cached = cached
        .map(|size| format!(" That fits in the CPU's cache of {size}, so it can beat this limit."));
    limit + &cached.unwrap_or_default()
}

/// The few groups that take most of the time.
pub(super) fn where_time_goes(breakdown: &Breakdown) -> String {
    let whole = breakdown.total().time_ns;
    let groups = slowest_first(breakdown, &[Facet::Op]);
    let major = groups.iter().take(3).filter(|group| group.total.time_ns >= 0.05 * whole);
    let each = major.map(|group| {
        let bound = group.total.bound().filter(|(_, share)| *share >= 0.005);
        let bound =
            bound.map(|(bound, share)| format!(" (at {:.0}% of its {bound} bound)", 100.0 * share));
        format!(
            "{:.0}% in {}{}",
            100.0 * group.total.time_ns / whole,
            group.cell(Facet::Op),
            bound.unwrap_or_default()
        )
    });
    format!("Time: {}.", Vec::from_iter(each).join(", "))
}

fn how_observed(breakdown: &Breakdown) -> String {
    let method = match breakdown.profile.listing.method {
        Method::Ticks if breakdown.row.settings.n_threads > 1 => {
            "a tick after each kernel, so that waiting for other threads counts for the next"
        }
        Method::Ticks => "a tick after each kernel",
        Method::Spans => "candle's tracing spans",
        Method::Synchronized => {
            "waiting for each node, which defeats fusion and overstates small ones"
        }
        Method::DeviceTimestamps => "the device's timestamps, which name no layer, role or bytes",
    };
    let cost = |ratio: f64| format!("{:+.1}%", 100.0 * (ratio - 1.0));
    let range = breakdown
        .overhead
        .interval
        .map(|(low, high)| format!(" ({} to {})", cost(low), cost(high)));
    format!(
        "Rows sum to {} of an unobserved step. Observer: {method}; overhead {}{}.",
        percent(breakdown.total().time_ns / breakdown.step_ns),
        cost(breakdown.overhead.value),
        range.unwrap_or_default()
    )
}

fn kernel_table(breakdown: &Breakdown, by: &[Facet]) -> Table {
    let (groups, whole) = (slowest_first(breakdown, by), breakdown.total().time_ns);
    let totals = || groups.iter().map(|group| group.total);
    let tenths = |value: f64| format!("{value:.1}");
    let mut table = Table::default();
    for &facet in by {
        table.left(&facet.to_string(), groups.iter().map(|group| group.cell(facet)));
    }
    table.right("calls", totals().map(|total| total.count));
    table.right("ms", totals().map(|total| millis(total.time_ns)));
    table.right("share", totals().map(|total| percent(total.time_ns / whole)));
    table.sparse("reads", totals().map(|total| total.gb_per_s().and(total.bytes)));
    table.sparse("GB/s", totals().map(|total| total.gb_per_s().map(tenths)));
    table.sparse("Gop/s", totals().map(|total| total.gops().filter(|&it| it > 0.0).map(tenths)));
    table.sparse(
        "of its bound",
        totals()
            .map(|it| it.bound().map(|(bound, share)| format!("{:.0}% of {bound}", 100.0 * share))),
    );
    table
}

fn difference_table(all: &[(String, Breakdown)], by: &[Facet]) -> Table {
    let lines = differences(all, by);
    let mut table = Table::default();
    for &facet in by {
        table.left(&facet.to_string(), lines.iter().map(|(group, _)| group.cell(facet)));
    }
    for index in 0..all.len() {
        let heading = format!("#{}, ms", index + 1);
        table.right(&heading, lines.iter().map(|(_, times)| or_absent(times[index].map(millis))));
    }
    for index in 1..all.len() {
        let changes = lines.iter().map(|(_, times)| format!("{:+.3}", change(times, index) / 1e6));
        table.right(&format!("#{} - #1", index + 1), changes);
    }
    table
}

/// Two quants or two engines have no types in common, so those are not set side by side unasked.
fn facets(by: &[Facet], is_side_by_side: bool) -> &[Facet] {
    match (by, is_side_by_side) {
        ([], true) => &[Facet::Op, Facet::Role],
        ([], false) => &[Facet::Op, Facet::Type, Facet::Role],
        _ => by,
    }
}

/// `by` is what kernels are grouped by; empty is the default.
pub fn text(record: &Record, by: &[Facet]) -> String {
    let all = breakdowns(record);
    let table = match all.as_slice() {
        [] => return String::new(),
        [(_, only)] => kernel_table(only, facets(by, false)),
        several => difference_table(several, facets(by, true)),
    };
    let findings = all.iter().zip(1..).map(|((_, breakdown), number): (_, u32)| {
        let mark = if all.len() > 1 { format!("#{number} ") } else { String::new() };
        let lines = [where_time_goes(breakdown), what_limits(breakdown), how_observed(breakdown)];
        String::from_iter(lines.map(|line| format!("- {mark}{}\n", plain(&line))))
    });
    format!("{}\n{}\n{table}", overview(record, &all), String::from_iter(findings))
}

fn facet_fields(group: &Group, facets: &[Facet]) -> Fields {
    facets.iter().map(|&facet| (facet.to_string(), group.facet(facet))).collect()
}

fn profile_fields(record: &Record, breakdown: &Breakdown, by: &[Facet]) -> Fields {
    let Breakdown { profile, row, step_ns, overhead, .. } = *breakdown;
    let (model, whole) = (&record.models[row.model], breakdown.total().time_ns);
    let kernels = slowest_first(breakdown, by).into_iter().map(|group| {
        let total = group.total;
        let figures = json!({
            "calls": total.count,
            "time_ns": total.time_ns,
            "share": total.time_ns / whole,
            "bytes": total.bytes,
            "operations": total.operations,
            "gb_per_s": total.gb_per_s(),
            "gops": total.gops(),
            "bound": total.bound().map(|it| it.0),
            "share_of_bound": total.bound().map(|it| it.1),
        });
        Fields::from_iter(facet_fields(&group, Facet::ALL).into_iter().chain(fields(figures)))
    });
    let own = json!({
        "model_filename": model.name,
        "model_sha256": model.sha256,
        "synthetic": model.facts.synthetic,
        "layer_cut": model.facts.cut_text(),
        "status": row.status.word(),
        "engine": row.settings.engine,
        "phase": profile.phase,
        "n_prompt": row.test.n_prompt,
        "n_depth": row.test.n_depth,
        "n_parallel": row.settings.n_parallel,
        "fill": row.fill,
        "method": profile.listing.method,
        "step_ns": step_ns,
        "observed_ns": whole,
        "overhead": overhead.value - 1.0,
        "overhead_ci_low": overhead.interval.map(|it| it.0 - 1.0),
        "overhead_ci_high": overhead.interval.map(|it| it.1 - 1.0),
        "bursts": breakdown.bursts_kept,
        "disturbed_bursts": profile.bursts.len() - breakdown.bursts_kept,
        "tok_s": breakdown.rate(),
        "max_tok_s": breakdown.limit().map(|it| it.1),
        "bound": breakdown.limit().map(|it| it.0),
        "bytes": profile.listing.bytes,
        "gb_per_s": breakdown.gb_per_s(),
        "bandwidth_utilisation": breakdown.bandwidth_utilisation(),
        "fits_in_cache": breakdown.fits_in_cache(),
        "ceilings": profile.ceilings,
        "kernels": Vec::from_iter(kernels),
    });
    [own, llama_bench::settings(row), llama_bench::conditions(record, row)]
        .into_iter()
        .flat_map(fields)
        .collect()
}

/// The first profile, with the `others` and their `differences` from it.
pub fn json(record: &Record, by: &[Facet]) -> Fields {
    let all = breakdowns(record);
    let mut each =
        all.iter().map(|(_, breakdown)| profile_fields(record, breakdown, facets(by, false)));
    let mut first =
        each.next().unwrap_or_else(|| fields(json!({ "step_ns": null, "kernels": [] })));
    let by = facets(by, true);
    let lines =
        differences(&all, by).into_iter().filter(|_| all.len() > 1).map(|(group, times)| {
            Fields::from_iter(
                facet_fields(&group, by).into_iter().chain([("time_ns".into(), json!(times))]),
            )
        });
    first.extend(fields(json!({
        "others": Vec::from_iter(each),
        "differences": Vec::from_iter(lines),
        "errors": super::notes::errors(record),
    })));
    first
}
