//! `--preset registry`: the tests that a sweep for local-ai-registry holds, and how long they take.

use std::collections::BTreeSet;
use std::time::Duration;

use super::memory::MemoryStudy;
use super::sweep::Sweep;
use crate::engine::Features;
use crate::error::{Error, Result};
use crate::record::{CPU, Fill, Row, Sampling, Test};
use crate::scheduler::{Case, Runner, Scheduler, Unobserved, new_record};
use crate::units::{Bytes, Tokens};

const GENERATION: u32 = 64;
const DEPTHS: [u32; 3] = [0, 8192, 32768];
const LONG_PROMPT: u32 = 32768;
/// Short trials at depth 0 and at this depth show how a token's time grows with the depth.
const TRIAL_DEPTH: u32 = 4096;
const TRIAL_PROMPT: Test = Test::prefill(128);
const TRIAL_GENERATION: Test = Test::decode(8);

pub struct RegistryPreset {
    /// The depths at which decode is tested.
    depths: BTreeSet<u32>,
}

impl RegistryPreset {
    /// Finds the deepest context that fits, without loading any weights.
    pub fn plan(case: &Case, runner: &Runner) -> Result<Self> {
        if !Features::of(case.settings.engine).forecasts_memory {
            return Err(Error::Unsupported(
                "--preset registry needs llama.cpp's forecast of memory; use -e llama".into(),
            ));
        }
        let mut depths = BTreeSet::from(DEPTHS);
        depths.insert((largest_context(case, runner)? - Tokens(GENERATION)).0);
        Ok(Self { depths })
    }

    pub fn tests(&self) -> Vec<Test> {
        let decode = self.depths.iter().map(|&depth| Test::decode(GENERATION).at_depth(depth));
        decode.chain([Test::prefill(LONG_PROMPT)]).collect()
    }

    /// Times a few short tests, and scales them up to the preset's.
    pub fn expected_time(
        &self,
        case: &Case,
        sampling: &Sampling,
        runner: &Runner,
    ) -> Result<Duration> {
        let trials = [
            TRIAL_PROMPT,
            TRIAL_PROMPT.at_depth(TRIAL_DEPTH),
            TRIAL_GENERATION,
            TRIAL_GENERATION.at_depth(TRIAL_DEPTH),
        ];
        let once = Sampling { repetitions: Some(1), telemetry_ns: None, ..sampling.clone() };
        let mut sweep = Sweep::new(std::slice::from_ref(case), &trials, once, &[])?;
        sweep.run_with(runner, &mut Unobserved)?;
        let [prompt, deep_prompt, generation, deep_generation] = &sweep.record().rows[..] else {
            unreachable!("the sweep has a row for each of the four trials");
        };
        let prefill = TokenTime::from_trials(prompt, deep_prompt)?;
        let decode = TokenTime::from_trials(generation, deep_generation)?;

        let mut pass_seconds = prefill.seconds_for_prompt(LONG_PROMPT);
        for &depth in &self.depths {
            pass_seconds += f64::from(GENERATION) * decode.seconds_at(f64::from(depth));
        }
        let mut seconds = f64::from(sampling.repetitions.unwrap_or(1)) * pass_seconds;
        // Without a fast fill, every token up to the deepest depth is computed once.
        if let Some(&deepest) = self.depths.last()
            && deep_prompt.fill != Some(Fill::Fast)
        {
            seconds += prefill.seconds_for_prompt(deepest);
        }
        Ok(Duration::from_secs_f64(seconds))
    }
}

/// The time of one token, as a straight line over the depth.
struct TokenTime {
    seconds_at_start: f64,
    seconds_per_token_of_depth: f64,
}

impl TokenTime {
    fn from_trials(shallow: &Row, deep: &Row) -> Result<Self> {
        let seconds = |row: &Row| match row.estimate(None) {
            Some(estimate) => Ok(f64::from(row.settings.n_parallel) / estimate.mean.0),
            None => Err(Error::Engine(row.error().unwrap_or("the trial gave no rate").to_owned())),
        };
        let seconds_at_start = seconds(shallow)?;
        let growth = (seconds(deep)? - seconds_at_start).max(0.0);
        Ok(Self { seconds_at_start, seconds_per_token_of_depth: growth / f64::from(TRIAL_DEPTH) })
    }

    fn seconds_at(&self, depth: f64) -> f64 {
        self.seconds_at_start + self.seconds_per_token_of_depth * depth
    }

    fn seconds_for_prompt(&self, tokens: u32) -> f64 {
        f64::from(tokens) * self.seconds_at(f64::from(tokens) / 2.0)
    }
}

/// The largest context, up to the trained one, that leaves a fifth of the memory free.
fn largest_context(case: &Case, runner: &Runner) -> Result<Tokens> {
    let budget = memory_budget(case, runner)?;
    let study = MemoryStudy { budget: Some(budget), ..MemoryStudy::default() };
    let record = study.run(std::slice::from_ref(case), runner, &[])?;
    runner.interrupt.check()?;
    match record.memory.iter().find(|row| row.memory.is_some()) {
        Some(row) => Ok(row.n_ctx),
        None => Err(Error::Engine(format!("no context fits in {budget}"))),
    }
}

/// Four fifths of the free memory of the devices that hold a cache.
fn memory_budget(case: &Case, runner: &Runner) -> Result<Bytes> {
    let (mut record, models) = new_record(std::slice::from_ref(case), &[])?;
    let mut observer = Unobserved;
    let mut scheduler = Scheduler::new(&mut record, models, runner, &mut observer);
    let mut planner = scheduler.planner(0, &case.settings)?;
    let small = planner.forecast(Test::decode(GENERATION))?;
    let free = planner.free_memory(small.as_ref())?;

    let mut budget = Bytes::ZERO;
    for device in small.iter().flat_map(|memory| &memory.devices) {
        if device.cache() > Bytes::ZERO {
            budget += Bytes(free.on(&device.device).map_or(0, |bytes| bytes.0 / 5 * 4));
        } else if device.device == CPU {
            // A budget is for all devices together, so it must also cover what stays in main memory.
            budget += device.required(&case.settings).total();
        }
    }
    Ok(budget)
}
