//! `llm-dyno memory`, which shows how much memory a model needs.

use anyhow::Result;

use super::measuring::MeasuringFlags;
use super::outcome::Outcome;
use super::output::OutputFlag;
use super::recorder::Recorder;
use super::values::{Range, expand};
use crate::report;
use crate::study::MemoryStudy;
use crate::units::{Bytes, Tokens};

/// Show how much memory a model needs at a context size, and which context size fits
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno memory -m model.gguf -c 8192,131072 -ctk f16,q8_0
  llm-dyno memory -m model.gguf --budget 24GiB")]
pub struct Memory {
    /// The context sizes, in tokens for each sequence [default: the size that the model was trained
    /// with]
    #[arg(short = 'c', long, value_name = "N", value_delimiter = ',')]
    ctx_size: Vec<Range<u32>>,
    /// Also find the largest context that fits in this much memory, such as 24GiB, summed over all
    /// devices
    #[arg(long, value_name = "SIZE")]
    budget: Option<Bytes>,
    /// Also allocate and fill each context, and show the measured peak memory of the process
    #[arg(long)]
    resident: bool,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    measuring: MeasuringFlags,
}

impl Memory {
    pub fn run(self, arguments: &[String]) -> Result<Outcome> {
        let contexts: Vec<_> = expand(&self.ctx_size).into_iter().map(Tokens).collect();
        let mut recorder = Recorder::in_folder(&self.measuring.results)?;
        let cases = self.measuring.cases(contexts.len().max(1))?;
        let study = MemoryStudy { contexts, budget: self.budget, resident: self.resident };
        let runner = self.measuring.runner()?;
        let record = study.run_with(&cases, &runner, arguments, &mut recorder)?;
        let results = self
            .output
            .render(|| report::memory::table(&record), &report::memory::rows(&record))?;
        recorder.conclude(&record, &results, &runner)
    }
}
