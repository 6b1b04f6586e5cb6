//! What context sizes cost, and the largest that fits a budget.

use super::survey::Surveyor;
use super::{Case, Runner, begin, check_row_count, failure};
use crate::error::{Error, Result};
use crate::native::context::CACHE_STEP;
use crate::record::{Effective, Fill, Memory, MemoryRow, Record, Redactor, Settings, Status, Test};
use crate::units::{Bytes, Tokens};
use crate::worker::Request;

/// What `memory` does: sizes contexts, without allocating them where the engine can.
#[derive(Clone, Debug, Default)]
pub struct MemoryStudy {
    /// Tokens per sequence. With none and no budget, each model's trained context.
    pub contexts: Vec<Tokens>,
    /// Adds a row with the largest context, up to the trained one, whose required memory is within this.
    pub budget: Option<Bytes>,
    /// Also allocates and uses each context, to read the process's peak.
    pub resident: bool,
}

impl MemoryStudy {
    /// If it is interrupted, the record has the rows so far.
    pub fn run(&self, cases: &[Case], runner: &Runner, command: &[String]) -> Result<Record> {
        check_row_count(cases.len().saturating_mul(self.contexts.len() + 1))?;
        if let Some(size) =
            self.contexts.iter().find(|size| !(1..=Test::MAX_CONTEXT.0).contains(&size.0))
        {
            return Err(Error::Usage(format!(
                "a context must be from 1 to {} tokens, not {size}",
                Test::MAX_CONTEXT
            )));
        }
        let (mut record, _, indices) = begin(cases, command)?;
        for (case, model) in cases.iter().zip(indices) {
            let mut surveyor = Surveyor::new(runner, &case.model, case.settings.engine)?;
            let trained = case
                .model
                .info
                .facts
                .trained_context
                .unwrap_or(Test::MAX_CONTEXT)
                .min(Test::MAX_CONTEXT);
            let is_default = self.contexts.is_empty() && self.budget.is_none();
            let sizes = self
                .contexts
                .iter()
                .copied()
                .chain(is_default.then_some(trained))
                .map(|size| (size, None));
            for (n_ctx, budget_bytes) in
                sizes.chain(self.budget.map(|budget| (trained, Some(budget))))
            {
                let settings = Redactor::settings(&case.settings);
                let mut row = MemoryRow {
                    model,
                    settings,
                    n_ctx,
                    budget_bytes,
                    status: Status::Ok,
                    memory: None,
                    resident_bytes: None,
                };
                if let Err(error) = self.fill_in(&mut row, case, &mut surveyor, runner) {
                    let Ok(status) = failure(&error, &case.settings) else { return Ok(record) };
                    row.status = status;
                }
                record.memory.push(row);
            }
        }
        Ok(record)
    }

    fn fill_in(
        &self,
        row: &mut MemoryRow,
        case: &Case,
        surveyor: &mut Surveyor,
        runner: &Runner,
    ) -> Result<()> {
        let mut forecast = |size: Tokens| {
            let placed = surveyor.place(&case.settings, size)?;
            surveyor.forecast(&placed, Test::prefill(size.0))
        };
        if let Some(budget) = row.budget_bytes {
            row.n_ctx = largest_within(budget, row.n_ctx, &case.settings, &mut forecast)?;
        }
        row.memory = forecast(row.n_ctx)?;
        if let Some(memory) = row.memory.as_ref().filter(|_| self.resident) {
            surveyor.room()?.admit(memory, &case.settings)?;
        }
        if row.memory.is_none() || self.resident {
            surveyor.stand_aside();
            self.really_allocate(row, case, runner)?;
        }
        Ok(())
    }

    /// Fills the context in a process of its own. For candle, this is the only way to know.
    fn really_allocate(&self, row: &mut MemoryRow, case: &Case, runner: &Runner) -> Result<()> {
        let Case { model, settings } = case;
        let (mut host, rig) = (runner.start(model, settings.engine)?, 0);
        let input = settings.input_for(&model.info.facts);
        let effective: Effective = host.ask(Request::Open {
            rig,
            settings: settings.clone(),
            input,
            capacity: row.n_ctx,
        })?;
        // With a forecast, the last batch is enough to touch every buffer.
        let computed =
            effective.n_ubatch.filter(|_| row.memory.is_some()).unwrap_or(row.n_ctx).min(row.n_ctx);
        let depth = row.n_ctx - computed;
        host.ask::<Fill>(Request::Reach { rig, depth, fill: None })?;
        let transient: Option<Bytes> = host.ask(Request::Transient { rig, tokens: computed })?;
        if self.resident {
            row.resident_bytes = host.ask(Request::Resident)?;
        }
        if row.memory.is_none() {
            let counted: Option<Memory> = host.ask(Request::Memory { rig })?;
            let mut memory = counted.ok_or_else(|| {
                Error::Unsupported(
                    "candle's memory can be counted only on the CPU, by `CountingAllocator`".into(),
                )
            })?;
            memory.devices.iter_mut().for_each(|device| device.compute_bytes = transient);
            row.memory = Some(memory);
        }
        Ok(())
    }
}

fn largest_within(
    budget: Bytes,
    most: Tokens,
    settings: &Settings,
    mut forecast: impl FnMut(Tokens) -> Result<Option<Memory>>,
) -> Result<Tokens> {
    let size = |steps: u32| Tokens(steps * CACHE_STEP).min(most);
    let mut total = |steps: u32| {
        let memory = forecast(size(steps))?;
        memory.map(|memory| memory.required(settings).total()).ok_or_else(|| {
            Error::Unsupported("candle has no forecast of its memory to fit a budget with".into())
        })
    };
    let least = total(1)?;
    if least > budget {
        return Err(Error::Engine(format!(
            "no context fits in {budget}: the smallest needs {least}"
        )));
    }
    let (mut fitting, mut beyond) = (1, most.0.div_ceil(CACHE_STEP) + 1);
    while beyond - fitting > 1 {
        let middle = fitting.midpoint(beyond);
        *(if total(middle)? <= budget { &mut fitting } else { &mut beyond }) = middle;
    }
    Ok(size(fitting))
}
