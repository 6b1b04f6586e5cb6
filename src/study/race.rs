//! Rows of one test that take turns in short slices: what `compare` and `tune` are made of.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use rand::seq::SliceRandom;

use super::hosts::Hosts;
use super::lanes::{Lane, Loading};
use super::watch::Watch;
use super::{Runner, failure, pace, survey};
use crate::error::Result;
use crate::measure::slice::{Slice, Timed};
use crate::model::Model;
use crate::record::{Activity, Fill, Phase, Record, Row, Sample, Settings, Status, Test};
use crate::telemetry::Clock;
use crate::units::{Nanos, Tokens};
use crate::worker::Request;

/// Work that takes longer than this many seconds needs no lead.
const SHORT: f64 = 0.2;
/// Each side's time in a round, unless loading takes longer.
const ROUND: f64 = 0.1;
const CYCLES: (u32, u32) = (1, 64);
const WARM_UP_TOKENS: Tokens = Tokens(3);

/// What all races of a study share.
pub(super) struct Track<'a> {
    pub record: &'a mut Record,
    pub models: &'a [Model],
    pub runner: &'a Runner,
    /// For foreign lanes.
    pub other_runner: Option<&'a Runner>,
    pub fill: Option<Fill>,
    pub watch: Watch,
    pub clock: Clock,
}

/// Lanes of one row each, loaded together.
pub(super) struct Heat<'a> {
    pub lanes: Vec<Lane>,
    hosts: Hosts<'a>,
    is_open: Vec<bool>,
}

/// About how long the fastest side's untimed lead and its slice last, in seconds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tempo {
    lead: f64,
    slice: f64,
}

impl Tempo {
    /// The shorter the turns, the less noise. But where sides use the CPUs differently, each finds
    /// them in a state that is not its own, and takes a while to reach its rate.
    pub fn for_sides<'a>(mut lanes: impl Iterator<Item = &'a Lane>) -> Self {
        let usage = |lane: &Lane| {
            let Settings { engine, n_threads, scheduling, load, .. } = lane.settings.clone();
            (engine, n_threads, scheduling, load.devices, load.n_gpu_layers, load.n_cpu_moe)
        };
        let first = lanes.next().map(usage);
        match lanes.all(|lane| Some(usage(lane)) == first) {
            true => Self { lead: 0.002, slice: 0.01 },
            false => Self { lead: 0.03, slice: 0.05 },
        }
    }

    fn leads(self, each: f64) -> u32 {
        if each < SHORT { (self.lead / each).ceil() as u32 } else { 0 }
    }
}

/// How a round is cut up. It is the same for every side, so that all time the same tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Schedule {
    pub slice: Slice,
    pub cycles: u32,
}

impl Schedule {
    /// A slice from whose time a schedule can be made.
    pub fn trial(test: Test, fill: Option<Fill>) -> Slice {
        let lead = u32::from(test.n_prompt == Tokens::ZERO && test.n_gen > Tokens(1));
        Slice { test, stride: WARM_UP_TOKENS.min(test.n_gen - Tokens(lead)), lead, fill }
    }

    /// `seconds` are the sides' times for the trial, and `loading` is each one's time to get there.
    pub fn after(trial: Slice, seconds: &[f64], loading: f64, tempo: Tempo) -> Self {
        let (fastest, mean) = (
            seconds.iter().copied().fold(f64::MAX, f64::min),
            seconds.iter().sum::<f64>() / seconds.len() as f64,
        );
        let cycles =
            |each: f64| ((ROUND.max(loading) / each).round() as u32).clamp(CYCLES.0, CYCLES.1);
        let Test { n_prompt, n_gen, n_depth } = trial.test;
        if n_prompt > Tokens::ZERO {
            let lead = tempo.leads(fastest);
            // Loading took a whole trial, which is no reason to spend as much again.
            return Self { slice: Slice { lead, ..trial }, cycles: cycles(2.0 * mean) };
        }
        let per_token = |time: f64| time / f64::from(trial.stride.0);
        let lead = tempo.leads(per_token(fastest)).min(n_gen.0 / 2);
        let stride = ((tempo.slice / per_token(fastest)).round() as u32).clamp(1, n_gen.0 - lead);
        let cycles = cycles(per_token(mean) * f64::from(stride + lead));
        // A step's time grows with its position, so the middle of a generation stands for the whole.
        let window = Tokens(cycles * (stride + lead) + WARM_UP_TOKENS.0 + 1).min(n_gen);
        let test =
            Test { n_gen: window, n_depth: n_depth + Tokens((n_gen - window).0 / 2), n_prompt };
        Self { slice: Slice { test, stride: Tokens(stride), lead, fill: trial.fill }, cycles }
    }
}

impl<'a> Track<'a> {
    /// Checks each lane's one row, and groups the lanes by what fits in memory together.
    pub fn plan(&mut self, lanes: Vec<Lane>, loading: Loading) -> Result<Vec<Vec<Lane>>> {
        survey::plan(&mut self.record.rows, lanes, self.models, self.runner, loading)
    }

    pub fn row(&self, lane: &Lane) -> &Row {
        &self.record.rows[lane.rows[0]]
    }

    pub fn is_racing(&self, lane: &Lane) -> bool {
        self.row(lane).status == Status::Pending
    }

    pub fn heat(&self, lanes: Vec<Lane>, loading: Loading) -> Heat<'a> {
        let runner =
            |lane: &Lane| self.other_runner.filter(|_| lane.is_foreign).unwrap_or(self.runner);
        let hosts = Hosts::new(&lanes, self.models, loading, runner);
        Heat { is_open: vec![false; lanes.len()], lanes, hosts }
    }

    fn opening(&self, seat: usize, lane: &Lane, capacity: Tokens) -> Request {
        let input = lane.settings.input_for(&self.models[lane.model].info.facts);
        Request::Open { rig: seat, settings: lane.settings.clone(), input, capacity }
    }

    /// Loads at once are quicker, and draw alike on what free memory there is, whose layout changes rates.
    fn open_together(&mut self, heat: &mut Heat, capacity: Tokens) -> Result<()> {
        let lanes = heat.lanes.iter().enumerate();
        heat.hosts
            .start_together(lanes.map(|(seat, lane)| (seat, self.opening(seat, lane, capacity))));
        (0..heat.lanes.len())
            .try_for_each(|seat| self.ask::<()>(heat, seat, capacity, None).map(drop))
    }

    /// Opens a seat's rig with room for `capacity` if need be, and gives it the work. A failure fails its row.
    pub fn ask<T: serde::de::DeserializeOwned>(
        &mut self,
        heat: &mut Heat,
        seat: usize,
        capacity: Tokens,
        work: Option<(Activity, Request)>,
    ) -> Result<Option<T>> {
        let (Heat { lanes, hosts, is_open }, watch) = (heat, &self.watch);
        let (lane, index) = (&lanes[seat], lanes[seat].rows[0]);
        let open = self.opening(seat, lane, capacity);
        let row = &mut self.record.rows[index];
        let attempt = || {
            if !std::mem::replace(&mut is_open[seat], true) {
                hosts.announce(seat, watch, index, Activity::Load, None)?;
                row.ran_on(hosts.ask(seat, watch, open)?, &lane.settings.load.rpc);
                row.started.get_or_insert_with(Timestamp::now);
                row.input = Some(lane.settings.input_for(&self.models[lane.model].info.facts));
                row.shared_allocation |= lanes.len() > 1;
            }
            let Some((activity, request)) = work else { return Ok(None) };
            hosts.announce(seat, watch, index, activity, row.effective.as_ref())?;
            hosts.ask(seat, watch, request).map(Some)
        };
        let error = match attempt() {
            Ok(reply) => return Ok(reply),
            Err(error) => error,
        };
        self.record.rows[index].status = failure(&error, &lane.settings)?;
        if hosts.is_vacant(seat) {
            (0..lanes.len()).for_each(|other| is_open[other] &= !hosts.share_one(seat, other));
        }
        Ok(None)
    }

    /// Frees a seat's cache and buffers.
    pub fn close(&mut self, heat: &mut Heat, seat: usize) {
        if std::mem::take(&mut heat.is_open[seat]) {
            // A host that cannot do this is gone, and its rigs with it.
            let _ = heat.hosts.ask::<()>(seat, &self.watch, Request::Close { rig: seat });
        }
    }

    /// Gives each of these seats a slice, in random order, and their times. Timed ones extend the last pass.
    pub fn cycle(
        &mut self,
        heat: &mut Heat,
        seats: &[usize],
        slice: Slice,
        is_timed: bool,
    ) -> Result<Vec<(usize, f64)>> {
        let mut order =
            Vec::from_iter(seats.iter().copied().filter(|&it| self.is_racing(&heat.lanes[it])));
        order.shuffle(&mut rand::rng());
        let phase = if slice.test.n_prompt > Tokens::ZERO { Phase::Prefill } else { Phase::Decode };
        let (activity, mut times) =
            (if is_timed { phase.into() } else { Activity::WarmUp }, Vec::new());
        for seat in order {
            let capacity = self.row(&heat.lanes[seat]).test.context();
            let reply = self.ask(
                heat,
                seat,
                capacity,
                Some((activity, Request::Slice { rig: seat, slice })),
            )?;
            let Some(Timed { spans, fill }) = reply else { continue };
            let (row, at_ns) = (&mut self.record.rows[heat.lanes[seat].rows[0]], self.clock.now());
            let samples = spans.into_iter().map(|(phase, tokens, time_ns)| Sample {
                phase,
                tokens,
                time_ns,
                at_ns,
            });
            let samples = Vec::from_iter(samples);
            times.push((seat, samples.iter().map(|it| it.time_ns).sum::<Nanos>().seconds()));
            row.fill = fill.or(row.fill);
            match row.passes.last_mut() {
                Some(pass) if is_timed => pass.extend(samples),
                _ => row.warmup.extend(samples),
            }
        }
        Ok(times)
    }

    /// An untimed slice for each seat, and more while its device is setting up. Gives each one's last time.
    pub fn warm_up(
        &mut self,
        heat: &mut Heat,
        seats: &[usize],
        trial: Slice,
    ) -> Result<Vec<(usize, f64)>> {
        let (mut cold, mut all) = (seats.to_vec(), BTreeMap::<_, Vec<f64>>::new());
        while !cold.is_empty() {
            let times = self.cycle(heat, &cold, trial, false)?;
            cold.clear();
            for (seat, time) in times {
                let own = all.entry(seat).or_default();
                own.push(time);
                let spent = Duration::from_secs_f64(own.iter().sum()).into();
                cold.extend(
                    pace::is_setting_up(self.row(&heat.lanes[seat]), own.len(), spent)
                        .then_some(seat),
                );
            }
        }
        Ok(all.into_iter().filter_map(|(seat, times)| Some((seat, *times.last()?))).collect())
    }

    pub fn start_pass(&mut self, heat: &Heat, seats: &[usize]) {
        seats
            .iter()
            .for_each(|&seat| self.record.rows[heat.lanes[seat].rows[0]].passes.push(Vec::new()));
    }

    /// One pass of every lane that still races, in new processes. The first round makes the schedule.
    pub fn round(&mut self, waves: &[Vec<Lane>], schedule: &mut Option<Schedule>) -> Result<()> {
        let mut order = Vec::from_iter(waves);
        order.shuffle(&mut rand::rng());
        for wave in order {
            let mut lanes =
                Vec::from_iter(wave.iter().filter(|lane| self.is_racing(lane)).cloned());
            lanes.shuffle(&mut rand::rng());
            let Some(test) = lanes.first().map(|lane| self.row(lane).test) else { continue };
            let (seats, start) = (Vec::from_iter(0..lanes.len()), Instant::now());
            let mut heat = self.heat(lanes, Loading::Paired);
            self.open_together(&mut heat, test.context())?;
            let trial = Schedule::trial(schedule.map_or(test, |known| known.slice.test), self.fill);
            let times =
                Vec::from_iter(self.warm_up(&mut heat, &seats, trial)?.into_iter().map(|it| it.1));
            if times.is_empty() {
                continue;
            }
            let loading = start.elapsed().as_secs_f64() / seats.len() as f64;
            let Schedule { slice, cycles } = *schedule.get_or_insert_with(|| {
                Schedule::after(trial, &times, loading, Tempo::for_sides(waves.iter().flatten()))
            });
            self.start_pass(&heat, &seats);
            (0..cycles).try_for_each(|_| self.cycle(&mut heat, &seats, slice, true).map(drop))?;
            self.watch.rest();
        }
        Ok(())
    }

    pub fn finish(&mut self, lane: &Lane) {
        if self.is_racing(lane) {
            self.record.rows[lane.rows[0]].status = Status::Ok;
        }
    }
}

/// An interrupted row keeps its readings, as it does its samples.
impl Drop for Track<'_> {
    fn drop(&mut self) {
        self.watch.rest();
        self.watch.file(self.record);
        self.record.rows.iter_mut().for_each(|row| row.passes.retain(|pass| !pass.is_empty()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_of_decode_stay_in_the_middle_of_the_generation() {
        for (generation, per_token) in
            [(128, 0.005), (128, 0.2), (2048, 0.001), (2, 0.001), (1, 0.001)]
        {
            let trial = Schedule::trial(Test::decode(generation).at_depth(1000), None);
            let Schedule { slice, cycles } = Schedule::after(
                trial,
                &[per_token * f64::from(trial.stride.0)],
                0.1,
                Tempo { lead: 0.03, slice: 0.05 },
            );
            let (before, after) =
                (slice.test.n_depth.0 - 1000, 1000 + generation - slice.test.context().0);
            assert!(before.abs_diff(after) <= 1 && cycles >= 1, "{slice:?}");
            assert!(
                slice.stride > Tokens::ZERO
                    && slice.stride + Tokens(slice.lead) <= slice.test.n_gen
            );
        }
    }
}
