//! The study behind `bisect`. It finds the commit of llama.cpp that made a test slower, by timing
//! commits in turns with the good one. `Bisection::state` says which commit comes next.

use super::paired::Rounds;
use super::stopping::{Pair, Stopping};
use crate::builds::{Builder, Checkout};
use crate::error::{Error, Result};
use crate::record::{
    BisectAnswer, BisectQuestion, BisectStage, BisectState, BisectStep, Bisection, Commit, Fill,
    Machine, Record, Redactor, Rules, Sampling, Settings, Test,
};
use crate::scheduler::{
    Case, Models, Observer, RigKind, RigPlan, Runner, Scheduler, Sharing, new_record,
};
use crate::stats::{DEFAULT_MARGIN, Ratio, Risk};
use crate::units::Nanos;

/// The chance of confirming a slowdown that is not there.
const RISK_OF_CONFIRMING: Risk = Risk(0.01);
/// A step of the search may take more risk, because a wrong result is not confirmed in the end.
const RISK_OF_SEARCHING: Risk = Risk(0.05);
/// A commit that is known to keep this share of the baseline's rate counts as not slower.
const NEGLIGIBLE: f64 = 0.99;

/// What `bisect` does.
#[derive(Clone)]
pub struct BisectStudy {
    pub checkout: Checkout,
    /// The commits that [`Checkout::history`] lists.
    pub commits: Vec<Commit>,
    pub builder: Builder,
    /// The search follows the test in which the slowdown is the most certain.
    pub tests: Vec<Test>,
    /// `None` uses fast fill where that is known to give the same rates.
    pub fill: Option<Fill>,
    /// The most time for one comparison of two commits.
    pub budget: Nanos,
}

impl BisectStudy {
    pub const DEFAULT_BUDGET: Nanos = Nanos::from_millis(30_000);

    /// Makes the record of a bisection that has not yet begun.
    pub fn new_record(&self, case: &Case, command: &[String]) -> Result<Record> {
        self.tests.iter().try_for_each(Test::validate)?;
        let (mut record, _) = new_record(std::slice::from_ref(case), command)?;
        // The bundled engine takes no part.
        record.builds.clear();
        let redactor = Redactor::for_this_machine();
        let arguments = self.builder.cmake_arguments_for(&self.checkout)?;
        record.bisection = Some(Bisection {
            commits: self.commits.clone(),
            settings: Redactor::settings(&case.settings),
            tests: self.tests.clone(),
            cmake_arguments: arguments.iter().map(|argument| redactor.text(argument)).collect(),
            steps: Vec::new(),
        });
        Ok(record)
    }

    /// Whether `earlier` is an unfinished run of the bisection that `new` is the empty record of.
    pub fn can_resume(earlier: &Record, new: &Record) -> bool {
        let (Some(bisection), Some(wanted)) = (&earlier.bisection, &new.bisection) else {
            return false;
        };
        let cpus = |machine: &Machine| (machine.cpu.clone(), machine.usable_cpus);
        Bisection { steps: Vec::new(), ..bisection.clone() } == *wanted
            && earlier.models.iter().map(|it| it.sha256).eq(new.models.iter().map(|it| it.sha256))
            && cpus(&earlier.machine) == cpus(&new.machine)
            && matches!(bisection.state(&earlier.rows), BisectState::Asking(_))
    }

    /// Adds steps to `record` until the bisection has its result. After an interruption, the record
    /// has the steps that were finished, and this can be called with it again.
    pub fn run(
        &self,
        record: &mut Record,
        case: &Case,
        runner: &Runner,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        // An interrupted step has left unfinished rows at the end, and is made again.
        while record.rows.pop_if(|row| row.is_interrupted()).is_some() {}
        let models = Models(vec![case.model.clone()]);
        let mut scheduler = Scheduler::new(record, models, runner, observer);
        loop {
            let record = &*scheduler.record;
            let bisection = record.bisection.as_ref().expect("`new_record` has made one");
            let BisectState::Asking(question) = bisection.state(&record.rows) else {
                return Ok(());
            };
            let regression = bisection.regression(&record.rows).map(|(_, ratio)| ratio.value);

            let answer = match self.compare(&mut scheduler, case, question, regression) {
                // Only a commit in the middle can be left out. Faults of the disk, and the like, are
                // no property of a commit.
                Err(error @ (Error::Engine(_) | Error::Unsupported(_) | Error::BadFile { .. }))
                    if question.stage == BisectStage::Search =>
                {
                    BisectAnswer::Skipped(Redactor::for_this_machine().text(&error.to_string()))
                }
                answer => answer?,
            };
            if let Some(bisection) = &mut scheduler.record.bisection {
                bisection.steps.push(BisectStep { question, answer });
            }
            scheduler.checkpoint()?;
        }
    }

    /// Returns the settings that run the case on a commit, which is compiled if necessary.
    fn settings_for(
        &self,
        scheduler: &mut Scheduler,
        case: &Case,
        commit: usize,
    ) -> Result<Settings> {
        let commit = &self.commits[commit];
        let build = self.builder.open_commit(&self.checkout, &commit.hash, &commit.short_hash())?;
        let settings = Settings { llama_cpp: Some(build.name().clone()), ..case.settings.clone() };
        scheduler.add_build(build);
        Ok(settings)
    }

    /// `regression` is the bad commit's rate over the good one's, once that is known.
    fn compare(
        &self,
        scheduler: &mut Scheduler,
        case: &Case,
        question: BisectQuestion,
        regression: Option<f64>,
    ) -> Result<BisectAnswer> {
        let baseline_settings = self.settings_for(scheduler, case, question.baseline)?;
        let settings = self.settings_for(scheduler, case, question.commit)?;
        let rows = [baseline_settings, settings].map(|settings| {
            scheduler.add_row_and_rig(RigPlan::new(0, &settings, RigKind::Bench), question.test)
        });
        let [baseline_row, row] = rows;
        let groups =
            scheduler.plan(&rows.map(|row| scheduler.rig_of(row)), Sharing::WeightsAndThreads)?;
        scheduler.start(Sampling::default().telemetry_ns)?;

        let judge = match (question.stage, regression) {
            (BisectStage::Search, Some(slow_ratio)) => Judge::Search { slow_ratio },
            _ => Judge::Confirm,
        };
        let mut rounds = Rounds::new(groups, self.fill);
        let rules = Rules {
            risk: judge.risk(),
            margin: DEFAULT_MARGIN,
            stops_early: true,
            last_round: None,
            is_interleaved: rounds.are_interleaved(),
        };
        let stopping = Stopping {
            budget: self.budget,
            rounds: None,
            keeps_all_rows: true,
            is_decided: &|ratio, _| judge.is_decided(ratio),
        };
        let pairs = vec![Pair { row, baseline: baseline_row }];
        let rules = stopping.run_rounds(scheduler, &mut rounds, &rows, pairs, rules)?;
        scheduler.finish(&rows)?;

        if let Some(reason) = scheduler.row(baseline_row).error() {
            let baseline = self.commits[question.baseline].short_hash();
            return Err(Error::Usage(format!("{baseline}, the baseline, does not run: {reason}")));
        }
        match rules.ratio(scheduler.row(row), scheduler.row(baseline_row)) {
            Some(ratio) => {
                Ok(BisectAnswer::Timed { row, baseline_row, rules, is_slow: judge.is_slow(ratio) })
            }
            None => {
                let commit = self.commits[question.commit].short_hash();
                let reason = scheduler.row(row).error().unwrap_or_default();
                Err(Error::Engine(format!("{commit} does not run: {reason}")))
            }
        }
    }
}

/// How a ratio of two commits' rates is turned into an answer.
#[derive(Clone, Copy)]
enum Judge {
    /// The commit is slow only if its whole interval is below 1.
    Confirm,
    /// The ratio is either 1 or `slow_ratio`, and the nearer of the two is taken.
    Search { slow_ratio: f64 },
}

impl Judge {
    fn risk(self) -> Risk {
        match self {
            Self::Confirm => RISK_OF_CONFIRMING,
            Self::Search { .. } => RISK_OF_SEARCHING,
        }
    }

    fn is_slow(self, ratio: Ratio) -> bool {
        match self {
            Self::Confirm => ratio.interval.is_some_and(|(_, high)| high < 1.0),
            // Halfway between two ratios is the root of their product.
            Self::Search { slow_ratio } => ratio.value < slow_ratio.sqrt(),
        }
    }

    fn is_decided(self, ratio: Ratio) -> bool {
        let Some((low, high)) = ratio.interval else { return false };
        match self {
            // The search relies on the slowdown's size, so its interval must be within half of it.
            Self::Confirm => high < ratio.value.sqrt().min(1.0) || low > NEGLIGIBLE,
            Self::Search { .. } if self.is_slow(ratio) => high < 1.0,
            Self::Search { slow_ratio } => low > slow_ratio,
        }
    }
}
