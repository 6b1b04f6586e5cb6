//! The study behind `profile`, which times each kernel of a step. A step is one prompt or one
//! generated token. Each case has a profile at each depth, and the profiles take turns.

use std::cell::LazyCell;
use std::collections::BTreeSet;

use super::paired::shuffled;
use super::row_limit::check_row_count;
use crate::error::{Error, Result};
use crate::measure::probe::{BurstTimes, Step};
use crate::record::{Activity, Breakdown, Ceiling, Fill, Phase, Profile, Record, Sample, Sampling};
use crate::scheduler::{
    Case, Group, Observer, Reload, RigKind, RigPlan, Runner, Scheduler, Sharing, Unobserved,
    run_study,
};
use crate::telemetry::peak::{self, CpuProbe};
use crate::units::{Nanos, Tokens};
use crate::worker::calls;

const LEAST_ROUNDS: usize = 3;
/// More rounds than this would make the record larger and change no figure.
const MOST_ROUNDS: usize = 200;
/// Timing each kernel slows a step down. A profile ends early once that slowdown is known to within
/// this share of the step's time, from at least `TIGHT_ROUNDS` rounds.
const TIGHT: f64 = 0.005;
const TIGHT_ROUNDS: usize = 30;
/// The hardware's peak rates drift as the steps do, so they are measured again this often.
const PEAK_INTERVAL: Nanos = Nanos::from_millis(1000);

/// When builds are compared, their models are loaded afresh after this many rounds. Where a model's
/// pages land changes some kernels' times by several percent, and that must not pass for a change
/// in the code.
const ROUNDS_PER_LOAD: usize = 5;
const LEAST_LOADS: usize = 6;

/// What `profile` does: times a step's kernels.
#[derive(Clone, Debug)]
pub struct ProfileStudy {
    /// The tokens of a step of prefill. `None` is a step of decode.
    pub prompt: Option<Tokens>,
    pub depths: Vec<Tokens>,
    /// How the cache is filled to a depth. `None` uses fast fill where that is known to give the
    /// same rates, and computes every token elsewhere.
    pub fill: Option<Fill>,
    /// The most time for each profile, once it has had three rounds.
    pub budget: Nanos,
}

impl Default for ProfileStudy {
    fn default() -> Self {
        Self {
            prompt: None,
            depths: vec![Tokens::ZERO],
            fill: None,
            budget: Nanos::from_millis(8000),
        }
    }
}

/// The hardware's peak memory bandwidth and arithmetic rate, with which the kernels are compared.
struct Peaks {
    /// This measures the CPU's peaks. Its buffer is large, so it is allocated only after the
    /// weights.
    cpu_probe: LazyCell<Option<CpuProbe>>,
    gpus: Vec<Ceiling>,
}

impl ProfileStudy {
    /// After an interruption, the record holds what there is.
    pub fn run(&self, cases: &[Case], runner: &Runner, command: &[String]) -> Result<Record> {
        self.run_with(cases, runner, command, &mut Unobserved)
    }

    /// As [`Self::run`], with an observer that can save the record at each checkpoint.
    pub fn run_with(
        &self,
        cases: &[Case],
        runner: &Runner,
        command: &[String],
        observer: &mut dyn Observer,
    ) -> Result<Record> {
        check_row_count(cases.len().saturating_mul(self.depths.len()))?;
        run_study(cases, runner, command, observer, |scheduler| {
            let mut rigs = Vec::new();
            for case in cases {
                for &depth in &self.depths {
                    let step = self.step(depth);
                    step.extent().validate()?;
                    let model = scheduler.model_index(case);
                    let rig = scheduler.add_rig(RigPlan::new(
                        model,
                        &case.settings,
                        RigKind::Profile(step),
                    ));
                    scheduler.add_row(rig, step.extent());
                    rigs.push(rig);
                }
            }
            let groups = scheduler.plan(&rigs, Sharing::Weights)?;
            scheduler.start(Sampling::default().telemetry_ns)?;
            let peaks = Peaks {
                cpu_probe: LazyCell::new(CpuProbe::new),
                gpus: peaks_of_gpus(scheduler.record),
            };
            groups.iter().try_for_each(|group| self.profile_group(scheduler, group, &peaks))
        })
    }

    fn step(&self, depth: Tokens) -> Step {
        match self.prompt {
            Some(tokens) => Step { phase: Phase::Prefill, tokens, depth, fill: self.fill },
            None => Step { phase: Phase::Decode, tokens: Tokens(1), depth, fill: self.fill },
        }
    }

    /// All rows go on until the last has enough, so that all meet the same state of the machine.
    fn profile_group(&self, scheduler: &mut Scheduler, group: &Group, peaks: &Peaks) -> Result<()> {
        scheduler.load(group, Reload::Workers);
        for row in scheduler.pending_rows(group) {
            if let Err(error) = self.list_kernels(scheduler, row, peaks) {
                scheduler.fail(row, &error)?;
            }
        }
        let for_all_rows = |time: Nanos| Nanos(time.0.saturating_mul(group.rigs.len() as u64));
        let deadline = scheduler.now() + for_all_rows(self.budget);
        let mut next_peak = scheduler.now();
        let compares_builds = compares_builds(scheduler, group);
        for round in 0.. {
            let mut rows = scheduler.pending_rows(group);
            let is_out_of_time = scheduler.now() >= deadline;
            let is_done = if compares_builds {
                let has_all_loads = is_out_of_time && round >= LEAST_LOADS * ROUNDS_PER_LOAD;
                rows.is_empty() || has_all_loads || round >= MOST_ROUNDS
            } else {
                rows.iter().all(|&row| has_enough(scheduler.record, row, is_out_of_time))
            };
            if is_done || scheduler.now() >= next_peak {
                scheduler.pause_workers();
                rows.iter().for_each(|&row| peaks.measure_cpu(scheduler.record, row));
                next_peak = scheduler.now() + for_all_rows(PEAK_INTERVAL);
            }
            if is_done {
                return scheduler.finish(&rows);
            }
            if compares_builds {
                if round % ROUNDS_PER_LOAD == 0 {
                    self.load_afresh(scheduler, group, peaks)?;
                }
                // A kernel's time depends a little on which build ran just before.
                rows = shuffled(scheduler, &rows);
            }
            for row in rows {
                if let Err(error) = self.time_steps(scheduler, row, peaks) {
                    scheduler.fail(row, &error)?;
                }
            }
            scheduler.finish_round()?;
        }
        Ok(())
    }

    fn load_afresh(&self, scheduler: &mut Scheduler, group: &Group, peaks: &Peaks) -> Result<()> {
        scheduler.load(group, Reload::Workers);
        let rows = shuffled(scheduler, &scheduler.pending_rows(group));
        scheduler.open_in_parallel(&rows)?;
        for row in shuffled(scheduler, &rows) {
            if let Err(error) = self.list_kernels(scheduler, row, peaks) {
                scheduler.fail(row, &error)?;
                continue;
            }
            let profile = profile_of(scheduler.record, row);
            profile.load_starts.push(profile.bursts.len());
        }
        Ok(())
    }

    /// Warms the row's rig up and lists its kernels. The first time, that begins the row's profile.
    fn list_kernels(&self, scheduler: &mut Scheduler, index: usize, peaks: &Peaks) -> Result<()> {
        let rig = scheduler.rig_of(index);
        let (listing, fill) = scheduler.measure(index, Activity::WarmUp, calls::List { rig })?;
        scheduler.mark_warm(rig);

        let Record { rows, profiles, .. } = &mut *scheduler.record;
        let position = match profiles.binary_search_by_key(&index, |profile| profile.row) {
            Ok(known) if profiles[known].listing.kernels == listing.kernels => return Ok(()),
            Ok(_) => return Err(Error::Check("the step has other kernels after a reload".into())),
            Err(position) => position,
        };
        let row = &mut rows[index];
        let step = self.step(row.test.n_depth);
        row.fill = Some(fill);
        // Until now the row's test covered a whole burst, so that the cache was planned large
        // enough. A pass holds only the burst's unobserved steps, so the test shrinks to those.
        row.test = step.test(step.count());
        let used_gpus = Vec::from_iter(row.effective.iter().flat_map(|effective| effective.gpus()));
        let mut ceilings = peaks.gpus.clone();
        ceilings.retain(|peak| used_gpus.iter().any(|gpu| gpu.device == peak.device));
        let (phase, steps) = (step.phase, step.count());
        let profile = Profile {
            row: index,
            phase,
            steps,
            listing,
            bursts: Vec::new(),
            load_starts: Vec::new(),
            ceilings,
        };
        profiles.insert(position, profile);
        Ok(())
    }

    /// One row's share of a round.
    fn time_steps(&self, scheduler: &mut Scheduler, index: usize, peaks: &Peaks) -> Result<()> {
        let rig = scheduler.rig_of(index);
        // Another row may have crashed the worker that this one shares.
        if !scheduler.is_warm(rig) {
            self.list_kernels(scheduler, index, peaks)?;
        }
        let phase = profile_of(scheduler.record, index).phase;
        let BurstTimes { plain_ns, kernels_ns } =
            scheduler.measure(index, phase.into(), calls::Burst { rig })?;

        let at_ns = scheduler.now();
        let row = &mut scheduler.record.rows[index];
        row.passes.push(vec![Sample {
            phase,
            tokens: row.test.length(),
            time_ns: plain_ns,
            at_ns,
        }]);
        profile_of(scheduler.record, index).bursts.push(kernels_ns);
        Ok(())
    }
}

impl Peaks {
    /// Measures the CPU with the row's threads, and keeps the best figures so far.
    fn measure_cpu(&self, record: &mut Record, row: usize) {
        let settings = &record.rows[row].settings;
        // The probe's threads are not pinned, so with a CPU mask they would measure other cores.
        // In an unoptimised build they would measure the slowness of their own code.
        if !settings.scheduling.cpus.is_empty() || env!("DYNO_OPT_LEVEL") == "0" {
            return;
        }
        let Some(probe) = &*self.cpu_probe else { return };
        let measured = probe.measure(settings.n_threads);
        let known = &mut profile_of(record, row).ceilings;
        match known.iter_mut().find(|peak| peak.device == measured.device) {
            Some(peak) => peak.raise_to(&measured),
            None => known.push(measured),
        }
    }
}

/// Measures the GPUs that any row may use. That needs free memory, so it comes before any load.
fn peaks_of_gpus(record: &Record) -> Vec<Ceiling> {
    let mut names = BTreeSet::new();
    for row in &record.rows {
        match (&row.memory, &row.settings.load.devices) {
            (Some(forecast), _) => {
                names.extend(forecast.devices.iter().map(|it| it.device.as_str()))
            }
            (None, Some(named)) => names.extend(named.iter().map(String::as_str)),
            // An engine without a forecast runs on the first GPU.
            (None, None) => names.extend(["CUDA0"]),
        }
    }
    names.into_iter().filter_map(peak::of_gpu).collect()
}

fn compares_builds(scheduler: &Scheduler, group: &Group) -> bool {
    let rows =
        Vec::from_iter(scheduler.pending_rows(group).into_iter().map(|row| scheduler.row(row)));
    rows.iter().any(|row| rows.iter().any(|other| row.differs_only_in_build_from(other)))
}

fn profile_of(record: &mut Record, row: usize) -> &mut Profile {
    let found = record.profiles.iter_mut().find(|profile| profile.row == row);
    found.expect("a row that has not failed has a profile")
}

fn has_enough(record: &Record, row: usize, is_out_of_time: bool) -> bool {
    let rounds = record.rows[row].passes.len();
    if rounds < LEAST_ROUNDS {
        return false;
    }
    if is_out_of_time || rounds >= MOST_ROUNDS {
        return true;
    }
    if rounds < TIGHT_ROUNDS {
        return false;
    }
    let profile = record.profiles.iter().find(|profile| profile.row == row);
    let overhead = profile.and_then(|profile| Breakdown::of(record, profile)?.overhead.interval);
    overhead.is_some_and(|(low, high)| high - low <= 2.0 * TIGHT)
}
