//! The tests that a sweep of the registry holds, and how long they will take.

use std::time::Duration;

use super::survey::Surveyor;
use super::{Case, MemoryStudy, Runner, Sweep};
use crate::error::{Error, Result};
use crate::record::{CPU, EngineKind, Fill, Sampling, Test};
use crate::units::{Bytes, Tokens};

const GENERATION: u32 = 64;
const DEPTHS: [u32; 3] = [0, 8192, 32768];
const LONG_PROMPT: u32 = 32768;
/// A short trial at this depth and at none shows how a token's time grows.
const TRIAL_DEPTH: u32 = 4096;
const TRIAL: [Test; 2] = [Test::prefill(128), Test::decode(8)];

pub struct RegistryPreset {
    pub tests: Vec<Test>,
    pub expected: Duration,
}

/// The largest context within the trained one that leaves a fifth of the memory free.
fn largest_context(case: &Case, runner: &Runner) -> Result<Tokens> {
    let mut surveyor = Surveyor::new(runner, &case.model, case.settings.engine)?;
    let small = surveyor.forecast(&case.settings, Test::decode(GENERATION))?;
    let holders =
        small.iter().flat_map(|memory| &memory.devices).filter(|it| it.cache() > Bytes::ZERO);
    let room = surveyor.room()?;
    let mut free: Bytes = holders.filter_map(|it| room.0.get(&it.device)).copied().sum();
    // Weights on a device without a cache count against the budget too, and so must their room.
    let others = small
        .iter()
        .flat_map(|memory| &memory.devices)
        .filter(|it| it.device == CPU && it.cache() == Bytes::ZERO);
    free = Bytes(free.0 / 5 * 4) + others.map(|it| it.total()).sum();
    drop(surveyor);

    let study = MemoryStudy { contexts: Vec::new(), budget: Some(free), resident: false };
    let record = study.run(std::slice::from_ref(case), runner, &[])?;
    let found = record.memory.iter().find(|row| row.budget_bytes.is_some() && row.memory.is_some());
    let largest = found.ok_or_else(|| Error::Engine(format!("no context fits in {free}")))?.n_ctx;
    Ok(largest.min(case.model.info.facts.trained_context.unwrap_or(largest)))
}

impl RegistryPreset {
    pub fn plan(case: &Case, sampling: &Sampling, runner: &Runner) -> Result<Self> {
        if case.settings.engine != EngineKind::Llama {
            return Err(Error::Unsupported(
                "--preset registry needs llama.cpp's forecast of memory; use -e llama".into(),
            ));
        }
        let deepest = (largest_context(case, runner)? - Tokens(GENERATION)).0;
        let depths = std::collections::BTreeSet::from_iter(DEPTHS.into_iter().chain([deepest]));
        let decode = depths.iter().map(|&depth| Test::decode(GENERATION).at_depth(depth));
        let tests = Vec::from_iter(decode.chain([Test::prefill(LONG_PROMPT)]));

        let trials = [0, TRIAL_DEPTH].map(|depth| TRIAL.map(|test| test.at_depth(depth))).concat();
        let brief = Sampling { repetitions: Some(1), telemetry_ns: None, ..sampling.clone() };
        let mut trial = Sweep::new(std::slice::from_ref(case), &trials, brief, &[])?;
        trial.run(runner, &mut |_, _| Ok(()))?;
        let rows = &trial.record().rows;
        let seconds = |row: usize| match rows[row].estimate(None) {
            Some(estimate) => Ok(f64::from(case.settings.n_parallel) / estimate.mean.0),
            None => {
                Err(Error::Engine(rows[row].error().unwrap_or("the trial gave no rate").to_owned()))
            }
        };
        let line = |row: usize| {
            Ok::<_, Error>((
                seconds(row)?,
                (seconds(row + 2)? - seconds(row)?).max(0.0) / f64::from(TRIAL_DEPTH),
            ))
        };
        let (prefill, decode) = (line(0)?, line(1)?);
        let prompt =
            |tokens: u32| f64::from(tokens) * (prefill.0 + prefill.1 * f64::from(tokens) / 2.0);
        let steps: f64 = depths
            .iter()
            .map(|&depth| f64::from(GENERATION) * (decode.0 + decode.1 * f64::from(depth)))
            .sum();
        let filling = depths
            .last()
            .filter(|_| rows[2].fill != Some(Fill::Fast))
            .map_or(0.0, |&depth| prompt(depth));
        let passes = f64::from(sampling.repetitions.unwrap_or(1));
        Ok(Self {
            tests,
            expected: Duration::from_secs_f64(passes * (prompt(LONG_PROMPT) + steps) + filling),
        })
    }
}
