//! Which kernels differ in speed between two builds of llama.cpp that were profiled in turns.

use super::kernel_sets::{Difference, KernelSet, differences, set_key};
use crate::record::{Breakdown, Facet, Profile, Role};
use crate::stats::{self, Ratio, Risk, Verdict};
use crate::units::Nanos;

/// The chance that any kernel's interval in one table misses its true ratio.
const RISK: Risk = Risk(0.01);
/// Any change to the code moves other kernels in memory, which alone can change a small kernel's
/// speed by several percent. So a kernel is named only if its measured change exceeds a margin. That
/// is the change which amounts to this share of the whole step, within the two limits below. The
/// change must also be known, by its interval, to exceed the lower of those limits.
const MARGIN_IN_STEP: f64 = 0.01;
const LEAST_MARGIN: f64 = 0.02;
const MOST_MARGIN: f64 = 0.08;

/// Two profiles that differ only in their build.
pub struct BuildChanges<'a> {
    pub baseline: &'a Breakdown<'a>,
    pub build: &'a Breakdown<'a>,
    pub by: &'a [Facet],
    pub kernels: Vec<KernelChange<'a>>,
}

pub struct KernelChange<'a> {
    pub set: KernelSet<'a>,
    /// The median time in one step, first in the baseline and then in the other build. A time is
    /// `None` if that build has no such kernels.
    pub times_ns: [Option<f64>; 2],
    /// The build's speed over the baseline's.
    pub ratio: Option<Ratio>,
    margin: f64,
}

impl KernelChange<'_> {
    pub fn verdict(&self) -> Verdict {
        let Some(Ratio { value, interval: Some((low, high)) }) = self.ratio else {
            return Verdict::Inconclusive;
        };
        let is_slower = |ratio: f64, margin: f64| ratio < 1.0 / (1.0 + margin);
        let is_faster = |ratio: f64, margin: f64| ratio > 1.0 + margin;
        if is_slower(value, self.margin) && is_slower(high, LEAST_MARGIN) {
            Verdict::Slower
        } else if is_faster(value, self.margin) && is_faster(low, LEAST_MARGIN) {
            Verdict::Faster
        } else if !is_slower(low, self.margin) && !is_faster(high, self.margin) {
            Verdict::Same
        } else {
            Verdict::Inconclusive
        }
    }

    fn change_ns(&self) -> f64 {
        let [before, after] = self.times_ns.map(|time| time.unwrap_or(0.0));
        (after - before).abs()
    }
}

/// Sets each profile against the first one that does the same work on another build. `by` is empty
/// if `--by` was not given.
pub fn build_changes<'a>(profiles: &[&'a Breakdown<'a>], by: &'a [Facet]) -> Vec<BuildChanges<'a>> {
    let by = if by.is_empty() { &[Facet::Op, Facet::Type] } else { by };
    let mut all = Vec::new();
    for (index, &build) in profiles.iter().enumerate() {
        let is_baseline = |other: &&&Breakdown| build.row.differs_only_in_build_from(other.row);
        let Some(&baseline) = profiles[..index].iter().find(is_baseline) else { continue };
        let lines = differences(&[baseline, build], by);
        let risk = RISK.shared_by(lines.len());
        let mut kernels = Vec::new();
        for Difference { key, set, .. } in lines {
            let [before, after] = [baseline, build].map(|it| times_in_bursts(it.profile, &key, by));
            let times_ns = [&before, &after].map(|times| stats::median(times));
            let share_of_step = set.total.time_ns / baseline.step_ns;
            let margin = (MARGIN_IN_STEP / share_of_step).clamp(LEAST_MARGIN, MOST_MARGIN);
            // Each method of timing adds its own overhead to a kernel, so times from two methods
            // cannot be compared.
            let mut ratio = None;
            if baseline.profile.listing.method == build.profile.listing.method {
                ratio = speed_ratio(&before, &after, &build.profile.load_starts, risk);
            }
            kernels.push(KernelChange { set, times_ns, ratio, margin });
        }
        kernels.sort_by(|a, b| b.change_ns().total_cmp(&a.change_ns()));
        all.push(BuildChanges { baseline, build, by, kernels });
    }
    all
}

/// Returns a kernel set's nanoseconds for one step in each burst. The list is empty if the profile
/// has no such kernels.
fn times_in_bursts(profile: &Profile, key: &str, by: &[Facet]) -> Vec<f64> {
    let kernels = &profile.listing.kernels;
    let members = Vec::from_iter((0..kernels.len()).filter(|&it| set_key(&kernels[it], by) == key));
    if members.is_empty() {
        return Vec::new();
    }
    let mut times = Vec::new();
    for burst in &profile.bursts {
        let total: Nanos = members.iter().filter_map(|&kernel| burst.get(kernel)).copied().sum();
        times.push(total.0 as f64 / f64::from(profile.steps));
    }
    times
}

/// Returns the speed that the times `after` stand for, over that of the times `before`.
///
/// Two loads of a model can differ in speed, and all bursts of one load are off by the same amount.
/// They are thus not independent, so each load gives the interval only one value, their median.
fn speed_ratio(before: &[f64], after: &[f64], load_starts: &[usize], risk: Risk) -> Option<Ratio> {
    let log_ratios = Vec::from_iter(before.iter().zip(after).map(|(old, new)| (old / new).ln()));
    let ends = load_starts.iter().skip(1).copied().chain([log_ratios.len()]);
    let mut of_loads = Vec::new();
    for (&start, end) in load_starts.iter().zip(ends) {
        let of_load = log_ratios.get(start..end).and_then(stats::median);
        of_loads.extend(of_load.filter(|value| value.is_finite()));
    }
    Ratio::of_pairs(&of_loads, risk)
}

impl BuildChanges<'_> {
    /// Names the kernels that have changed, such as `pr against master: ROPE is slower (0.830).`.
    pub fn sentence(&self) -> String {
        let [baseline, build] = [self.baseline, self.build].map(|it| it.row.settings.build_label());
        let mut findings = Vec::new();
        for kernel in &self.kernels {
            let KernelChange { set, times_ns, .. } = kernel;
            let name = set.name(self.by);
            match (kernel.verdict(), kernel.ratio, &times_ns[..]) {
                (verdict @ (Verdict::Slower | Verdict::Faster), Some(ratio), _) => {
                    findings.push(format!("{name} is {verdict} ({:.3})", ratio.value));
                }
                _ if set.facet(Facet::Role) == serde_json::json!(Role::Outside) => {}
                (_, _, [None, _]) => findings.push(format!("{name} is new")),
                (_, _, [_, None]) => findings.push(format!("{name} is gone")),
                _ => {}
            }
        }
        let finding = if self.kernels.iter().all(|kernel| kernel.ratio.is_none()) {
            "the two could not be timed alike and in turns, so there are no ratios".to_owned()
        } else if findings.is_empty() {
            "no kernel is known to have changed".to_owned()
        } else {
            findings.join(", ")
        };
        format!("{build} against {baseline}: {finding}.")
    }
}
