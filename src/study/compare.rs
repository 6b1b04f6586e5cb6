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
use crate::stats::{DEFAULT_MARGIN, Risk, Verdict};
use crate::telemetry::Clock;
use crate::units::Nanos;
use crate::worker::{Placement, Request};

/// The chance of any wrong verdict in a whole comparison.
const RISK: Risk = Risk(0.01);
/// Fewer give no interval.
const LEAST_ROUNDS: usize = 5;
const MOST_ROUNDS: usize = 1000;
/// A verdict whose interval is wider than this gets up to half the budget to narrow it.
const PRECISE: f64 = 1.1;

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
    /// Another build of llm-dyno, which runs every case too.
    pub other_program: Option<PathBuf>,
    pub quality: Option<QualityText>,
}

impl CompareStudy {
    pub fn new(tests: Vec<Test>) -> Self {
        let budget = Nanos::from_millis(18_000);
        Self {
            tests,
            fill: None,
            budget,
            rounds: None,
            margin: DEFAULT_MARGIN,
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
                        model,
                        settings: case.settings.clone(),
                        rows: vec![record.rows.len() - 1],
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

    /// `sides` has a lane for each variant and test.
    fn race_all(
        &self,
        track: &mut Track,
        sides: &[Vec<Lane>],
        observer: &mut dyn FnMut(&Record),
    ) -> Result<()> {
        let of_test = |test: usize| Vec::from_iter(sides.iter().map(|lanes| lanes[test].clone()));
        let plans = (0..self.tests.len()).map(|test| track.plan(of_test(test), Loading::Apart));
        let plans = plans.collect::<Result<Vec<_>>>()?;
        let rules = Rules {
            risk: RISK.shared_by((sides.len() - 1) * self.tests.len()),
            margin: self.margin,
            stops_early: self.rounds.is_none(),
            is_interleaved: plans.iter().all(|waves| waves.len() <= 1),
        };
        let qualities = self
            .quality
            .as_ref()
            .map(|text| text.score(track, &of_test(0), rules.is_interleaved))
            .transpose()?;
        let variant = |(index, lanes): (usize, &Vec<Lane>)| Variant {
            rows: lanes.iter().map(|lane| lane.rows[0]).collect(),
            quality: qualities.as_ref().and_then(|all| all[index]),
        };
        let (variants, text_sha256) = (
            sides.iter().enumerate().map(variant).collect(),
            self.quality.as_ref().map(QualityText::sha256),
        );
        track.record.comparison = Some(Comparison { rules, variants, text_sha256 });

        for (test, waves) in plans.iter().enumerate() {
            self.race(track, &of_test(test), waves, rules, observer)?;
        }
        Ok(())
    }

    fn race(
        &self,
        track: &mut Track,
        lanes: &[Lane],
        waves: &[Vec<Lane>],
        rules: Rules,
        observer: &mut dyn FnMut(&Record),
    ) -> Result<()> {
        let (baseline, rivals) = (&lanes[0], &lanes[1..]);
        let (start, budget) = (track.clock.now(), self.budget.seconds() * rivals.len() as f64);
        let mut schedule = None;
        for rounds in 1..=MOST_ROUNDS {
            if !track.is_racing(baseline) || !rivals.iter().any(|lane| track.is_racing(lane)) {
                break;
            }
            track.round(waves, &mut schedule)?;
            observer(track.record);
            // With the next round, so that the budget is kept.
            let share = (track.clock.now() - start).seconds() / budget * (rounds + 1) as f64
                / rounds as f64;
            let is_settled = |lane: &Lane| {
                let (row, baseline) = (track.row(lane), track.row(baseline));
                let interval = rules.ratio(row, baseline).and_then(|ratio| ratio.interval);
                let is_precise = interval.is_some_and(|(low, high)| high / low <= PRECISE);
                rules.verdict(row, baseline) != Verdict::Inconclusive
                    && (is_precise || share >= 0.5)
            };
            let is_done = |lane: &&Lane| match self.rounds {
                Some(wanted) => rounds >= wanted as usize,
                None => is_settled(lane) || rounds >= LEAST_ROUNDS && share >= 1.0,
            };
            let done = Vec::from_iter(rivals.iter().filter(is_done));
            // Variants that are set against each other too must all be in every round.
            if self.quality.is_none()
                || rivals.iter().all(|it| !track.is_racing(it) || is_done(&it))
            {
                done.into_iter().for_each(|lane| track.finish(lane));
            }
        }
        lanes.iter().for_each(|lane| track.finish(lane));
        Ok(())
    }
}
