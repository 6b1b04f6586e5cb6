use std::path::PathBuf;

use anyhow::{Context, Result};

use super::measuring::{Measuring, Preset};
use super::output::{Style, say};
use super::recorder::Recorder;
use super::request::RequestFlags;
use super::{Outcome, lists};
use crate::formats::run_config::RunConfig;
use crate::model::Source;
use crate::progress::Progress;
use crate::record::{EngineKind, Speculation};
use crate::report;
use crate::study::{Case, RequestStudy};
use crate::units::{Nanos, Tokens};

/// Time real requests: template, tokenizer, samplers, grammars and speculation included
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno run -m model.gguf --prompt 'Why is the sky blue?'
  llm-dyno run -m model.gguf --workload copy,prose --speculate none,ngram
  llm-dyno run -m model.gguf -f order.txt --json-schema order.schema.json --temp 0.8 -r 20
  llm-dyno run --config configs/mtp-on.json -m model.gguf -dev none")]
pub struct Run {
    #[command(flatten)]
    request: RequestFlags,
    /// A benchmark-result config. Flags override it
    #[arg(long, value_name = "FILE", help_heading = "Request")]
    config: Option<PathBuf>,
    /// none, ngram, draft or mtp, which take turns [default: none; draft with --draft-model]
    #[arg(long, value_name = "LIST", value_delimiter = ',', help_heading = "Speculation")]
    speculate: Vec<Speculation>,
    /// A smaller model with the same vocabulary, as -m names it or as hf:OWNER/REPO[:QUANT]
    #[arg(long, value_name = "PATH", help_heading = "Speculation")]
    draft_model: Option<Source>,
    /// The most tokens in a draft [default: 15 for ngram, else 3]
    #[arg(long, value_name = "N", help_heading = "Speculation")]
    draft_max: Option<u32>,
    #[command(flatten, next_help_heading = "Running")]
    schedule: Schedule,
    /// Check everything, print the prompt as the model would get it, and measure nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    style: Style,
    #[command(flatten)]
    measuring: Measuring,
}

#[derive(clap::Args)]
struct Schedule {
    /// Measured runs [default: 3]
    #[arg(short, long, value_name = "N")]
    repetitions: Option<u32>,
    /// Runs before those [default: 1]
    #[arg(long, value_name = "N")]
    warmups: Option<u32>,
    /// The same as --warmups 0
    #[arg(long, conflicts_with = "warmups")]
    no_warmup: bool,
    /// Tokens for each request [default: what it needs, within the trained context]
    #[arg(short = 'c', long, value_name = "N")]
    ctx_size: Option<u32>,
    /// A pause between runs
    #[arg(long, value_name = "SECONDS", value_parser = lists::seconds)]
    delay: Option<Nanos>,
    /// The time between readings of the sensors; 0 turns them off [default: 250]
    #[arg(long, value_name = "MS")]
    telemetry: Option<u32>,
}

impl Run {
    fn study(&self, base: RequestStudy) -> Result<RequestStudy> {
        let (schedule, store) = (&self.schedule, self.measuring.models.hub.store());
        // A config's is for its MTP heads.
        let keeps_mode =
            self.draft_model.is_none() && !self.speculate.contains(&Speculation::Ngram);
        let configured_length = base.draft_tokens.filter(|_| keeps_mode);
        let workloads = self.request.workloads(base.workloads)?;
        let draft_model = (self.draft_model.as_ref())
            .map(|source| {
                store.for_engine(&store.get_for(source, &[EngineKind::Llama])?, EngineKind::Llama)
            })
            .transpose()?;
        Ok(RequestStudy {
            workloads,
            modes: match (self.speculate.as_slice(), &draft_model) {
                ([], None) => base.modes,
                ([], Some(_)) => vec![Speculation::Draft],
                (modes, _) => modes.to_vec(),
            },
            draft_tokens: self.draft_max.map(Tokens).or(configured_length),
            draft_model,
            context: schedule.ctx_size.map(Tokens).or(base.context),
            warm_ups: if schedule.no_warmup {
                0
            } else {
                schedule.warmups.unwrap_or(base.warm_ups)
            },
            repetitions: schedule.repetitions.unwrap_or(base.repetitions),
            delay: schedule.delay.unwrap_or(base.delay),
            telemetry: schedule.telemetry.map_or(base.telemetry, lists::telemetry_interval),
        })
    }

    fn plan(&self) -> Result<(RequestStudy, Vec<Case>)> {
        let mut preset = Preset::on_llama();
        let Some(path) = &self.config else {
            let study = self.study(RequestStudy::new(Vec::new()))?;
            return Ok((study, self.measuring.cases_from(preset, 1)?));
        };
        let mut config = RunConfig::read(path)?;
        let has_own_model = self.measuring.models.sources(None)?.is_empty();
        if !has_own_model {
            config.forget_model();
        }
        say("note", format!("unused in the config: {}", config.unused.join(", ")));
        let study = self.study(config.study.clone())?;
        preset.settings = config.settings.clone();
        if !has_own_model {
            return Ok((study, self.measuring.cases_from(preset, 1)?));
        }
        (preset.source, preset.manifest) = (Source::Path(config.model()?), Some(config.manifest));
        let cases = self.measuring.cases_from(preset, 1);
        Ok((study, cases.context("cannot use the config's model; -m names another")?))
    }

    pub fn run(self, words: &[String]) -> Result<Outcome> {
        if self.dry_run {
            let (study, cases) = self.plan()?;
            let prompts = study.prompts(&cases, &self.measuring.runner()?)?;
            self.style
                .print(|| String::from_iter(prompts.iter().map(|it| it.text.as_str())), &prompts)?;
            return Ok(Outcome::Fine);
        }
        let mut recorder = Recorder::in_folder(&self.measuring.results)?;
        let (study, cases) = self.plan()?;
        let runner = self.measuring.runner()?;
        let runs = u64::from(study.warm_ups) + u64::from(study.repetitions);
        let requests = (cases.len() * study.workloads.len()) as u64;
        recorder.bar = Progress::Shown.bar("{bar:24} {eta} left", runs * requests);
        let record = study.run_with(&cases, &runner, words, &mut recorder)?;
        let results =
            self.style.render(|| report::run::text(&record), &report::run::rows(&record))?;
        recorder.conclude(&record, &results, &runner)
    }
}
