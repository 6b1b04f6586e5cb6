//! The Markdown that `profile` prints.

use super::changes::{BuildChanges, build_changes};
use super::kernel_sets::{differences, facets_for_one, facets_for_several, slowest_first};
use super::sentences::{breakdowns, how_observed, step, what_limits, where_time_goes};
use crate::record::{Breakdown, Facet, Record, Total};
use crate::report::cells::or_absent;
use crate::report::columns::{
    add_engine, add_interruptions, add_model, add_threads_and_settings, add_weight_types,
};
use crate::report::findings::add_ratios;
use crate::report::table::{Table, plain};
use crate::units::Bytes;

/// Returns an overview of the profiles, three sentences about each, and a table of kernels. The
/// kernels are added up by the facets in `by`, which is empty if `--by` was not given.
pub fn text(record: &Record, by: &[Facet]) -> String {
    let profiles = breakdowns(record);
    let breakdowns = Vec::from_iter(profiles.iter().map(|(_label, breakdown)| breakdown));
    let changes = build_changes(&breakdowns, by);
    let kernels = match breakdowns.as_slice() {
        [] => return String::new(),
        [only] => kernel_table(only, facets_for_one(by)).to_string(),
        several if changes.is_empty() => {
            difference_table(several, facets_for_several(by)).to_string()
        }
        several => {
            Vec::from_iter(changes.iter().map(|pair| changes_text(pair, several))).join("\n")
        }
    };
    let mut bullets = String::new();
    for (index, breakdown) in breakdowns.iter().enumerate() {
        let number = if breakdowns.len() > 1 { format!("#{} ", index + 1) } else { String::new() };
        for sentence in
            [where_time_goes(breakdown), what_limits(breakdown), how_observed(breakdown)]
        {
            bullets += &format!("- {number}{}\n", plain(&sentence));
        }
    }
    format!("{}\n{bullets}\n{kernels}", overview_table(record, &breakdowns))
}

fn millis(nanos: f64) -> String {
    format!("{:.3}", nanos / 1e6)
}

/// Returns a table with a line for each profile.
fn overview_table(record: &Record, breakdowns: &[&Breakdown]) -> Table {
    let each = || breakdowns.iter().copied();
    let rows = Vec::from_iter(each().map(|breakdown| breakdown.row));
    let best_rate = |breakdown: &Breakdown| breakdown.limit().map(|(_bound, rate)| rate);
    let mut table = Table::default();
    if breakdowns.len() > 1 {
        table.right("#", 1..=breakdowns.len());
    }
    add_model(&mut table, record, &rows);
    add_weight_types(&mut table, record, &rows);
    add_engine(&mut table, &rows);
    add_threads_and_settings(&mut table, &rows);
    table.left("step", each().map(step));
    table.right("ms", each().map(|breakdown| millis(breakdown.step_ns)));
    table.right("t/s", each().map(Breakdown::rate));
    add_interruptions(&mut table, &rows);
    table.optional("at most", each().map(best_rate));
    table
}

/// Returns the table for a single profile, with a line for each kernel set.
fn kernel_table(breakdown: &Breakdown, by: &[Facet]) -> Table {
    let sets = slowest_first(breakdown, by);
    let totals = || sets.iter().map(|set| set.total);
    let whole_ns = breakdown.total().time_ns;
    let share = |total: Total| format!("{:.1}%", 100.0 * (total.time_ns / whole_ns));
    let one_place = |value: f64| format!("{value:.1}");
    // Gop/s is billions of multiplications and additions per second.
    let gops = |total: Total| total.gops().filter(|&gops| gops > 0.0).map(one_place);

    let mut table = Table::default();
    for &facet in by {
        table.left(&facet.to_string(), sets.iter().map(|set| set.cell(facet)));
    }
    table.right("calls", totals().map(|total| total.count));
    table.right("ms", totals().map(|total| millis(total.time_ns)));
    table.right("share", totals().map(share));
    table.optional("reads", totals().map(bytes_read));
    table.optional("GB/s", totals().map(|total| total.gb_per_s().map(one_place)));
    table.optional("Gop/s", totals().map(gops));
    table.optional("of its bound", totals().map(share_of_bound));
    table
}

/// The bytes are shown only beside a reading speed, so kernels that read no weights show neither.
fn bytes_read(total: Total) -> Option<Bytes> {
    if total.gb_per_s().is_some() { total.bytes } else { None }
}

/// Says how near some kernels come to the speed that the hardware allows: `85% of memory`.
fn share_of_bound(total: Total) -> Option<String> {
    let (bound, share) = total.bound()?;
    Some(format!("{:.0}% of {bound}", 100.0 * share))
}

/// Returns the sentence and the table for two builds. `all` gives the profiles their numbers.
fn changes_text(changes: &BuildChanges, all: &[&Breakdown]) -> String {
    let lines = || changes.kernels.iter();
    let mut table = Table::default();
    for &facet in changes.by {
        table.left(&facet.to_string(), lines().map(|line| line.set.cell(facet)));
    }
    for (side, profile) in [changes.baseline, changes.build].into_iter().enumerate() {
        let number = 1 + all.iter().position(|other| std::ptr::eq(*other, profile)).unwrap_or(0);
        let times = lines().map(|line| or_absent(line.times_ns[side].map(millis)));
        table.right(&format!("#{number}, ms"), times);
    }
    add_ratios(&mut table, &Vec::from_iter(changes.kernels.iter().map(|kernel| kernel.ratio)));
    table.left("verdict", changes.kernels.iter().map(|kernel| kernel.verdict()));
    format!("{}\n\n{table}", plain(&changes.sentence()))
}

/// Returns the table for several profiles: each kernel set's time in each profile, and then by how
/// much each later profile differs from the first.
fn difference_table(profiles: &[&Breakdown], by: &[Facet]) -> Table {
    let lines = differences(profiles, by);
    let mut table = Table::default();
    for &facet in by {
        table.left(&facet.to_string(), lines.iter().map(|line| line.set.cell(facet)));
    }
    for index in 0..profiles.len() {
        let times = lines.iter().map(|line| or_absent(line.times_ns[index].map(millis)));
        table.right(&format!("#{}, ms", index + 1), times);
    }
    for index in 1..profiles.len() {
        let changes = lines.iter().map(|line| format!("{:+.3}", line.change_ns(index) / 1e6));
        table.right(&format!("#{} - #1", index + 1), changes);
    }
    table
}
