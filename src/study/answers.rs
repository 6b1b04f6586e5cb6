//! One repetition of a request in every mode, with the modes taking turns.

use jiff::Timestamp;
use rand::seq::SliceRandom;
use serde::de::DeserializeOwned;

use super::hosts::Hosts;
use super::requests::Job;
use super::watch::Watch;
use super::{Runner, failure};
use crate::error::{Error, Result};
use crate::measure::respond::{Assignment, Turn};
use crate::record::{
    Activity, Divergence, Effective, Outcome, Phase, Record, Redactor, Row, Run, Sample,
    Speculation, Status, Test, Transcript,
};
use crate::telemetry::Clock;
use crate::units::{Nanos, Tokens};
use crate::worker::Request;

const TURN: Nanos = Nanos::from_millis(60);

/// A responder for each mode, all in one host. Their series are the record's last.
pub(super) struct Panel<'a> {
    pub job: &'a Job<'a>,
    /// The index of the job's model in the record.
    pub model: usize,
    pub assignments: Vec<Assignment>,
    pub runner: &'a Runner,
    pub watch: &'a Watch,
    pub clock: Clock,
    /// With one seat.
    pub hosts: Hosts<'a>,
    pub is_open: bool,
    /// Of each responder, once all have been open.
    pub effective: Vec<Effective>,
}

/// One mode's run while it is under way.
struct Attempt {
    rig: usize,
    row: usize,
    pass: Vec<Sample>,
    /// The transcript and the first stream's tokens, once it has ended.
    outcome: Option<Result<(Transcript, Vec<u32>)>>,
}

impl Attempt {
    fn decoded(&self) -> Tokens {
        self.pass.iter().skip(1).map(|sample| sample.tokens).sum()
    }

    fn tokens(&self) -> Option<&[u32]> {
        Some(&self.outcome.as_ref()?.as_ref().ok()?.1)
    }
}

impl Panel<'_> {
    fn ask<T: DeserializeOwned>(&mut self, request: Request) -> Result<T> {
        let reply = self.hosts.ask(0, self.watch, request);
        if self.hosts.is_vacant(0) {
            self.is_open = false;
        }
        reply
    }

    fn announce(&mut self, attempt: &Attempt, activity: Activity) -> Result<()> {
        self.hosts.announce(0, self.watch, attempt.row, activity, self.effective.get(attempt.rig))
    }

    fn open(&mut self, first: &Attempt) -> Result<()> {
        if self.is_open {
            return Ok(());
        }
        self.announce(first, Activity::Load)?;
        // Weights with MTP heads serve the other modes too, so they are loaded first.
        let mut order = Vec::from_iter(self.assignments.clone().into_iter().enumerate());
        order.sort_by_key(|(_, assignment)| assignment.drafting.mode != Speculation::Mtp);
        let mut opened = std::collections::BTreeMap::new();
        for (rig, assignment) in order {
            opened.insert(rig, self.ask(Request::Assign { rig, assignment: assignment.into() })?);
        }
        (self.effective, self.is_open) = (opened.into_values().collect(), true);
        Ok(())
    }

    /// Adds a run to each mode's series. Returns false if the model cannot be loaded.
    pub fn answer(&mut self, record: &mut Record, is_warm_up: bool, seed: u32) -> Result<bool> {
        let (first_row, count) = (record.rows.len(), self.assignments.len());
        let settings = Redactor::settings(&self.job.case.settings);
        let row = Row {
            started: Some(Timestamp::now()),
            memory: self.job.memory.clone(),
            shared_allocation: count > 1,
            ..Row::new(self.model, settings, Test::default())
        };
        record.rows.resize(first_row + count, row);
        let attempt = |rig| Attempt { rig, row: first_row + rig, pass: Vec::new(), outcome: None };
        let mut attempts = Vec::from_iter((0..count).map(attempt));

        let opened = self.open(&attempts[0]);
        match &opened {
            Ok(()) => self.take_turns(&mut attempts, is_warm_up, seed),
            Err(error) => attempts.iter_mut().for_each(|attempt| {
                attempt.outcome = Some(Err(Error::Engine(error.to_string())));
            }),
        }
        self.watch.rest();
        self.watch.file(record);
        let divergences = self.divergences(&attempts, is_warm_up);
        if let Err(interrupted) = self.runner.interrupt.check() {
            record.rows.truncate(first_row);
            return Err(interrupted);
        }
        let first_series = record.series.len() - count;
        for (attempt, divergence) in attempts.into_iter().zip(divergences) {
            let (row, series) = (attempt.row, first_series + attempt.rig);
            // Without weights there was nothing to warm up, and the failure must be seen.
            let is_warm_up = is_warm_up && opened.is_ok();
            let mut run =
                Run { row, is_warm_up, seed, transcript: None, checks: Vec::new(), divergence };
            self.judge(attempt, &mut run, record)?;
            record.series[series].runs.push(run);
        }
        Ok(opened.is_ok())
    }

    /// Whoever is behind goes next, so that all modes meet the same state of the machine.
    fn take_turns(&mut self, attempts: &mut [Attempt], is_warm_up: bool, seed: u32) {
        let mut order = Vec::from_iter(attempts.iter_mut());
        order.shuffle(&mut rand::rng());
        while let Some(attempt) = (order.iter_mut().filter(|attempt| attempt.outcome.is_none()))
            .min_by_key(|attempt| (!attempt.pass.is_empty(), attempt.decoded()))
        {
            attempt.outcome = self.turn(attempt, is_warm_up, seed).transpose();
        }
    }

    fn turn(
        &mut self,
        attempt: &mut Attempt,
        is_warm_up: bool,
        seed: u32,
    ) -> Result<Option<(Transcript, Vec<u32>)>> {
        let rig = attempt.rig;
        let (phase, activity, request) = if attempt.pass.is_empty() {
            self.announce(attempt, Activity::Fill)?;
            self.ask::<()>(Request::Reset { rig })?;
            (Phase::Prefill, Activity::Prefill, Request::Begin { rig, seed })
        } else {
            let time = TURN.max(self.watch.least_run(self.effective.get(rig)).into());
            (Phase::Decode, Activity::Decode, Request::Advance { rig, time })
        };
        self.announce(attempt, if is_warm_up { Activity::WarmUp } else { activity })?;
        let Turn { tokens, time_ns, is_last } = self.ask(request)?;
        attempt.pass.push(Sample { phase, tokens, time_ns, at_ns: self.clock.now() });
        is_last.then(|| self.ask(Request::Finish { rig })).transpose()
    }

    fn divergences(&mut self, attempts: &[Attempt], is_warm_up: bool) -> Vec<Option<Divergence>> {
        let is_plain = |assignment: &Assignment| assignment.drafting.mode == Speculation::None;
        let rig = self.assignments.iter().position(is_plain).expect("one mode is always plain");
        let wants_gap = !is_warm_up && self.job.workload.request.samplers.is_greedy();
        let divergence = |attempt: &Attempt| {
            let (plain, ours) = (attempts[rig].tokens()?, attempt.tokens()?);
            let at = plain.iter().zip(ours).position(|(plain, ours)| plain != ours)?;
            let (common, rivals) = (plain[..at].to_vec(), [plain[at], ours[at]]);
            let gap = wants_gap.then(|| self.ask(Request::LogitGap { rig, common, rivals }).ok());
            Some(Divergence { common_tokens: Tokens(at as u32), logit_gap: gap.flatten() })
        };
        attempts.iter().map(divergence).collect()
    }

    /// Completes the run and its row.
    fn judge(&self, attempt: Attempt, run: &mut Run, record: &mut Record) -> Result<()> {
        let (row, settings) = (&mut record.rows[attempt.row], &self.job.case.settings);
        let n_gen = attempt.decoded();
        let transcript = match attempt.outcome.expect("every attempt has ended") {
            Ok((transcript, _)) => transcript,
            Err(error) => return failure(&error, settings).map(|status| row.status = status),
        };
        let n_depth = transcript.cached_tokens;
        row.test = Test { n_prompt: transcript.prompt_tokens - n_depth, n_gen, n_depth };
        row.ran_on(self.effective[attempt.rig].clone(), &settings.load.rpc);
        if run.is_warm_up {
            row.warmup = attempt.pass;
        } else {
            row.passes.push(attempt.pass);
        }

        let readings = record.telemetry.as_ref().map(|_| &row.telemetry[..]);
        let series = &record.series[record.series.len() - self.assignments.len() + attempt.rig];
        let first = series.runs.iter().find_map(|run| run.transcript.as_ref());
        let mode = self.assignments[attempt.rig].drafting.mode;
        // The forecast is of a plain context.
        row.memory.take_if(|_| mode != Speculation::None);
        run.checks = self.job.examiner.checks(&transcript, mode, first, readings);
        run.transcript = Some(transcript);
        let failed = run.checks.iter().filter(|check| check.status == Outcome::Failed);
        let failed =
            Vec::from_iter(failed.map(|check| format!("{}: {}", check.name, check.evidence)));
        row.status = if failed.is_empty() {
            Status::Ok
        } else {
            failure(&Error::Check(failed.join("; ")), settings)?
        };
        Ok(())
    }
}
