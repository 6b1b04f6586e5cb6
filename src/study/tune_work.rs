//! Finds the candidates of `tune` that make the engine do the same work.

use crate::error::{Error, Result};
use crate::record::{CPU, CacheType, LoadSettings, Settings, Test};
use crate::scheduler::{RigPlan, Scheduler};
use crate::units::{Bytes, Tokens};

/// A candidate's model and settings, without the differences that have no effect on one test.
/// Candidates with equal `Work` make the engine do the same, so only one of them is timed.
#[derive(Clone, PartialEq)]
pub struct Work {
    model: usize,
    pub settings: Settings,
}

impl Work {
    pub fn of(plan: &RigPlan, test: Test) -> Self {
        let settings = &plan.settings;
        let tokens_at_once = Tokens(test.n_prompt.0.max(1).saturating_mul(settings.n_parallel));
        let mut n_batch = settings.n_batch.min(tokens_at_once);
        let mut n_ubatch = settings.n_ubatch.min(n_batch);
        // If -b is a multiple of -ub, it only decides how the same micro-batches are submitted.
        if n_batch.0.is_multiple_of(n_ubatch.0) {
            n_batch = tokens_at_once;
        }
        // A sliding window's cache grows with -ub, and a step at a depth reads all of that cache.
        if test.n_depth > Tokens::ZERO {
            n_ubatch = settings.n_ubatch;
        }
        Self { model: plan.model, settings: Settings { n_batch, n_ubatch, ..settings.clone() } }
    }
}

/// Returns the work of each candidate, once its engine has chosen the devices for its layers.
/// Different margins of `-fitt` often end in the same placement, and if a GPU does all the work,
/// the number of CPU threads makes no difference.
pub fn placed_works(scheduler: &mut Scheduler, plans: &[RigPlan], test: Test) -> Result<Vec<Work>> {
    // The placement does not depend on the threads, so the engine is asked once for all counts.
    let mut known: Vec<(Work, Option<Placement>)> = Vec::new();
    let mut works = Vec::new();
    for plan in plans {
        let asked = Work {
            model: plan.model,
            settings: Settings { n_threads: 1, ..plan.settings.clone() },
        };
        let index = known.iter().position(|(other, _)| *other == asked).unwrap_or(known.len());
        if index == known.len() {
            let placement = match Placement::find(scheduler, plan, test) {
                Err(Error::Interrupted) => return Err(Error::Interrupted),
                // Any other error comes again, for the candidate's own row, when that is planned.
                found => found.ok(),
            };
            known.push((asked, placement));
        }
        let mut work = Work::of(plan, test);
        if let (_, Some(placement)) = &known[index] {
            work.settings.load = placement.load.clone();
            if placement.is_all_on_gpus {
                work.settings.n_threads = 1;
            }
        }
        works.push(work);
    }
    Ok(works)
}

struct Placement {
    load: LoadSettings,
    is_all_on_gpus: bool,
}

impl Placement {
    fn find(scheduler: &mut Scheduler, plan: &RigPlan, test: Test) -> Result<Self> {
        let mut planner = scheduler.planner(plan.model, &plan.settings)?;
        let Settings { load, no_kv_offload, .. } = planner.place(test.context())?;
        let forecast = planner.forecast(test)?;
        let devices = || forecast.iter().flat_map(|memory| &memory.devices);
        let uses_gpu = devices().any(|it| it.device != CPU && it.weights_bytes > Some(Bytes::ZERO));
        // A GPU may have no kernel for another type of cache, and the CPU then computes attention.
        let has_usual_cache = plan.settings.cache_types() == (CacheType::F16, CacheType::F16);
        let leaves_work_to_cpu = no_kv_offload
            || !has_usual_cache
            || load.n_gpu_layers >= 0
            || load.n_cpu_moe > 0
            || !load.tensor_overrides.is_empty();
        Ok(Self { is_all_on_gpus: uses_gpu && !leaves_work_to_cpu, load })
    }
}
