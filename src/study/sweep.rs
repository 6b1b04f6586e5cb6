//! The study behind `bench`, which times every test on every model with every set of settings.

use super::row_limit::check_row_count;
use super::turns;
use crate::engine;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::record::{Machine, Record, Redactor, Row, Sampling, Settings, Status, Test};
use crate::scheduler::{
    Case, Group, Models, Observer, Reload, RigKind, RigPlan, Runner, Scheduler, Sharing,
    Unobserved, new_record,
};
use crate::units::Nanos;

/// What [`Sweep::run`] tells its observer, always between samples.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    /// Every model has passed its check, and measuring begins.
    Ready,
    /// A row gets its turn. `under_way` is for showing progress: it is the sum, over the unfinished
    /// rows, of the share of each that is done.
    Turn { row: usize, under_way: f64 },
    /// A row has its result, or has failed.
    Finished { row: usize },
}

/// Passes an observer's calls on as events.
struct EventObserver<'a>(&'a mut dyn FnMut(&Record, Event) -> Result<()>);

impl Observer for EventObserver<'_> {
    fn started(&mut self, record: &Record) -> Result<()> {
        self.0(record, Event::Ready)
    }

    fn turn_started(&mut self, record: &Record, row: usize, under_way: f64) -> Result<()> {
        self.0(record, Event::Turn { row, under_way })
    }

    fn row_finished(&mut self, record: &Record, row: usize) -> Result<()> {
        self.0(record, Event::Finished { row })
    }
}

/// One KV cache in the plan of a sweep.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlannedCache {
    /// Caches with the same number are in memory together. Numbers start at 0.
    pub group: usize,
    /// The rows that are timed in it.
    pub rows: Vec<usize>,
}

/// What `bench` does: times every test on every case.
pub struct Sweep {
    record: Record,
    models: Models,
    /// Each row's settings, with the names of the RPC servers that the record leaves out.
    settings: Vec<Settings>,
}

impl Sweep {
    /// Makes a sweep of every test on every case. `command` is the command line to note in the
    /// record, where user names, host names and tokens are masked.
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
        let (mut record, models) = new_record(cases, command)?;
        record.sampling = Some(sampling);
        let mut settings = Vec::new();
        for case in cases {
            let model = models.index_of(&case.model);
            for &test in tests {
                record.rows.push(Row::new(model, Redactor::settings(&case.settings), test));
                settings.push(case.settings.clone());
            }
        }
        Ok(Self { record, models, settings })
    }

    /// Makes the sweep that a record describes, so that it can be resumed. `models` are the models
    /// that the record lists, in the same order.
    pub fn of_record(record: &Record, models: Vec<Model>) -> Result<Self> {
        check_resumable(record)?;
        check_row_count(record.rows.len())?;
        if record.rows.iter().any(|row| !row.settings.load.rpc.is_empty()) {
            return Err(Error::Usage(
                "records hold no host names; repeat the whole command with --resume".into(),
            ));
        }
        Ok(Self {
            record: record.clone(),
            models: Models(models),
            settings: record.rows.iter().map(|row| row.settings.clone()).collect(),
        })
    }

    /// Whether `earlier` is a run of this very sweep.
    pub fn matches(&self, earlier: &Record) -> bool {
        let ours = &self.record;
        let is_same_row = |(our_row, their_row): (&Row, &Row)| {
            ours.models[our_row.model].sha256 == earlier.models[their_row.model].sha256
                && our_row.settings == their_row.settings
                && our_row.test == their_row.test
        };
        earlier.sampling == ours.sampling
            && earlier.rows.len() == ours.rows.len()
            && ours.rows.iter().zip(&earlier.rows).all(is_same_row)
    }

    /// Keeps the finished rows of an earlier run, so that `run` measures only the rest.
    pub fn resume(&mut self, mut earlier: Record) -> Result<()> {
        check_resumable(&earlier)?;
        if !self.matches(&earlier) {
            return Err(Error::Usage(
                "that record is of another sweep; give its own flags, or only --resume".into(),
            ));
        }
        let (now, then) = (Machine::detect(), &earlier.machine);
        let is_same_machine = now.cpu == then.cpu && now.usable_cpus == then.usable_cpus;
        // An external build is a part of the rows' settings, which have been compared.
        let mut bundled = earlier.builds.iter().filter(|build| build.external.is_none());
        let is_same_build = bundled.all(|build| *build == engine::build(build.engine));
        if !is_same_machine || !is_same_build {
            return Err(Error::Usage(
                "that record was begun on another CPU or engine build, so its rows would not compare"
                    .into(),
            ));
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
    /// Returns the caches that the sweep would use, in the order in which they would be loaded.
    pub fn plan(&mut self, runner: &Runner) -> Result<Vec<PlannedCache>> {
        let mut observer = Unobserved;
        let mut scheduler =
            Scheduler::new(&mut self.record, self.models.clone(), runner, &mut observer);
        let mut caches = Vec::new();
        for (number, group) in plan_rigs(&mut scheduler, &self.settings)?.iter().enumerate() {
            for &rig in &group.rigs {
                caches.push(PlannedCache { group: number, rows: scheduler.rig(rig).rows.clone() });
            }
        }
        Ok(caches)
    }

    /// Measures the unfinished rows. After an error, the record holds what there is.
    pub fn run(
        &mut self,
        runner: &Runner,
        observer: &mut dyn FnMut(&Record, Event) -> Result<()>,
    ) -> Result<()> {
        self.run_with(runner, &mut EventObserver(observer))
    }

    /// As [`Self::run`], with an observer that can also save the record at each checkpoint.
    pub fn run_with(&mut self, runner: &Runner, observer: &mut dyn Observer) -> Result<()> {
        let sampling = self.record.sampling.clone().unwrap_or_default();
        let mut scheduler = Scheduler::new(&mut self.record, self.models.clone(), runner, observer);
        let groups = plan_rigs(&mut scheduler, &self.settings)?;
        scheduler.start(sampling.telemetry_ns)?;
        for group in &groups {
            scheduler.load(group, Reload::Contexts);
            turns::measure_group(&mut scheduler, group, &sampling)?;
        }
        Ok(())
    }
}

fn check_resumable(record: &Record) -> Result<()> {
    if record.is_sweep() {
        return Ok(());
    }
    Err(Error::Usage("only a record of `bench` can be resumed".into()))
}

/// Gives the unfinished rows of each model and set of settings one rig to share, and plans those.
fn plan_rigs(scheduler: &mut Scheduler, settings: &[Settings]) -> Result<Vec<Group>> {
    let mut plans: Vec<RigPlan> = Vec::new();
    for (index, row) in scheduler.record.rows.iter().enumerate() {
        if row.status != Status::Pending {
            continue;
        }
        let serves =
            |plan: &&mut RigPlan| plan.model == row.model && plan.settings == settings[index];
        match plans.iter_mut().rfind(serves) {
            Some(plan) => plan.rows.push(index),
            None => {
                let plan = RigPlan::new(row.model, &settings[index], RigKind::Bench);
                plans.push(RigPlan { rows: vec![index], ..plan });
            }
        }
    }
    let rigs = Vec::from_iter(plans.into_iter().map(|plan| scheduler.add_rig(plan)));
    scheduler.plan(&rigs, Sharing::Weights)
}
