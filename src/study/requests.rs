//! Real requests, on each model and set-up in turn.

use super::answers::Panel;
use super::hosts::Hosts;
use super::survey::Surveyor;
use super::validation::Examiner;
use super::watch::Watch;
use super::{Case, Runner, begin, check_row_count};
use crate::error::{Error, Result, refuse_first};
use crate::measure::respond::{Assignment, Prompt};
use crate::model::Model;
use crate::record::{
    DeviceMemory, Drafting, Memory, Record, Sampling, Series, Settings, Speculation, Test, Workload,
};
use crate::telemetry::Clock;
use crate::units::{Bytes, Nanos, Sha256, Tokens};
use crate::worker::Request;

/// What `run` does: times whole requests.
#[derive(Clone, Debug)]
pub struct RequestStudy {
    pub workloads: Vec<Workload>,
    /// A mode that speculates takes turns with plain decoding, whether that is listed or not.
    pub modes: Vec<Speculation>,
    /// The most tokens in a draft. `None` is each mode's own default.
    pub draft_tokens: Option<Tokens>,
    pub draft_model: Option<Model>,
    /// For each request. `None` is what it needs, within the model's trained context.
    pub context: Option<Tokens>,
    pub warm_ups: u32,
    pub repetitions: u32,
    /// A pause between repetitions.
    pub delay: Nanos,
    pub telemetry: Option<Nanos>,
}

/// One workload on one case, found fit to run.
pub(super) struct Job<'a> {
    pub case: &'a Case,
    pub workload: &'a Workload,
    pub examiner: Examiner<'a>,
    /// With the placement that the engine chose.
    pub settings: Settings,
    pub prompt: Prompt,
    pub capacity: Tokens,
    pub memory: Option<Memory>,
}

impl RequestStudy {
    /// With the command line's defaults.
    pub fn new(workloads: Vec<Workload>) -> Self {
        Self {
            workloads,
            modes: vec![Speculation::None],
            draft_tokens: None,
            draft_model: None,
            context: None,
            warm_ups: 1,
            repetitions: 3,
            delay: Nanos::ZERO,
            telemetry: Sampling::default().telemetry_ns,
        }
    }

    /// The modes that were asked for, then plain decoding if it is not among them.
    fn draftings(&self) -> Vec<Drafting> {
        let baseline = Some(Speculation::None).filter(|plain| !self.modes.contains(plain));
        let modes = self.modes.iter().copied().chain(baseline);
        modes.map(|mode| Drafting::new(mode, self.draft_tokens)).collect()
    }

    fn longest_draft(&self) -> Tokens {
        self.draftings().iter().map(|drafting| drafting.most).max().unwrap_or_default()
    }

    fn validate(&self, cases: &[Case]) -> Result<()> {
        let runs = self.repetitions.saturating_add(self.warm_ups) as usize;
        let counts = [cases.len(), self.workloads.len(), self.modes.len(), runs];
        check_row_count(counts.into_iter().fold(1, usize::saturating_mul))?;
        self.workloads.iter().try_for_each(|workload| workload.request.validate())?;

        let (has_draft, longest) = (self.modes.contains(&Speculation::Draft), self.longest_draft());
        let any_case = |is_wrong: &dyn Fn(&Settings) -> bool| {
            longest > Tokens::ZERO && cases.iter().any(|case| is_wrong(&case.settings))
        };
        let is_repeated = |index: usize| self.modes[..index].contains(&self.modes[index]);
        let problems = [
            (self.repetitions == 0, "-r must be at least 1"),
            ((0..self.modes.len()).any(is_repeated), "--speculate names a mode twice"),
            (has_draft && self.draft_model.is_none(), "--speculate draft needs --draft-model"),
            (!has_draft && self.draft_model.is_some(), "--draft-model needs --speculate draft"),
            (
                self.draft_tokens
                    .is_some_and(|most| !(Tokens(1)..=Drafting::LONGEST).contains(&most)),
                "--draft-max must be from 1 to 63",
            ),
            (any_case(&|settings| settings.n_parallel > 1), "speculation takes one stream (-np 1)"),
            (
                any_case(&|settings| {
                    settings.n_ubatch.min(settings.n_batch) <= longest + Tokens(1)
                }),
                "a draft and the token before it must be shorter than a batch (-b, -ub)",
            ),
        ];
        refuse_first(problems)
    }

    fn capacity(&self, model: &Model, workload: &Workload, prompt: Tokens) -> Result<Tokens> {
        let (name, output) = (&workload.name, workload.request.max_tokens);
        let limit = self.context.or(model.info.facts.trained_context);
        let limit = limit.unwrap_or(Test::MAX_CONTEXT).min(Test::MAX_CONTEXT);
        if prompt + output > limit {
            let whose = if self.context.is_some() { "the" } else { "the model's trained" };
            return Err(Error::Usage(format!(
                "{name}: {prompt} tokens of prompt and {output} of output exceed {whose} context of {limit}; lower -n, or raise -c"
            )));
        }
        Ok((prompt + output + self.longest_draft()).max(self.context.unwrap_or_default()))
    }

    /// Each mode has a context of its own, with a recurrent state for each token that it may take back.
    fn for_all_modes(
        &self,
        plain: &Memory,
        settings: &Settings,
        test: Test,
        runner: &Runner,
    ) -> Result<Memory> {
        let mut all = plain.clone();
        for drafting in self.draftings().iter().filter(|it| it.mode != Speculation::None) {
            all.devices.extend(plain.devices.iter().map(|device| DeviceMemory {
                repacked_bytes: None,
                recurrent_bytes:
                    device.recurrent_bytes.map(|it| Bytes(it.0 * (1 + u64::from(drafting.most.0)))),
                ..device.clone()
            }));
        }
        if let Some(model) = &self.draft_model {
            let draft = Surveyor::new(runner, model, settings.engine)?.forecast(settings, test)?;
            all.devices.extend(draft.into_iter().flat_map(|memory| memory.devices));
        }
        Ok(all)
    }

    /// Refuses whatever cannot run, before any weights are loaded.
    fn preflight<'a>(&'a self, cases: &'a [Case], runner: &Runner) -> Result<Vec<Job<'a>>> {
        self.validate(cases)?;
        let mut jobs = Vec::new();
        for case in cases {
            let mut surveyor = Surveyor::new(runner, &case.model, case.settings.engine)?;
            for workload in &self.workloads {
                let examiner = Examiner::new(workload)?;
                let prompt: Prompt = surveyor.ask(Request::Preflight {
                    request: workload.request.clone(),
                    modes: self.modes.clone(),
                    draft_model: self.draft_model.clone().map(Box::new),
                })?;
                let length = Tokens(prompt.tokens.len() as u32);
                let capacity = self.capacity(&case.model, workload, length)?;
                let settings = surveyor.place(&case.settings, capacity)?;
                let n_depth = workload.request.cached_prefix.min(length - Tokens(1));
                let test = Test { n_depth, n_prompt: length - n_depth, n_gen: capacity - length };
                let memory = surveyor.forecast(&settings, test)?;
                if let Some(memory) = &memory {
                    let room = surveyor.room()?;
                    surveyor.stand_aside();
                    room.admit(&self.for_all_modes(memory, &settings, test, runner)?, &settings)?;
                }
                jobs.push(Job { case, workload, examiner, settings, prompt, capacity, memory });
            }
        }
        Ok(jobs)
    }

    /// What each case would be fed for each workload, once all has passed the preflight.
    pub fn prompts(&self, cases: &[Case], runner: &Runner) -> Result<Vec<Prompt>> {
        Ok(self.preflight(cases, runner)?.into_iter().map(|job| job.prompt).collect())
    }

    /// `observer` sees the record after each repetition. An interruption ends it early.
    pub fn run(
        &self,
        cases: &[Case],
        runner: &Runner,
        command: &[String],
        observer: &mut dyn FnMut(&Record) -> Result<()>,
    ) -> Result<Record> {
        let (mut record, _, indices) = begin(cases, command)?;
        let clock = Clock::starting_at(Nanos::ZERO);
        let jobs = self.preflight(cases, runner)?;
        let draft_model = self.draft_model.as_ref().map(|model| record.add_model(&model.info));
        let watch = Watch::start(&mut record, self.telemetry, clock, runner);

        for (jobs, model) in jobs.chunks(self.workloads.len()).zip(indices) {
            for job in jobs {
                let first = record.series.len();
                record.series.extend(self.series(job, first, draft_model));
                let assignments = self.draftings().into_iter().map(|drafting| Assignment {
                    request: job.workload.request.clone(),
                    settings: job.settings.clone(),
                    capacity: job.capacity,
                    drafting,
                    draft_model: self.draft_model.clone(),
                });
                let assignments = assignments.collect();
                let mut panel = Panel {
                    job,
                    model,
                    assignments,
                    runner,
                    watch: &watch,
                    clock,
                    hosts: Hosts::single(runner, &job.case.model, job.settings.engine),
                    is_open: false,
                    effective: Vec::new(),
                };
                match self.repeat(&mut panel, &mut record, observer) {
                    Err(Error::Interrupted) => return Ok(record),
                    repeated => repeated?,
                }
            }
        }
        Ok(record)
    }

    /// One for each mode, to stand in the record from `first` on.
    fn series(&self, job: &Job, first: usize, draft_model: Option<usize>) -> Vec<Series> {
        let (Workload { name, request, acceptance }, draftings) = (job.workload, self.draftings());
        let plain = draftings.iter().position(|drafting| drafting.mode == Speculation::None);
        let series = |drafting: Drafting| Series {
            workload: crate::record::Redactor::for_this_machine().text(name),
            user_sha256: Sha256::of(&request.prompt),
            user_bytes: request.prompt.len(),
            max_tokens: request.max_tokens,
            samplers: request.samplers,
            thinking: request.thinking,
            has_schema: request.json_schema.is_some(),
            acceptance: acceptance.clone(),
            drafting,
            draft_model: draft_model.filter(|_| drafting.mode == Speculation::Draft),
            baseline: plain.filter(|_| drafting.mode != Speculation::None).map(|at| first + at),
            is_asked: self.modes.contains(&drafting.mode),
            repetitions: self.repetitions,
            delay_ns: self.delay,
            telemetry_ns: self.telemetry,
            runs: Vec::new(),
        };
        draftings.into_iter().map(series).collect()
    }

    fn repeat(
        &self,
        panel: &mut Panel,
        record: &mut Record,
        observer: &mut dyn FnMut(&Record) -> Result<()>,
    ) -> Result<()> {
        let seed = |number: u32| panel.job.workload.request.samplers.seed.unwrap_or(number);
        let warm_ups = (0..self.warm_ups).map(|_| (true, seed(0)));
        let runs = Vec::from_iter(warm_ups.chain((1..=self.repetitions).map(|n| (false, seed(n)))));
        for (index, (is_warm_up, seed)) in runs.into_iter().enumerate() {
            if index > 0 {
                panel.runner.interrupt.sleep(self.delay)?;
            }
            let can_go_on = panel.answer(record, is_warm_up, seed)?;
            observer(record)?;
            if !can_go_on {
                break;
            }
        }
        Ok(())
    }
}
