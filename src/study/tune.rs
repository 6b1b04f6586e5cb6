//! Finds the fastest settings: heats that drop the slow, then a final on fresh samples.

use super::heats::{self, Standing};
use super::lanes::{Lane, Loading};
use super::race::Track;
use super::watch::Watch;
use super::{Case, Runner, begin, check_row_count};
use crate::engine;
use crate::error::{Error, Result};
use crate::record::{
    Candidate, EngineKind, Fate, Fill, Machine, Record, Redactor, Row, Rules, Sampling, Settings,
    Switch, Test, Tuning,
};
use crate::stats::{DEFAULT_MARGIN, Risk};
use crate::telemetry::Clock;
use crate::units::{Nanos, Tokens};

const FINALISTS: usize = 2;
const ROUNDS: (usize, usize) = (3, 100);
/// Memory to leave free on a GPU, in MiB, when llama.cpp places what fits.
const GPU_MARGINS: [u32; 2] = [1024, 256];
/// The least context that such a placement must leave room for.
const GPU_CONTEXT: Tokens = Tokens(4096);

/// What `tune` does: races settings for the fastest.
#[derive(Clone, Debug)]
pub struct TuneStudy {
    /// Each is tuned by itself.
    pub tests: Vec<Test>,
    /// `None` is a fast fill where that is known to change no rate.
    pub fill: Option<Fill>,
    /// For each test, beyond one slice of every candidate: half for the heats, half for the final.
    pub budget: Nanos,
}

/// Settings worth trying on this machine that leave a model's output as it is.
fn default_grid(base: &Settings, longest_prompt: Tokens) -> Vec<Settings> {
    let machine = Machine::detect();
    let cores = crate::record::default_threads();
    let mut threads = vec![
        cores.div_ceil(4),
        cores.div_ceil(2),
        (3 * cores).div_ceil(4),
        cores,
        machine.allowed_cores.min(machine.usable_cpus) as u32,
        machine.usable_cpus as u32,
    ];
    threads.dedup();
    let is_llama = base.engine == EngineKind::Llama;
    let useful = [128, 256, 512, 1024, 2048].into_iter().filter(|size| size / 2 < longest_prompt.0);
    let batches = std::collections::BTreeSet::from_iter(useful.map(Tokens).chain([base.n_ubatch]));
    let attention = if is_llama { &[Switch::Auto, Switch::Off][..] } else { &[Switch::Auto] };
    let may_fit = is_llama && engine::has_gpu() && base.load == Default::default();
    let margins =
        Vec::from_iter([0].into_iter().chain(GPU_MARGINS.into_iter().filter(|_| may_fit)));

    let mut grid = Vec::new();
    for &fit_target in &margins {
        for &n_ubatch in &batches {
            for (&flash_attn, &n_threads) in
                attention.iter().flat_map(|it| threads.iter().map(move |n| (it, n)))
            {
                let mut settings = Settings { n_ubatch, flash_attn, n_threads, ..base.clone() };
                settings.load.fit_target = base.load.fit_target.max(fit_target);
                if fit_target > 0 {
                    settings.load.fit_min_ctx = GPU_CONTEXT;
                }
                grid.push(settings);
            }
        }
    }
    grid
}

/// Equal for settings that do the very same work in this test.
fn work_of(lane: &Lane, test: Test) -> (usize, Settings) {
    let (settings, widest) =
        (&lane.settings, test.n_prompt.0.max(1).saturating_mul(lane.settings.n_parallel));
    let n_batch = settings.n_batch.min(Tokens(widest));
    let n_ubatch = settings.n_ubatch.min(n_batch);
    // A sliding window's cache is as much longer as a batch is, and a deep step reads it all.
    let kept = if test.n_depth > Tokens::ZERO { settings.n_ubatch } else { n_ubatch };
    // Batches that are whole numbers of the smaller ones only say how those are submitted.
    let n_batch = if n_batch.0.is_multiple_of(n_ubatch.0) { Tokens(widest) } else { n_batch };
    (lane.model, Settings { n_batch, n_ubatch: kept, ..settings.clone() })
}

impl TuneStudy {
    /// With the command line's defaults.
    pub fn new(tests: Vec<Test>) -> Self {
        Self { tests, fill: None, budget: Nanos::from_millis(12_000) }
    }

    /// Each case with the settings worth trying here, after `fix` has put back those that are not to vary.
    pub(crate) fn own_candidates<E>(
        &self,
        cases: &[Case],
        fix: impl Fn(Settings) -> Result<Settings, E>,
    ) -> Result<Vec<Case>, E> {
        let longest = self.tests.iter().map(|test| test.n_prompt).max().unwrap_or_default();
        let mut candidates = Vec::new();
        for case in cases {
            let mut own = Vec::new();
            for tried in default_grid(&case.settings, longest) {
                let settings = fix(tried)?;
                own.extend((!own.contains(&settings)).then_some(settings));
            }
            candidates.extend(own.into_iter().map(|settings| Case { settings, ..case.clone() }));
        }
        Ok(candidates)
    }

    /// The gain is given over `defaults`. After an interruption, the record holds the finished tests.
    pub fn run(
        &self,
        candidates: &[Case],
        defaults: &Case,
        runner: &Runner,
        command: &[String],
    ) -> Result<Record> {
        check_row_count(candidates.len().saturating_mul(self.tests.len()))?;
        self.tests.iter().try_for_each(Test::validate)?;
        let cases = [candidates, std::slice::from_ref(defaults)].concat();
        let (mut record, models, indices) = begin(&cases, command)?;
        let clock = Clock::starting_at(Nanos::ZERO);
        let watch = Watch::start(&mut record, Sampling::default().telemetry_ns, clock, runner);
        let mut track = Track {
            record: &mut record,
            models: &models,
            runner,
            other_runner: None,
            fill: self.fill,
            watch,
            clock,
        };

        let lane = |(case, model): (&Case, usize)| Lane::new(model, &case.settings, 0);
        let mut lanes = Vec::from_iter(cases.iter().zip(indices).map(lane));
        let defaults = lanes.remove(candidates.len());
        match self.tests.iter().try_for_each(|&test| self.tune(&mut track, &lanes, &defaults, test))
        {
            Ok(()) | Err(Error::Interrupted) => drop(track),
            Err(error) => return Err(error),
        }
        Ok(record)
    }

    /// The lane, with a new row of its own.
    fn enter(track: &mut Track, lane: &Lane, test: Test) -> Lane {
        track.record.rows.push(Row::new(lane.model, Redactor::settings(&lane.settings), test));
        Lane { rows: vec![track.record.rows.len() - 1], ..lane.clone() }
    }

    fn tune(&self, track: &mut Track, lanes: &[Lane], defaults: &Lane, test: Test) -> Result<()> {
        let lanes = Vec::from_iter(lanes.iter().map(|lane| Self::enter(track, lane, test)));
        let (first_row, works) =
            (lanes[0].rows[0], Vec::from_iter(lanes.iter().map(|lane| work_of(lane, test))));
        // Of candidates that do the same work, the one with the default batch sizes runs.
        let distance = |it: &usize| {
            [|it: &Settings| it.n_ubatch.0, |it: &Settings| it.n_batch.0]
                .map(|size| size(&lanes[*it].settings).abs_diff(size(&defaults.settings)))
        };
        let runs_for = |index: usize| {
            (0..lanes.len())
                .filter(|&it| works[it] == works[index])
                .min_by_key(distance)
                .unwrap_or(index)
        };
        let mut fates = Vec::from_iter((0..lanes.len()).map(|index| match runs_for(index) {
            same if same != index => Fate::SameAs(same),
            _ => Fate::Failed,
        }));
        let distinct = lanes.iter().zip(&fates).filter(|(_, fate)| **fate == Fate::Failed);
        let waves =
            track.plan(distinct.map(|(lane, _)| lane.clone()).collect(), Loading::Shared)?;

        let (mut standings, share) =
            (Vec::new(), self.budget.seconds() / 2.0 / waves.len().max(1) as f64);
        // Waves ran at different times, so the final has room for more of their leaders.
        let places = FINALISTS + waves.len().clamp(1, 3) - 1;
        for wave in waves {
            standings.extend(heats::run(track, wave, share, FINALISTS)?);
        }
        lanes.iter().for_each(|lane| track.finish(lane));
        heats::rank(&mut standings);

        let (mut finalists, mut defaults_row) = (Vec::new(), None);
        for (place, Standing { lane, behind, .. }) in standings.into_iter().enumerate() {
            let index = lane.rows[0] - first_row;
            // On the CPU, flash attention's `auto` is `on`.
            let on_cpu = track
                .row(&lane)
                .effective
                .as_ref()
                .is_some_and(|it| it.is_cpu_only() && it.flash_attn);
            let mut work = works[index].clone();
            if on_cpu && defaults.settings.flash_attn == Switch::Auto {
                work.1.flash_attn = Switch::Auto;
            }
            let is_default = work == work_of(defaults, test);
            fates[index] = match behind {
                _ if is_default || behind.is_none() && place < places => {
                    // With the placement that llama.cpp chose, so that it can be pasted.
                    finalists.push(Self::enter(track, &lane, test));
                    defaults_row =
                        defaults_row.or(is_default.then_some(track.record.rows.len() - 1));
                    Fate::Finalist(track.record.rows.len() - 1)
                }
                Some(ratio) => Fate::Slower(ratio),
                None => Fate::Close,
            };
        }
        let defaults = defaults_row.unwrap_or_else(|| {
            finalists.push(Self::enter(track, defaults, test));
            track.record.rows.len() - 1
        });
        let rules = self.run_final(track, finalists)?;
        let candidates =
            lanes.iter().zip(fates).map(|(lane, fate)| Candidate { row: lane.rows[0], fate });
        track.record.tunings.push(Tuning { rules, candidates: candidates.collect(), defaults });
        Ok(())
    }

    /// The clock decides the number of rounds, and what they show does not.
    fn run_final(&self, track: &mut Track, finalists: Vec<Lane>) -> Result<Rules> {
        let waves = track.plan(finalists.clone(), Loading::Paired)?;
        let (end, mut schedule) = (track.clock.now() + Nanos(self.budget.0 / 2), None);
        let most = if finalists.len() > 1 { ROUNDS.1 } else { ROUNDS.0 };
        for rounds in 0..most {
            if rounds >= ROUNDS.0 && track.clock.now() >= end {
                break;
            }
            track.round(&waves, &mut schedule)?;
        }
        finalists.iter().for_each(|lane| track.finish(lane));
        let pairs = finalists.len() * (finalists.len() - 1) / 2;
        Ok(Rules {
            risk: Risk::USUAL.shared_by(pairs),
            margin: DEFAULT_MARGIN,
            stops_early: false,
            last_round: None,
            is_interleaved: waves.len() <= 1,
        })
    }
}
