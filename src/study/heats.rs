//! Drops the clearly slower of many candidates after as few slices as that takes.

use super::lanes::{Lane, Loading};
use super::race::{Heat, Schedule, Tempo, Track};
use crate::error::Result;
use crate::record::{Settings, Test};
use crate::stats;
use crate::units::Tokens;

/// The warm-up's prompt.
const SHORT_PROMPT: Tokens = Tokens(64);
/// How far behind a candidate must be to be dropped on the warm-up, and on a single slice.
const FAR_BEHIND: f64 = 1.5;
const BEHIND: f64 = 1.25;
/// Afterwards, in standard errors of a difference.
const CLEARLY: f64 = 2.5;
const MOST_CYCLES: usize = 200;

pub(super) struct Standing {
    pub lane: Lane,
    /// Of its rates, by the logarithm.
    mean: f64,
    /// Set if it was dropped: its rate over the leader's, unless that was on a short prompt.
    pub behind: Option<Option<f64>>,
}

/// Sorts the fastest of all waves first, and drops those that another wave's leader leaves behind.
pub(super) fn rank(standings: &mut [Standing]) {
    standings.sort_by(|a, b| {
        a.behind.is_some().cmp(&b.behind.is_some()).then(b.mean.total_cmp(&a.mean))
    });
    let leader = standings.first().map_or(0.0, |first| first.mean);
    for standing in standings.iter_mut().filter(|it| leader - it.mean > BEHIND.ln()) {
        standing.behind.get_or_insert(Some((standing.mean - leader).exp()));
    }
}

/// The scatter of one slice, from what neither its candidate nor its cycle explains.
fn noise(logs: &[&Vec<f64>]) -> Option<f64> {
    let (candidates, cycles) = (logs.len(), logs.first()?.len());
    let of_cycle =
        |cycle: usize| logs.iter().map(|own| own[cycle]).sum::<f64>() / candidates as f64;
    let squares = logs.iter().map(|own| {
        let rest = Vec::from_iter(own.iter().enumerate().map(|(cycle, log)| log - of_cycle(cycle)));
        Some(stats::deviation(&rest)?.powi(2))
    });
    let variance = squares.sum::<Option<f64>>()? / (candidates - 1) as f64;
    (cycles > 1).then(|| variance.sqrt())
}

/// Each seat's rate in a cycle, by the logarithm and up to a constant.
fn speeds(heat: &Heat, times: Vec<(usize, f64)>) -> Vec<(usize, f64)> {
    let speed =
        |seat: usize, time: f64| (f64::from(heat.lanes[seat].settings.n_parallel) / time).ln();
    times.into_iter().map(|(seat, time)| (seat, speed(seat, time))).collect()
}

/// Races one wave until `keep` are left, or `seconds` after each has had a slice. Failed lanes are left out.
pub(super) fn run(
    track: &mut Track,
    lanes: Vec<Lane>,
    seconds: f64,
    keep: usize,
) -> Result<Vec<Standing>> {
    let test = track.row(&lanes[0]).test;
    let mut heat = track.heat(lanes, Loading::Shared);
    let mut behind = vec![None; heat.lanes.len()];
    let all = Vec::from_iter(0..heat.lanes.len());

    let trial =
        Schedule::trial(Test { n_prompt: test.n_prompt.min(SHORT_PROMPT), ..test }, track.fill);
    let times = track.warm_up(&mut heat, &all, trial)?;
    let Some(fastest) = times.iter().map(|it| it.1).reduce(f64::min) else { return Ok(Vec::new()) };
    let mut slice =
        Schedule::after(trial, &[fastest], 0.0, Tempo::for_sides(heat.lanes.iter())).slice;
    if test.n_prompt > SHORT_PROMPT {
        (slice.test, slice.lead) = (test, 0);
        // A short prompt says nothing of batch sizes or placement, but much of threads. The first paid for loading.
        let again = track.cycle(&mut heat, &all, trial, false)?;
        let best = |&(seat, time): &(usize, f64)| {
            (seat, times.iter().filter(|it| it.0 == seat).fold(time, |best, it| best.min(it.1)))
        };
        let warm = speeds(&heat, again.iter().map(best).collect());
        let rest = |seat: usize| {
            (heat.lanes[seat].model, Settings { n_threads: 1, ..heat.lanes[seat].settings.clone() })
        };
        for &(seat, speed) in &warm {
            let leader = warm
                .iter()
                .filter(|it| rest(it.0) == rest(seat))
                .fold(speed, |best, it| best.max(it.1));
            behind[seat] = (leader - speed > FAR_BEHIND.ln()).then_some(None);
        }
        // A GPU sets up again for each shape.
        let is_cold =
            |seat: &usize| behind[*seat].is_none() && track.row(&heat.lanes[*seat]).uses_gpu();
        let cold = Vec::from_iter(all.iter().copied().filter(is_cold));
        track.warm_up(&mut heat, &cold, slice)?;
    }

    let (mut logs, mut end) = (vec![Vec::new(); all.len()], None);
    let racing = |track: &Track, heat: &Heat, behind: &[Option<Option<f64>>]| {
        Vec::from_iter(
            all.iter()
                .copied()
                .filter(|&it| behind[it].is_none() && track.is_racing(&heat.lanes[it])),
        )
    };
    track.start_pass(&heat, &all);
    for cycles in 1..=MOST_CYCLES {
        let seats = racing(track, &heat, &behind);
        let times = track.cycle(&mut heat, &seats, slice, true)?;
        speeds(&heat, times).into_iter().for_each(|(seat, speed)| logs[seat].push(speed));

        let seats = racing(track, &heat, &behind);
        let means =
            Vec::from_iter(seats.iter().filter_map(|&seat| stats::trimmed_mean(&logs[seat])));
        let leader = means.iter().copied().fold(f64::MIN, f64::max);
        let scatter = noise(&Vec::from_iter(seats.iter().map(|&seat| &logs[seat])));
        let allowed = scatter.map_or(BEHIND.ln(), |it| CLEARLY * it * (2.0 / cycles as f64).sqrt());
        // Two allocations of one set-up differ too, which these slices cannot show.
        let allowed = allowed.max(stats::DEFAULT_MARGIN);
        // One slice of decode is too short to be judged by.
        let may_drop = cycles >= 3 || test.n_prompt > SHORT_PROMPT;
        for (&seat, mean) in
            seats.iter().zip(means).filter(|(_, mean)| may_drop && leader - mean > allowed)
        {
            behind[seat] = Some(Some((mean - leader).exp()));
            track.close(&mut heat, seat);
        }
        let now = track.clock.now().seconds();
        if racing(track, &heat, &behind).len() <= keep
            || may_drop && now >= *end.get_or_insert(now + seconds)
        {
            break;
        }
    }
    track.watch.rest();
    let standing = |((lane, logs), behind): ((Lane, Vec<f64>), _)| {
        let tokens = if test.n_prompt > Tokens::ZERO { test.length() } else { slice.stride };
        let mean =
            stats::trimmed_mean(&logs).map_or(f64::MIN, |mean| mean + f64::from(tokens.0).ln());
        track.is_racing(&lane).then_some(Standing { lane, mean, behind })
    };
    Ok(heat.lanes.into_iter().zip(logs).zip(behind).filter_map(standing).collect())
}
