//! Reasons to doubt a row, each with its evidence and a remedy.

use std::collections::BTreeSet;

use serde::Serialize;

use super::Conditions;
use crate::engine::Features;
use crate::record::{Record, Row, Settings};
use crate::stats;
use crate::units::Tokens;

/// Other processes may keep this many CPUs busy, or this share of them, and half of the idle cores.
const TOLERATED_CPUS: f64 = 0.25;
const TOLERATED_SHARE: f64 = 0.05;
const TOLERATED_THROTTLING: f64 = 0.01;
/// Pages from disk, each second.
const TOLERATED_PAGING: f64 = 100.0;
const TOLERATED_CHANGE: f64 = 0.1;
/// Of the first pass's rate over the slowest of the others.
const SLOW_START: f64 = 2.0 / 3.0;
/// A graph has a part for each device, and a few more where some inputs are looked up on the CPU.
const PARTS_PER_DEVICE: usize = 4;

/// A kind of doubt. docs/telemetry.md gives each one's rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Concern {
    Contention,
    Throttling,
    Swapping,
    Drift,
    NoSteadyState,
    TooManyThreads,
    WeakBuild,
    CpuFallback,
    NotApplied,
}

impl std::fmt::Display for Concern {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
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
            Self::TooManyThreads => "lower -t, or allow more CPUs",
            Self::NotApplied => "read the row as one without that setting, or remove the cause",
            Self::CpuFallback => {
                "try one type for -ctk and -ctv, or -fa auto; `profile --by device` names the work"
            }
            Self::WeakBuild => "build with RUSTFLAGS=\"-C target-cpu=native\"",
        }
    }
}

/// A doubt about one row.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Warning {
    pub kind: Concern,
    pub evidence: String,
    pub remedy: &'static str,
}

/// Every reason to doubt a row's rate.
pub fn warnings(record: &Record, row: &Row) -> Vec<Warning> {
    if row.estimate(None).is_none() {
        return Vec::new();
    }
    let conditions = Conditions::of(record, row).unwrap_or_default();
    let found = [
        (Concern::Contention, contention(record, row, &conditions)),
        (Concern::Throttling, throttling(row, &conditions)),
        (Concern::Swapping, swapping(&conditions)),
        (Concern::Drift, drift(record, row)),
        (Concern::NoSteadyState, trend(row).or_else(|| slow_start(row))),
        (Concern::TooManyThreads, too_many_threads(record, row)),
        (Concern::WeakBuild, unused_instructions(record, row)),
        (Concern::CpuFallback, fallback(row)),
        (Concern::NotApplied, unapplied(row)),
    ];
    found
        .into_iter()
        .filter_map(|(kind, evidence)| {
            Some(Warning { kind, evidence: evidence?, remedy: kind.remedy() })
        })
        .collect()
}

fn too_many_threads(record: &Record, row: &Row) -> Option<String> {
    let threads = row.settings.n_threads as usize;
    let (masked, usable) = (row.settings.scheduling.cpus.len(), record.machine.usable_cpus);
    if (1..usable).contains(&masked) && threads > masked {
        return Some(format!(
            "{threads} threads share the {masked} of {usable} CPUs that -C names"
        ));
    }
    (threads > usable).then(|| format!("{threads} threads share {usable} CPUs"))
}

fn unapplied(row: &Row) -> Option<String> {
    let effective = row.effective.as_ref()?;
    let mut all = Vec::new();
    for setting in &effective.unapplied {
        all.push(format!("{} was not applied: {}", setting.flag, setting.reason));
    }
    if effective.keeps_no_cache && row.test.n_depth > Tokens::ZERO {
        all.push("-d was not applied: an encoder or a diffusion model keeps no cache".to_owned());
    }
    (!all.is_empty()).then(|| all.join("; "))
}

fn contention(record: &Record, row: &Row, conditions: &Conditions) -> Option<String> {
    let cores = record.machine.allowed_cores as f64;
    let idle_cores = (cores - f64::from(row.settings.n_threads)).max(0.0);
    let tolerated = TOLERATED_CPUS.max(TOLERATED_SHARE * cores) + idle_cores / 2.0;
    let (others, stolen) =
        (conditions.other_processes_cpus?, conditions.stolen_cpus.unwrap_or(0.0));
    let by_guests = if stolen >= 0.05 {
        format!(", and other virtual machines took {stolen:.2}")
    } else {
        String::new()
    };
    (others + stolen > tolerated)
        .then(|| format!("other processes kept {others:.2} CPUs busy{by_guests}"))
}

fn throttling(row: &Row, conditions: &Conditions) -> Option<String> {
    // Idling and running at the power limit are how a GPU is meant to work.
    let gpus =
        row.telemetry.iter().filter(|reading| reading.is_timed()).flat_map(|reading| &reading.gpus);
    let reasons = gpus.flat_map(|gpu| {
        gpu.throttle_reasons
            .iter()
            .flatten()
            .filter(|reason| reason.ends_with("slowdown"))
            .map(|reason| format!("{} reported {reason}", gpu.device))
    });
    let stopped = conditions.throttled_ns.filter(|stopped| {
        stopped.seconds() > TOLERATED_THROTTLING * conditions.window_ns.seconds()
    });
    let by_quota = stopped
        .map(|stopped| format!("the CPU quota stopped us for {:.0} ms", 1e3 * stopped.seconds()));
    let all = Vec::from_iter(reasons.chain(by_quota).collect::<BTreeSet<_>>());
    (!all.is_empty()).then(|| all.join(", "))
}

fn swapping(conditions: &Conditions) -> Option<String> {
    let (faults, swapped) = (conditions.major_faults?, conditions.swapped_pages.unwrap_or(0));
    let is_heavy =
        faults.max(swapped) as f64 > TOLERATED_PAGING * conditions.window_ns.seconds().max(1.0);
    is_heavy.then(|| {
        format!(
            "the engine waited for the disk {faults} times, and the system swapped {swapped} pages"
        )
    })
}

/// A probe speaks for all rows that shared its cache.
fn drift(record: &Record, row: &Row) -> Option<String> {
    let probe = record.drift.iter().rfind(|probe| {
        record
            .rows
            .get(probe.row)
            .is_some_and(|first| first.model == row.model && first.settings == row.settings)
    })?;
    let change = record.drift_ratio(probe)? - 1.0;
    (change.abs() > TOLERATED_CHANGE).then(|| {
        format!(
            "{} ran {:+.0}% when it was repeated at the end",
            record.rows[probe.row].test,
            100.0 * change
        )
    })
}

/// Every one of the last third of the passes lies beyond every one of the first third.
fn trend(row: &Row) -> Option<String> {
    let rates = row.estimate(None)?.pass_rates;
    let third = Some(rates.len() / 3).filter(|&third| third >= 2)?;
    let (first, last) = (&rates[..third], &rates[rates.len() - third..]);
    let change = stats::mean(last)? / stats::mean(first)? - 1.0;
    let is_apart = first.iter().all(|early| last.iter().all(|late| (late - early) * change > 0.0));
    (is_apart && change.abs() > TOLERATED_CHANGE)
        .then(|| format!("the last passes ran {:+.0}% against the first", 100.0 * change))
}

fn slow_start(row: &Row) -> Option<String> {
    let rates = row.estimate(None)?.pass_rates;
    let (first, others) = rates.split_first().filter(|(_, others)| others.len() >= 2)?;
    let share = first / others.iter().copied().reduce(f64::min)?;
    (share < SLOW_START).then(|| {
        format!(
            "the first pass ran {:+.0}% against the slowest of the others",
            100.0 * (share - 1.0)
        )
    })
}

/// llama.cpp gives the CPU whatever a GPU has no kernel for, and still counts the layer as the GPU's.
fn fallback(row: &Row) -> Option<String> {
    let (effective, Settings { load, no_kv_offload, .. }) =
        (row.effective.as_ref()?, &row.settings);
    let is_asked = *no_kv_offload
        || load.n_cpu_moe > 0
        || !load.tensor_overrides.is_empty()
        || load.fits_placement();
    let parts = effective.graph_parts.filter(|_| !is_asked && !effective.has_cpu_layers())?;
    (parts > PARTS_PER_DEVICE * effective.placement.len()).then(|| {
        format!("every layer is on a GPU, yet a step changes device {} times, so some of its work runs on the CPU", parts - 1)
    })
}

/// candle picks its x86 kernels at run time, so only llama.cpp's build can fall behind.
fn unused_instructions(record: &Record, row: &Row) -> Option<String> {
    let build = record
        .build_for(row)
        .filter(|build| Features::of(build.engine).fixes_instructions_at_build)?;
    let on_cpu = row.effective.as_ref()?.has_cpu_layers();
    let unused: Vec<_> = record
        .machine
        .instructions
        .iter()
        .filter(|offered| !build.instructions.contains(offered))
        .cloned()
        .collect();
    (on_cpu && !unused.is_empty())
        .then(|| format!("this CPU has {}, which llama.cpp was built without", unused.join(", ")))
}
