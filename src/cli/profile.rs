//! `llm-dyno profile`, which times the kernels of one decode step or one prompt.

use std::path::PathBuf;

use anyhow::Result;

use super::measuring::{Defaults, MeasuringFlags};
use super::models::ForceFlag;
use super::outcome::Outcome;
use super::output::{OutputFlag, say};
use super::recorder::Recorder;
use super::values::{self, Range, Single, expand};
use crate::files;
use crate::formats::traces;
use crate::record::{Facet, Fill, Record};
use crate::report;
use crate::study::ProfileStudy;
use crate::units::{Nanos, Tokens};

/// Show where a token's time goes, kernel by kernel
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno profile -m model.gguf
  llm-dyno profile -m model.gguf -p 512 --by name,shape
  llm-dyno profile -m model.gguf -d 0,8192 --trace step.json
  llm-dyno profile -m q4.gguf,q8.gguf")]
pub struct Profile {
    /// Profile the prefill of a prompt of this many tokens [default: 0, which profiles one decode
    /// step]
    #[arg(short = 'p', long, value_name = "N")]
    n_prompt: Option<u32>,
    /// The number of tokens already in the KV cache. Several depths, models or settings are shown
    /// side by side
    #[arg(short = 'd', long, value_name = "N", value_delimiter = ',', default_value = "0")]
    n_depth: Vec<Range<u32>>,
    /// How to fill the KV cache to the depth: computed (process a prompt that long), fast (process
    /// 64 tokens and repeat their cache entries), or auto (fast where that is known to give the
    /// same rates)
    #[arg(long, value_name = "MODE", default_value = "auto", value_parser = values::fill)]
    fill: Single<Option<Fill>>,
    /// The time limit for each profile [default: 8, or 24 with several builds]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    budget: Option<Nanos>,
    /// Group the kernels by op, type, name, shape, layer, role or device [default: op,type,role]
    #[arg(long, visible_alias = "group-by", value_name = "LIST", value_delimiter = ',')]
    by: Vec<Facet>,
    /// Write the average step to this file, as a trace for ui.perfetto.dev
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Write the average step to this file, as folded stacks for a flame graph
    #[arg(long, value_name = "FILE")]
    folded: Option<PathBuf>,
    #[command(flatten)]
    force: ForceFlag,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    measuring: MeasuringFlags,
}

impl Profile {
    pub fn run(self, arguments: &[String]) -> Result<Outcome> {
        let defaults = ProfileStudy::default();
        let mut study = ProfileStudy {
            prompt: self.n_prompt.filter(|&tokens| tokens > 0).map(Tokens),
            depths: expand(&self.n_depth).into_iter().map(Tokens).collect(),
            fill: self.fill.0,
            budget: self.budget.unwrap_or(defaults.budget),
        };
        // A file that cannot be written must be reported before the time is spent on measuring.
        for path in self.trace.iter().chain(&self.folded) {
            files::check_writable(path, self.force.existing())?;
        }
        let mut recorder = Recorder::in_folder(&self.measuring.results)?;
        let cases = self.measuring.cases_from(Defaults::on_llama(), study.depths.len())?;
        // To tell builds apart kernel by kernel, a noisy machine needs many loads of each.
        let has_several_builds =
            cases.iter().any(|case| case.settings.llama_cpp != cases[0].settings.llama_cpp);
        if has_several_builds && self.budget.is_none() {
            study.budget = Nanos::from_millis(24_000);
        }
        let runner = self.measuring.runner()?;
        let record = study.run_with(&cases, &runner, arguments, &mut recorder)?;
        let results = self.output.render(
            || report::profile::text(&record, &self.by),
            &report::profile::json(&record, &self.by),
        )?;
        let outcome = recorder.conclude(&record, &results, &runner);
        self.write_traces(&record)?;
        outcome
    }

    fn write_traces(&self, record: &Record) -> Result<()> {
        let profiles = report::profile::breakdowns(record);
        if profiles.is_empty() {
            return Ok(());
        }
        if let Some(path) = &self.trace {
            files::write_text(path, &traces::chrome(&profiles).to_string(), self.force.existing())?;
            say("trace", path.display());
        }
        if let Some(path) = &self.folded {
            files::write_text(path, &traces::folded(&profiles), self.force.existing())?;
            say("stacks", path.display());
        }
        Ok(())
    }
}
