//! What context sizes cost, and the largest that fits a budget.

use std::ops::Add;

use super::row_limit::check_row_count;
use crate::error::{Error, Result};
use crate::native::context::CACHE_STEP;
use crate::record::{Memory, MemoryRow, Record, Redactor, Settings, Status, Test};
use crate::scheduler::{
    Case, Group, Observer, Reload, RigKind, RigPlan, Runner, Scheduler, Unobserved, failure,
    run_study,
};
use crate::units::{Bytes, Tokens};
use crate::worker::calls;

/// What `memory` does: sizes contexts, without allocating them where the engine can.
#[derive(Clone, Debug, Default)]
pub struct MemoryStudy {
    /// Tokens per sequence. With none and no budget, each model's trained context is sized.
    pub contexts: Vec<Tokens>,
    /// Adds a row with the largest context, up to the trained one, whose required memory is within this.
    pub budget: Option<Bytes>,
    /// Budgets for single devices, by their names. That row's context must be within these too.
    pub device_budgets: Vec<(String, Bytes)>,
    /// Also allocates and uses each context, to read the process's peak.
    pub resident: bool,
}

impl MemoryStudy {
    /// After an interruption, the record holds the rows so far.
    pub fn run(&self, cases: &[Case], runner: &Runner, command: &[String]) -> Result<Record> {
        self.run_with(cases, runner, command, &mut Unobserved)
    }

    /// As [`Self::run`], with an observer that can save the record at each checkpoint.
    pub fn run_with(
        &self,
        cases: &[Case],
        runner: &Runner,
        command: &[String],
        observer: &mut dyn Observer,
    ) -> Result<Record> {
        check_row_count(cases.len().saturating_mul(self.contexts.len() + 1))?;
        for size in &self.contexts {
            if !(1..=Test::MAX_CONTEXT.0).contains(&size.0) {
                let most = Test::MAX_CONTEXT;
                return Err(Error::Usage(format!(
                    "a context must be from 1 to {most} tokens, not {size}"
                )));
            }
        }
        run_study(cases, runner, command, observer, |scheduler| {
            // A model that cannot be loaded is bad input, and is refused before any row is sized.
            for case in cases {
                scheduler.planner(scheduler.model_index(case), &case.settings)?;
            }
            scheduler.start(None)?;
            for case in cases {
                for mut row in self.empty_rows(scheduler.model_index(case), case) {
                    if let Err(error) = self.size(scheduler, case, &mut row) {
                        row.status = failure(&error, &case.settings)?;
                    }
                    scheduler.record.memory.push(row);
                    scheduler.finish_round()?;
                }
            }
            Ok(())
        })
    }

    /// The row for the budget starts with the trained context, which is the most that it may get.
    fn empty_rows(&self, model: usize, case: &Case) -> Vec<MemoryRow> {
        let row = |n_ctx, budget_bytes| MemoryRow {
            model,
            settings: Redactor::settings(&case.settings),
            n_ctx,
            budget_bytes,
            status: Status::Ok,
            memory: None,
            resident_bytes: None,
        };
        let mut rows = Vec::from_iter(self.contexts.iter().map(|&size| row(size, None)));
        let of_devices = self.device_budgets.iter().map(|(_, bytes)| *bytes).reduce(Add::add);
        let budget = self.budget.or(of_devices);
        if budget.is_some() || rows.is_empty() {
            let trained = case.model.info.facts.trained_context.unwrap_or(Test::MAX_CONTEXT);
            rows.push(row(trained.min(Test::MAX_CONTEXT), budget));
        }
        rows
    }

    /// Says which budget a context exceeds, if any.
    fn exceeded_budget(&self, memory: &Memory, settings: &Settings) -> Result<Option<String>> {
        for (name, budget) in &self.device_budgets {
            let Some(device) = memory.devices.iter().find(|device| device.device == *name) else {
                let used =
                    Vec::from_iter(memory.devices.iter().map(|it| it.device.as_str())).join(", ");
                return Err(Error::Unsupported(format!(
                    "--budget names {name}, but the model is on {used}"
                )));
            };
            let needed = device.required(settings).total();
            if needed > *budget {
                return Ok(Some(format!("{budget} on {name}: the smallest needs {needed}")));
            }
        }
        let needed = memory.required(settings).total();
        let exceeded = self.budget.filter(|&budget| needed > budget);
        Ok(exceeded.map(|budget| format!("{budget}: the smallest needs {needed}")))
    }

    /// Finds the largest context by bisection, over the sizes in which llama.cpp allocates a cache.
    fn largest_within_budgets(
        &self,
        scheduler: &mut Scheduler,
        case: &Case,
        most: Tokens,
    ) -> Result<Tokens> {
        let size = |steps: u32| Tokens(steps * CACHE_STEP).min(most);
        let mut exceeded = |steps: u32| match forecast(scheduler, case, size(steps))? {
            Some(memory) => self.exceeded_budget(&memory, &case.settings),
            None => Err(Error::Unsupported(
                "candle has no forecast of its memory to fit a budget with".into(),
            )),
        };
        if let Some(budget) = exceeded(1)? {
            return Err(Error::Engine(format!("no context fits in {budget}")));
        }
        // The size doubles first, since an older build really allocates each context that is tried.
        let mut fitting = 1;
        let mut too_large = most.0.div_ceil(CACHE_STEP) + 1;
        while too_large - fitting > 1 {
            let next = fitting.midpoint(too_large).min(2 * fitting);
            if exceeded(next)?.is_none() {
                fitting = next;
            } else {
                too_large = next;
            }
        }
        Ok(size(fitting))
    }

    fn size(&self, scheduler: &mut Scheduler, case: &Case, row: &mut MemoryRow) -> Result<()> {
        if row.budget_bytes.is_some() {
            row.n_ctx = self.largest_within_budgets(scheduler, case, row.n_ctx)?;
        }
        row.memory = forecast(scheduler, case, row.n_ctx)?;
        if row.memory.is_none() || self.resident {
            let mut planner = scheduler.planner(row.model, &case.settings)?;
            let free = planner.free_memory(row.memory.as_ref())?;
            planner.admit(Test::prefill(row.n_ctx.0), row.memory.as_ref(), &free)?;
            let allocated = self.allocate(scheduler, case, row);
            scheduler.unload();
            allocated?;
        }
        Ok(())
    }

    /// Really fills the context, in a new process, to see how much memory it takes. That is the
    /// only way to find out on an engine that cannot forecast its memory.
    fn allocate(&self, scheduler: &mut Scheduler, case: &Case, row: &mut MemoryRow) -> Result<()> {
        let rig =
            scheduler.add_rig(RigPlan::new(row.model, &case.settings, RigKind::Sized(row.n_ctx)));
        scheduler.load(&Group::of(vec![rig]), Reload::Workers);
        // With a forecast, computing the last batch is enough, since that touches every buffer.
        let computed = match row.memory {
            Some(_) => case.settings.n_ubatch.min(case.settings.n_batch).min(row.n_ctx),
            None => row.n_ctx,
        };
        scheduler.call(calls::Reach { rig, depth: row.n_ctx - computed, fill: None })?;
        let scratch_bytes = scheduler.call(calls::Transient { rig, tokens: computed })?;
        if self.resident {
            row.resident_bytes = scheduler.call_worker_of(rig, calls::Resident)?;
        }
        if row.memory.is_none() {
            let Some(mut memory) = scheduler.call(calls::Memory { rig })? else {
                return Err(Error::Unsupported(
                    "candle's memory can be counted only on the CPU, by `CountingAllocator`".into(),
                ));
            };
            for device in &mut memory.devices {
                device.compute_bytes = scratch_bytes;
            }
            row.memory = Some(memory);
        }
        Ok(())
    }
}

fn forecast(scheduler: &mut Scheduler, case: &Case, context: Tokens) -> Result<Option<Memory>> {
    let mut planner = scheduler.planner(scheduler.model_index(case), &case.settings)?;
    planner.place(context)?;
    planner.forecast(Test::prefill(context.0))
}
