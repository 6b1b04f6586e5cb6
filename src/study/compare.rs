//! Is each variant faster than the first? Rounds of turns, until that is known.

use std::path::PathBuf;

use super::lanes::{Lane, Loading};
use super::quality::QualityText;
use super::race::Track;
use super::watch::Watch;
use super::{Case, Runner, begin, check_row_count};
use crate::error::{Error, Result, refuse_first};
use crate::record::{
    Comparison, EngineBuild, Fill, Record, Redactor, Row, Rules, Sampling, Test, Variant,
};
use crate::stats::{DEFAULT_MARGIN, Ratio, Risk, Verdict};
use crate::telemetry::Clock;
use crate::units::Nanos;
use crate::worker::{Placement, Request};

/// The chance of any wrong verdict in a whole comparison.
const RISK: Risk = Risk(0.01);
/// Whatever the budget, since fewer give a very wide interval.
const LEAST_ROUNDS: usize = 5;
const MOST_ROUNDS: usize = 1000;
/// A verdict whose interval is wider than this gets up to half the budget to narrow it.
const PRECISE: f64 = 1.1;

/// What `compare` does: cases take turns until each has a verdict.
#[derive(Clone, Debug)]
pub struct CompareStudy {
    pub tests: Vec<Test>,
    /// `None` is a fast fill where that is known to change no rate.
    pub fill: Option<Fill>,
    /// For each test and each variant after the first.
    pub budget: Nanos,
    /// Exactly so many, in place of stopping when the verdict is known.
    pub rounds: Option<u32>,
    pub margin: f64,
    /// A ratio that matters, such as a gate's. Rounds go on while an interval holds it.
    pub threshold: Option<f64>,
    /// Another build of llm-dyno, which runs every case too and is set against this one's.
    pub other_program: Option<PathBuf>,
    pub quality: Option<QualityText>,
}

impl CompareStudy {
    /// With the command line's defaults.
    pub fn new(tests: Vec<Test>) -> Self {
        let budget = Nanos::from_millis(19_000);
        Self {
            tests,
            fill: None,
            budget,
            rounds: None,
            margin: DEFAULT_MARGIN,
            threshold: None,
            other_program: None,
            quality: None,
        }
    }

    /// The first case is the baseline. `observer` sees the record after each round.
    /// After an interruption, the record holds what there is.
    pub fn run(
        &self,
        cases: &[Case],
        runner: &Runner,
        command: &[String],
        observer: &mut dyn FnMut(&Record),
    ) -> Result<Record> {
        let other_runner = self.other_program.clone().map(|program| {
            let verbose = matches!(runner.placement, Placement::Workers { verbose: true, .. });
            Runner { placement: Placement::Workers { program, verbose }, ..runner.clone() }
        });
        let variants = cases.len() * (1 + usize::from(other_runner.is_some()));
        check_row_count(variants.saturating_mul(self.tests.len()))?;
        self.tests.iter().try_for_each(Test::validate)?;
        refuse_first([
            (
                variants < 2,
                "there is nothing to compare: give two values of a flag, --with-binary, or result files",
            ),
            (
                self.rounds.is_some_and(|rounds| rounds < 2),
                "-r must be at least 2 to give an interval",
            ),
        ])?;

        let (mut record, models, indices) = begin(cases, command)?;
        let (clock, mut sides) = (Clock::starting_at(Nanos::ZERO), Vec::new());
        for (case, model) in cases.iter().zip(indices) {
            let ask = |other: &Runner| {
                other
                    .start(&case.model, case.settings.engine)?
                    .ask(Request::Build { engine: case.settings.engine })
            };
            let theirs: Option<EngineBuild> = other_runner.as_ref().map(ask).transpose()?;
            for build in [None].into_iter().chain(theirs.map(Some)) {
                let lanes = self.tests.iter().map(|&test| {
                    let row = Row::new(model, Redactor::settings(&case.settings), test);
                    record.rows.push(Row { build: build.clone(), ..row });
                    Lane {
                        is_foreign: build.is_some(),
                        ..Lane::new(model, &case.settings, record.rows.len() - 1)
                    }
                });
                sides.push(Vec::from_iter(lanes));
            }
        }
        let watch = Watch::start(&mut record, Sampling::default().telemetry_ns, clock, runner);
        let other_runner = other_runner.as_ref();
        let mut track = Track {
            record: &mut record,
            models: &models,
            runner,
            other_runner,
            fill: self.fill,
            watch,
            clock,
        };
        match self.race_all(&mut track, &sides, observer) {
            Ok(()) | Err(Error::Interrupted) => drop(track),
            Err(error) => return Err(error),
        }
        Ok(record)
    }

    /// Each variant that has a baseline, with that.
    fn pairs(&self, variants: usize) -> impl Iterator<Item = (usize, usize)> + use<> {
        let by_binary = self.other_program.is_some();
        (1..variants)
            .step_by(1 + usize::from(by_binary))
            .map(move |it| (it, if by_binary { it - 1 } else { 0 }))
    }

    /// `sides` has a lane for each variant and test.
    fn race_all(
        &self,
        track: &mut Track,
        sides: &[Vec<Lane>],
        observer: &mut dyn FnMut(&Record),
    ) -> Result<()> {
        let of_test = |test: usize| Vec::from_iter(sides.iter().map(|lanes| lanes[test].clone()));
        let plans = (0..self.tests.len()).map(|test| track.plan(of_test(test), Loading::Paired));
        let plans = plans.collect::<Result<Vec<_>>>()?;
        let rules = Rules {
            risk: RISK.shared_by(self.pairs(sides.len()).count() * self.tests.len()),
            margin: self.margin,
            stops_early: self.rounds.is_none(),
            last_round: None,
            is_interleaved: plans.iter().all(|waves| waves.len() <= 1),
        };
        let qualities = self
            .quality
            .as_ref()
            .map(|text| text.score(track, &of_test(0), rules.is_interleaved))
            .transpose()?;
        let variant = |(index, lanes): (usize, &Vec<Lane>)| Variant {
            rows: lanes.iter().map(|lane| lane.rows[0]).collect(),
            baseline: self.pairs(sides.len()).find(|pair| pair.0 == index).map(|pair| pair.1),
            quality: qualities.as_ref().and_then(|all| all[index]),
        };
        let (variants, text_sha256) = (
            sides.iter().enumerate().map(variant).collect(),
            self.quality.as_ref().map(QualityText::sha256),
        );
        track.record.comparison =
            Some(Comparison { rules: vec![rules; plans.len()], variants, text_sha256 });

        for (test, waves) in plans.iter().enumerate() {
            let ended = self.race(track, &of_test(test), waves, rules, observer)?;
            track.record.comparison.iter_mut().for_each(|it| it.rules[test] = ended);
        }
        Ok(())
    }

    fn race(
        &self,
        track: &mut Track,
        lanes: &[Lane],
        waves: &[Vec<Lane>],
        mut rules: Rules,
        observer: &mut dyn FnMut(&Record),
    ) -> Result<Rules> {
        let mut open = Vec::from_iter(self.pairs(lanes.len()).map(|(a, b)| [&lanes[a], &lanes[b]]));
        let (start, budget) = (track.clock.now(), self.budget.seconds() * open.len() as f64);
        let mut schedule = None;
        for rounds in 1..=MOST_ROUNDS {
            open.retain(|pair| pair.iter().all(|lane| track.is_racing(lane)));
            if open.is_empty() {
                break;
            }
            // Variants that are set against each other too must all be in every round.
            let is_needed = |lane: &Lane| {
                self.quality.is_some() || open.iter().flatten().any(|it| it.rows == lane.rows)
            };
            lanes.iter().filter(|lane| !is_needed(lane)).for_each(|lane| track.finish(lane));
            track.round(waves, &mut schedule)?;
            observer(track.record);

            // With the next round, so that the budget is kept.
            let share = (track.clock.now() - start).seconds() / budget * (rounds + 1) as f64
                / rounds as f64;
            let is_spent = share >= 1.0 && rounds >= LEAST_ROUNDS || rounds == MOST_ROUNDS;
            rules.last_round = is_spent.then_some(rounds);
            open.retain(|[lane, baseline]| match self.rounds {
                Some(wanted) => rounds < wanted as usize,
                None => {
                    !is_spent
                        && !self
                            .is_settled(rules.ratio(track.row(lane), track.row(baseline)), share)
                }
            });
        }
        lanes.iter().for_each(|lane| track.finish(lane));
        Ok(rules)
    }

    /// `share` is that of the budget that is spent.
    fn is_settled(&self, ratio: Option<Ratio>, share: f64) -> bool {
        let Some((ratio, (low, high))) = ratio.and_then(|it| Some((it, it.interval?))) else {
            return false;
        };
        ratio.verdict(self.margin) != Verdict::Inconclusive
            && (high / low <= PRECISE || share >= 0.5)
            && self.threshold.is_none_or(|threshold| !(low..high).contains(&threshold))
    }
}
