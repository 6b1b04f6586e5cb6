//! Warnings that a row's rate may be wrong or untypical, each with its evidence and a remedy.

use std::collections::BTreeSet;

use serde::Serialize;

use super::conditions::Conditions;
use super::gpu_warnings::{cache_conversion, cpu_fallback, gpu_contention, gpu_memory};
use crate::engine::Features;
use crate::record::{Record, Row};
use crate::stats;
use crate::units::Tokens;

/// Other processes may always keep this many CPUs busy.
const TOLERATED_BUSY_CPUS: f64 = 0.25;
/// On a large machine, other processes may keep this share of the cores busy instead.
const TOLERATED_BUSY_SHARE: f64 = 0.05;
/// The CPUs that other virtual machines took are mentioned only from this many on.
const NOTABLE_STOLEN_CPUS: f64 = 0.05;
/// A CPU quota may stop us for this share of the time.
const TOLERATED_THROTTLED_SHARE: f64 = 0.01;
/// This many pages may move between memory and the disk each second.
const TOLERATED_PAGES_PER_SECOND: f64 = 100.0;
/// A row's rate may change by this share over time.
const TOLERATED_RATE_CHANGE: f64 = 0.1;
/// The first pass is too slow if its rate is under this share of the slowest later pass's rate.
const SLOW_START_SHARE: f64 = 2.0 / 3.0;

/// The kind of a [`Warning`]. docs/telemetry.md gives the exact rule for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Concern {
    /// Other processes or virtual machines competed for the CPUs.
    Contention,
    /// A CPU quota stopped the process, or a GPU slowed itself down.
    Throttling,
    /// Many pages of memory moved to or from the disk.
    Swapping,
    /// The same test ran at another rate at the end of the sweep than at its start.
    Drift,
    /// The rate was still changing from pass to pass.
    NoSteadyState,
    /// There were more threads than CPUs to run them on.
    TooManyThreads,
    /// llama.cpp was built without vector instructions that this CPU has.
    WeakBuild,
    /// Some work ran on the CPU, although every layer is on a GPU.
    CpuFallback,
    /// llama.cpp accepted a setting, but did not follow it.
    NotApplied,
    /// Another process was using a GPU.
    GpuContention,
    /// A GPU had too little free memory, so its driver may have used main memory.
    GpuMemory,
    /// CUDA has no attention kernel for this pair of cache types, and converts the cache in each step.
    CacheConversion,
}

impl std::fmt::Display for Concern {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // This writes the name that serde gives the variant, such as "no-steady-state".
        self.serialize(f)
    }
}

impl Concern {
    pub(crate) fn remedy(self) -> &'static str {
        match self {
            Self::Contention => "stop the other work, or leave it some cores with a lower -t",
            Self::Throttling => "lower -t to the quota, or let the device cool with --delay",
            Self::Swapping => "free some memory, or use a smaller model or context",
            Self::Drift => {
                "run again; differences of this size between depths may be the machine's"
            }
            Self::NoSteadyState => "run longer with --budget, to see where the rate settles",
            Self::GpuContention => "stop the other work on that GPU",
            Self::GpuMemory => "offload fewer layers with -ngl or -fitt, or use a smaller context",
            Self::CacheConversion => {
                "use one type for -ctk and -ctv, or add this pair to GGML_CUDA_FA_QUANTS when you build llama.cpp"
            }
            Self::TooManyThreads => "lower -t, or allow more CPUs",
            Self::NotApplied => "read the row as one without that setting, or remove the cause",
            Self::CpuFallback => {
                "try one type for -ctk and -ctv, or -fa auto; `profile --by device` names the work"
            }
            Self::WeakBuild => {
                "build llm-dyno with RUSTFLAGS=\"-C target-cpu=native\", or your own llama.cpp with -DGGML_NATIVE=ON"
            }
        }
    }
}

/// One reason why a row's rate may be wrong or untypical. A warning does not fail the row.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Warning {
    pub kind: Concern,
    /// What was observed, in words.
    pub evidence: String,
    /// What the user can do about it.
    pub remedy: &'static str,
}

/// Returns every warning about a row. A row without a result has none.
pub fn warnings(record: &Record, row: &Row) -> Vec<Warning> {
    let Some(estimate) = row.estimate(None) else { return Vec::new() };
    let rates = &estimate.pass_rates;
    let conditions = Conditions::of(record, row).unwrap_or_default();

    // Each check below returns its evidence, or `None` if it found nothing.
    let mut found = Vec::new();
    let mut warn = |kind: Concern, evidence: Option<String>| {
        if let Some(evidence) = evidence {
            found.push(Warning { kind, evidence, remedy: kind.remedy() });
        }
    };
    warn(Concern::Contention, contention(record, row, &conditions));
    warn(Concern::Throttling, throttling(row, &conditions));
    warn(Concern::Swapping, swapping(&conditions));
    warn(Concern::Drift, drift(record, row));
    warn(Concern::NoSteadyState, trend(rates).or_else(|| slow_start(rates)));
    warn(Concern::TooManyThreads, too_many_threads(record, row));
    warn(Concern::WeakBuild, unused_instructions(record, row));
    warn(Concern::CpuFallback, cpu_fallback(row));
    warn(Concern::NotApplied, unapplied_settings(row));
    warn(Concern::GpuContention, gpu_contention(row));
    warn(Concern::GpuMemory, gpu_memory(row));
    warn(Concern::CacheConversion, cache_conversion(record, row));
    found
}

fn contention(record: &Record, row: &Row, conditions: &Conditions) -> Option<String> {
    let cores = record.machine.allowed_cores as f64;
    let idle_cores = (cores - f64::from(row.settings.n_threads)).max(0.0);
    // Other processes may also have half of the cores that our threads leave idle.
    let tolerated = TOLERATED_BUSY_CPUS.max(TOLERATED_BUSY_SHARE * cores) + idle_cores / 2.0;
    let others = conditions.other_processes_cpus?;
    let stolen = conditions.stolen_cpus.unwrap_or(0.0);
    if others + stolen <= tolerated {
        return None;
    }
    let mut evidence = format!("other processes kept {others:.2} CPUs busy");
    if stolen >= NOTABLE_STOLEN_CPUS {
        evidence += &format!(", and other virtual machines took {stolen:.2}");
    }
    Some(evidence)
}

fn throttling(row: &Row, conditions: &Conditions) -> Option<String> {
    // Many readings repeat the same reason, which the set keeps once.
    let mut evidence = BTreeSet::new();
    for reading in row.telemetry.iter().filter(|reading| reading.is_timed()) {
        for gpu in &reading.gpus {
            for reason in gpu.throttle_reasons.iter().flatten() {
                // The other reasons, such as idling or the power limit, are normal for a GPU.
                if reason.ends_with("slowdown") {
                    evidence.insert(format!("{} reported {reason}", gpu.device));
                }
            }
        }
    }
    if let Some(stopped) = conditions.throttled_ns
        && stopped.seconds() > TOLERATED_THROTTLED_SHARE * conditions.window_ns.seconds()
    {
        evidence.insert(format!("the CPU quota stopped us for {:.0} ms", 1e3 * stopped.seconds()));
    }
    if evidence.is_empty() {
        return None;
    }
    Some(Vec::from_iter(evidence).join(", "))
}

fn swapping(conditions: &Conditions) -> Option<String> {
    let faults = conditions.major_faults?;
    let swapped = conditions.swapped_pages.unwrap_or(0);
    // A row shorter than a second is allowed as many pages as a whole second is.
    let tolerated = TOLERATED_PAGES_PER_SECOND * conditions.window_ns.seconds().max(1.0);
    if faults.max(swapped) as f64 <= tolerated {
        return None;
    }
    Some(format!(
        "the engine waited for the disk {faults} times, and the system swapped {swapped} pages"
    ))
}

/// A sweep ends by repeating the first row of each rig, which is called a drift probe. The probe's
/// result holds for every row with the same model and settings.
fn drift(record: &Record, row: &Row) -> Option<String> {
    let probe = record.drift.iter().rfind(|probe| match record.rows.get(probe.row) {
        Some(repeated) => repeated.model == row.model && repeated.settings == row.settings,
        None => false,
    })?;
    let change = record.drift_ratio(probe)? - 1.0;
    if change.abs() > TOLERATED_RATE_CHANGE {
        let test = record.rows[probe.row].test;
        return Some(format!("{test} ran {:+.0}% when it was repeated at the end", 100.0 * change));
    }
    None
}

/// Finds a rate that keeps rising or falling: each pass in the last third is faster than every pass
/// in the first third, or each is slower.
fn trend(pass_rates: &[f64]) -> Option<String> {
    let third = pass_rates.len() / 3;
    if third < 2 {
        return None;
    }
    let early = &pass_rates[..third];
    let late = &pass_rates[pass_rates.len() - third..];
    let change = stats::mean(late)? / stats::mean(early)? - 1.0;
    let is_consistent = all_exceed(late, early) || all_exceed(early, late);
    if is_consistent && change.abs() > TOLERATED_RATE_CHANGE {
        return Some(format!("the last passes ran {:+.0}% against the first", 100.0 * change));
    }
    None
}

/// Whether every one of `higher` is above every one of `lower`.
fn all_exceed(higher: &[f64], lower: &[f64]) -> bool {
    higher.iter().all(|high| lower.iter().all(|low| high > low))
}

/// Finds a first pass that is far slower than all the others, which suggests too short a warm-up.
fn slow_start(pass_rates: &[f64]) -> Option<String> {
    let (first, others) = pass_rates.split_first()?;
    if others.len() < 2 {
        return None;
    }
    let slowest_other = others.iter().copied().reduce(f64::min)?;
    let share = first / slowest_other;
    if share < SLOW_START_SHARE {
        let percent = 100.0 * (share - 1.0);
        return Some(format!(
            "the first pass ran {percent:+.0}% against the slowest of the others"
        ));
    }
    None
}

fn too_many_threads(record: &Record, row: &Row) -> Option<String> {
    let threads = row.settings.n_threads as usize;
    let usable = record.machine.usable_cpus;
    // This is zero without a CPU mask.
    let in_mask = row.settings.scheduling.cpus.len();
    if in_mask > 0 && in_mask < usable && threads > in_mask {
        Some(format!("{threads} threads share the {in_mask} of {usable} CPUs that -C names"))
    } else if threads > usable {
        Some(format!("{threads} threads share {usable} CPUs"))
    } else {
        None
    }
}

/// Finds vector instructions that the CPU has and the engine's build lacks. This concerns only
/// llama.cpp, since candle picks its x86 kernels at run time.
fn unused_instructions(record: &Record, row: &Row) -> Option<String> {
    let build = record.build_for(row)?;
    let uses_cpu = row.effective.as_ref()?.computes_on_cpu();
    if !uses_cpu || !Features::of(build.engine).fixes_instructions_at_build {
        return None;
    }
    let mut unused = record.machine.instructions.clone();
    unused.retain(|instruction| !build.instructions.contains(instruction));
    if unused.is_empty() {
        return None;
    }
    Some(format!("this CPU has {}, which llama.cpp was built without", unused.join(", ")))
}

fn unapplied_settings(row: &Row) -> Option<String> {
    let effective = row.effective.as_ref()?;
    let mut evidence = Vec::new();
    for setting in &effective.unapplied {
        evidence.push(format!("{} was not applied: {}", setting.flag, setting.reason));
    }
    if effective.keeps_no_cache && row.test.n_depth > Tokens::ZERO {
        evidence.push("-d was not applied: an encoder or a diffusion model keeps no cache".into());
    }
    if evidence.is_empty() {
        return None;
    }
    Some(evidence.join("; "))
}
