//! The one scheduler behind every study. It plans what fits into memory, loads it, passes calls to
//! the workers, and reopens what a crash has closed. It also assigns each sensor reading to a row
//! and an activity, which is called labelling, and tells the observer when the record can be saved.
//!
//! A study adds rows and rigs, calls [`Scheduler::plan`] and [`Scheduler::start`], and then for
//! each group calls [`Scheduler::load`] and [`Scheduler::measure`] until it has enough.
//! docs/glossary.md defines row, rig, group and worker.

mod case;
mod free_memory;
mod grouping;
mod monitor;
mod observer;
mod planner;
mod planning;
mod rig;
mod runner;
mod status;
pub(crate) mod warm_up;
mod workers;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use jiff::Timestamp;

pub use case::Case;
pub(crate) use case::{Models, new_record};
use monitor::Monitor;
pub use observer::Observer;
pub(crate) use observer::{EachRound, Unobserved};
pub(crate) use rig::{Group, RigKind, RigPlan, Sharing};
use rig::{OpenRig, WorkerKey};
pub use runner::Runner;
pub(crate) use status::failure;
use workers::{OpenRigState, Workers};

use crate::builds::Build;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::record::{Activity, Effective, Record, Redactor, Row, Status, Test};
use crate::telemetry::Clock;
use crate::units::Nanos;
use crate::worker::calls::{self, Call, RigCall};
use crate::worker::{RigId, StallLimit};

/// The record is offered for saving this often. That can be late by one turn of 250 ms, so a killed
/// program still loses at most the last second.
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(700);

/// How much is loaded anew for a group.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reload {
    /// Everything, in new processes. Two loads of one model can differ in speed by a few percent,
    /// and a comparison must see that as noise.
    Workers,
    /// Only the rigs are opened anew. A worker that suits them stays, and on llama.cpp it keeps its
    /// weights loaded.
    Contexts,
}

pub(crate) struct Scheduler<'a> {
    pub record: &'a mut Record,
    observer: &'a mut dyn Observer,
    workers: Workers<'a>,
    clock: Clock,
    rigs: Vec<RigPlan>,
    rig_of_row: HashMap<usize, RigId>,
    /// The rigs that may be opened now.
    loaded: Group,
    has_started: bool,
    last_checkpoint: Instant,
}

/// Runs a study on a new record for these cases. An interruption ends it with what it has measured.
pub(crate) fn run_study(
    cases: &[Case],
    runner: &Runner,
    command: &[String],
    observer: &mut dyn Observer,
    study: impl FnOnce(&mut Scheduler) -> Result<()>,
) -> Result<Record> {
    let (mut record, models) = new_record(cases, command)?;
    let ended = study(&mut Scheduler::new(&mut record, models, runner, observer));
    match ended {
        Ok(()) | Err(Error::Interrupted) => Ok(record),
        Err(error) => Err(error),
    }
}

fn note_build(record: &mut Record, build: &Build) {
    if record.builds.iter().all(|known| known.name() != Some(build.name())) {
        record.builds.push(build.description());
    }
}

// Rows and rigs.
impl<'a> Scheduler<'a> {
    pub fn new(
        record: &'a mut Record,
        models: Models,
        runner: &'a Runner,
        observer: &'a mut dyn Observer,
    ) -> Self {
        for build in &runner.builds {
            note_build(record, build);
        }
        let age = Timestamp::now().duration_since(record.created).unsigned_abs();
        Self {
            record,
            observer,
            workers: Workers::new(runner, models),
            clock: Clock::starting_at(age.into()),
            rigs: Vec::new(),
            rig_of_row: HashMap::new(),
            loaded: Group::default(),
            has_started: false,
            last_checkpoint: Instant::now(),
        }
    }

    /// The index that a case's model has in the record.
    pub fn model_index(&self, case: &Case) -> usize {
        self.workers.models.index_of(&case.model)
    }

    pub fn model(&self, index: usize) -> &Model {
        &self.workers.models.0[index]
    }

    /// Adds a model that is not one of the cases', such as a draft model, and returns its index.
    pub fn add_model(&mut self, model: &Model) -> usize {
        self.workers.models.0.push(model.clone());
        self.record.add_model(&model.info)
    }

    /// Adds a build of llama.cpp that the runner does not have, so that settings can name it.
    pub fn add_build(&mut self, build: Build) {
        note_build(self.record, &build);
        self.workers.builds.push(build);
    }

    /// Adds a rig, without opening it. If `plan` lists a row that already has a rig, `rig_of` goes
    /// on returning the earlier one.
    pub fn add_rig(&mut self, plan: RigPlan) -> RigId {
        let rig = RigId(self.rigs.len());
        for &row in &plan.rows {
            self.rig_of_row.entry(row).or_insert(rig);
        }
        self.rigs.push(plan);
        rig
    }

    /// Adds a row to the record, to be measured on this rig.
    pub fn add_row(&mut self, rig: RigId, test: Test) -> usize {
        let plan = &mut self.rigs[rig.0];
        let row = self.record.rows.len();
        self.record.rows.push(Row::new(plan.model, Redactor::settings(&plan.settings), test));
        plan.rows.push(row);
        self.rig_of_row.insert(row, rig);
        row
    }

    /// Adds a row with a rig of its own.
    pub fn add_row_and_rig(&mut self, plan: RigPlan, test: Test) -> usize {
        let rig = self.add_rig(plan);
        self.add_row(rig, test)
    }

    /// Takes the newest rows out of the record again, from `first` on. Nothing may be measured after this.
    pub fn discard_rows(&mut self, first: usize) {
        self.flush_telemetry();
        self.record.rows.truncate(first);
    }

    pub fn rig(&self, rig: RigId) -> &RigPlan {
        &self.rigs[rig.0]
    }

    pub fn rig_of(&self, row: usize) -> RigId {
        self.rig_of_row[&row]
    }

    pub fn row(&self, row: usize) -> &Row {
        &self.record.rows[row]
    }

    pub fn is_pending(&self, row: usize) -> bool {
        self.row(row).status == Status::Pending
    }

    /// The rows of a group that have neither finished nor failed.
    pub fn pending_rows(&self, group: &Group) -> Vec<usize> {
        group.rigs.iter().flat_map(|&rig| self.rig(rig).pending_rows(&self.record.rows)).collect()
    }

    /// The time since the record was created.
    pub fn now(&self) -> Nanos {
        self.clock.now()
    }
}

// Loading, and calls on rigs.
impl Scheduler<'_> {
    /// Ends the checks and begins measuring, with a reading of the sensors at this interval.
    /// Calling it again does nothing.
    pub fn start(&mut self, telemetry: Option<Nanos>) -> Result<()> {
        if self.has_started {
            return Ok(());
        }
        self.has_started = true;
        if let Some(interval) = telemetry {
            // The monitor notes how much memory is free before any engine has taken some.
            self.unload();
            let nvml = self.workers.runner.nvml_library.as_deref();
            self.workers.monitor = Monitor::start(self.record, interval, self.clock, nvml);
        }
        self.require_same_gpus()?;
        self.last_checkpoint = Instant::now();
        self.observer.started(self.record)
    }

    /// A resumed record's earlier rows must have run with today's drivers and power limits.
    fn require_same_gpus(&self) -> Result<()> {
        let effective = self.record.rows.iter().filter_map(|row| row.effective.as_ref());
        for then in effective.flat_map(Effective::gpus) {
            let mut now = then.clone();
            self.workers.monitor.describe(&mut now);
            let was_described = then.driver.is_some() || then.power_limit_watts.is_some();
            if was_described && now != *then {
                return Err(Error::Usage(format!(
                    "that record was begun with another driver or power limit on {}, so its rows would not compare",
                    then.device
                )));
            }
        }
        Ok(())
    }

    /// Frees what was loaded before, and makes this the group whose rigs are called. Each rig is
    /// opened by its first call.
    pub fn load(&mut self, group: &Group, reload: Reload) {
        let mut kept = Vec::new();
        if reload == Reload::Contexts {
            kept.extend(group.rigs.iter().map(|&rig| self.rig(rig).worker_key(group.sharing)));
        }
        self.workers.end(|key| !kept.contains(key));
        for rig in self.loaded.rigs.clone() {
            self.close(rig);
        }
        self.loaded = group.clone();
    }

    /// Ends all workers.
    pub fn unload(&mut self) {
        self.load(&Group::default(), Reload::Workers);
    }

    /// Opens the rigs of these rows, with all their workers loading weights at the same time. That
    /// is faster. It is also fairer: a rig's speed depends on which pages of memory it gets, and
    /// this way no rig gets the first pick. A row whose rig does not open is failed.
    pub fn open_in_parallel(&mut self, rows: &[usize]) -> Result<()> {
        for &row in rows {
            let rig = self.rig_of(row);
            let key = self.worker_key(rig);
            if self.workers.find(&key).is_none() {
                let call = self.open_call(rig);
                // If the worker cannot start, `open` below reports why.
                if let Ok(live) = self.workers.start(&key, &self.rigs[rig.0].settings.load.rpc) {
                    live.worker.send_ahead(call);
                }
            }
        }
        for &row in rows {
            if let Err(error) = self.open(row) {
                self.fail(row, &error)?;
            }
        }
        Ok(())
    }

    /// Opens the row's rig unless it is open. The readings during the load go to this row.
    pub fn open(&mut self, row: usize) -> Result<()> {
        self.open_rig(self.rig_of(row), Some(row))
    }

    fn open_rig(&mut self, rig: RigId, row: Option<usize>) -> Result<()> {
        if self.is_open(rig) {
            return Ok(());
        }
        if let Some(row) = row {
            self.label(rig, row, Activity::Load)?;
        }
        let plan = self.rig(rig);
        let facts = &self.model(plan.model).info.facts;
        let capacity = plan.capacity(&self.record.rows);
        let stall_limit = StallLimit::for_rig(facts, &plan.settings, capacity);
        let mut effective = self.send(rig, stall_limit, self.open_call(rig))?;
        effective.placement.iter_mut().for_each(|device| self.workers.monitor.describe(device));

        let key = self.worker_key(rig);
        let live = self.workers.find(&key).expect("the worker has just answered");
        let noted_rows = Default::default();
        live.open_rigs
            .insert(rig, OpenRigState { effective, stall_limit, is_warm: false, noted_rows });
        Ok(())
    }

    /// Frees a rig's cache and buffers, if it is open.
    pub fn close(&mut self, rig: RigId) {
        let key = self.worker_key(rig);
        if let Some(live) = self.workers.find(&key)
            && let Some(open) = live.open_rigs.remove(&rig)
        {
            // If this fails, the worker has ended, which frees the memory just as well.
            let _ = self.send(rig, open.stall_limit, calls::Close { rig });
        }
    }

    /// Makes a call for a row, whose telemetry gets the readings under `activity`.
    ///
    /// A rig that is not open is opened first. If its worker crashes or stalls, all rigs in that
    /// worker are closed and no longer warm. The study decides whether an error fails the row.
    pub fn measure<C: RigCall>(
        &mut self,
        row: usize,
        activity: Activity,
        call: C,
    ) -> Result<C::Reply> {
        let rig = call.rig();
        self.open_rig(rig, Some(row))?;
        self.note_setup(rig, row);
        self.label(rig, row, activity)?;
        self.call(call)
    }

    /// Gives the readings during the following calls on the row's rig to this row and activity.
    pub fn label_next_calls(&mut self, row: usize, activity: Activity) -> Result<()> {
        self.label(self.rig_of(row), row, activity)
    }

    /// As [`Self::measure`], but the telemetry keeps the label that it has.
    pub fn call<C: RigCall>(&mut self, call: C) -> Result<C::Reply> {
        self.call_worker_of(call.rig(), call)
    }

    /// Makes a call that is not about a rig, such as for peak memory, on the worker that holds
    /// `rig`.
    pub fn call_worker_of<C: Call>(&mut self, rig: RigId, call: C) -> Result<C::Reply> {
        self.open_rig(rig, None)?;
        let limit = self.workers.open_rig(rig).expect("it is open now").stall_limit;
        self.send(rig, limit, call)
    }

    pub fn is_open(&self, rig: RigId) -> bool {
        self.workers.open_rig(rig).is_some()
    }

    /// Returns the settings as the engine really applied them, if the rig is open.
    pub fn effective(&self, rig: RigId) -> Option<&Effective> {
        self.workers.open_rig(rig).map(|open| &open.effective)
    }

    /// Whether the rig has been marked as warm since it was last opened.
    pub fn is_warm(&self, rig: RigId) -> bool {
        self.workers.open_rig(rig).is_some_and(|open| open.is_warm)
    }

    pub fn mark_warm(&mut self, rig: RigId) {
        if let Some(open) = self.workers.open_rig_mut(rig) {
            open.is_warm = true;
        }
    }

    /// How long the rig must run without a break for its energy to be measured.
    pub fn energy_window(&self, rig: RigId) -> Duration {
        self.workers.monitor.energy_window(self.effective(rig))
    }

    /// Leaves the CPUs to the caller until the next call on a rig.
    pub fn pause_workers(&mut self) {
        self.workers.pause();
    }

    /// Waits, as for `--delay`. The wait is in no row's telemetry.
    pub fn sleep(&self, time: Nanos) -> Result<()> {
        if time > Nanos::ZERO {
            self.workers.monitor.end_interval();
        }
        self.workers.runner.interrupt.sleep(time)
    }

    fn worker_key(&self, rig: RigId) -> WorkerKey {
        self.rig(rig).worker_key(self.loaded.sharing)
    }

    fn open_call(&self, rig: RigId) -> OpenRig {
        let plan = self.rig(rig);
        let input = plan.settings.input_for(&self.model(plan.model).info.facts);
        plan.open_call(rig, input, plan.capacity(&self.record.rows))
    }

    fn send<C: Call>(&mut self, rig: RigId, limit: StallLimit, call: C) -> Result<C::Reply> {
        let key = self.worker_key(rig);
        self.workers.call(&key, &self.rigs[rig.0].settings.load.rpc, limit, call)
    }

    fn label(&mut self, rig: RigId, row: usize, activity: Activity) -> Result<()> {
        let key = self.worker_key(rig);
        let live = self.workers.switch_to(&key, &self.rigs[rig.0].settings.load.rpc)?;
        let process = live.worker.process_id();
        self.workers.monitor.label(row, activity, process, self.effective(rig));
        Ok(())
    }

    /// Notes in the row what it runs on, once for each time that its rig is opened.
    fn note_setup(&mut self, rig: RigId, row: usize) {
        let Some(open) = self.workers.open_rig_mut(rig) else { return };
        if !open.noted_rows.insert(row) {
            return;
        }
        let plan = &self.rigs[rig.0];
        let row = &mut self.record.rows[row];
        row.started.get_or_insert_with(Timestamp::now);
        row.shared_allocation |= self.loaded.rigs.len() > 1;
        row.ran_on(open.effective.clone(), &plan.settings.load.rpc);
        // A request brings its own tokens.
        if !matches!(plan.kind, RigKind::Request(_)) {
            row.input = Some(plan.settings.input_for(&self.record.models[plan.model].facts));
        }
    }
}

// Finishing rows, and saving.
impl Scheduler<'_> {
    /// Marks those of the rows that have not failed as finished.
    pub fn finish(&mut self, rows: &[usize]) -> Result<()> {
        let pending = Vec::from_iter(rows.iter().copied().filter(|&row| self.is_pending(row)));
        for &row in &pending {
            self.record.rows[row].status = Status::Ok;
        }
        self.report_finished(&pending)
    }

    /// Marks the row as failed with this reason. An interruption is passed on instead.
    pub fn fail(&mut self, row: usize, error: &Error) -> Result<()> {
        self.record.rows[row].status = failure(error, &self.rig(self.rig_of(row)).settings)?;
        self.report_finished(&[row])
    }

    /// Offers the record for saving, now that these rows have their final status.
    pub fn report_finished(&mut self, rows: &[usize]) -> Result<()> {
        if !rows.is_empty() {
            self.workers.monitor.end_interval();
            self.checkpoint()?;
        }
        rows.iter().try_for_each(|&row| self.observer.row_finished(self.record, row))
    }

    /// Tells the observer that a row's turn begins. `under_way` is the sum, over the unfinished
    /// rows, of the share of each that is done.
    pub fn start_turn(&mut self, row: usize, under_way: f64) -> Result<()> {
        self.checkpoint_if_due()?;
        self.observer.turn_started(self.record, row, under_way)
    }

    pub fn finish_round(&mut self) -> Result<()> {
        self.workers.monitor.end_interval();
        self.checkpoint_if_due()?;
        self.observer.round_finished(self.record)
    }

    /// Adds the telemetry so far to the record.
    pub fn flush_telemetry(&mut self) {
        self.workers.monitor.end_interval();
        self.workers.monitor.collect(self.record);
    }

    /// Offers the record for saving.
    pub fn checkpoint(&mut self) -> Result<()> {
        // Unlike `flush_telemetry`, this does not end the stretch of readings that is under way,
        // because energy can be measured only over long unbroken stretches.
        self.workers.monitor.collect(self.record);
        self.observer.checkpoint(self.record)?;
        self.last_checkpoint = Instant::now();
        Ok(())
    }

    fn checkpoint_if_due(&mut self) -> Result<()> {
        if self.last_checkpoint.elapsed() < CHECKPOINT_INTERVAL {
            return Ok(());
        }
        self.checkpoint()
    }
}

/// Moves the last sensor readings into the record, even if the study ended with an error.
impl Drop for Scheduler<'_> {
    fn drop(&mut self) {
        self.flush_telemetry();
        self.workers.end(|_| true);
    }
}
