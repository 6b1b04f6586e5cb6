//! Runs the rows of the lanes that are loaded together: depth by depth, taking turns.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::de::DeserializeOwned;

use super::hosts::Hosts;
use super::lanes::{Lane, Loading};
use super::pace::{self, Pace, Step};
use super::sweep::{Event, Session};
use crate::error::{Error, Result};
use crate::record::{Activity, DriftProbe, Effective, Fill, Pass, Phase, Sample, Status};
use crate::units::{Nanos, Tokens};
use crate::worker::{Host, Request};

/// How long a row keeps its turn, unless one sample takes longer.
const TURN: Duration = Duration::from_millis(250);
const QUICK_REWIND: Duration = Duration::from_millis(2);

/// A lane while its wave runs.
struct Seat {
    lane: Lane,
    rig: Option<OpenRig>,
}

struct OpenRig {
    effective: Effective,
    has_run_long_prompt: bool,
}

/// A row at the current depth. It has no pace until its rig is open.
struct Player {
    seat: usize,
    row: usize,
    pace: Option<Pace>,
    /// Whether going back to its depth is work enough to keep out of its readings.
    refills: bool,
}

pub struct Wave<'a, 'b> {
    session: &'a mut Session<'b>,
    seats: Vec<Seat>,
    hosts: Hosts<'b>,
}

impl<'a, 'b> Wave<'a, 'b> {
    /// `inherited` is a host that already has the first lane's weights.
    pub fn new(session: &'a mut Session<'b>, lanes: Vec<Lane>, inherited: Option<Host>) -> Self {
        let mut hosts = Hosts::new(&lanes, session.models, Loading::Shared, |_| session.runner);
        hosts.replace(0, inherited);
        let seats = lanes.into_iter().map(|lane| Seat { lane, rig: None }).collect();
        Self { session, seats, hosts }
    }

    /// Returns the last lane's host, for the next wave to inherit.
    pub fn run(mut self) -> Result<Option<Host>> {
        let rows = &self.session.record.rows;
        let waiting: Vec<_> = (self.seats.iter().enumerate())
            .flat_map(|(seat, Seat { lane, .. })| lane.pending(rows).map(move |row| (seat, row)))
            .collect();
        let depths: BTreeSet<_> = waiting.iter().map(|&(_, row)| rows[row].test.n_depth).collect();
        for &depth in &depths {
            let here = waiting
                .iter()
                .filter(|&&(_, row)| self.session.record.rows[row].test.n_depth == depth);
            self.take_turns(
                here.map(|&(seat, row)| Player { seat, row, pace: None, refills: false }).collect(),
            )?;
        }
        for seat in 0..self.seats.len() {
            if depths.len() > 1 {
                self.probe_drift(seat)?;
            }
        }
        (0..self.seats.len()).for_each(|seat| self.close(seat));
        Ok(self.hosts.replace(self.seats.len() - 1, None))
    }

    fn take_turns(&mut self, mut players: Vec<Player>) -> Result<()> {
        loop {
            let rows = &self.session.record.rows;
            players.retain(|player| rows[player.row].status == Status::Pending);
            // A lost rig takes its rows' unfinished passes and warmth with it.
            for player in players.iter_mut().filter(|player| self.seats[player.seat].rig.is_none())
            {
                player.pace = None;
            }
            let progress = |player: &Player| {
                player.pace.as_ref().map_or(-1.0, |pace| pace.progress(&rows[player.row]))
            };
            let is_in_pass = |player: &Player| {
                player.pace.as_ref().is_some_and(|pace| !pace.is_between_passes())
            };
            let may_go = |player: &Player| {
                is_in_pass(player)
                    || !players.iter().any(|other| other.seat == player.seat && is_in_pass(other))
            };
            let candidates = (0..players.len()).filter(|&index| may_go(&players[index]));
            let Some(next) =
                candidates.min_by(|&a, &b| progress(&players[a]).total_cmp(&progress(&players[b])))
            else {
                return Ok(());
            };
            let under_way = players.iter().map(|player| progress(player).max(0.0)).sum();
            let Player { seat, row, .. } = players[next];
            self.session.notify(Event::Turn { row, under_way })?;

            if !self.open(seat, row)? || self.session.record.rows[row].status != Status::Pending {
                continue;
            }
            match self.play(&mut players[next]) {
                Ok(false) => {}
                Ok(true) => self.session.finish(row, Status::Ok)?,
                Err(error) => {
                    self.session.fail(row, &error)?;
                    self.close(seat);
                }
            }
        }
    }

    fn announce(&mut self, seat: usize, row: usize, activity: Activity) -> Result<()> {
        let effective = self.seats[seat].rig.as_ref().map(|rig| &rig.effective);
        self.hosts.announce(seat, &self.session.watch, row, activity, effective)
    }

    fn effective(&self, seat: usize) -> Option<&Effective> {
        self.seats[seat].rig.as_ref().map(|rig| &rig.effective)
    }

    fn ask<T: DeserializeOwned>(&mut self, seat: usize, request: Request) -> Result<T> {
        let reply = self.hosts.ask(seat, &self.session.watch, request);
        if self.hosts.is_vacant(seat) {
            let lost =
                self.seats.iter_mut().enumerate().filter(|(it, _)| self.hosts.share_one(seat, *it));
            lost.for_each(|(_, seat)| seat.rig = None);
        }
        reply
    }

    /// Opens the rig if it is not open. If that fails, the largest rows fail, and the rest try again.
    fn open(&mut self, seat: usize, asker: usize) -> Result<bool> {
        let Seat { lane, rig: None, .. } = &self.seats[seat] else { return Ok(true) };
        let rows = &self.session.record.rows;
        let Some(capacity) = lane.capacity(rows) else { return Ok(false) };
        let largest: Vec<_> =
            lane.pending(rows).filter(|&row| rows[row].test.context() == capacity).collect();
        let settings = lane.settings.clone();
        let input = settings.input_for(&self.session.models[lane.model].info.facts);
        let request = Request::Open { rig: seat, settings, input, capacity };
        match self
            .announce(seat, asker, Activity::Load)
            .and_then(|()| self.ask::<Effective>(seat, request))
        {
            Ok(effective) => {
                self.seats[seat].rig = Some(OpenRig { effective, has_run_long_prompt: false });
            }
            Err(error) => largest.into_iter().try_for_each(|row| self.session.fail(row, &error))?,
        }
        Ok(self.seats[seat].rig.is_some())
    }

    fn close(&mut self, seat: usize) {
        if self.seats[seat].rig.take().is_some() {
            // A host that cannot do this is gone, and its rigs with it.
            let _ = self.ask::<()>(seat, Request::Close { rig: seat });
        }
    }

    fn reach(&mut self, seat: usize, depth: Tokens) -> Result<Fill> {
        self.ask(seat, Request::Reach { rig: seat, depth, fill: self.session.sampling.fill })
    }

    fn sample(&mut self, seat: usize, phase: Phase, tokens: Tokens) -> Result<Sample> {
        let time_ns = self.ask(seat, Request::Sample { rig: seat, phase, tokens })?;
        Ok(Sample { phase, tokens, time_ns, at_ns: self.session.now() })
    }

    /// Fills the depth, which is no part of the row's budget, and notes what the row runs on.
    fn begin(&mut self, seat: usize, index: usize) -> Result<Pace> {
        self.announce(seat, index, Activity::Fill)?;
        let fill = self.reach(seat, self.session.record.rows[index].test.n_depth)?;
        self.session.pause()?;
        let least_run = self.session.watch.least_run(self.effective(seat)).into();
        let (Seat { lane, rig, .. }, Session { record, models, sampling, .. }) =
            (&self.seats[seat], &mut *self.session);
        let row = &mut record.rows[index];
        row.started.get_or_insert_with(Timestamp::now);
        row.input = Some(lane.settings.input_for(&models[lane.model].info.facts));
        row.fill = Some(fill);
        row.shared_allocation = self.seats.len() > 1;
        rig.iter().for_each(|rig| row.ran_on(rig.effective.clone(), &lane.settings.load.rpc));
        let budget = sampling.budget_ns.unwrap_or_else(|| pace::default_budget(lane.rows.len()));
        Ok(Pace::new(
            row.test,
            sampling,
            budget,
            rig.as_ref().is_some_and(|rig| rig.has_run_long_prompt),
        )
        .lasting(least_run))
    }

    /// Takes one turn, and returns whether the row is finished.
    fn play(&mut self, player: &mut Player) -> Result<bool> {
        let Player { seat, row, .. } = *player;
        let pace = match &mut player.pace {
            Some(pace) => pace,
            unset => {
                player.refills = self.session.record.rows[row].test.n_depth > Tokens::ZERO;
                unset.insert(self.begin(seat, row)?)
            }
        };
        // A delay is for cooling, so with one, each row runs to its end before the next begins.
        let length = if self.session.sampling.delay_ns > Nanos::ZERO {
            Duration::MAX
        } else {
            TURN.max(self.session.watch.least_run(self.effective(seat)))
        };
        let mut turn = Instant::now();
        loop {
            match pace.next(&self.session.record.rows[row]) {
                Step::Done => return Ok(true),
                Step::Rewind if turn.elapsed() >= length && pace.is_between_passes() => {
                    return Ok(false);
                }
                Step::Rewind => {
                    self.announce(
                        seat,
                        row,
                        if player.refills { Activity::Fill } else { pace.activity() },
                    )?;
                    let clock = Instant::now();
                    self.reach(seat, self.session.record.rows[row].test.n_depth)?;
                    player.refills = clock.elapsed() > QUICK_REWIND;
                    pace.rewound();
                    pace.spend(clock.elapsed().into());
                }
                Step::Sample(phase, tokens) => {
                    let activity = pace.activity();
                    self.announce(seat, row, activity)?;
                    let sample = self.sample(seat, phase, tokens)?;
                    // A turn of timed work is whole, so that its energy can be told.
                    if activity == Activity::WarmUp {
                        turn = Instant::now();
                    }
                    self.seats[seat].rig.iter_mut().for_each(|rig| {
                        rig.has_run_long_prompt |=
                            Pace::is_long(&sample) && rig.effective.is_cpu_only()
                    });
                    pace.spend(sample.time_ns);
                    let completed_pass = pace.file(sample, &mut self.session.record.rows[row]);
                    if completed_pass && self.session.record.rows[row].memory.is_none() {
                        self.session.record.rows[row].memory =
                            self.ask(seat, Request::Memory { rig: seat })?;
                    }
                    if turn.elapsed() >= length && !pace.is_between_passes() {
                        return Ok(false);
                    }
                }
            }
        }
    }

    /// Repeats a pass of the lane's first row, after all that ran since.
    fn probe_drift(&mut self, seat: usize) -> Result<()> {
        let (Seat { lane, rig, .. }, rows) = (&self.seats[seat], &self.session.record.rows);
        let first = lane
            .rows
            .iter()
            .copied()
            .filter(|&row| rows[row].status == Status::Ok)
            .min_by_key(|&row| rows[row].test.n_depth);
        // A reopened rig may be smaller than the first row, which has already finished.
        let fits = |row: &usize| {
            rig.as_ref().is_some_and(|rig| {
                rig.effective.n_ctx.is_none_or(|room| room >= rows[*row].test.context())
            })
        };
        let Some(row) = first.filter(fits) else { return Ok(()) };
        let (depth, spans) = (rows[row].test.n_depth, rows[row].passes[0].clone());
        let repeat = |wave: &mut Self| -> Result<Pass> {
            wave.reach(seat, depth)?;
            spans.iter().map(|span| wave.sample(seat, span.phase, span.tokens)).collect()
        };
        // The row was warm, and other shapes have run since.
        let warm_ups = pace::warm_ups_to_repeat(&rows[row]);
        match (0..warm_ups).try_for_each(|_| repeat(self).map(drop)).and_then(|()| repeat(self)) {
            Ok(pass) => self.session.record.drift.push(DriftProbe { row, pass }),
            Err(Error::Interrupted) => return Err(Error::Interrupted),
            // The rows stand without it.
            Err(_) => self.close(seat),
        }
        Ok(())
    }
}

impl Session<'_> {
    /// Waits for `--delay`.
    fn pause(&self) -> Result<()> {
        if self.sampling.delay_ns > Nanos::ZERO {
            self.watch.rest();
        }
        self.runner.interrupt.sleep(self.sampling.delay_ns)
    }
}
