use anyhow::Result;

use super::Outcome;
use super::lists::{Range, values};
use super::measuring::Measuring;
use super::output::Style;
use super::recorder::Recorder;
use crate::report;
use crate::study::MemoryStudy;
use crate::units::{Bytes, Tokens};

/// Show what a context costs in memory, and what fits
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno memory -m model.gguf -c 8192,131072 -ctk f16,q8_0
  llm-dyno memory -m model.gguf --budget 24GiB")]
pub struct Memory {
    /// Tokens for each sequence [default: the trained context]
    #[arg(short = 'c', long, value_name = "N", value_delimiter = ',')]
    ctx_size: Vec<Range<u32>>,
    /// Find the largest context with which all that must be resident fits in this, over all devices
    #[arg(long, value_name = "SIZE")]
    budget: Option<Bytes>,
    /// Also allocate and use each context, and show the process's peak
    #[arg(long)]
    resident: bool,
    #[command(flatten)]
    style: Style,
    #[command(flatten)]
    measuring: Measuring,
}

impl Memory {
    pub fn run(self, words: &[String]) -> Result<Outcome> {
        let contexts: Vec<_> = values(&self.ctx_size).into_iter().map(Tokens).collect();
        let mut recorder = Recorder::in_folder(&self.measuring.results)?;
        let cases = self.measuring.cases(contexts.len().max(1))?;
        let study = MemoryStudy { contexts, budget: self.budget, resident: self.resident };
        let runner = self.measuring.runner()?;
        let record = study.run_with(&cases, &runner, words, &mut recorder)?;
        let results =
            self.style.render(|| report::memory::table(&record), &report::memory::rows(&record))?;
        recorder.conclude(&record, &results, &runner)
    }
}
