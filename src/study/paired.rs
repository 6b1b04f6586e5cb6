//! Rows of one test that take turns in short slices. `compare` and `tune` are made of this.
//!
//! Each row has a rig of its own. A row that meets an error is failed, and the others go on.

use std::collections::BTreeMap;
use std::time::Instant;

use rand::seq::SliceRandom;

use super::slicing::{RoundPlan, SliceTiming};
use crate::error::Result;
use crate::measure::slice::{Slice, Timed};
use crate::record::{Activity, Fill, Pass, Sample};
use crate::scheduler::{Group, Reload, Scheduler, warm_up};
use crate::units::{Nanos, Tokens};
use crate::worker::calls;

/// The samples of each row that had a turn, by the row's index.
pub type SamplesByRow = BTreeMap<usize, Vec<Sample>>;

pub fn total_time(samples: &[Sample]) -> Nanos {
    samples.iter().map(|sample| sample.time_ns).sum()
}

/// Chooses short or long turns for the rows of these groups.
pub fn slice_timing(scheduler: &Scheduler, groups: &[Group]) -> SliceTiming {
    let rigs = groups.iter().flat_map(|group| &group.rigs);
    SliceTiming::for_settings(&Vec::from_iter(rigs.map(|&rig| &scheduler.rig(rig).settings)))
}

/// The unfinished ones of these rows, in random order.
pub fn shuffled(scheduler: &Scheduler, rows: &[usize]) -> Vec<usize> {
    let mut order = Vec::from_iter(rows.iter().copied().filter(|&row| scheduler.is_pending(row)));
    order.shuffle(&mut rand::rng());
    order
}

/// Makes all rows compute their depth once any has not passed its check of fast fill. They are then
/// alike, and the check is not repeated in the new processes of each round.
fn with_common_fill(scheduler: &Scheduler, rows: &[usize], slice: Slice) -> Slice {
    let mut checks = rows.iter().filter_map(|&row| scheduler.row(row).fill_check);
    if checks.all(|check| check.is_passed) {
        slice
    } else {
        Slice { fill: Some(Fill::Computed), ..slice }
    }
}

/// One turn of one row. Returns `None` if the row failed.
fn take_turn(
    scheduler: &mut Scheduler,
    row: usize,
    slice: Slice,
    activity: Activity,
) -> Result<Option<Vec<Sample>>> {
    let call = calls::Slice { rig: scheduler.rig_of(row), slice };
    let Timed { spans, fill, fill_check } = match scheduler.measure(row, activity, call) {
        Ok(timed) => timed,
        Err(error) => {
            scheduler.fail(row, &error)?;
            return Ok(None);
        }
    };
    let row = &mut scheduler.record.rows[row];
    row.fill = fill.or(row.fill);
    row.fill_check = fill_check.or(row.fill_check);
    let at_ns = scheduler.now();
    let sample = |(phase, tokens, time_ns)| Sample { phase, tokens, time_ns, at_ns };
    Ok(Some(spans.into_iter().map(sample).collect()))
}

/// Gives each row one untimed turn, and more while its GPU is setting up. The samples go into the
/// rows' warm-up. Returns the samples of each row's last turn.
pub fn warm_up(scheduler: &mut Scheduler, rows: &[usize], slice: Slice) -> Result<SamplesByRow> {
    let mut last_turns = SamplesByRow::new();
    let mut spent: BTreeMap<usize, Nanos> = BTreeMap::new();
    let mut cold = rows.to_vec();
    let mut turns = 0;
    while !cold.is_empty() {
        turns += 1;
        for row in shuffled(scheduler, &std::mem::take(&mut cold)) {
            let slice = with_common_fill(scheduler, rows, slice);
            let Some(samples) = take_turn(scheduler, row, slice, Activity::WarmUp)? else {
                continue;
            };
            scheduler.record.rows[row].warmup.extend(&samples);
            let spent = spent.entry(row).or_default();
            *spent += total_time(&samples);
            if warm_up::is_gpu_setting_up(scheduler.row(row), turns, *spent) {
                cold.push(row);
            } else {
                scheduler.mark_warm(scheduler.rig_of(row));
            }
            last_turns.insert(row, samples);
        }
    }
    Ok(last_turns)
}

/// Gives each row one timed turn, in random order. The caller adds the samples to the record.
pub fn timed_turns(
    scheduler: &mut Scheduler,
    rows: &[usize],
    slice: Slice,
) -> Result<SamplesByRow> {
    let has_prompt = slice.test.n_prompt > Tokens::ZERO;
    let activity = if has_prompt { Activity::Prefill } else { Activity::Decode };
    let slice = with_common_fill(scheduler, rows, slice);
    let mut turns = SamplesByRow::new();
    for row in shuffled(scheduler, rows) {
        // Another row may have crashed the worker that this one shares. Its rig is then opened
        // anew, and a cold engine must not be timed.
        if !scheduler.is_warm(scheduler.rig_of(row)) {
            warm_up(scheduler, &[row], slice)?;
        }
        if scheduler.is_pending(row)
            && let Some(samples) = take_turn(scheduler, row, slice, activity)?
        {
            turns.insert(row, samples);
        }
    }
    Ok(turns)
}

/// The rounds of one test. A round loads every unfinished row in new processes, and adds one pass to each.
pub struct Rounds {
    groups: Vec<Group>,
    fill: Option<Fill>,
    /// The plan is made in the first round and then kept, so that all rounds time the same tokens.
    plan: Option<RoundPlan>,
}

impl Rounds {
    pub fn new(groups: Vec<Group>, fill: Option<Fill>) -> Self {
        Self { groups, fill, plan: None }
    }

    /// Whether the rows take turns within a round. If they do not all fit into memory together,
    /// their groups are loaded and measured one after another instead.
    pub fn are_interleaved(&self) -> bool {
        self.groups.len() <= 1
    }

    /// Runs one round. Its passes enter the record together, so that the record never holds a part
    /// of a round.
    pub fn run_one(&mut self, scheduler: &mut Scheduler) -> Result<()> {
        let mut groups = self.groups.clone();
        groups.shuffle(&mut rand::rng());
        let mut passes = BTreeMap::new();
        for group in &groups {
            passes.extend(self.measure_group(scheduler, group)?);
        }
        scheduler.unload();
        for (row, pass) in passes {
            scheduler.record.rows[row].passes.push(pass);
        }
        scheduler.finish_round()
    }

    fn measure_group(
        &mut self,
        scheduler: &mut Scheduler,
        group: &Group,
    ) -> Result<BTreeMap<usize, Pass>> {
        let mut passes: BTreeMap<usize, Pass> = BTreeMap::new();
        let rows = shuffled(scheduler, &scheduler.pending_rows(group));
        let Some(&first) = rows.first() else { return Ok(passes) };

        let rigs = rows.iter().map(|&row| scheduler.rig_of(row)).collect();
        scheduler.load(&Group { rigs, sharing: group.sharing }, Reload::Workers);
        let load_start = Instant::now();
        scheduler.open_in_parallel(&rows)?;
        let test = self.plan.map_or(scheduler.row(first).test, |plan| plan.slice.test);
        let trial = RoundPlan::trial(test, self.fill);
        let trials = warm_up(scheduler, &rows, trial)?;
        if trials.is_empty() {
            return Ok(passes);
        }

        let plan = *self.plan.get_or_insert_with(|| {
            let seconds = Vec::from_iter(trials.values().map(|turn| total_time(turn).seconds()));
            let load_seconds = load_start.elapsed().as_secs_f64() / rows.len() as f64;
            let timing = slice_timing(scheduler, &self.groups);
            RoundPlan::after_trial(trial, &seconds, load_seconds, timing)
        });
        for _ in 0..plan.turns {
            for (row, samples) in timed_turns(scheduler, &rows, plan.slice)? {
                passes.entry(row).or_default().extend(samples);
            }
        }
        Ok(passes)
    }
}
