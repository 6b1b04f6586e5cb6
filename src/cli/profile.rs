use std::path::PathBuf;

use anyhow::Result;

use super::Outcome;
use super::lists::{self, One, Range, values};
use super::measuring::{Measuring, Preset};
use super::models::Force;
use super::output::{Style, say};
use super::recorder::Recorder;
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
    /// Profile the prefill of this many tokens [default: 0, which is decode]
    #[arg(short = 'p', long, value_name = "N")]
    n_prompt: Option<u32>,
    /// Tokens already in the cache. Several are set side by side, as several models or settings are
    #[arg(short = 'd', long, value_name = "N", value_delimiter = ',', default_value = "0")]
    n_depth: Vec<Range<u32>>,
    /// How to reach a depth: auto, computed or fast
    #[arg(long, value_name = "MODE", default_value = "auto", value_parser = lists::fill)]
    fill: One<Option<Fill>>,
    /// The most time for each profile [default: 8]
    #[arg(long, value_name = "SECONDS", value_parser = lists::seconds)]
    budget: Option<Nanos>,
    /// Group by op, type, name, shape, layer, role or device [default: op,type,role]
    #[arg(long, visible_alias = "group-by", value_name = "LIST", value_delimiter = ',')]
    by: Vec<Facet>,
    /// Write the mean step as a trace for ui.perfetto.dev
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Write it as folded stacks for a flame graph
    #[arg(long, value_name = "FILE")]
    folded: Option<PathBuf>,
    #[command(flatten)]
    force: Force,
    #[command(flatten)]
    style: Style,
    #[command(flatten)]
    measuring: Measuring,
}

impl Profile {
    pub fn run(self, words: &[String]) -> Result<Outcome> {
        let defaults = ProfileStudy::default();
        let study = ProfileStudy {
            prompt: self.n_prompt.filter(|&tokens| tokens > 0).map(Tokens),
            depths: values(&self.n_depth).into_iter().map(Tokens).collect(),
            fill: self.fill.0,
            budget: self.budget.unwrap_or(defaults.budget),
        };
        let existing = self.force.existing();
        self.trace
            .iter()
            .chain(&self.folded)
            .try_for_each(|path| files::check_writable(path, existing))?;
        let mut recorder = Recorder::in_folder(&self.measuring.results)?;
        let cases = self.measuring.cases_from(Preset::on_llama(), study.depths.len())?;
        let runner = self.measuring.runner()?;
        let record = study.run_with(&cases, &runner, words, &mut recorder)?;
        let results = self.style.render(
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
