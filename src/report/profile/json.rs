//! The JSON of `profile`.

use serde_json::{Value, json};

use super::changes::{BuildChanges, build_changes};
use super::kernel_sets::{
    KernelSet, differences, facets_for_one, facets_for_several, slowest_first,
};
use super::sentences::breakdowns;
use crate::formats::{Fields, fields, llama_bench, merged};
use crate::record::{Breakdown, Facet, Record};
use crate::report::notes;

/// Returns one object. Its top level is the first profile, `others` lists the remaining profiles, and
/// `differences` sets the times of all profiles side by side. `by` is empty if `--by` was not given.
pub fn json(record: &Record, by: &[Facet]) -> Fields {
    let profiles = breakdowns(record);
    let mut objects =
        profiles.iter().map(|(_, breakdown)| profile_fields(record, breakdown, facets_for_one(by)));
    let mut top = match objects.next() {
        Some(first) => first,
        None => fields(json!({ "step_ns": null, "kernels": [] })),
    };
    top.insert("others".into(), Value::from_iter(objects));

    let all = Vec::from_iter(profiles.iter().map(|(_label, breakdown)| breakdown));
    let mut side_by_side = Vec::new();
    if profiles.len() > 1 {
        let by = facets_for_several(by);
        for difference in differences(&all, by) {
            let mut object = facet_fields(&difference.set, by);
            object["time_ns"] = json!(difference.times_ns);
            side_by_side.push(object);
        }
    }
    top.insert("differences".into(), side_by_side.into());
    let changes = build_changes(&all, by);
    if !changes.is_empty() {
        top.insert("changes".into(), changes.iter().flat_map(change_fields).collect());
    }
    top.insert("errors".into(), notes::errors(record).into());
    top
}

fn change_fields(changes: &BuildChanges) -> Vec<Fields> {
    let mut objects = Vec::new();
    for kernel in &changes.kernels {
        let (low, high) = kernel.ratio.and_then(|ratio| ratio.interval).unzip();
        let figures = json!({
            "baseline": changes.baseline.row.settings.build_label(),
            "build": changes.build.row.settings.build_label(),
            "n_depth": changes.build.row.test.n_depth,
            "time_ns": kernel.times_ns,
            "ratio": kernel.ratio.map(|ratio| ratio.value),
            "ratio_ci_low": low,
            "ratio_ci_high": high,
            "verdict": kernel.verdict(),
        });
        objects.push(merged([facet_fields(&kernel.set, changes.by), figures]));
    }
    objects
}

fn profile_fields(record: &Record, breakdown: &Breakdown, by: &[Facet]) -> Fields {
    let Breakdown { profile, row, step_ns, overhead, .. } = *breakdown;
    let model = &record.models[row.model];
    let observed_ns = breakdown.total().time_ns;
    let sets = slowest_first(breakdown, by);
    let (overhead_low, overhead_high) = overhead.interval.unzip();
    let (bound, best_rate) = breakdown.limit().unzip();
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
        "observed_ns": observed_ns,
        "overhead": overhead.value - 1.0,
        "overhead_ci_low": overhead_low.map(|ratio| ratio - 1.0),
        "overhead_ci_high": overhead_high.map(|ratio| ratio - 1.0),
        // Disturbed bursts are left out of the figures, so they
        // are counted separately.
        "bursts": breakdown.bursts_kept,
        "disturbed_bursts": profile.bursts.len() - breakdown.bursts_kept,
        "tok_s": breakdown.rate(),
        "max_tok_s": best_rate,
        "bound": bound,
        "bytes": profile.listing.bytes,
        "gb_per_s": breakdown.gb_per_s(),
        "bandwidth_utilisation": breakdown.bandwidth_utilisation(),
        "fits_in_cache": breakdown.fits_in_cache(),
        // These are each device's measured peaks of bandwidth and arithmetic.
        "ceilings": profile.ceilings,
        "kernels": Vec::from_iter(sets.iter().map(|set| kernel_set_fields(set, observed_ns))),
    });
    merged([
        own,
        llama_bench::external_build(record, row),
        llama_bench::settings(row),
        llama_bench::conditions(record, row),
    ])
}

/// `observed_ns` is the time of all the step's kernels together.
fn kernel_set_fields(set: &KernelSet, observed_ns: f64) -> Fields {
    let total = set.total;
    let (bound, share_of_bound) = total.bound().unzip();
    let figures = json!({
        "calls": total.count,
        "time_ns": total.time_ns,
        "share": total.time_ns / observed_ns,
        "bytes": total.bytes,
        "operations": total.operations,
        "gb_per_s": total.gb_per_s(),
        "gops": total.gops(),
        "bound": bound,
        "share_of_bound": share_of_bound,
    });
    merged([facet_fields(set, Facet::ALL), figures])
}

fn facet_fields(set: &KernelSet, facets: &[Facet]) -> Value {
    facets.iter().map(|&facet| (facet.to_string(), set.facet(facet))).collect()
}
