//! Finds out which rows can run and what they need, before any weights are loaded.

use super::Scheduler;
use super::free_memory::{BytesByDevice, FreeMemory};
use super::grouping::{self, RigNeed};
use super::planner::Planner;
use super::rig::{Group, RigPlan, Sharing};
use super::status::failure;
use crate::engine::{self, EngineSpec};
use crate::error::{Error, Result};
use crate::record::{CPU, Row, Settings};
use crate::units::Bytes;
use crate::worker::RigId;

/// What checking the rigs has found so far.
#[derive(Default)]
struct Findings {
    free: FreeMemory,
    /// An error for each row that its engine has no way to run.
    refusals: Vec<Error>,
}

impl<'a> Scheduler<'a> {
    /// Returns a planner for a model on one of this program's engines. Fails if the engine cannot
    /// run the model at all.
    pub fn planner(&mut self, model: usize, settings: &Settings) -> Result<Planner<'_, 'a>> {
        self.planner_on(model, EngineSpec::of(settings), settings)
    }

    pub fn planner_on(
        &mut self,
        model: usize,
        engine: EngineSpec,
        settings: &Settings,
    ) -> Result<Planner<'_, 'a>> {
        Planner::new(&mut self.workers, model, engine, settings)
    }

    /// Checks the unfinished rows of these rigs and notes their memory. Rows that cannot run are
    /// failed. Returns the other rows' rigs, in groups that fit into memory together.
    ///
    /// Before the study has started, this returns an error if a model cannot be loaded, or if the
    /// engines support none of the rows. Once it has started, an error would lose the results so
    /// far, so only the rows concerned fail.
    pub fn plan(&mut self, rigs: &[RigId], sharing: Sharing) -> Result<Vec<Group>> {
        // Rigs that are still loaded would make the free memory look smaller than it is.
        self.unload();
        // In this order, each model's planning worker is started only once.
        let mut by_model = rigs.to_vec();
        by_model.sort_by_key(|&rig| {
            let RigPlan { model, settings, .. } = self.rig(rig);
            (*model, settings.engine as u8, settings.build_label())
        });

        let mut findings = Findings::default();
        let mut needs = Vec::new();
        for rig in by_model {
            match self.check_rig(rig, sharing, &mut findings) {
                Ok(need) => needs.extend(need),
                Err(error) if self.has_started => self.fail_pending_rows(rig, &error)?,
                Err(error) => return Err(error),
            }
        }
        if !self.has_started && findings.refusals.len() == self.record.rows.len() {
            return Err(findings.refusals.swap_remove(0));
        }
        needs.sort_by_key(|need| rigs.iter().position(|&rig| rig == need.rig));
        Ok(grouping::groups(needs, &findings.free, sharing))
    }

    /// Returns `None` if none of the rig's rows can run.
    fn check_rig(
        &mut self,
        rig: RigId,
        sharing: Sharing,
        findings: &mut Findings,
    ) -> Result<Option<RigNeed>> {
        let plan = &mut self.rigs[rig.0];
        let rows = &mut self.record.rows;
        // Another binary's engine is taken to need the same memory as ours.
        let engine = EngineSpec::of(&plan.settings);
        let mut planner = Planner::new(&mut self.workers, plan.model, engine, &plan.settings)?;

        match planner.place(plan.capacity(rows)) {
            Ok(placed) => plan.settings = placed,
            Err(error) => return self.fail_pending_rows(rig, &error).map(|()| None),
        }
        let mut free = None;
        for row in plan.pending_rows(rows) {
            if let Err(error) = check_row(&mut planner, &mut rows[row], &mut free) {
                rows[row].status = failure(&error, &plan.settings)?;
                if matches!(error, Error::Unsupported(_)) {
                    findings.refusals.push(error);
                }
            }
        }
        findings.free.extend(free.unwrap_or_default());

        let pending = plan.pending_rows(rows).into_iter().map(|row| &rows[row]);
        let Some(largest) = pending.max_by_key(|row| row.test.context()) else { return Ok(None) };
        let mut need = RigNeed {
            rig,
            worker: plan.worker_key(sharing),
            uses_rpc: !plan.settings.load.rpc.is_empty(),
            weights: BytesByDevice::new(),
            context: BytesByDevice::new(),
        };
        match &largest.memory {
            Some(forecast) => need.add_forecast(forecast, &plan.settings),
            None => {
                let parameters = self.record.models[plan.model].facts.n_params;
                need.context = guess_need(plan, parameters, planner.least_memory(largest.test)?);
            }
        }
        Ok(Some(need))
    }

    fn fail_pending_rows(&mut self, rig: RigId, error: &Error) -> Result<()> {
        let plan = &self.rigs[rig.0];
        let status = failure(error, &plan.settings)?;
        for row in plan.pending_rows(&self.record.rows) {
            self.record.rows[row].status = status.clone();
        }
        Ok(())
    }
}

/// Notes the row's memory, and fails if the row cannot run. `free` is read at its first use.
fn check_row(planner: &mut Planner, row: &mut Row, free: &mut Option<FreeMemory>) -> Result<()> {
    row.memory = planner.forecast(row.test)?;
    let free = match free {
        Some(free) => free,
        None => free.insert(planner.free_memory(row.memory.as_ref())?),
    };
    if let Some(memory) = &row.memory {
        row.shortfalls = free.shortfalls(memory, &row.settings);
    }
    planner.admit(row.test, row.memory.as_ref(), free)
}

/// A generous guess for an engine without a forecast: what it needs at the least, and room to
/// widen every weight to f32 and to keep a repacked copy besides.
fn guess_need(plan: &RigPlan, parameters: u64, least: Bytes) -> BytesByDevice {
    let mut need = BytesByDevice::from([(CPU.into(), least + Bytes(parameters.saturating_mul(8)))]);
    let may_use_gpu = (cfg!(feature = "cuda") || engine::HAS_METAL)
        && plan.settings.load.devices != Some(Vec::new());
    if may_use_gpu {
        // The rig's use of the GPU is unknown, so no other rig may be loaded beside it. A need on a
        // device that does not exist never fits, which gives the rig a group of its own.
        need.insert("a GPU of unknown use".into(), Bytes::ZERO);
    }
    need
}
