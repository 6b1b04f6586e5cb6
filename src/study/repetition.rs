//! One repetition of a request in every mode of speculation, with the modes taking turns.

use jiff::Timestamp;
use rand::seq::SliceRandom;

use super::validation::Validator;
use crate::error::{Error, Result};
use crate::measure::respond::Turn;
use crate::record::{
    Activity, Divergence, Memory, Outcome, Phase, Redactor, Run, Sample, Settings, Speculation,
    Status, Test, Transcript,
};
use crate::scheduler::{Group, Reload, Scheduler, failure};
use crate::units::{Nanos, Tokens};
use crate::worker::{RigId, calls};

const TURN: Nanos = Nanos::from_millis(60);

/// One mode of speculation, or plain decoding. All modes of a request share one worker.
pub struct Mode {
    pub speculation: Speculation,
    pub rig: RigId,
    /// An index into the record's series.
    pub series: usize,
    /// The reason, if its rig failed to open. One run reports that, and the mode gets no more.
    pub load_error: Option<String>,
}

/// The repetitions of one request on one case.
pub struct Repetitions<'a> {
    pub modes: Vec<Mode>,
    pub validator: &'a Validator<'a>,
    /// The settings as they were asked for, before the engine chose a placement. Rows record these.
    pub settings: &'a Settings,
    /// The memory that the engine expects plain decoding to need.
    pub memory: Option<Memory>,
    pub is_greedy: bool,
    /// Whether a rig that was opened again after a crash is warmed up before it is timed.
    pub wants_warm_up: bool,
}

/// A finished request.
struct Reply {
    transcript: Transcript,
    /// The tokens that the first stream generated.
    tokens: Vec<u32>,
}

/// One mode's run while it is under way.
struct Attempt {
    /// An index into the modes.
    mode: usize,
    rig: RigId,
    row: usize,
    /// One sample for the prompt, and then one for each turn of the generation.
    samples: Vec<Sample>,
    /// Whether the request under way only warms up a rig that was opened again. The timed one follows it.
    is_warming_up_again: bool,
    outcome: Option<Result<Reply>>,
}

impl Attempt {
    fn decoded(&self) -> Tokens {
        self.samples.iter().skip(1).map(|sample| sample.tokens).sum()
    }

    fn reply(&self) -> Option<&Reply> {
        self.outcome.as_ref()?.as_ref().ok()
    }
}

impl Repetitions<'_> {
    pub fn load(&self, scheduler: &mut Scheduler) {
        let rigs = self.modes.iter().map(|mode| mode.rig).collect();
        scheduler.load(&Group::of(rigs), Reload::Workers);
    }

    /// False once no mode can be loaded.
    pub fn can_go_on(&self) -> bool {
        !self.modes.is_empty()
    }

    /// Adds a run to each mode's series. An interrupted repetition leaves nothing in the record.
    pub fn run_one(
        &mut self,
        scheduler: &mut Scheduler,
        is_warm_up: bool,
        seed: u32,
    ) -> Result<()> {
        let first_row = scheduler.record.rows.len();
        let mut attempts = Vec::new();
        for (index, mode) in self.modes.iter().enumerate() {
            let row = scheduler.add_row(mode.rig, Test::default());
            let added = &mut scheduler.record.rows[row];
            added.settings = Redactor::settings(self.settings);
            added.started = Some(Timestamp::now());
            added.memory = self.memory.clone();
            attempts.push(Attempt {
                mode: index,
                rig: mode.rig,
                row,
                samples: Vec::new(),
                is_warming_up_again: false,
                outcome: None,
            });
        }
        if let Err(interrupted) = self.take_turns(scheduler, &mut attempts, is_warm_up, seed) {
            scheduler.discard_rows(first_row);
            return Err(interrupted);
        }

        // One of the checks reads the telemetry.
        scheduler.flush_telemetry();
        let divergences = self.divergences(scheduler, &attempts, is_warm_up);
        let rows = Vec::from_iter(attempts.iter().map(|attempt| attempt.row));
        let mut unloadable = Vec::new();
        for (attempt, divergence) in attempts.into_iter().zip(divergences) {
            let mode = &self.modes[attempt.mode];
            let never_loaded = mode.load_error.is_some() && attempt.reply().is_none();
            if never_loaded {
                unloadable.push(mode.rig);
            }
            // A mode that did not load gets no further run. So this run must count as a measured
            // one, or the failure would not be reported.
            let is_warm_up = is_warm_up && !never_loaded;
            let checks = Vec::new();
            let run =
                Run { row: attempt.row, is_warm_up, seed, transcript: None, checks, divergence };
            self.add_run(scheduler, attempt, run)?;
        }
        self.modes.retain(|mode| !unloadable.contains(&mode.rig));
        scheduler.report_finished(&rows)?;
        scheduler.finish_round()
    }

    /// Returns when every attempt has its outcome. The only error is an interruption.
    fn take_turns(
        &mut self,
        scheduler: &mut Scheduler,
        attempts: &mut [Attempt],
        is_warm_up: bool,
        seed: u32,
    ) -> Result<()> {
        let mut order = Vec::from_iter(0..attempts.len());
        order.shuffle(&mut rand::rng());
        while attempts.iter().any(|attempt| attempt.outcome.is_none()) {
            self.open_rigs(scheduler, attempts, is_warm_up)?;
            // The mode that is furthest behind goes next, so that all meet the same state of the
            // machine. Repeated warm-ups come first, then prompts, and then the mode with the
            // fewest tokens.
            let unfinished =
                order.iter().copied().filter(|&index| attempts[index].outcome.is_none());
            let next = unfinished.min_by_key(|&index| {
                let attempt = &attempts[index];
                (!attempt.is_warming_up_again, !attempt.samples.is_empty(), attempt.decoded())
            });
            let Some(next) = next else { break };
            let attempt = &mut attempts[next];
            match take_turn(scheduler, attempt, is_warm_up, seed) {
                Ok(None) => {}
                Ok(Some(_)) if attempt.is_warming_up_again => {
                    scheduler.record.rows[attempt.row].warmup.append(&mut attempt.samples);
                    attempt.is_warming_up_again = false;
                }
                Ok(Some(reply)) => attempt.outcome = Some(Ok(reply)),
                Err(Error::Interrupted) => return Err(Error::Interrupted),
                Err(error) => attempt.outcome = Some(Err(error)),
            }
        }
        Ok(())
    }

    /// Opens every rig that is closed: at first, and after a mode has crashed the shared worker.
    /// The other modes' unfinished requests then start again, so the crash costs them nothing.
    fn open_rigs(
        &mut self,
        scheduler: &mut Scheduler,
        attempts: &mut [Attempt],
        is_warm_up: bool,
    ) -> Result<()> {
        loop {
            let closed = attempts.iter_mut().filter(|attempt| {
                self.modes[attempt.mode].load_error.is_none() && !scheduler.is_open(attempt.rig)
            });
            // Weights with MTP heads serve the other modes too, so that mode is opened first.
            let next = closed.min_by_key(|it| self.modes[it.mode].speculation != Speculation::Mtp);
            let Some(attempt) = next else { break };
            if attempt.outcome.is_none() {
                attempt.samples.clear();
            }
            match scheduler.open(attempt.row) {
                Ok(()) => {}
                Err(Error::Interrupted) => return Err(Error::Interrupted),
                Err(error) => self.modes[attempt.mode].load_error = Some(error.to_string()),
            }
        }
        for attempt in attempts.iter_mut().filter(|attempt| attempt.outcome.is_none()) {
            if let Some(reason) = &self.modes[attempt.mode].load_error {
                attempt.outcome = Some(Err(Error::Engine(reason.clone())));
            }
            attempt.is_warming_up_again =
                self.wants_warm_up && !is_warm_up && !scheduler.is_warm(attempt.rig);
        }
        Ok(())
    }

    /// Finds, for each attempt, the first token at which its reply differs from plain decoding's.
    fn divergences(
        &self,
        scheduler: &mut Scheduler,
        attempts: &[Attempt],
        is_warm_up: bool,
    ) -> Vec<Option<Divergence>> {
        let plain = attempts.iter().find(|it| self.modes[it.mode].speculation == Speculation::None);
        let mut divergence = |attempt: &Attempt| {
            let rig = plain?.rig;
            let (expected, found) = (&plain?.reply()?.tokens, &attempt.reply()?.tokens);
            let at = expected.iter().zip(found).position(|(expected, found)| expected != found)?;
            let mut logit_gap = None;
            if self.is_greedy && !is_warm_up && scheduler.is_open(rig) {
                let (common, rivals) = (expected[..at].to_vec(), [expected[at], found[at]]);
                logit_gap = scheduler.call(calls::LogitGap { rig, common, rivals }).ok();
            }
            Some(Divergence { common_tokens: Tokens(at as u32), logit_gap })
        };
        attempts.iter().map(&mut divergence).collect()
    }

    /// Checks the attempt, completes its row, and adds the run to its series.
    fn add_run(&self, scheduler: &mut Scheduler, attempt: Attempt, mut run: Run) -> Result<()> {
        let mode = &self.modes[attempt.mode];
        let record = &mut *scheduler.record;
        let (row, series) = (&mut record.rows[attempt.row], &mut record.series[mode.series]);
        let n_gen = attempt.decoded();
        match attempt.outcome.expect("every attempt has ended") {
            Err(error) => row.status = failure(&error, self.settings)?,
            Ok(Reply { transcript, .. }) => {
                let n_depth = transcript.cached_tokens;
                row.test = Test { n_prompt: transcript.prompt_tokens - n_depth, n_gen, n_depth };
                if run.is_warm_up {
                    row.warmup = attempt.samples;
                } else {
                    row.passes.push(attempt.samples);
                }
                if mode.speculation != Speculation::None {
                    // The forecast is that of a context without speculation.
                    row.memory = None;
                }

                let readings = record.telemetry.as_ref().map(|_| &row.telemetry[..]);
                let first = series.runs.iter().find_map(|run| run.transcript.as_ref());
                run.checks = self.validator.checks(&transcript, mode.speculation, first, readings);
                run.transcript = Some(transcript);
                let mut failed = Vec::new();
                for check in run.checks.iter().filter(|check| check.status == Outcome::Failed) {
                    failed.push(format!("{}: {}", check.name, check.evidence));
                }
                row.status = Status::Ok;
                if !failed.is_empty() {
                    row.status = failure(&Error::Check(failed.join("; ")), self.settings)?;
                }
            }
        }
        series.runs.push(run);
        Ok(())
    }
}

/// The first turn is the prompt, and each later one generates for a while. The last gives the reply.
fn take_turn(
    scheduler: &mut Scheduler,
    attempt: &mut Attempt,
    is_warm_up: bool,
    seed: u32,
) -> Result<Option<Reply>> {
    let Attempt { rig, row, .. } = *attempt;
    let phase = if attempt.samples.is_empty() { Phase::Prefill } else { Phase::Decode };
    let is_timed = !is_warm_up && !attempt.is_warming_up_again;
    let activity = if is_timed { phase.into() } else { Activity::WarmUp };
    let Turn { tokens, time_ns, is_last } = match phase {
        Phase::Prefill => {
            scheduler.measure(row, Activity::Fill, calls::Reset { rig })?;
            scheduler.measure(row, activity, calls::Begin { rig, seed })?
        }
        Phase::Decode => {
            let time = TURN.max(scheduler.energy_window(rig).into());
            scheduler.measure(row, activity, calls::Advance { rig, time })?
        }
    };
    attempt.samples.push(Sample { phase, tokens, time_ns, at_ns: scheduler.now() });
    if !is_last {
        return Ok(None);
    }
    let (transcript, tokens) = scheduler.call(calls::Finish { rig })?;
    scheduler.mark_warm(rig);
    Ok(Some(Reply { transcript, tokens }))
}
