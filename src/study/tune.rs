//! Finds the fastest settings: a screening drops the slow candidates, and a final times the rest anew.

use super::paired::Rounds;
use super::row_limit::check_row_count;
use super::screening::{self, Screened, Standing};
use super::tune_grid::default_grid;
use super::tune_work::{Work, placed_works};
use crate::error::Result;
use crate::record::{
    Candidate, Fate, Fill, Record, Rules, Sampling, Settings, Switch, Test, Tuning,
};
use crate::scheduler::{
    Case, Observer, RigKind, RigPlan, Runner, Scheduler, Sharing, Unobserved, run_study,
};
use crate::stats::{DEFAULT_MARGIN, Risk};
use crate::units::Nanos;

/// So many candidates go to the final, beside the defaults.
const FINALISTS: usize = 2;
/// Rates from different groups were taken at different times and rank less surely. So each further
/// group adds a finalist, up to this many.
const MOST_EXTRA_FINALISTS: usize = 2;
const LEAST_FINAL_ROUNDS: usize = 3;
const MOST_FINAL_ROUNDS: usize = 100;

/// What `tune` does: finds the fastest of some settings.
#[derive(Clone, Debug)]
pub struct TuneStudy {
    /// The best settings are found separately for each of these tests.
    pub tests: Vec<Test>,
    /// How the cache is filled to a depth. `None` uses fast fill where that is known to give the
    /// same rates, and computes every token elsewhere.
    pub fill: Option<Fill>,
    /// The time for each test, of which the screening and the final get half each. The screening's
    /// half starts once every candidate has had enough turns to be judged.
    pub budget: Nanos,
}

impl TuneStudy {
    /// With the command line's defaults.
    pub fn new(tests: Vec<Test>) -> Self {
        Self { tests, fill: None, budget: Nanos::from_millis(12_000) }
    }

    /// Each case with the settings that are worth trying on this machine. `apply_fixed_flags` puts
    /// back the values that the user gave, which are not to vary.
    pub(crate) fn own_candidates<E>(
        &self,
        cases: &[Case],
        apply_fixed_flags: impl Fn(Settings) -> Result<Settings, E>,
    ) -> Result<Vec<Case>, E> {
        let longest_prompt = self.tests.iter().map(|test| test.n_prompt).max().unwrap_or_default();
        let mut candidates = Vec::new();
        for case in cases {
            let mut distinct = Vec::new();
            for tried in default_grid(&case.settings, longest_prompt) {
                let settings = apply_fixed_flags(tried)?;
                if !distinct.contains(&settings) {
                    distinct.push(settings);
                }
            }
            for settings in distinct {
                candidates.push(Case { model: case.model.clone(), settings });
            }
        }
        Ok(candidates)
    }

    /// Finds the fastest of `candidates`, and measures how much faster it is than `defaults`. After
    /// an interruption, the record holds what was measured.
    pub fn run(
        &self,
        candidates: &[Case],
        defaults: &Case,
        runner: &Runner,
        command: &[String],
    ) -> Result<Record> {
        self.run_with(candidates, defaults, runner, command, &mut Unobserved)
    }

    /// As [`Self::run`], with an observer that can save the record at each checkpoint.
    pub fn run_with(
        &self,
        candidates: &[Case],
        defaults: &Case,
        runner: &Runner,
        command: &[String],
        observer: &mut dyn Observer,
    ) -> Result<Record> {
        check_row_count(candidates.len().saturating_mul(self.tests.len()))?;
        self.tests.iter().try_for_each(Test::validate)?;
        let cases = [candidates, std::slice::from_ref(defaults)].concat();
        run_study(&cases, runner, command, observer, |scheduler| {
            let plan_of = |case: &Case| {
                RigPlan::new(scheduler.model_index(case), &case.settings, RigKind::Bench)
            };
            let candidates = Vec::from_iter(candidates.iter().map(plan_of));
            let defaults = plan_of(defaults);
            self.tests
                .iter()
                .try_for_each(|&test| self.tune(scheduler, &candidates, &defaults, test))
        })
    }

    fn tune(
        &self,
        scheduler: &mut Scheduler,
        plans: &[RigPlan],
        defaults: &RigPlan,
        test: Test,
    ) -> Result<()> {
        let first_row = scheduler.record.rows.len();
        let works = placed_works(scheduler, plans, test)?;
        let mut candidates = add_candidates(scheduler, plans, &works, defaults, test);
        let (ranked, places) = self.screen(scheduler, &candidates)?;

        let mut finalists = Vec::new();
        let mut defaults_row = None;
        for (place, screened) in ranked.iter().enumerate() {
            let index = screened.row - first_row;
            let is_default = works_as_defaults(scheduler, screened.row, &plans[index], defaults);
            let is_leading = screened.standing == Standing::Remains && place < places;
            candidates[index].fate = if is_default || is_leading {
                // A finalist gets a new row, whose settings are printed as the recommended flags. A
                // candidate that does the same work as the defaults takes their settings, so that it
                // is printed as the defaults. Any other takes those of its rig from the screening,
                // in which `-fitt` has been replaced by the devices that it chose for the layers.
                let plan = if is_default && defaults_row.is_none() {
                    defaults
                } else {
                    scheduler.rig(scheduler.rig_of(screened.row))
                };
                let row =
                    scheduler.add_row_and_rig(RigPlan { rows: Vec::new(), ..plan.clone() }, test);
                finalists.push(row);
                if is_default {
                    defaults_row.get_or_insert(row);
                }
                Fate::Finalist(row)
            } else {
                match screened.standing {
                    Standing::Remains => Fate::Close,
                    Standing::DroppedOnShortPrompt => Fate::Slower(None),
                    Standing::Dropped(ratio) => Fate::Slower(Some(ratio)),
                }
            };
        }
        let defaults_row = defaults_row.unwrap_or_else(|| {
            let row = scheduler.add_row_and_rig(defaults.clone(), test);
            finalists.push(row);
            row
        });

        let rules = self.run_final(scheduler, &finalists)?;
        scheduler.record.tunings.push(Tuning { rules, candidates, defaults: defaults_row });
        scheduler.finish(&finalists)
    }

    /// Returns the candidates that ran, with the fastest first, and how many of them the final has room for.
    fn screen(
        &self,
        scheduler: &mut Scheduler,
        candidates: &[Candidate],
    ) -> Result<(Vec<Screened>, usize)> {
        let distinct =
            candidates.iter().filter(|candidate| !matches!(candidate.fate, Fate::SameAs(_)));
        let rigs = Vec::from_iter(distinct.map(|candidate| scheduler.rig_of(candidate.row)));
        let groups = scheduler.plan(&rigs, Sharing::Weights)?;
        scheduler.start(Sampling::default().telemetry_ns)?;

        let budget_of_group = Nanos(self.budget.0 / 2 / groups.len().max(1) as u64);
        let mut ranked = Vec::new();
        for group in &groups {
            ranked.extend(screening::screen(
                scheduler,
                group,
                self.fill,
                budget_of_group,
                FINALISTS,
            )?);
        }
        scheduler.finish(&Vec::from_iter(candidates.iter().map(|candidate| candidate.row)))?;
        screening::rank(&mut ranked);
        Ok((ranked, FINALISTS + groups.len().saturating_sub(1).min(MOST_EXTRA_FINALISTS)))
    }

    /// Times the finalists in rounds. The results never end the final early, only the clock does,
    /// so ordinary Student's t intervals are valid.
    fn run_final(&self, scheduler: &mut Scheduler, finalists: &[usize]) -> Result<Rules> {
        let rigs = Vec::from_iter(finalists.iter().map(|&row| scheduler.rig_of(row)));
        let mut rounds = Rounds::new(scheduler.plan(&rigs, Sharing::WeightsAndThreads)?, self.fill);
        let deadline = scheduler.now() + Nanos(self.budget.0 / 2);
        let most_rounds = if finalists.len() > 1 { MOST_FINAL_ROUNDS } else { LEAST_FINAL_ROUNDS };
        for finished in 0..most_rounds {
            if finished >= LEAST_FINAL_ROUNDS && scheduler.now() >= deadline {
                break;
            }
            rounds.run_one(scheduler)?;
        }
        let pairs = finalists.len() * (finalists.len() - 1) / 2;
        Ok(Rules {
            risk: Risk::USUAL.shared_by(pairs),
            margin: DEFAULT_MARGIN,
            stops_early: false,
            last_round: None,
            is_interleaved: rounds.are_interleaved(),
        })
    }
}

/// Adds a row for each candidate. Of candidates that do the same work, only the one nearest to the
/// defaults is to run. Nearness is judged by the load settings first, then by the batch sizes, and
/// then by the threads. Until the screening gives that candidate another fate, it counts as failed.
fn add_candidates(
    scheduler: &mut Scheduler,
    plans: &[RigPlan],
    works: &[Work],
    defaults: &RigPlan,
    test: Test,
) -> Vec<Candidate> {
    let distance_from_defaults = |&index: &usize| {
        let (own, usual) = (&plans[index].settings, &defaults.settings);
        let threads = own.n_threads.abs_diff(usual.n_threads);
        let batches =
            (own.n_ubatch.0.abs_diff(usual.n_ubatch.0), own.n_batch.0.abs_diff(usual.n_batch.0));
        (own.load != usual.load, batches, threads)
    };
    let mut candidates = Vec::new();
    for (index, plan) in plans.iter().enumerate() {
        let alike = (0..plans.len()).filter(|&other| works[other] == works[index]);
        let fate = match alike.min_by_key(distance_from_defaults) {
            Some(other) if other != index => Fate::SameAs(other),
            _ => Fate::Failed,
        };
        candidates.push(Candidate { row: scheduler.add_row_and_rig(plan.clone(), test), fate });
    }
    candidates
}

/// Whether a candidate that has run did the same work as the defaults would.
fn works_as_defaults(
    scheduler: &Scheduler,
    row: usize,
    plan: &RigPlan,
    defaults: &RigPlan,
) -> bool {
    let row = scheduler.row(row);
    let mut work = Work::of(plan, row.test);
    // On the CPU, flash attention's `auto` means `on`.
    let has_flash_attention_on_cpu = row
        .effective
        .as_ref()
        .is_some_and(|effective| effective.is_cpu_only() && effective.flash_attn);
    if has_flash_attention_on_cpu && defaults.settings.flash_attn == Switch::Auto {
        work.settings.flash_attn = Switch::Auto;
    }
    work == Work::of(defaults, row.test)
}
