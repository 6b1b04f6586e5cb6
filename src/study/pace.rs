//! Decides one row's next sample, and when it has had enough.

use crate::native::context::CACHE_STEP;
use crate::record::{Activity, EngineKind, Pass, Phase, Row, Sample, Sampling, Test};
use crate::stats::Margin;
use crate::units::{Nanos, Tokens};

/// Generation is timed in slices of about this length, and at least this many in a pass.
const SLICE: Nanos = Nanos::from_millis(50);
const MIN_SLICES: u32 = 8;

/// Warm-up ends after this many samples if the last two agree, and in any case after this time.
const WARM_UP_SAMPLES: usize = 3;
const WARM_UP_AGREEMENT: f64 = 0.05;
const WARM_UP_LIMIT: Nanos = Nanos::from_millis(200);
/// A GPU loads kernels and captures a graph in its first runs of a shape, however long those take.
const GPU_WARM_UP_SAMPLES: usize = 4;
const GPU_WARM_UP_LIMIT: Nanos = Nanos::from_millis(20_000);

/// Without `-r`, the rows of a cache share this time, and each gets at least the minimum.
const SHARED_BUDGET: Nanos = Nanos::from_millis(4000);
const MIN_BUDGET: Nanos = Nanos::from_millis(1000);
/// An interval this tight ends a row early, but not from so few samples that they may agree by luck.
const TIGHT: Margin = Margin(0.02);
const TIGHT_SAMPLES: usize = 8;
const TIGHT_TIME: Nanos = Nanos::from_millis(500);
/// Two prompts that disagree give an interval wider than this, and a third is worth its time.
const LOOSE: Margin = Margin(0.25);
const MAX_PASSES: usize = 100;

/// The most by which timing only the start of a generation may overstate its rate.
const MAX_SHORTENING_BIAS: f64 = 0.01;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Rewind,
    Sample(Phase, Tokens),
    Done,
}

pub struct Pace {
    test: Test,
    repetitions: Option<u32>,
    budget: Nanos,
    least_time: Nanos,
    spent: Nanos,
    /// The phases that are still to warm up, last first, and the samples of the current one.
    cold: Vec<Phase>,
    warming: Vec<Sample>,
    /// Tokens fed since the last rewind; `None` while the cache is someone else's.
    fed: Option<Tokens>,
    pass: Pass,
    /// The generation that each pass times, once that is decided.
    generation: Option<Tokens>,
    slice: Tokens,
    time_per_token: Option<f64>,
}

pub fn default_budget(rows_in_lane: usize) -> Nanos {
    Nanos(SHARED_BUDGET.0 / rows_in_lane as u64).max(MIN_BUDGET)
}

impl Pace {
    /// `prefill_is_warm` says that this rig has already run a prompt too long to gain from a warm-up.
    pub fn new(test: Test, sampling: &Sampling, budget: Nanos, prefill_is_warm: bool) -> Self {
        let phases = [
            (Phase::Decode, test.n_gen > Tokens::ZERO),
            (Phase::Prefill, test.n_prompt > Tokens::ZERO && !prefill_is_warm),
        ];
        Self {
            test,
            repetitions: sampling.repetitions,
            budget,
            least_time: Nanos::ZERO,
            spent: Nanos::ZERO,
            cold: phases
                .into_iter()
                .filter(|(_, is_cold)| *is_cold && sampling.warm_up)
                .map(|(phase, _)| phase)
                .collect(),
            warming: Vec::new(),
            fed: None,
            pass: Pass::new(),
            generation: None,
            slice: Tokens(1),
            time_per_token: None,
        }
    }

    /// Without `-r`, it then runs at least this long.
    pub fn lasting(self, least: Nanos) -> Self {
        Self { budget: self.budget.max(least), least_time: least, ..self }
    }

    /// What the next sample is part of.
    pub fn activity(&self) -> Activity {
        match self.cold.last() {
            Some(_) => Activity::WarmUp,
            None if self.fed.unwrap_or_default() < self.test.n_prompt => Activity::Prefill,
            None => Activity::Decode,
        }
    }

    /// Whether this row's prompts are long enough for later ones of that size to need no warm-up.
    pub fn is_long(sample: &Sample) -> bool {
        sample.phase == Phase::Prefill && sample.time_ns >= WARM_UP_LIMIT
    }

    /// Whether another row may use the cache now.
    pub fn is_between_passes(&self) -> bool {
        self.fed.is_none()
    }

    pub fn rewound(&mut self) {
        self.fed = Some(Tokens::ZERO);
    }

    /// Counts time against the budget.
    pub fn spend(&mut self, time: Nanos) {
        if self.cold.is_empty() {
            self.spent += time;
        }
    }

    fn least_passes(&self) -> usize {
        // A prompt is one span, and an interval needs two.
        self.repetitions.map_or(
            if self.test.n_prompt > Tokens::ZERO || self.test.n_gen == Tokens(1) { 2 } else { 1 },
            |count| count as usize,
        )
    }

    /// From 0 to 1.
    pub fn progress(&self, row: &Row) -> f64 {
        let length = self.test.n_prompt + self.generation.unwrap_or(self.test.n_gen);
        let in_pass: Tokens = self.pass.iter().map(|sample| sample.tokens).sum();
        let by_work = (row.passes.len() as f64 + f64::from(in_pass.0) / f64::from(length.0))
            / self.least_passes() as f64;
        let by_time = if self.repetitions.is_some() {
            1.0
        } else {
            self.spent.seconds() / self.budget.seconds()
        };
        by_work.min(by_time).min(1.0)
    }

    fn has_enough(&self, row: &Row) -> bool {
        let passes = row.passes.len();
        if passes < self.least_passes() || self.repetitions.is_some() {
            return passes >= self.least_passes();
        }
        let margin = row.estimate(None).and_then(|estimate| estimate.margin);
        let is_tight = margin.is_some_and(|margin| margin <= TIGHT);
        let samples = if self.test.n_prompt > Tokens::ZERO {
            passes
        } else {
            row.passes.iter().map(Vec::len).sum()
        };
        if self.spent < self.least_time || samples == 2 && margin > Some(LOOSE) {
            return false;
        }
        let half_a_pass = Nanos(self.spent.0 / passes as u64 / 2);
        passes >= MAX_PASSES
            || self.spent + half_a_pass >= self.budget
            || is_tight && samples >= TIGHT_SAMPLES && self.spent >= TIGHT_TIME
    }

    pub fn next(&mut self, row: &Row) -> Step {
        let Some(fed) = self.fed else {
            return if self.has_enough(row) { Step::Done } else { Step::Rewind };
        };
        if let Some(&phase) = self.cold.last() {
            let tokens = match phase {
                Phase::Prefill => self.test.n_prompt.min(row.settings.n_ubatch),
                Phase::Decode => Tokens(1),
            };
            let is_misplaced = phase == Phase::Prefill && fed > Tokens::ZERO;
            return if is_misplaced || fed + tokens > self.test.length() {
                Step::Rewind
            } else {
                Step::Sample(phase, tokens)
            };
        }
        if fed < self.test.n_prompt {
            return Step::Sample(Phase::Prefill, self.test.n_prompt);
        }
        if fed == self.test.n_prompt {
            let generation = row.timed_tokens().map_or_else(
                || self.affordable_generation(row),
                |timed| timed - self.test.n_prompt,
            );
            let by_time =
                self.time_per_token.map_or(u32::MAX, |time| (SLICE.seconds() / time) as u32);
            (self.generation, self.slice) =
                (Some(generation), Tokens(by_time.min(generation.0 / MIN_SLICES).max(1)));
        }
        Step::Sample(Phase::Decode, self.slice.min(self.pass_length() - fed))
    }

    fn pass_length(&self) -> Tokens {
        self.test.n_prompt + self.generation.unwrap_or(self.test.n_gen)
    }

    /// Deep in a cache, the start of a generation runs at the rate of the whole.
    fn affordable_generation(&self, row: &Row) -> Tokens {
        let Test { n_prompt, n_gen, n_depth } = self.test;
        // candle's memory is read at the end of a pass, so that pass must be whole.
        let may_shorten = self.repetitions.is_none()
            && n_prompt == Tokens::ZERO
            && row.settings.engine == EngineKind::Llama;
        let Some(time) = self.time_per_token.filter(|_| may_shorten) else { return n_gen };
        let affordable = ((self.budget.seconds() / time) as u32).max(MIN_SLICES).min(n_gen.0);
        // At worst, a step's time is proportional to the cells it reads, rounded up or not.
        let is_fair = |step: u32| {
            let span = |count: u32| {
                (1..=count)
                    .map(|fed| f64::from((n_depth.0 + fed).next_multiple_of(step)))
                    .sum::<f64>()
                    / f64::from(count)
            };
            span(n_gen.0) / span(affordable) - 1.0 <= MAX_SHORTENING_BIAS
        };
        let is_worth_it = affordable <= n_gen.0 / 4 * 3;
        if is_worth_it && is_fair(1) && is_fair(CACHE_STEP) { Tokens(affordable) } else { n_gen }
    }

    /// Files the sample that `next` asked for. Returns whether it completed a pass.
    pub fn file(&mut self, sample: Sample, row: &mut Row) -> bool {
        let fed = self.fed.unwrap_or_default() + sample.tokens;
        self.fed = Some(fed);
        if sample.phase == Phase::Decode {
            self.time_per_token = Some(sample.time_ns.seconds() / f64::from(sample.tokens.0));
        }
        if !self.cold.is_empty() {
            row.warmup.push(sample);
            self.warming.push(sample);
            let spent = self.warming.iter().map(|sample| sample.time_ns).sum();
            if is_warm(&self.warming) && !is_setting_up(row, self.warming.len(), spent) {
                self.cold.pop();
                self.warming.clear();
                self.fed = None;
            }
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
}

/// Whether a row's device may still be setting up, after so many runs and so much time.
pub fn is_setting_up(row: &Row, runs: usize, spent: Nanos) -> bool {
    row.uses_gpu() && runs < GPU_WARM_UP_SAMPLES && spent < GPU_WARM_UP_LIMIT
}

/// The untimed passes that a finished row needs before it is timed again. A long pass needs none.
pub fn warm_ups_to_repeat(row: &Row) -> u64 {
    let pass: Nanos = row.passes[0].iter().map(|sample| sample.time_ns).sum();
    let most = row.warmup.len().min(GPU_WARM_UP_SAMPLES) as u64;
    if is_setting_up(row, 0, Nanos(pass.0 * most)) {
        most
    } else {
        most.min(WARM_UP_LIMIT.0 / pass.0.max(1))
    }
}

fn is_warm(samples: &[Sample]) -> bool {
    let total: Nanos = samples.iter().map(|sample| sample.time_ns).sum();
    let agree = |[before, last]: &[Sample; 2]| {
        (last.time_ns.seconds() / before.time_ns.seconds() - 1.0).abs() <= WARM_UP_AGREEMENT
    };
    total >= WARM_UP_LIMIT
        || samples.len() >= MAX_PASSES
        || samples.len() >= WARM_UP_SAMPLES && samples.last_chunk().is_some_and(agree)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::Loader;
    use crate::engine::fake::Fake;
    use crate::record::{Placed, Settings};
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
                    pace.file(Sample { phase, tokens, time_ns, at_ns: Nanos::ZERO }, &mut row);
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
        assert!(row.warmup.len() > WARM_UP_SAMPLES);
        assert!(row.estimate(None).unwrap().mean.0 > 990.0);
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
