//! A grid of tests over models and settings.

use jiff::Timestamp;

use super::lanes::{Lane, Loading};
use super::survey;
use super::turns::Wave;
use super::watch::Watch;
use super::{Case, Runner, begin, check_row_count, failure};
use crate::engine;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::record::{Machine, Record, Redactor, Row, Sampling, Settings, Status, Test};
use crate::telemetry::Clock;
use crate::units::Nanos;

/// What a sweep tells its observer, always between samples.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    /// Every model has passed its check, and measuring begins.
    Ready,
    /// A row gets its turn. The unfinished rows have done `under_way` rows' worth of work.
    Turn { row: usize, under_way: f64 },
    /// A row has its result, or has failed.
    Finished { row: usize },
}

type Observer<'a> = &'a mut dyn FnMut(&Record, Event) -> Result<()>;

/// What `bench` does: times every test on every case.
pub struct Sweep {
    record: Record,
    models: Vec<Model>,
    /// Each row's, with the host names that the record leaves out.
    settings: Vec<Settings>,
}

impl Sweep {
    /// Every test on every case. `command` goes into the record, without what is private.
    pub fn new(
        cases: &[Case],
        tests: &[Test],
        sampling: Sampling,
        command: &[String],
    ) -> Result<Self> {
        check_row_count(cases.len().saturating_mul(tests.len()))?;
        tests.iter().try_for_each(Test::validate)?;
        if sampling.repetitions == Some(0)
            || [sampling.budget_ns, sampling.telemetry_ns].contains(&Some(Nanos::ZERO))
        {
            return Err(Error::Usage(
                "repetitions, the budget and the telemetry interval must be above zero".into(),
            ));
        }
        let (mut record, models, indices) = begin(cases, command)?;
        record.sampling = Some(sampling);
        let mut settings = Vec::new();
        for (case, model) in cases.iter().zip(indices) {
            record.rows.extend(
                tests.iter().map(|&test| Row::new(model, Redactor::settings(&case.settings), test)),
            );
            settings.extend(tests.iter().map(|_| case.settings.clone()));
        }
        Ok(Self { record, models, settings })
    }

    /// The sweep that a record describes, from the start. `models` are the record's, in its order.
    pub fn of_record(record: &Record, models: Vec<Model>) -> Result<Self> {
        if record.sampling.is_none() {
            return Err(Error::Usage("only a record of `bench` can be resumed".into()));
        }
        check_row_count(record.rows.len())?;
        if record.rows.iter().any(|row| !row.settings.load.rpc.is_empty()) {
            return Err(Error::Usage(
                "records hold no host names; repeat the whole command with --resume".into(),
            ));
        }
        Ok(Self {
            record: record.clone(),
            models,
            settings: record.rows.iter().map(|row| row.settings.clone()).collect(),
        })
    }

    /// Whether `earlier` is a run of this very sweep.
    pub fn matches(&self, earlier: &Record) -> bool {
        let cases = |record: &Record| {
            Vec::from_iter(
                record
                    .rows
                    .iter()
                    .map(|row| (record.models[row.model].sha256, row.settings.clone(), row.test)),
            )
        };
        earlier.sampling == self.record.sampling && cases(earlier) == cases(&self.record)
    }

    /// Keeps the finished rows of an earlier run, so that `run` measures only the rest.
    pub fn resume(&mut self, mut earlier: Record) -> Result<()> {
        if !self.matches(&earlier) {
            return Err(Error::Usage(
                "that record is of another sweep; give its own flags, or only --resume".into(),
            ));
        }
        let (now, then) = (Machine::detect(), &earlier.machine);
        let is_same_machine = (&now.cpu, now.usable_cpus) == (&then.cpu, then.usable_cpus);
        if !is_same_machine
            || earlier.builds.iter().any(|build| *build != engine::build(build.engine))
        {
            return Err(Error::Usage("that record was begun on another CPU or engine build, so its rows would not compare".into()));
        }
        for (row, planned) in earlier.rows.iter_mut().zip(&self.record.rows) {
            if row.status != Status::Ok {
                *row = Row::new(planned.model, planned.settings.clone(), planned.test);
            }
        }
        self.record = earlier;
        Ok(())
    }

    /// What has been measured so far.
    pub fn record(&self) -> &Record {
        &self.record
    }

    /// Checks every model and row and notes each row's memory, without loading any weights.
    ///
    /// Returns the rows by the cache that they share, and the caches by what is loaded together.
    pub fn plan(&mut self, runner: &Runner) -> Result<Vec<Vec<Vec<usize>>>> {
        let waves = self.survey(runner)?;
        Ok(waves.into_iter().map(|wave| wave.into_iter().map(|lane| lane.rows).collect()).collect())
    }

    fn survey(&mut self, runner: &Runner) -> Result<Vec<Vec<Lane>>> {
        let rows = &mut self.record.rows;
        let lanes = Lane::group(rows, &self.settings);
        survey::plan(rows, lanes, &self.models, runner, Loading::Shared)
    }

    /// Measures the unfinished rows. After an error, the record holds what there is.
    pub fn run(&mut self, runner: &Runner, observer: Observer) -> Result<()> {
        let waves = self.survey(runner)?;
        let age = Timestamp::now().duration_since(self.record.created).unsigned_abs().into();
        let (sampling, clock) =
            (self.record.sampling.clone().unwrap_or_default(), Clock::starting_at(age));
        let watch = Watch::start(&mut self.record, sampling.telemetry_ns, clock, runner);
        let mut session = Session {
            record: &mut self.record,
            models: &self.models,
            settings: &self.settings,
            sampling,
            runner,
            observer,
            clock,
            watch,
        };
        session.notify(Event::Ready)?;

        let (mut waves, mut host) = (waves.into_iter().peekable(), None);
        while let Some(lanes) = waves.next() {
            let is_inherited = waves
                .peek()
                .zip(lanes.last())
                .is_some_and(|(next, last)| next[0].shares_host_with(last, Loading::Shared));
            host = Wave::new(&mut session, lanes, host.take()).run()?.filter(|_| is_inherited);
        }
        Ok(())
    }
}

/// A sweep while it runs.
pub(super) struct Session<'a> {
    pub record: &'a mut Record,
    pub models: &'a [Model],
    pub sampling: Sampling,
    pub runner: &'a Runner,
    settings: &'a [Settings],
    observer: &'a mut dyn FnMut(&Record, Event) -> Result<()>,
    clock: Clock,
    pub watch: Watch,
}

impl Session<'_> {
    pub fn now(&self) -> Nanos {
        self.clock.now()
    }

    pub fn notify(&mut self, event: Event) -> Result<()> {
        (self.observer)(self.record, event)
    }

    pub fn finish(&mut self, row: usize, status: Status) -> Result<()> {
        self.watch.rest();
        self.watch.file(self.record);
        self.record.rows[row].status = status;
        self.notify(Event::Finished { row })
    }

    pub fn fail(&mut self, row: usize, error: &Error) -> Result<()> {
        self.finish(row, failure(error, &self.settings[row])?)
    }
}

/// An interrupted row keeps its readings, as it does its passes.
impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.watch.file(self.record);
    }
}
