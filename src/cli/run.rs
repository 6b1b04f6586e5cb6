//! `llm-dyno run`, which times whole requests, from the chat template to the last token.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::measuring::{Defaults, MeasuringFlags};
use super::outcome::Outcome;
use super::output::{OutputFlag, say};
use super::recorder::Recorder;
use super::request::RequestFlags;
use super::values;
use crate::formats::run_config::RunConfig;
use crate::model::{Model, Source};
use crate::progress::Progress;
use crate::record::{EngineKind, Speculation};
use crate::report;
use crate::study::{Case, RequestStudy};
use crate::units::{Nanos, Tokens};

/// Time real requests, including the chat template, tokenizer, sampling, grammars and speculative
/// decoding
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno run -m model.gguf --prompt 'Why is the sky blue?'
  llm-dyno run -m model.gguf --workload copy,prose --speculate none,ngram
  llm-dyno run -m model.gguf -f order.txt --json-schema order.schema.json --temp 0.8 -r 20
  llm-dyno run --config configs/mtp-on.json -m model.gguf -dev none")]
pub struct Run {
    #[command(flatten)]
    request: RequestFlags,
    /// Read the model, settings and prompt suite from a config in the benchmark-result format.
    /// Other flags override it
    #[arg(long, value_name = "FILE", help_heading = "Request")]
    config: Option<PathBuf>,
    /// The kinds of speculative decoding to time: none, ngram (prompt lookup), draft (a draft
    /// model) or mtp (the model's multi-token prediction heads) [default: none; draft with
    /// --draft-model]
    #[arg(long, value_name = "LIST", value_delimiter = ',', help_heading = "Speculation")]
    speculate: Vec<Speculation>,
    /// The draft model, which needs the same vocabulary. Name it as for -m, or as
    /// hf:OWNER/REPO[:QUANT]
    #[arg(long, value_name = "PATH", help_heading = "Speculation")]
    draft_model: Option<Source>,
    /// The most tokens to draft at once [default: 15 for ngram, else 3]
    #[arg(long, value_name = "N", help_heading = "Speculation")]
    draft_max: Option<u32>,
    #[command(flatten, next_help_heading = "Running")]
    schedule: Schedule,
    /// Check the inputs, print the prompt as the model would get it, and measure nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    measuring: MeasuringFlags,
}

/// The flags that say how often and under which conditions each request is run.
#[derive(clap::Args)]
struct Schedule {
    /// The number of measured runs of each request [default: 3]
    #[arg(short, long, value_name = "N")]
    repetitions: Option<u32>,
    /// The number of warm-up runs before the measured ones [default: 1]
    #[arg(long, value_name = "N")]
    warmups: Option<u32>,
    /// The same as --warmups 0
    #[arg(long, conflicts_with = "warmups")]
    no_warmup: bool,
    /// The context size for each request [default: what the request needs, up to the size that the
    /// model was trained with]
    #[arg(short = 'c', long, value_name = "N")]
    ctx_size: Option<u32>,
    /// Pause for this long between runs
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    delay: Option<Nanos>,
    /// Read power, temperature and other sensors at this interval; 0 turns them off [default: 250]
    #[arg(long, value_name = "MS")]
    telemetry: Option<u32>,
}

impl Run {
    /// Gets the model of `--draft-model` as a GGUF, since only llama.cpp speculates.
    fn get_draft_model(&self) -> Result<Option<Model>> {
        let Some(source) = &self.draft_model else { return Ok(None) };
        let store = self.measuring.models.hub.store();
        let model = store.get_for(source, &[EngineKind::Llama])?;
        Ok(Some(store.for_engine(&model, EngineKind::Llama)?))
    }

    /// Applies the flags to `base`, which holds a config's values or else the defaults.
    fn study(&self, base: RequestStudy) -> Result<RequestStudy> {
        let workloads = self.request.workloads(base.workloads)?;
        let draft_model = self.get_draft_model()?;
        let modes = if !self.speculate.is_empty() {
            self.speculate.clone()
        } else if draft_model.is_some() {
            vec![Speculation::Draft]
        } else {
            base.modes
        };
        // A config's draft length is meant for MTP heads, and does not suit another drafter.
        let has_other_drafter =
            draft_model.is_some() || self.speculate.contains(&Speculation::Ngram);
        let base_draft_tokens = if has_other_drafter { None } else { base.draft_tokens };
        let schedule = &self.schedule;
        let warm_ups = if schedule.no_warmup { Some(0) } else { schedule.warmups };
        Ok(RequestStudy {
            workloads,
            modes,
            draft_tokens: self.draft_max.map(Tokens).or(base_draft_tokens),
            draft_model,
            context: schedule.ctx_size.map(Tokens).or(base.context),
            warm_ups: warm_ups.unwrap_or(base.warm_ups),
            repetitions: schedule.repetitions.unwrap_or(base.repetitions),
            delay: schedule.delay.unwrap_or(base.delay),
            telemetry: schedule.telemetry.map_or(base.telemetry, values::telemetry_interval),
        })
    }

    /// Builds the study and its cases from the flags, and from `--config` if that was given.
    /// `cases_from` refuses a study with too many rows, and the 1 tells it to count one for each
    /// case.
    fn plan(&self) -> Result<(RequestStudy, Vec<Case>)> {
        let mut defaults = Defaults::on_llama();
        let Some(path) = &self.config else {
            let study = self.study(RequestStudy::new(Vec::new()))?;
            return Ok((study, self.measuring.cases_from(defaults, 1)?));
        };
        let mut config = RunConfig::read(path)?;
        let flags_name_a_model = !self.measuring.models.sources(None)?.is_empty();
        if flags_name_a_model {
            config.forget_model();
        }
        say("note", format!("unused in the config: {}", config.unused.join(", ")));
        let study = self.study(config.study.clone())?;
        defaults.settings = config.settings.clone();
        if flags_name_a_model {
            return Ok((study, self.measuring.cases_from(defaults, 1)?));
        }
        defaults.source = Source::Path(config.model()?);
        defaults.manifest = Some(config.manifest);
        let cases = self.measuring.cases_from(defaults, 1);
        Ok((study, cases.context("cannot use the config's model; -m names another")?))
    }

    pub fn run(self, arguments: &[String]) -> Result<Outcome> {
        if self.dry_run {
            let (study, cases) = self.plan()?;
            let prompts = study.prompts(&cases, &self.measuring.runner()?)?;
            let text = String::from_iter(prompts.iter().map(|prompt| prompt.text.as_str()));
            self.output.print(|| text, &prompts)?;
            return Ok(Outcome::Fine);
        }
        let mut recorder = Recorder::in_folder(&self.measuring.results)?;
        let (study, cases) = self.plan()?;
        let runner = self.measuring.runner()?;
        let runs = u64::from(study.warm_ups) + u64::from(study.repetitions);
        let requests = (cases.len() * study.workloads.len()) as u64;
        recorder.bar = Progress::Shown.bar("{bar:24} {eta} left", runs * requests);
        let record = study.run_with(&cases, &runner, arguments, &mut recorder)?;
        let results =
            self.output.render(|| report::run::text(&record), &report::run::rows(&record))?;
        recorder.conclude(&record, &results, &runner)
    }
}
