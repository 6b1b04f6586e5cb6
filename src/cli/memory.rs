//! `llm-dyno memory`, which shows how much memory a model needs.

use anyhow::{Result, ensure};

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
    /// devices. With a list such as CUDA0=24GiB,CUDA1=8GiB, it must fit on each of those
    #[arg(long, value_name = "[DEVICE=]SIZE", value_delimiter = ',', value_parser = budget)]
    budget: Vec<(Option<String>, Bytes)>,
    /// Also allocate and fill each context, and show the measured peak memory of the process
    #[arg(long)]
    resident: bool,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    measuring: MeasuringFlags,
}

/// Parses `SIZE` or `DEVICE=SIZE`.
fn budget(text: &str) -> Result<(Option<String>, Bytes)> {
    let (device, size) = match text.split_once('=') {
        Some((device, size)) => (Some(device.to_owned()), size),
        None => (None, text),
    };
    Ok((device, size.parse().map_err(|cause| anyhow::anyhow!("{cause}"))?))
}

impl Memory {
    pub fn run(self, arguments: &[String]) -> Result<Outcome> {
        let contexts: Vec<_> = expand(&self.ctx_size).into_iter().map(Tokens).collect();
        let mut recorder = Recorder::in_folder(&self.measuring.results)?;
        let cases = self.measuring.cases(contexts.len().max(1))?;
        let mut study = MemoryStudy { contexts, resident: self.resident, ..MemoryStudy::default() };
        for (device, bytes) in self.budget {
            match device {
                Some(name) => study.device_budgets.push((name, bytes)),
                None => ensure!(
                    study.budget.replace(bytes).is_none(),
                    "--budget takes one size for all devices; write a fraction as 1.5GiB"
                ),
            }
        }
        let runner = self.measuring.runner()?;
        let record = study.run_with(&cases, &runner, arguments, &mut recorder)?;
        let results = self
            .output
            .render(|| report::memory::table(&record), &report::memory::rows(&record))?;
        recorder.conclude(&record, &results, &runner)
    }
}
