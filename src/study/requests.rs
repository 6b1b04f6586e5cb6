//! The study behind `run`, which times whole requests on one case after another.

use super::repetition::{Mode, Repetitions};
use super::row_limit::check_row_count;
use super::validation::Validator;
use crate::error::{Error, Result};
use crate::measure::respond::{Assignment, Prompt};
use crate::model::Model;
use crate::record::{
    DeviceMemory, Drafting, Memory, Record, Redactor, Sampling, Series, Settings, Speculation,
    Test, Workload,
};
use crate::scheduler::{
    Case, EachRound, Observer, RigKind, RigPlan, Runner, Scheduler, Unobserved, new_record,
    run_study,
};
use crate::units::{Bytes, Nanos, Sha256, Tokens};
use crate::worker::calls;

/// What `run` does: times whole requests.
#[derive(Clone, Debug)]
pub struct RequestStudy {
    pub workloads: Vec<Workload>,
    /// A mode that speculates takes turns with plain decoding, whether that is listed or not.
    pub modes: Vec<Speculation>,
    /// The most tokens in a draft. `None` is each mode's own default.
    pub draft_tokens: Option<Tokens>,
    pub draft_model: Option<Model>,
    /// The context size for each request (`-c`). With `None`, a request gets as much as it needs,
    /// up to the model's trained context.
    pub context: Option<Tokens>,
    pub warm_ups: u32,
    pub repetitions: u32,
    /// A pause between repetitions.
    pub delay: Nanos,
    pub telemetry: Option<Nanos>,
}

/// One workload on one case, which has passed the checks that need no weights.
struct Job<'a> {
    /// An index into the record's models.
    model: usize,
    asked_settings: &'a Settings,
    /// The same settings, with the engine's choice of which layers go on which device.
    settings: Settings,
    workload: &'a Workload,
    validator: Validator<'a>,
    prompt: Prompt,
    capacity: Tokens,
    /// The memory that the engine expects plain decoding to need.
    memory: Option<Memory>,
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

    /// Returns the prompt of each workload as each case would get it, for `--dry-run`. It makes all
    /// the checks that need no weights.
    pub fn prompts(&self, cases: &[Case], runner: &Runner) -> Result<Vec<Prompt>> {
        self.validate(cases)?;
        let (mut record, models) = new_record(cases, &[])?;
        let mut observer = Unobserved;
        let mut scheduler = Scheduler::new(&mut record, models, runner, &mut observer);
        let draft_model = self.draft_model.as_ref().map(|model| scheduler.add_model(model));
        let jobs = self.check_all(&mut scheduler, cases, draft_model)?;
        Ok(jobs.into_iter().map(|job| job.prompt).collect())
    }

    /// `observer` sees the record after each repetition. After an interruption, the record holds
    /// the repetitions that were finished.
    pub fn run(
        &self,
        cases: &[Case],
        runner: &Runner,
        command: &[String],
        observer: &mut dyn FnMut(&Record) -> Result<()>,
    ) -> Result<Record> {
        self.run_with(cases, runner, command, &mut EachRound(observer))
    }

    /// As [`Self::run`], with an observer that is told of the start and of each checkpoint too.
    pub fn run_with(
        &self,
        cases: &[Case],
        runner: &Runner,
        command: &[String],
        observer: &mut dyn Observer,
    ) -> Result<Record> {
        self.validate(cases)?;
        run_study(cases, runner, command, observer, |scheduler| {
            let draft_model = self.draft_model.as_ref().map(|model| scheduler.add_model(model));
            let jobs = self.check_all(scheduler, cases, draft_model)?;
            scheduler.start(self.telemetry)?;
            jobs.iter().try_for_each(|job| self.repeat(scheduler, job, draft_model))
        })
    }

    /// The modes that were asked for, then plain decoding if it is not among them.
    fn draftings(&self) -> Vec<Drafting> {
        let mut modes = self.modes.clone();
        if !modes.contains(&Speculation::None) {
            modes.push(Speculation::None);
        }
        modes.into_iter().map(|mode| Drafting::new(mode, self.draft_tokens)).collect()
    }

    fn longest_draft(&self) -> Tokens {
        self.draftings().iter().map(|drafting| drafting.most).max().unwrap_or_default()
    }

    fn validate(&self, cases: &[Case]) -> Result<()> {
        let runs = self.repetitions.saturating_add(self.warm_ups) as usize;
        let counts = [cases.len(), self.workloads.len(), self.modes.len(), runs];
        check_row_count(counts.into_iter().fold(1, usize::saturating_mul))?;
        self.workloads.iter().try_for_each(|workload| workload.request.validate())?;

        let refuse = |problem: &str| Err(Error::Usage(problem.into()));
        if self.repetitions == 0 {
            return refuse("-r must be at least 1");
        }
        for (index, mode) in self.modes.iter().enumerate() {
            if self.modes[..index].contains(mode) {
                return refuse("--speculate names a mode twice");
            }
        }
        match (self.modes.contains(&Speculation::Draft), &self.draft_model) {
            (true, None) => return refuse("--speculate draft needs --draft-model"),
            (false, Some(_)) => return refuse("--draft-model needs --speculate draft"),
            _ => {}
        }
        if self.draft_tokens.is_some_and(|most| !(Tokens(1)..=Drafting::LONGEST).contains(&most)) {
            return refuse("--draft-max must be from 1 to 63");
        }
        let longest_draft = self.longest_draft();
        if longest_draft == Tokens::ZERO {
            return Ok(());
        }
        for Case { settings, .. } in cases {
            if settings.n_parallel > 1 {
                return refuse("speculation takes one stream (-np 1)");
            }
            if settings.n_ubatch.min(settings.n_batch) <= longest_draft + Tokens(1) {
                return refuse(
                    "a draft and the token before it must be shorter than a batch (-b, -ub)",
                );
            }
        }
        Ok(())
    }

    /// Refuses whatever cannot run, before any weights are loaded.
    fn check_all<'a>(
        &'a self,
        scheduler: &mut Scheduler,
        cases: &'a [Case],
        draft_model: Option<usize>,
    ) -> Result<Vec<Job<'a>>> {
        let mut jobs = Vec::new();
        for case in cases {
            for workload in &self.workloads {
                jobs.push(self.check(scheduler, case, workload, draft_model)?);
            }
        }
        Ok(jobs)
    }

    fn check<'a>(
        &self,
        scheduler: &mut Scheduler,
        case: &'a Case,
        workload: &'a Workload,
        draft_model: Option<usize>,
    ) -> Result<Job<'a>> {
        let model = scheduler.model_index(case);
        let mut planner = scheduler.planner(model, &case.settings)?;
        let validator = Validator::new(workload)?;
        let prompt = planner.call(calls::Preflight {
            request: workload.request.clone(),
            modes: self.modes.clone(),
            draft_model: self.draft_model.clone().map(Box::new),
        })?;
        let length = Tokens(prompt.tokens.len() as u32);
        let capacity = self.capacity(&case.model, workload, length)?;
        let settings = planner.place(capacity)?;

        let n_depth = workload.request.cached_prefix.min(length - Tokens(1));
        let test = Test { n_depth, n_prompt: length - n_depth, n_gen: capacity - length };
        let memory = planner.forecast(test)?;
        let free = planner.free_memory(memory.as_ref())?;
        match &memory {
            None => planner.admit(test, None, &free)?,
            Some(plain) => {
                let mut all = self.memory_of_all_modes(plain);
                if let Some(draft_model) = draft_model {
                    let draft = scheduler.planner(draft_model, &settings)?.forecast(test)?;
                    all.devices.extend(draft.into_iter().flat_map(|memory| memory.devices));
                }
                free.admit(&all, &settings)?;
            }
        }
        Ok(Job {
            model,
            asked_settings: &case.settings,
            settings,
            workload,
            validator,
            prompt,
            capacity,
            memory,
        })
    }

    /// The context that a request needs. Fails if that is more than the model or `-c` allows.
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

    /// Each mode has a context of its own on the same weights. One that speculates also keeps a
    /// recurrent state for each token that it may have to take back.
    fn memory_of_all_modes(&self, plain: &Memory) -> Memory {
        let mut all = plain.clone();
        for drafting in self.draftings() {
            if drafting.mode == Speculation::None {
                continue;
            }
            let states = 1 + u64::from(drafting.most.0);
            for device in &plain.devices {
                all.devices.push(DeviceMemory {
                    weights_bytes: None,
                    repacked_bytes: None,
                    recurrent_bytes: device.recurrent_bytes.map(|one| Bytes(one.0 * states)),
                    ..device.clone()
                });
            }
        }
        all
    }

    /// Adds a rig for each mode, and a series, which is the part of the record that holds its runs.
    fn add_modes(
        &self,
        scheduler: &mut Scheduler,
        job: &Job,
        draft_model: Option<usize>,
    ) -> Vec<Mode> {
        let Workload { name, request, acceptance } = job.workload;
        let draftings = self.draftings();
        let plain = draftings.iter().position(|drafting| drafting.mode == Speculation::None);
        let plain_series = plain.map(|position| scheduler.record.series.len() + position);
        let mut modes = Vec::new();
        for drafting in draftings {
            let assignment = Assignment {
                request: request.clone(),
                settings: job.settings.clone(),
                capacity: job.capacity,
                drafting,
                draft_model: self.draft_model.clone(),
            };
            let kind = RigKind::Request(Box::new(assignment));
            let rig = scheduler.add_rig(RigPlan::new(job.model, &job.settings, kind));
            let series = scheduler.record.series.len();
            modes.push(Mode { speculation: drafting.mode, rig, series, load_error: None });
            scheduler.record.series.push(Series {
                workload: Redactor::for_this_machine().text(name),
                user_sha256: Sha256::of(&request.prompt),
                user_bytes: request.prompt.len(),
                max_tokens: request.max_tokens,
                samplers: request.samplers,
                thinking: request.thinking,
                has_schema: request.json_schema.is_some(),
                acceptance: acceptance.clone(),
                drafting,
                draft_model: draft_model.filter(|_| drafting.mode == Speculation::Draft),
                baseline: plain_series.filter(|_| drafting.mode != Speculation::None),
                is_asked: self.modes.contains(&drafting.mode),
                repetitions: self.repetitions,
                delay_ns: self.delay,
                telemetry_ns: self.telemetry,
                runs: Vec::new(),
            });
        }
        modes
    }

    /// The warm-ups and the measured runs of one job.
    fn repeat(
        &self,
        scheduler: &mut Scheduler,
        job: &Job,
        draft_model: Option<usize>,
    ) -> Result<()> {
        let samplers = job.workload.request.samplers;
        let mut repetitions = Repetitions {
            modes: self.add_modes(scheduler, job, draft_model),
            validator: &job.validator,
            settings: job.asked_settings,
            memory: job.memory.clone(),
            is_greedy: samplers.is_greedy(),
            wants_warm_up: self.warm_ups > 0,
        };
        repetitions.load(scheduler);
        for index in 0..self.warm_ups + self.repetitions {
            if !repetitions.can_go_on() {
                break;
            }
            if index > 0 {
                scheduler.sleep(self.delay)?;
            }
            // Warm-ups have the number 0, and measured runs count from 1.
            let number = (index + 1).saturating_sub(self.warm_ups);
            repetitions.run_one(scheduler, number == 0, samplers.seed.unwrap_or(number))?;
        }
        Ok(())
    }
}
