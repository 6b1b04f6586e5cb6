//! The order of a sweep's samples: depth by depth, with the rows of each depth taking turns.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::pace::{self, Pace, Step};
use crate::error::{Error, Result};
use crate::record::{Activity, DriftProbe, Pass, Phase, Sample, Sampling, Status};
use crate::scheduler::{Group, Scheduler, warm_up};
use crate::units::{Nanos, Tokens};
use crate::worker::{RigId, calls};

/// How long a row keeps its turn, unless one sample takes longer.
const TURN: Duration = Duration::from_millis(250);
/// A rewind that is quicker than this stays part of the timed work in the telemetry. A slower one
/// gets readings of its own, as a fill.
const QUICK_REWIND: Duration = Duration::from_millis(2);
/// A rewind also stays part of the timed work if it takes at most this share of a pass. On a fast GPU,
/// the energy sensor needs an unbroken stretch of several passes. Without this rule, a model whose
/// rewind restores a copy of the cache would break every stretch, and get no energy figure.
const QUICK_SHARE_OF_PASS: f64 = 0.08;

/// An unfinished row at the current depth.
struct ActiveRow {
    index: usize,
    rig: RigId,
    /// Decides what the row samples next. It is `None` until the row's first turn.
    pace: Option<Pace>,
    /// Whether going back to its depth takes long enough to be labelled as a fill.
    rewinds_slowly: bool,
}

impl ActiveRow {
    fn is_in_pass(&self) -> bool {
        self.pace.as_ref().is_some_and(|pace| !pace.is_between_passes())
    }

    /// The share of the row's work that is done, from 0 to 1. It is `None` until the first turn.
    fn progress(&self, scheduler: &Scheduler) -> Option<f64> {
        self.pace.as_ref().map(|pace| pace.progress(scheduler.row(self.index)))
    }
}

/// Measures the rows of the group that is loaded.
pub fn measure_group(scheduler: &mut Scheduler, group: &Group, sampling: &Sampling) -> Result<()> {
    let mut by_depth: BTreeMap<Tokens, Vec<ActiveRow>> = BTreeMap::new();
    for index in scheduler.pending_rows(group) {
        let row =
            ActiveRow { index, rig: scheduler.rig_of(index), pace: None, rewinds_slowly: false };
        by_depth.entry(scheduler.row(index).test.n_depth).or_default().push(row);
    }
    let has_several_depths = by_depth.len() > 1;
    for rows in by_depth.into_values() {
        take_turns(scheduler, rows, sampling)?;
    }
    if has_several_depths {
        for &rig in &group.rigs {
            probe_drift(scheduler, rig, sampling)?;
        }
    }
    Ok(())
}

fn take_turns(
    scheduler: &mut Scheduler,
    mut rows: Vec<ActiveRow>,
    sampling: &Sampling,
) -> Result<()> {
    loop {
        rows.retain(|row| scheduler.is_pending(row.index));
        for row in &mut rows {
            if !scheduler.is_open(row.rig) {
                // The rig was closed or has crashed: discard the partial pass, and warm up again.
                row.pace = None;
            }
        }
        let Some(next) = next_to_go(scheduler, &rows, sampling) else { return Ok(()) };
        let under_way = rows.iter().filter_map(|row| row.progress(scheduler)).sum();
        let row = &mut rows[next];
        scheduler.start_turn(row.index, under_way)?;

        if let Err(error) = scheduler.open(row.index) {
            fail_largest_rows(scheduler, row.rig, &error)?;
            continue;
        }
        match take_turn(scheduler, row, sampling) {
            Ok(TurnEnd::RowGoesOn) => {}
            Ok(TurnEnd::RowIsFinished) => scheduler.finish(&[row.index])?,
            Err(error) => {
                scheduler.fail(row.index, &error)?;
                // After an error, the state of the cache is unknown.
                scheduler.close(row.rig);
            }
        }
    }
}

/// The row that is furthest behind goes next, so that all rows meet the same state of the machine.
fn next_to_go(scheduler: &Scheduler, rows: &[ActiveRow], sampling: &Sampling) -> Option<usize> {
    // A delay is for cooling down, so with one, each row runs to its end before the next begins.
    if sampling.delay_ns > Nanos::ZERO
        && let Some(begun) = rows.iter().position(|row| row.pace.is_some())
    {
        return Some(begun);
    }
    let mut next: Option<(usize, Option<f64>)> = None;
    for (position, row) in rows.iter().enumerate() {
        // Rows that share a cache can hand it over only between passes.
        let is_cache_taken = !row.is_in_pass()
            && rows.iter().any(|other| other.rig == row.rig && other.is_in_pass());
        let progress = row.progress(scheduler);
        if !is_cache_taken && next.is_none_or(|(_, least)| progress < least) {
            next = Some((position, progress));
        }
    }
    next.map(|(position, _)| position)
}

/// Handles a rig that did not open. Its cache may just have been too large, so only the rows that
/// need the largest cache fail. The others then try again with a smaller one.
fn fail_largest_rows(scheduler: &mut Scheduler, rig: RigId, error: &Error) -> Result<()> {
    let capacity = scheduler.rig(rig).capacity(&scheduler.record.rows);
    for row in scheduler.rig(rig).pending_rows(&scheduler.record.rows) {
        // A stall has nothing to do with size, and each further try would wait as long again.
        if scheduler.row(row).test.context() == capacity || matches!(error, Error::Stalled(_)) {
            scheduler.fail(row, error)?;
        }
    }
    Ok(())
}

enum TurnEnd {
    RowGoesOn,
    RowIsFinished,
}

fn take_turn(
    scheduler: &mut Scheduler,
    row: &mut ActiveRow,
    sampling: &Sampling,
) -> Result<TurnEnd> {
    let (index, rig) = (row.index, row.rig);
    let depth = scheduler.row(index).test.n_depth;
    let pace = match &mut row.pace {
        Some(pace) => pace,
        None => {
            row.rewinds_slowly = depth > Tokens::ZERO;
            row.pace.insert(begin_row(scheduler, index, sampling)?)
        }
    };
    let length = TURN.max(scheduler.energy_window(rig));
    let mut turn_start = Instant::now();
    loop {
        match pace.next(scheduler.row(index)) {
            Step::Done => return Ok(TurnEnd::RowIsFinished),
            Step::Rewind if turn_start.elapsed() >= length && pace.is_between_passes() => {
                return Ok(TurnEnd::RowGoesOn);
            }
            Step::Rewind => {
                let activity = if row.rewinds_slowly { Activity::Fill } else { pace.activity() };
                scheduler.label_next_calls(index, activity)?;
                let rewind_start = Instant::now();
                scheduler.call(calls::Reach { rig, depth, fill: sampling.fill })?;
                let rewind_time = rewind_start.elapsed();
                let last_pass = scheduler.row(index).passes.last().into_iter().flatten();
                let pass_time: Nanos = last_pass.map(|sample| sample.time_ns).sum();
                row.rewinds_slowly = rewind_time > QUICK_REWIND
                    && rewind_time.as_secs_f64() > QUICK_SHARE_OF_PASS * pass_time.seconds();
                pace.rewound();
                pace.spend(rewind_time.into());
            }
            Step::Sample(phase, tokens) => {
                let activity = pace.activity();
                scheduler.label_next_calls(index, activity)?;
                let sample = take_sample(scheduler, rig, phase, tokens)?;
                // Energy is measured over unbroken timed work, so the turn counts from the warm-up's end.
                if activity == Activity::WarmUp {
                    turn_start = Instant::now();
                }
                if warm_up::warms_up_prefill(scheduler.row(index), &sample) {
                    scheduler.mark_warm(rig);
                }
                pace.spend(sample.time_ns);
                let has_completed_pass = pace.add_sample(sample, &mut scheduler.record.rows[index]);
                if has_completed_pass && scheduler.row(index).memory.is_none() {
                    scheduler.record.rows[index].memory = scheduler.call(calls::Memory { rig })?;
                }
                if turn_start.elapsed() >= length && !pace.is_between_passes() {
                    return Ok(TurnEnd::RowGoesOn);
                }
            }
        }
    }
}

/// Fills the row's depth and waits for `--delay`. Neither counts against the row's budget.
fn begin_row(scheduler: &mut Scheduler, index: usize, sampling: &Sampling) -> Result<Pace> {
    let (rig, test) = (scheduler.rig_of(index), scheduler.row(index).test);
    let reach = calls::Reach { rig, depth: test.n_depth, fill: sampling.fill };
    let fill = scheduler.measure(index, Activity::Fill, reach)?;
    scheduler.record.rows[index].fill = Some(fill);
    if test.n_depth > Tokens::ZERO {
        scheduler.record.rows[index].fill_check = scheduler.call(calls::CheckOfFill { rig })?;
    }
    scheduler.sleep(sampling.delay_ns)?;

    let rows_on_rig = scheduler.rig(rig).rows.len();
    let budget = sampling.budget_ns.unwrap_or_else(|| pace::default_budget(rows_on_rig));
    let pace = Pace::new(test, sampling, budget, scheduler.is_warm(rig));
    Ok(pace.lasting_at_least(scheduler.energy_window(rig).into()))
}

fn take_sample(
    scheduler: &mut Scheduler,
    rig: RigId,
    phase: Phase,
    tokens: Tokens,
) -> Result<Sample> {
    let time_ns = scheduler.call(calls::Sample { rig, phase, tokens })?;
    Ok(Sample { phase, tokens, time_ns, at_ns: scheduler.now() })
}

/// Times a pass of the rig's shallowest row again, to see how far the machine has drifted since.
fn probe_drift(scheduler: &mut Scheduler, rig: RigId, sampling: &Sampling) -> Result<()> {
    let rows = scheduler.rig(rig).rows.iter().copied();
    let finished = rows.filter(|&row| scheduler.row(row).status == Status::Ok);
    let first = finished.min_by_key(|&row| scheduler.row(row).test.n_depth);
    let (Some(row), Some(effective)) = (first, scheduler.effective(rig)) else { return Ok(()) };
    // A rig that was opened again after a failure may be too small for a row that had finished.
    if effective.n_ctx.is_some_and(|room| room < scheduler.row(row).test.context()) {
        return Ok(());
    }
    match repeat_first_pass(scheduler, row, sampling) {
        Ok(pass) => scheduler.record.drift.push(DriftProbe { row, pass }),
        Err(Error::Interrupted) => return Err(Error::Interrupted),
        // The rows are valid without a figure for the drift.
        Err(_) => scheduler.close(rig),
    }
    Ok(())
}

fn repeat_first_pass(scheduler: &mut Scheduler, index: usize, sampling: &Sampling) -> Result<Pass> {
    let (rig, row) = (scheduler.rig_of(index), scheduler.row(index));
    let (depth, original) = (row.test.n_depth, row.passes[0].clone());
    // Tests of other sizes have run since the row warmed up. So it may need untimed passes first,
    // and only the last pass counts.
    let passes = warm_up::passes_before_repeat(row) + 1;
    let mut pass = Pass::new();
    for _ in 0..passes {
        scheduler.call(calls::Reach { rig, depth, fill: sampling.fill })?;
        pass.clear();
        for span in &original {
            pass.push(take_sample(scheduler, rig, span.phase, span.tokens)?);
        }
    }
    Ok(pass)
}
