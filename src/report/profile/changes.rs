//! Which kernels differ in speed between two builds of llama.cpp that were profiled in turns.

use super::kernel_sets::{Difference, differences, set_key};
use crate::record::{Breakdown, Facet, Profile, Role};
use crate::report::findings::percent;
use crate::stats::{self, Ratio, Risk, Verdict};

/// The chance that any kernel's interval in one table misses its true ratio.
const RISK: Risk = Risk(0.01);
/// A kernel is named only if it is known to differ by more than this share. A change in one kernel
/// also shifts the times of its neighbours a little, because they share the CPU's caches and their
/// threads wait for each other. Those shifts stay below this share.
const MARGIN: f64 = 0.05;

/// Two profiles that differ only in their build.
pub struct BuildChanges<'a> {
    pub baseline: &'a Breakdown<'a>,
    pub build: &'a Breakdown<'a>,
    pub by: &'a [Facet],
    pub kernels: Vec<KernelChange<'a>>,
}

pub struct KernelChange<'a> {
    /// The kernel set, with two times: first in the baseline, and then in the other build.
    pub difference: Difference<'a>,
    /// The build's speed over the baseline's. There is none if only one of them has these kernels.
    pub ratio: Option<Ratio>,
}

impl KernelChange<'_> {
    pub fn verdict(&self) -> Verdict {
        match self.ratio.and_then(|ratio| ratio.interval) {
            Some((_, high)) if high < 1.0 / (1.0 + MARGIN) => Verdict::Slower,
            Some((low, _)) if low > 1.0 + MARGIN => Verdict::Faster,
            Some((low, high)) if low >= 1.0 / (1.0 + MARGIN) && high <= 1.0 + MARGIN => {
                Verdict::Same
            }
            _ => Verdict::Inconclusive,
        }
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
        for difference in lines {
            let ratio = speed_ratio(baseline.profile, build.profile, &difference.key, by, risk);
            kernels.push(KernelChange { difference, ratio });
        }
        all.push(BuildChanges { baseline, build, by, kernels });
    }
    all
}

/// Returns the time of one kernel set in each burst, or `None` if the profile has no such kernels.
fn times_in_bursts(profile: &Profile, key: &str, by: &[Facet]) -> Option<Vec<f64>> {
    let kernels = &profile.listing.kernels;
    let members = Vec::from_iter((0..kernels.len()).filter(|&it| set_key(&kernels[it], by) == key));
    if members.is_empty() {
        return None;
    }
    let mut times = Vec::new();
    for burst in &profile.bursts {
        times.push(
            members.iter().filter_map(|&kernel| burst.get(kernel)).map(|it| it.0 as f64).sum(),
        );
    }
    Some(times)
}

/// Returns the build's speed over the baseline's in the kernel set `key`. Two loads of a model can
/// differ in speed, and all bursts (groups of steps) of one load are off by the same amount. They
/// are thus not independent, so each load gives the interval only one value, their median.
fn speed_ratio(
    baseline: &Profile,
    build: &Profile,
    key: &str,
    by: &[Facet],
    risk: Risk,
) -> Option<Ratio> {
    // Each method of timing adds its own overhead to a kernel, so times from two methods cannot be
    // compared.
    if baseline.listing.method != build.listing.method {
        return None;
    }
    let (before, after) = (times_in_bursts(baseline, key, by)?, times_in_bursts(build, key, by)?);
    let log_ratios = Vec::from_iter(before.iter().zip(after).map(|(old, new)| (old / new).ln()));
    let ends = build.load_starts.iter().skip(1).copied().chain([log_ratios.len()]);
    let mut of_loads = Vec::new();
    for (&start, end) in build.load_starts.iter().zip(ends) {
        let of_load = log_ratios.get(start..end).and_then(stats::median);
        of_loads.extend(of_load.filter(|value| value.is_finite()));
    }
    Ratio::of_pairs(&of_loads, risk)
}

impl BuildChanges<'_> {
    /// Names the kernels that have changed, such as `pr against master: ROPE is slower, at 0.83`.
    pub fn sentence(&self) -> String {
        let [baseline, build] = [self.baseline, self.build].map(|it| it.row.settings.build_label());
        let mut findings = Vec::new();
        for kernel in &self.kernels {
            let Difference { set, times_ns, .. } = &kernel.difference;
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
            format!("no kernel is known to differ by more than {}", percent(MARGIN))
        } else {
            findings.join(", ")
        };
        format!("{build} against {baseline}: {finding}.")
    }
}
