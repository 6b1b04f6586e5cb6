//! The first stage of `tune`: drops the clearly slower of many candidates, after as few turns as that takes.

use super::paired::{self, SamplesByRow, total_time};
use super::slicing::RoundPlan;
use crate::error::Result;
use crate::measure::slice::Slice;
use crate::record::{Fill, Settings, Test};
use crate::scheduler::{Group, Reload, Scheduler};
use crate::stats;
use crate::units::{Nanos, Tokens};

/// Candidates warm up on a prompt of at most this length.
const SHORT_PROMPT: Tokens = Tokens(64);
/// After the short prompt, a candidate is dropped if one that differs only in its thread count is
/// this many times as fast.
const FAR_BEHIND: f64 = 1.5;
/// A candidate is dropped after a single turn if the leader is this many times as fast.
const BEHIND: f64 = 1.25;
/// After more turns, it is dropped if it is behind by this many standard errors of a difference.
const STANDARD_ERRORS: f64 = 2.5;
/// One slice of decode, or of a short prompt, is too short to judge a candidate by.
const LEAST_SHORT_TURNS: usize = 3;
const MOST_TURNS: usize = 200;

/// What the screening has found for one candidate.
pub struct Screened {
    pub row: usize,
    pub standing: Standing,
    /// The natural logarithm of its rate in each timed turn.
    log_rates: Vec<f64>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    /// Nothing shows that it is slower than the leader.
    Remains,
    DroppedOnShortPrompt,
    /// It was dropped after timed turns. The value is its rate divided by the leader's.
    Dropped(f64),
}

impl Screened {
    /// The logarithm of its typical rate. One that was never timed ranks last.
    fn log_rate(&self) -> f64 {
        stats::trimmed_mean(&self.log_rates).unwrap_or(f64::MIN)
    }

    fn remains(&self, scheduler: &Scheduler) -> bool {
        self.standing == Standing::Remains && scheduler.is_pending(self.row)
    }
}

/// Sorts the candidates of all groups with the fastest first, and drops those that are far behind
/// the leader of another group.
pub fn rank(candidates: &mut [Screened]) {
    candidates.sort_by(|a, b| {
        let is_dropped = |candidate: &Screened| candidate.standing != Standing::Remains;
        is_dropped(a).cmp(&is_dropped(b)).then(b.log_rate().total_cmp(&a.log_rate()))
    });
    let Some(leader) = candidates.first().map(Screened::log_rate) else { return };
    for candidate in candidates {
        let gap = leader - candidate.log_rate();
        if candidate.standing == Standing::Remains && gap > BEHIND.ln() {
            candidate.standing = Standing::Dropped((-gap).exp());
        }
    }
}

/// Lets the rows of one group take turns until only `keep` remain, or `budget` is spent. The budget
/// starts once a candidate could first be dropped. Rows that fail are left out of the result.
pub fn screen(
    scheduler: &mut Scheduler,
    group: &Group,
    fill: Option<Fill>,
    budget: Nanos,
    keep: usize,
) -> Result<Vec<Screened>> {
    scheduler.load(group, Reload::Workers);
    let rows = scheduler.pending_rows(group);
    let test = scheduler.row(rows[0]).test;
    let new = |&row| Screened { row, standing: Standing::Remains, log_rates: Vec::new() };
    let mut candidates = Vec::from_iter(rows.iter().map(new));

    let trial = RoundPlan::trial(Test { n_prompt: test.n_prompt.min(SHORT_PROMPT), ..test }, fill);
    let trials = paired::warm_up(scheduler, &rows, trial)?;
    let Some(fastest) = trials.values().map(|turn| total_time(turn)).min() else {
        return Ok(Vec::new());
    };
    let timing = paired::slice_timing(scheduler, std::slice::from_ref(group));
    let mut slice = RoundPlan::after_trial(trial, &[fastest.seconds()], 0.0, timing).slice;

    let has_long_prompt = test.n_prompt > SHORT_PROMPT;
    if has_long_prompt {
        drop_slow_thread_counts(scheduler, &mut candidates, trial, &trials)?;
        slice = Slice { test, warm_up_steps: 0, ..slice };
        // A GPU loads kernels anew for each size of batch, so it must warm up on the whole prompt
        // too.
        let mut on_gpu = remaining_rows(scheduler, &candidates);
        on_gpu.retain(|&row| scheduler.row(row).uses_gpu());
        paired::warm_up(scheduler, &on_gpu, slice)?;
    }

    let mut deadline = None;
    for turns in 1..=MOST_TURNS {
        take_timed_turns(scheduler, &mut candidates, slice)?;
        let may_drop = has_long_prompt || turns >= LEAST_SHORT_TURNS;
        let mut is_out_of_time = false;
        if may_drop {
            drop_slower(scheduler, &mut candidates, turns);
            let now = scheduler.now();
            is_out_of_time = now >= *deadline.get_or_insert(now + budget);
        }
        scheduler.finish_round()?;
        if is_out_of_time || remaining_rows(scheduler, &candidates).len() <= keep {
            break;
        }
    }
    candidates.retain(|candidate| scheduler.is_pending(candidate.row));
    Ok(candidates)
}

fn remaining_rows(scheduler: &Scheduler, candidates: &[Screened]) -> Vec<usize> {
    let remaining = candidates.iter().filter(|candidate| candidate.remains(scheduler));
    remaining.map(|candidate| candidate.row).collect()
}

/// A short prompt says nothing about batch sizes or placement, but much about threads. So each
/// candidate is set only against those that differ from it in nothing else.
fn drop_slow_thread_counts(
    scheduler: &mut Scheduler,
    candidates: &mut [Screened],
    trial: Slice,
    first_trials: &SamplesByRow,
) -> Result<()> {
    // The first trial may have included reading the weights from disk, so the faster of two counts.
    let second_trials = paired::warm_up(scheduler, &remaining_rows(scheduler, candidates), trial)?;
    let best_time = |row: usize| {
        let (first, second) = (first_trials.get(&row)?, second_trials.get(&row)?);
        Some(total_time(first).min(total_time(second)).seconds())
    };
    let apart_from_threads = |row: usize| {
        let plan = scheduler.rig(scheduler.rig_of(row));
        (plan.model, Settings { n_threads: 1, ..plan.settings.clone() })
    };
    for candidate in candidates {
        let Some(own_time) = best_time(candidate.row) else { continue };
        for &rival in second_trials.keys() {
            if apart_from_threads(rival) == apart_from_threads(candidate.row)
                && best_time(rival).is_some_and(|time| own_time / time > FAR_BEHIND)
            {
                candidate.standing = Standing::DroppedOnShortPrompt;
            }
        }
    }
    Ok(())
}

/// All of a candidate's turns in the screening make up one pass of its row.
fn take_timed_turns(
    scheduler: &mut Scheduler,
    candidates: &mut [Screened],
    slice: Slice,
) -> Result<()> {
    let mut turns = paired::timed_turns(scheduler, &remaining_rows(scheduler, candidates), slice)?;
    for candidate in candidates {
        let Some(samples) = turns.remove(&candidate.row) else { continue };
        let row = &mut scheduler.record.rows[candidate.row];
        candidate.log_rates.extend(row.rate_of(&samples).map(|rate| rate.0.ln()));
        match row.passes.last_mut() {
            Some(pass) => pass.extend(samples),
            None => row.passes.push(samples),
        }
    }
    Ok(())
}

/// Drops the candidates that are behind the leader by more than noise explains, and closes their rigs.
fn drop_slower(scheduler: &mut Scheduler, candidates: &mut [Screened], turns: usize) {
    let remaining = Vec::from_iter(candidates.iter_mut().filter(|it| it.remains(scheduler)));
    let leader = remaining.iter().map(|candidate| candidate.log_rate()).fold(f64::MIN, f64::max);
    let log_rates = Vec::from_iter(remaining.iter().map(|candidate| &candidate.log_rates[..]));
    let allowed_gap = match noise_of_one_turn(&log_rates) {
        Some(noise) => STANDARD_ERRORS * noise * (2.0 / turns as f64).sqrt(),
        None => BEHIND.ln(),
    };
    // Two loads with equal settings differ a little in speed too. These turns use only one load of
    // each candidate and cannot reveal that, so a small gap never drops a candidate.
    let allowed_gap = allowed_gap.max(stats::DEFAULT_MARGIN);
    for candidate in remaining {
        let gap = leader - candidate.log_rate();
        if gap > allowed_gap {
            candidate.standing = Standing::Dropped((-gap).exp());
            scheduler.close(scheduler.rig_of(candidate.row));
        }
    }
}

/// The standard deviation of a turn's log rate, once each candidate's own speed and the machine's
/// speed at each moment are taken out. `log_rates` has a list of equal length for each candidate.
fn noise_of_one_turn(log_rates: &[&[f64]]) -> Option<f64> {
    let candidates = log_rates.len();
    let turns = log_rates.first()?.len();
    if candidates < 2 || turns < 2 {
        return None;
    }
    let mean_of_turn =
        |turn: usize| log_rates.iter().map(|own| own[turn]).sum::<f64>() / candidates as f64;
    let mut sum_of_variances = 0.0;
    for own in log_rates {
        let residuals = Vec::from_iter((0..turns).map(|turn| own[turn] - mean_of_turn(turn)));
        sum_of_variances += stats::deviation(&residuals)?.powi(2);
    }
    Some((sum_of_variances / (candidates - 1) as f64).sqrt())
}
