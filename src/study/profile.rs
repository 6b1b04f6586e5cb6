//! Profiles of one kind of step, with the cases and depths taking turns.

use std::cell::LazyCell;

use jiff::Timestamp;

use super::hosts::Hosts;
use super::lanes::{Lane, Loading};
use super::watch::Watch;
use super::{Case, Runner, begin, check_row_count, failure, survey};
use crate::error::{Error, Result};
use crate::measure::probe::{Burst, Step};
use crate::model::Model;
use crate::record::{
    Activity, Breakdown, Ceiling, Fill, Phase, Profile, Record, Redactor, Row, Sample, Sampling,
    Status,
};
use crate::telemetry::Clock;
use crate::telemetry::ceiling::{self, CpuProbe};
use crate::units::{Nanos, Tokens};
use crate::worker::Request;

const LEAST_BURSTS: usize = 3;
/// Beyond this, a record would grow and no figure would change.
const MOST_BURSTS: usize = 200;
/// A profile ends early once the observer's cost is known within this, from enough bursts.
const TIGHT: f64 = 0.005;
const TIGHT_BURSTS: usize = 30;
/// The hardware's limits are tried this often, since they drift as the steps do.
const CEILING_INTERVAL: Nanos = Nanos::from_millis(1000);

/// What `profile` does: times a step's kernels.
#[derive(Clone, Debug)]
pub struct ProfileStudy {
    /// The tokens of a step of prefill. `None` is a step of decode.
    pub prompt: Option<Tokens>,
    pub depths: Vec<Tokens>,
    /// `None` is a fast fill where that is known to change no rate.
    pub fill: Option<Fill>,
    /// The most time for each profile, once it has three bursts.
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

struct Stage<'a> {
    study: &'a ProfileStudy,
    record: &'a mut Record,
    models: &'a [Model],
    runner: &'a Runner,
    watch: Watch,
    clock: Clock,
    /// Made once the weights have their memory.
    probe: LazyCell<Option<CpuProbe>>,
    gpus: Vec<Ceiling>,
}

impl ProfileStudy {
    fn step(&self, depth: Tokens) -> Step {
        let phase = if self.prompt.is_some() { Phase::Prefill } else { Phase::Decode };
        Step { phase, tokens: self.prompt.unwrap_or(Tokens(1)), depth, fill: self.fill }
    }

    /// After an interruption, the record holds what there is.
    pub fn run(&self, cases: &[Case], runner: &Runner, command: &[String]) -> Result<Record> {
        check_row_count(cases.len().saturating_mul(self.depths.len()))?;
        let (mut record, models, indices) = begin(cases, command)?;
        let (clock, mut lanes) = (Clock::starting_at(Nanos::ZERO), Vec::new());
        for (Case { settings, .. }, model) in cases.iter().zip(indices) {
            for extent in self.depths.iter().map(|&depth| self.step(depth).extent()) {
                extent.validate()?;
                lanes.push(Lane::new(model, settings, record.rows.len()));
                record.rows.push(Row::new(model, Redactor::settings(settings), extent));
            }
        }
        let waves = survey::plan(&mut record.rows, lanes, &models, runner, Loading::Shared)?;
        let watch = Watch::start(&mut record, Sampling::default().telemetry_ns, clock, runner);
        let (probe, gpus) = (LazyCell::new(CpuProbe::new as _), ceiling::of_gpus());
        let mut stage = Stage {
            study: self,
            record: &mut record,
            models: &models,
            runner,
            watch,
            clock,
            probe,
            gpus,
        };
        match waves.iter().try_for_each(|lanes| stage.run(lanes)) {
            Ok(()) | Err(Error::Interrupted) => stage.watch.file(stage.record),
            Err(error) => return Err(error),
        }
        record.profiles.sort_by_key(|profile| profile.row);
        Ok(record)
    }
}

impl Stage<'_> {
    /// A row that fails may have taken a shared host with it, so the others start again.
    fn run(&mut self, lanes: &[Lane]) -> Result<()> {
        let earlier = self.record.profiles.len();
        loop {
            let is_pending =
                |lane: &&Lane| self.record.rows[lane.rows[0]].status == Status::Pending;
            let lanes = Vec::from_iter(lanes.iter().filter(is_pending).cloned());
            let Err((seat, error)) = self.attempt(&lanes) else { return Ok(()) };
            self.record.rows[lanes[seat].rows[0]].status = failure(&error, &lanes[seat].settings)?;
            self.record.profiles.truncate(earlier);
            lanes.iter().for_each(|lane| self.record.rows[lane.rows[0]].passes.clear());
        }
    }

    /// An error comes with its seat.
    fn attempt(&mut self, lanes: &[Lane]) -> Result<(), (usize, Error)> {
        let mut hosts = Hosts::new(lanes, self.models, Loading::Shared, |_| self.runner);
        let first = self.record.profiles.len();
        for (seat, lane) in lanes.iter().enumerate() {
            let profile = self.open(&mut hosts, seat, lane).map_err(|error| (seat, error))?;
            self.record.profiles.push(profile);
        }
        let (start, each) =
            (self.clock.now(), |time: Nanos| Nanos(time.0.saturating_mul(lanes.len() as u64)));
        let mut next_ceiling = start;
        // All go on until the last has enough, so that all meet the same state of the machine.
        loop {
            let is_late = self.clock.now() - start >= each(self.study.budget);
            let is_last =
                self.record.profiles[first..].iter().all(|it| self.has_enough(it, is_late));
            if is_last || self.clock.now() >= next_ceiling {
                hosts.rest(&self.watch);
                (first..self.record.profiles.len()).for_each(|index| self.try_ceiling(index));
                next_ceiling = self.clock.now() + each(CEILING_INTERVAL);
            }
            if is_last {
                lanes.iter().for_each(|lane| self.record.rows[lane.rows[0]].status = Status::Ok);
                return Ok(());
            }
            for seat in 0..lanes.len() {
                self.burst(&mut hosts, seat, first + seat).map_err(|error| (seat, error))?;
            }
        }
    }

    fn open(&mut self, hosts: &mut Hosts, seat: usize, lane: &Lane) -> Result<Profile> {
        let (index, settings) = (lane.rows[0], lane.settings.clone());
        let row = &mut self.record.rows[index];
        let (step, input) = (
            self.study.step(row.test.n_depth),
            settings.input_for(&self.models[lane.model].info.facts),
        );
        hosts.announce(seat, &self.watch, index, Activity::Load, None)?;
        let effective = hosts.ask(
            seat,
            &self.watch,
            Request::OpenProbe { rig: seat, settings, input, step },
        )?;
        hosts.announce(seat, &self.watch, index, Activity::WarmUp, Some(&effective))?;
        let (listing, fill) = hosts.ask(seat, &self.watch, Request::List { rig: seat })?;
        (row.started, row.input, row.fill) = (Some(Timestamp::now()), Some(input), Some(fill));
        row.test = step.test(step.count());
        let is_used = |gpu: &&Ceiling| effective.gpus().any(|placed| placed.device == gpu.device);
        let ceilings = self.gpus.iter().filter(is_used).cloned().collect();
        row.ran_on(effective, &lane.settings.load.rpc);
        Ok(Profile {
            row: index,
            phase: step.phase,
            steps: step.count(),
            listing,
            bursts: Vec::new(),
            ceilings,
        })
    }

    fn burst(&mut self, hosts: &mut Hosts, seat: usize, index: usize) -> Result<()> {
        let profile = &mut self.record.profiles[index];
        let (row, phase) = (&mut self.record.rows[profile.row], profile.phase);
        hosts.announce(seat, &self.watch, profile.row, phase.into(), row.effective.as_ref())?;
        let Burst { plain_ns, kernels_ns } =
            hosts.ask(seat, &self.watch, Request::Burst { rig: seat })?;
        let tokens = row.test.length();
        row.passes.push(vec![Sample { phase, tokens, time_ns: plain_ns, at_ns: self.clock.now() }]);
        profile.bursts.push(kernels_ns);
        Ok(())
    }

    fn try_ceiling(&mut self, index: usize) {
        let profile = &mut self.record.profiles[index];
        let settings = &self.record.rows[profile.row].settings;
        // The probe's threads are not pinned, so they would measure other cores; unoptimised, they
        // would measure their own code.
        if !settings.scheduling.cpus.is_empty() || env!("DYNO_OPT_LEVEL") == "0" {
            return;
        }
        let Some(tried) = self.probe.as_ref().map(|it| it.measure(settings.n_threads)) else {
            return;
        };
        match profile.ceilings.iter_mut().find(|known| known.device == tried.device) {
            Some(known) => known.raise_to(&tried),
            None => profile.ceilings.push(tried),
        }
    }

    fn has_enough(&self, profile: &Profile, is_late: bool) -> bool {
        let bursts = profile.bursts.len();
        let is_tight = || {
            let interval = Breakdown::of(self.record, profile).and_then(|it| it.overhead.interval);
            interval.is_some_and(|(low, high)| high - low <= 2.0 * TIGHT)
        };
        bursts >= LEAST_BURSTS
            && (is_late || bursts >= MOST_BURSTS || bursts >= TIGHT_BURSTS && is_tight())
    }
}
