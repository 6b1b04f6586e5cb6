//! The study behind `compare`. It times each variant against its baseline, round after round, until
//! it is known which is faster. A variant is one case, run by one build of llm-dyno.
//!
//! docs/compare.md explains the method.

use std::path::PathBuf;

use super::logit_check;
use super::paired::Rounds;
use super::quality::{QualityText, Scoring};
use super::row_limit::check_row_count;
use super::stopping::{Pair, Stopping};
use crate::engine::EngineSpec;
use crate::error::{Error, Result};
use crate::record::{Comparison, Fill, Record, Rules, Sampling, Settings, Test, Variant};
use crate::scheduler::{
    Case, EachRound, Observer, RigKind, RigPlan, Runner, Scheduler, Sharing, run_study,
};
use crate::stats::{DEFAULT_MARGIN, Ratio, Risk, Verdict};
use crate::units::Nanos;
use crate::worker::calls;

/// The chance of any wrong verdict in a whole comparison.
const RISK: Risk = Risk(0.01);
/// An interval is narrow enough if its upper end is at most this many times its lower end. With a
/// wider one, rounds go on even after a verdict, until half of the budget is spent.
const PRECISE: f64 = 1.1;

/// What `compare` does: cases take turns until each has a verdict.
#[derive(Clone, Debug)]
pub struct CompareStudy {
    pub tests: Vec<Test>,
    /// How the cache is filled to a depth. `None` uses fast fill where that is known to give the
    /// same rates, and computes every token elsewhere.
    pub fill: Option<Fill>,
    /// The time allowed for one ratio. A test may take this long for each variant that is compared
    /// with a baseline.
    pub budget: Nanos,
    /// Runs exactly so many rounds, in place of stopping when the verdict is known.
    pub rounds: Option<u32>,
    /// Rates that differ by less than this share, such as 0.02, get the verdict `same`.
    pub margin: f64,
    /// The ratio below which `--fail-if-slower` fails, such as 0.97. Rounds go on while an interval
    /// includes it, because it is not yet known on which side the true ratio lies.
    pub threshold: Option<f64>,
    /// Another build of llm-dyno (`--with-binary`). Every case runs in both builds, and the build
    /// that is running now is the baseline.
    pub other_program: Option<PathBuf>,
    /// Another build of llm-dyno (`--baseline-binary`). Every case runs in both builds, and the
    /// other build is the baseline.
    pub baseline_program: Option<PathBuf>,
    pub quality: Option<QualityText>,
}

impl CompareStudy {
    /// With the command line's defaults.
    pub fn new(tests: Vec<Test>) -> Self {
        Self {
            tests,
            fill: None,
            budget: Nanos::from_millis(19_000),
            rounds: None,
            margin: DEFAULT_MARGIN,
            threshold: None,
            other_program: None,
            baseline_program: None,
            quality: None,
        }
    }

    /// Runs the comparison. The first case is the baseline, unless two builds are compared.
    ///
    /// `command` is the command line to note in the record. `observer` sees the record after each
    /// round. After an interruption, the record holds the rounds that were finished.
    pub fn run(
        &self,
        cases: &[Case],
        runner: &Runner,
        command: &[String],
        observer: &mut dyn FnMut(&Record),
    ) -> Result<Record> {
        let mut observer = EachRound(|record: &Record| {
            observer(record);
            Ok(())
        });
        self.run_with(cases, runner, command, &mut observer)
    }

    /// As [`Self::run`], with an observer that can also save the record at each checkpoint.
    pub fn run_with(
        &self,
        cases: &[Case],
        runner: &Runner,
        command: &[String],
        observer: &mut dyn Observer,
    ) -> Result<Record> {
        self.validate(cases)?;
        run_study(cases, runner, command, observer, |scheduler| self.compare(scheduler, cases))
    }

    fn has_two_programs(&self) -> bool {
        self.other_program.is_some() || self.baseline_program.is_some()
    }

    fn validate(&self, cases: &[Case]) -> Result<()> {
        let variants = if self.has_two_programs() { 2 * cases.len() } else { cases.len() };
        check_row_count(variants.saturating_mul(self.tests.len()))?;
        self.tests.iter().try_for_each(Test::validate)?;
        let problem = if variants < 2 {
            "there is nothing to compare: give two values of a flag, --baseline-binary, or result files"
        } else if self.other_program.is_some() && self.baseline_program.is_some() {
            "give either --baseline-binary or --with-binary"
        } else if self.has_two_programs()
            && cases.iter().any(|case| case.settings.llama_cpp.is_some())
        {
            "another llm-dyno runs its own llama.cpp; give --llama-cpp bundled with it"
        } else if self.rounds.is_some_and(|rounds| rounds < 2) {
            "-r must be at least 2 to give an interval"
        } else {
            return Ok(());
        };
        Err(Error::Usage(problem.into()))
    }

    /// The engines that run one case, with the baseline first.
    fn engines(&self, settings: &Settings) -> Vec<EngineSpec> {
        let (ours, kind) = (EngineSpec::of(settings), settings.engine);
        match (&self.baseline_program, &self.other_program) {
            (Some(baseline), _) => vec![EngineSpec::Binary(baseline.clone(), kind), ours],
            (_, Some(other)) => vec![ours, EngineSpec::Binary(other.clone(), kind)],
            (None, None) => vec![ours],
        }
    }

    /// Adds a variant for each case and program, with a row for each test.
    fn add_variants(&self, scheduler: &mut Scheduler, cases: &[Case]) -> Result<Vec<Variant>> {
        let mut variants = Vec::new();
        for case in cases {
            let model = scheduler.model_index(case);
            // With two programs, each case is set against itself in the other program.
            let baseline =
                if self.has_two_programs() { variants.len() } else { baseline_of(case, cases) };
            for engine in self.engines(&case.settings) {
                // The record lists only this program's engine versions. So another program is asked
                // for its own, which is noted in each of its rows.
                let mut build = None;
                if let EngineSpec::Binary(_, kind) = engine {
                    let mut planner =
                        scheduler.planner_on(model, engine.clone(), &case.settings)?;
                    build = Some(planner.call(calls::Build { engine: kind })?);
                }
                let plan =
                    RigPlan { engine, ..RigPlan::new(model, &case.settings, RigKind::Bench) };
                let mut rows = Vec::new();
                for &test in &self.tests {
                    let row = scheduler.add_row_and_rig(plan.clone(), test);
                    scheduler.record.rows[row].build = build.clone();
                    rows.push(row);
                }
                let is_baseline = variants.len() == baseline;
                let baseline = if is_baseline { None } else { Some(baseline) };
                variants.push(Variant { rows, baseline, quality: None, logits: None });
            }
        }
        Ok(variants)
    }

    fn compare(&self, scheduler: &mut Scheduler, cases: &[Case]) -> Result<()> {
        let variants = self.add_variants(scheduler, cases)?;
        let rows_of_test = |test: usize| Vec::from_iter(variants.iter().map(|it| it.rows[test]));
        let mut rounds_of_tests = Vec::new();
        for test in 0..self.tests.len() {
            let rigs =
                Vec::from_iter(rows_of_test(test).into_iter().map(|row| scheduler.rig_of(row)));
            let groups = scheduler.plan(&rigs, Sharing::WeightsAndThreads)?;
            rounds_of_tests.push(Rounds::new(groups, self.fill));
        }

        let verdicts = pairs_of_test(&variants, 0).len() * self.tests.len();
        let rules = Rules {
            risk: RISK.shared_by(verdicts),
            margin: self.margin,
            stops_early: self.rounds.is_none(),
            last_round: None,
            is_interleaved: rounds_of_tests.iter().all(Rounds::are_interleaved),
        };
        scheduler.record.comparison = Some(Comparison {
            rules: vec![rules; self.tests.len()],
            variants: variants.clone(),
            text_sha256: self.quality.as_ref().map(QualityText::sha256),
        });
        // Quality does not depend on the test, so each variant's first row stands for it.
        let scoring = match &self.quality {
            Some(text) => Some(Scoring::prepare(scheduler, text, rows_of_test(0))?),
            None => None,
        };

        scheduler.start(Sampling::default().telemetry_ns)?;
        logit_check::check_builds(scheduler)?;
        if let Some(scoring) = scoring {
            let qualities = scoring.run(scheduler, rules.is_interleaved)?;
            for (variant, quality) in comparison(scheduler).variants.iter_mut().zip(qualities) {
                variant.quality = quality;
            }
            scheduler.checkpoint()?;
        }
        let stopping = Stopping {
            budget: self.budget,
            rounds: self.rounds,
            // With `--quality`, the report also compares the variants with each other.
            keeps_all_rows: self.quality.is_some(),
            is_decided: &|ratio, budget_used| self.is_decided(ratio, budget_used),
        };
        for (test, mut rounds) in rounds_of_tests.into_iter().enumerate() {
            let (rows, pairs) = (rows_of_test(test), pairs_of_test(&variants, test));
            let final_rules = stopping.run_rounds(scheduler, &mut rounds, &rows, pairs, rules)?;
            comparison(scheduler).rules[test] = final_rules;
            scheduler.finish(&rows)?;
        }
        Ok(())
    }

    /// `budget_used` is the share of the budget that is spent.
    fn is_decided(&self, ratio: Ratio, budget_used: f64) -> bool {
        let Some((low, high)) = ratio.interval else { return false };
        let has_verdict = ratio.verdict(self.margin) != Verdict::Inconclusive;
        let is_narrow_enough = high / low <= PRECISE || budget_used >= 0.5;
        let is_clear_of_threshold =
            self.threshold.is_none_or(|limit| !(low..high).contains(&limit));
        has_verdict && is_narrow_enough && is_clear_of_threshold
    }
}

/// Returns the index of a case's baseline. If several builds of llama.cpp run the same model with
/// the same settings, that is the first of them. Otherwise it is the very first case.
fn baseline_of(case: &Case, cases: &[Case]) -> usize {
    let is_same_work = |other: &Case| {
        other.model.info == case.model.info && other.settings.equals_but_for_build(&case.settings)
    };
    let mut same_work = cases.iter().filter(|other| is_same_work(other));
    if same_work.all(|other| other.settings == case.settings) {
        return 0;
    }
    cases.iter().position(is_same_work).unwrap_or(0)
}

fn pairs_of_test(variants: &[Variant], test: usize) -> Vec<Pair> {
    let mut pairs = Vec::new();
    for variant in variants {
        if let Some(baseline) = variant.baseline {
            pairs.push(Pair { row: variant.rows[test], baseline: variants[baseline].rows[test] });
        }
    }
    pairs
}

fn comparison<'s>(scheduler: &'s mut Scheduler) -> &'s mut Comparison {
    scheduler.record.comparison.as_mut().expect("the comparison is made before measuring starts")
}
