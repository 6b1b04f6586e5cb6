//! Decides what one row of a sweep samples next, and when it has had enough.

use crate::engine::Features;
use crate::native::context::CACHE_STEP;
use crate::record::{Activity, Pass, Phase, Row, Sample, Sampling, Test};
use crate::scheduler::warm_up;
use crate::stats::Margin;
use crate::units::{Nanos, Tokens};

/// A generation is timed in slices of about this length, and in at least `MIN_SLICES` of them.
const SLICE: Nanos = Nanos::from_millis(50);
const MIN_SLICES: u32 = 8;

/// Without `-r`, the rows of a cache share this time, but each gets at least `MIN_BUDGET`.
const SHARED_BUDGET: Nanos = Nanos::from_millis(4000);
const MIN_BUDGET: Nanos = Nanos::from_millis(1000);
/// A row ends early once its confidence interval is within this share of its rate. A few samples
/// can agree by luck, so it must also have `TIGHT_SAMPLES` samples and have run for `TIGHT_TIME`.
const TIGHT: Margin = Margin(0.02);
const TIGHT_SAMPLES: usize = 8;
const TIGHT_TIME: Nanos = Nanos::from_millis(500);
/// If two passes of a prompt give an interval wider than this, a third is worth its time.
const LOOSE: Margin = Margin(0.25);
const MAX_PASSES: usize = 100;

/// The most by which timing only the start of a generation may overstate its rate.
const MAX_SHORTENING_BIAS: f64 = 0.01;

/// What a row needs next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// Bring the cache back to the row's depth.
    Rewind,
    Sample(Phase, Tokens),
    Done,
}

/// The progress of one row through its warm-up and its passes. It runs nothing itself: the caller
/// asks `next` for a step, carries that out, and reports back with `rewound` or `add_sample`.
pub struct Pace {
    test: Test,
    repetitions: Option<u32>,
    budget: Nanos,
    /// Without `-r`, the row runs for at least this long, however narrow its interval is.
    least_time: Nanos,
    spent: Nanos,
    /// The phases that still need their warm-up. The last one is warmed up first.
    cold_phases: Vec<Phase>,
    /// The warm-up samples of that phase so far.
    warm_up_samples: Vec<Sample>,
    /// The tokens fed since the last rewind. `None` between passes, when other rows may use the cache.
    fed: Option<Tokens>,
    /// The samples of the pass that is under way.
    pass: Pass,
    /// The tokens that each pass generates, once that is decided.
    generation: Option<Tokens>,
    /// The number of generated tokens in one sample.
    slice: Tokens,
    /// The time of one token in the latest sample of decode.
    seconds_per_token: Option<f64>,
}

pub fn default_budget(rows_in_cache: usize) -> Nanos {
    Nanos(SHARED_BUDGET.0 / rows_in_cache as u64).max(MIN_BUDGET)
}

impl Pace {
    /// `is_prefill_warm` says that the rig has run so long a prompt that prefill needs no warm-up.
    pub fn new(test: Test, sampling: &Sampling, budget: Nanos, is_prefill_warm: bool) -> Self {
        let mut cold_phases = Vec::new();
        if sampling.warm_up && test.n_gen > Tokens::ZERO {
            cold_phases.push(Phase::Decode);
        }
        if sampling.warm_up && test.n_prompt > Tokens::ZERO && !is_prefill_warm {
            cold_phases.push(Phase::Prefill);
        }
        Self {
            test,
            repetitions: sampling.repetitions,
            budget,
            least_time: Nanos::ZERO,
            spent: Nanos::ZERO,
            cold_phases,
            warm_up_samples: Vec::new(),
            fed: None,
            pass: Pass::new(),
            generation: None,
            slice: Tokens(1),
            seconds_per_token: None,
        }
    }

    /// Makes a row without `-r` run for at least this long, which an energy sensor may need.
    pub fn lasting_at_least(self, least_time: Nanos) -> Self {
        Self { budget: self.budget.max(least_time), least_time, ..self }
    }

    /// What the next sample is part of.
    pub fn activity(&self) -> Activity {
        if !self.cold_phases.is_empty() {
            Activity::WarmUp
        } else if self.fed.unwrap_or_default() < self.test.n_prompt {
            Activity::Prefill
        } else {
            Activity::Decode
        }
    }

    /// Whether another row may use the cache now.
    pub fn is_between_passes(&self) -> bool {
        self.fed.is_none()
    }

    /// Notes that the `Step::Rewind` has been done.
    pub fn rewound(&mut self) {
        self.fed = Some(Tokens::ZERO);
    }

    /// Counts time against the budget. The warm-up is free.
    pub fn spend(&mut self, time: Nanos) {
        if self.cold_phases.is_empty() {
            self.spent += time;
        }
    }

    fn least_passes(&self) -> usize {
        match self.repetitions {
            Some(count) => count as usize,
            // An interval needs two samples, and these tests give only one in a pass.
            None if self.test.n_prompt > Tokens::ZERO || self.test.n_gen == Tokens(1) => 2,
            None => 1,
        }
    }

    /// Returns the share of the row's work that is done, from 0 to 1. It is judged both by passes
    /// and by time, and the one that is further behind counts.
    pub fn progress(&self, row: &Row) -> f64 {
        let in_pass: Tokens = self.pass.iter().map(|sample| sample.tokens).sum();
        let share_of_pass = f64::from(in_pass.0) / f64::from(self.pass_length().0);
        let by_work = (row.passes.len() as f64 + share_of_pass) / self.least_passes() as f64;
        let by_time = match self.repetitions {
            Some(_) => 1.0,
            None => self.spent.seconds() / self.budget.seconds(),
        };
        by_work.min(by_time).min(1.0)
    }

    fn has_enough(&self, row: &Row) -> bool {
        let passes = row.passes.len();
        if passes < self.least_passes() {
            return false;
        }
        if self.repetitions.is_some() {
            return true;
        }
        let margin = row.estimate(None).and_then(|estimate| estimate.margin);
        let samples = if self.test.n_prompt > Tokens::ZERO {
            passes
        } else {
            row.passes.iter().map(Vec::len).sum()
        };
        if self.spent < self.least_time || (samples == 2 && margin > Some(LOOSE)) {
            return false;
        }
        // A further pass is begun only if most of it fits into the budget.
        let half_a_pass = Nanos(self.spent.0 / passes as u64 / 2);
        let is_out_of_time = self.spent + half_a_pass >= self.budget;
        let is_tight = margin.is_some_and(|margin| margin <= TIGHT)
            && samples >= TIGHT_SAMPLES
            && self.spent >= TIGHT_TIME;
        passes >= MAX_PASSES || is_out_of_time || is_tight
    }

    pub fn next(&mut self, row: &Row) -> Step {
        let Some(fed) = self.fed else {
            return if self.has_enough(row) { Step::Done } else { Step::Rewind };
        };
        if let Some(&phase) = self.cold_phases.last() {
            return self.next_warm_up(phase, fed, row);
        }
        if fed < self.test.n_prompt {
            return Step::Sample(Phase::Prefill, self.test.n_prompt);
        }
        if fed == self.test.n_prompt {
            self.plan_generation(row);
        }
        Step::Sample(Phase::Decode, self.slice.min(self.pass_length() - fed))
    }

    /// Prefill warms up on one batch from the row's depth, and decode on single steps.
    fn next_warm_up(&self, phase: Phase, fed: Tokens, row: &Row) -> Step {
        match phase {
            Phase::Prefill if fed == Tokens::ZERO => {
                // A GPU loads its kernels at their first use, and the prompt's later batches can
                // need others than the first. So it computes the whole prompt once.
                let is_whole = row.uses_gpu() && self.warm_up_samples.is_empty();
                let batch = self.test.n_prompt.min(row.settings.n_ubatch);
                Step::Sample(phase, if is_whole { self.test.n_prompt } else { batch })
            }
            Phase::Decode if fed < self.test.length() => Step::Sample(phase, Tokens(1)),
            _ => Step::Rewind,
        }
    }

    /// Decides how many tokens this pass generates, and in what slices.
    fn plan_generation(&mut self, row: &Row) {
        // All passes of a row must time the same tokens.
        let generation = match row.timed_tokens() {
            Some(timed) => timed - self.test.n_prompt,
            None => self.affordable_generation(row),
        };
        let mut slice = generation.0 / MIN_SLICES;
        if let Some(seconds) = self.seconds_per_token {
            slice = slice.min((SLICE.seconds() / seconds) as u32);
        }
        self.generation = Some(generation);
        self.slice = Tokens(slice.max(1));
    }

    fn pass_length(&self) -> Tokens {
        self.test.n_prompt + self.generation.unwrap_or(self.test.n_gen)
    }

    /// Deep in a cache, the start of a generation runs at the rate of the whole. So a generation
    /// that would overrun the budget can be shortened there.
    fn affordable_generation(&self, row: &Row) -> Tokens {
        let Test { n_prompt, n_gen, n_depth } = self.test;
        // An engine that cannot forecast its memory has it read at the end of a pass. A shortened
        // pass would then show too small a cache.
        let may_shorten = self.repetitions.is_none()
            && n_prompt == Tokens::ZERO
            && Features::of(row.settings.engine).forecasts_memory;
        let (true, Some(seconds)) = (may_shorten, self.seconds_per_token) else { return n_gen };

        let affordable = ((self.budget.seconds() / seconds) as u32).max(MIN_SLICES).min(n_gen.0);
        // At worst, a step's time is proportional to the number of cached tokens that it reads.
        // llama.cpp rounds that number up to a multiple of `CACHE_STEP`, so the bias must be small
        // both with and without that rounding.
        let is_fair = |rounding: u32| {
            let whole = mean_cells_read(n_depth, n_gen.0, rounding);
            whole / mean_cells_read(n_depth, affordable, rounding) - 1.0 <= MAX_SHORTENING_BIAS
        };
        let is_worth_it = affordable <= n_gen.0 / 4 * 3;
        if is_worth_it && is_fair(1) && is_fair(CACHE_STEP) { Tokens(affordable) } else { n_gen }
    }

    /// Adds the sample that `next` asked for to the row. Returns whether it completed a pass.
    pub fn add_sample(&mut self, sample: Sample, row: &mut Row) -> bool {
        let fed = self.fed.unwrap_or_default() + sample.tokens;
        self.fed = Some(fed);
        if sample.phase == Phase::Decode {
            self.seconds_per_token = Some(sample.time_ns.seconds() / f64::from(sample.tokens.0));
        }
        if !self.cold_phases.is_empty() {
            self.add_warm_up_sample(sample, row);
            return false;
        }
        self.pass.push(sample);
        let is_complete = fed == self.pass_length();
        if is_complete {
            row.passes.push(std::mem::take(&mut self.pass));
            self.fed = None;
        }
        is_complete
    }

    fn add_warm_up_sample(&mut self, sample: Sample, row: &mut Row) {
        row.warmup.push(sample);
        self.warm_up_samples.push(sample);
        let samples = &self.warm_up_samples;
        let spent = samples.iter().map(|sample| sample.time_ns).sum();
        if warm_up::has_settled(samples) && !warm_up::is_gpu_setting_up(row, samples.len(), spent) {
            self.cold_phases.pop();
            self.warm_up_samples.clear();
            self.fed = None;
        }
    }
}

/// The cells of the cache that a step reads on average, over the first `steps` steps from a depth,
/// if the engine rounds their number up to a multiple of `rounding`.
fn mean_cells_read(depth: Tokens, steps: u32, rounding: u32) -> f64 {
    let cells = (1..=steps).map(|step| f64::from((depth.0 + step).next_multiple_of(rounding)));
    cells.sum::<f64>() / f64::from(steps)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::Loader;
    use crate::engine::fake::Fake;
    use crate::record::{EngineKind, Placed, Settings};
    use crate::stats::simulation::Noise;

    /// Runs a row on a pretend clock. `micros` gives a token's time from the number of the sample.
    fn run(test: Test, repetitions: Option<u32>, micros: impl FnMut(u64) -> u64) -> Row {
        run_row(Row::new(0, Settings::new(EngineKind::Llama), test), repetitions, micros)
    }

    fn run_row(mut row: Row, repetitions: Option<u32>, mut micros: impl FnMut(u64) -> u64) -> Row {
        let test = row.test;
        let mut pace = Pace::new(
            test,
            &Sampling { repetitions, ..Sampling::default() },
            Nanos::from_millis(2000),
            false,
        );
        for number in 0.. {
            match pace.next(&row) {
                Step::Done => break,
                Step::Rewind => pace.rewound(),
                Step::Sample(phase, tokens) => {
                    let time_ns = Nanos(micros(number) * 1000 * u64::from(tokens.0));
                    pace.spend(time_ns);
                    pace.add_sample(
                        Sample { phase, tokens, time_ns, at_ns: Nanos::ZERO },
                        &mut row,
                    );
                }
            }
        }
        row
    }

    #[test]
    fn repetitions_are_whole_and_exact() {
        let row = run(
            Test { n_prompt: Tokens(100), ..Test::decode(33).at_depth(100_000) },
            Some(3),
            |_| 100_000,
        );
        let fed = |pass: &Pass| pass.iter().map(|sample| sample.tokens.0).sum::<u32>();
        assert_eq!(Vec::from_iter(row.passes.iter().map(fed)), [133; 3]);
    }

    #[test]
    fn a_slow_start_stays_in_the_warm_up() {
        let row = run(Test::decode(64), Some(1), |number| 1000 + 16_000 / (1 << number.min(30)));
        assert!(row.warmup.len() > warm_up::LEAST_SAMPLES);
        assert!(row.estimate(None).unwrap().mean.0 > 990.0);
    }

    #[test]
    fn a_gpu_warms_up_on_the_whole_prompt_once() {
        let settings = Settings::new(EngineKind::Llama);
        let mut gpu = Fake { gpu: Some(Placed::on("CUDA0")), ..Fake::default() };
        let mut row = Row::new(0, settings.clone(), Test::prefill(600));
        row.effective = Some(gpu.open(&settings, Tokens(600)).unwrap().effective().clone());
        let row = run_row(row, Some(1), |_| 100);
        assert_eq!(Vec::from_iter(row.warmup[..2].iter().map(|it| it.tokens.0)), [600, 512]);
    }

    #[test]
    fn a_gpus_set_up_stays_in_the_warm_up_however_long_it_takes() {
        let mut row = Row::new(0, Settings::new(EngineKind::Llama), Test::prefill(100));
        let mut gpu = Fake { gpu: Some(Placed::on("CUDA0")), ..Fake::default() };
        row.effective = Some(gpu.open(&row.settings, Tokens(100)).unwrap().effective().clone());
        // Loading kernels, a plain run, capturing the graph, and then its replays.
        let mut times = [9000, 150, 400].into_iter();
        let row = run_row(row, Some(3), |_| times.next().unwrap_or(100));
        assert_eq!(row.estimate(None).unwrap().pass_rates, [10_000.0; 3]);
    }

    #[test]
    fn a_steady_row_stops_early_and_a_noisy_one_at_its_budget() {
        assert!(run(Test::prefill(100), None, |_| 1000).measured_time() <= Nanos::from_millis(800));
        let noisy = run(Test::prefill(100), None, |number| 1000 + number % 7 * 150).measured_time();
        assert!((1900..2100).contains(&(noisy.0 / 1_000_000)), "{noisy:?}");
    }

    #[test]
    fn intervals_cover_the_truth_under_this_stopping_rule() {
        const TRIALS: usize = 2000;
        for test in [Test::prefill(100), Test::prefill(512), Test::prefill(2000), Test::decode(128)]
        {
            let mut noise = Noise::new(0.5, test.length().0.into());
            let truth = 1000.0 * noise.mean_speed();
            let covers = |_: &usize| {
                noise.restart();
                let row = run(test, None, |_| (1000.0 * noise.slowdown()) as u64);
                let (low, high) = row.estimate(None).unwrap().interval().unwrap();
                (low.0..=high.0).contains(&truth)
            };
            let coverage = (0..TRIALS).filter(covers).count() as f64 / TRIALS as f64;
            println!("{test}: {coverage:.3}");
            assert!(coverage >= 0.93, "{test}: {coverage}");
        }
    }

    #[test]
    fn a_generation_is_shortened_only_where_that_changes_no_rate() {
        let timed = |test| run(test, None, |_| 500_000).timed_tokens().unwrap().0;
        assert_eq!(timed(Test::decode(128).at_depth(258_048)), 8);
        assert_eq!(timed(Test::decode(128)), 128);
        assert_eq!(timed(Test::decode(4096).at_depth(32_768)), 4096);
    }
}
