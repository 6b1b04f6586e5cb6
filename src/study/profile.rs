//! Profiles of one kind of step, with the cases and depths taking turns.

use std::collections::BTreeMap;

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

#[derive(Clone, Debug)]
pub struct ProfileStudy {
    /// The tokens of a step of prefill. `None` is a step of decode.
    pub prompt: Option<Tokens>,
    pub depths: Vec<Tokens>,
    /// `None` is a fast fill where that is known to change no rate.
    pub fill: Option<Fill>,
    /// The most time for each profile's steps, once it has three bursts.
    pub budget: Nanos,
}

impl Default for ProfileStudy {
    fn default() -> Self {
        Self {
            prompt: None,
            depths: vec![Tokens::ZERO],
            fill: None,
            budget: Nanos::from_millis(5000),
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
    probe: CpuProbe,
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
                lanes.push(Lane {
                    model,
                    settings: settings.clone(),
                    rows: vec![record.rows.len()],
                });
                record.rows.push(Row::new(model, Redactor::settings(settings), extent));
            }
        }
        let waves = survey::plan(&mut record.rows, lanes, &models, runner, Loading::Shared)?;
        let watch = Watch::start(&mut record, Sampling::default().telemetry_ns, clock, runner);
        let (probe, gpus) = (CpuProbe::new()?, ceiling::of_gpus());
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
    fn run(&mut self, lanes: &[Lane]) -> Result<()> {
        let mut hosts = Hosts::shared(self.runner, self.models, lanes);
        // By seat, each one's place among the record's profiles.
        let mut open = BTreeMap::new();
        for (seat, lane) in lanes.iter().enumerate() {
            match self.open(&mut hosts, seat, lane) {
                Ok(profile) => {
                    open.insert(seat, self.record.profiles.len());
                    self.record.profiles.push(profile);
                }
                Err(error) => {
                    self.record.rows[lane.rows[0]].status = failure(&error, &lane.settings)?
                }
            }
        }
        let mut next_ceiling = self.clock.now();
        // All go on until the last has enough, so that all meet the same state of the machine.
        loop {
            let is_last = open.values().all(|&index| self.has_enough(&self.record.profiles[index]));
            if is_last || self.clock.now() >= next_ceiling {
                hosts.rest(&self.watch);
                open.values().for_each(|&index| self.try_ceiling(index));
                next_ceiling = self.clock.now() + Nanos(CEILING_INTERVAL.0 * open.len() as u64);
            }
            for (seat, index) in open.clone() {
                let row = self.record.profiles[index].row;
                if is_last {
                    self.record.rows[row].status = Status::Ok;
                } else if let Err(error) = self.burst(&mut hosts, seat, index) {
                    self.record.rows[row].status = failure(&error, &lanes[seat].settings)?;
                    open.remove(&seat);
                }
            }
            if is_last {
                return Ok(());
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
        let tried = self.probe.measure(self.record.rows[profile.row].settings.n_threads);
        match profile.ceilings.iter_mut().find(|known| known.device == tried.device) {
            Some(known) => known.raise_to(&tried),
            None => profile.ceilings.push(tried),
        }
    }

    fn has_enough(&self, profile: &Profile) -> bool {
        let bursts = profile.bursts.len();
        let observed: Nanos = profile.bursts.iter().flatten().copied().sum();
        let spent = observed + self.record.rows[profile.row].measured_time();
        let is_tight = || {
            let interval = Breakdown::of(self.record, profile).and_then(|it| it.overhead.interval);
            interval.is_some_and(|(low, high)| high - low <= 2.0 * TIGHT)
        };
        bursts >= LEAST_BURSTS
            && (spent >= self.study.budget
                || bursts >= MOST_BURSTS
                || bursts >= TIGHT_BURSTS && is_tight())
    }
}
