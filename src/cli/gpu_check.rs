use std::path::PathBuf;

use anyhow::Result;

use super::output::Style;
use super::recorder::Recorder;
use super::{Outcome, measuring};
use crate::model::Store;
use crate::progress::Progress;
use crate::report;
use crate::study::GpuCheck;

/// Check placement, clock, memory, energy and fast fill on a GPU
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno gpu-check
  llm-dyno gpu-check --device CUDA1")]
pub struct CheckGpu {
    /// A name from `llm-dyno devices` [default: the first GPU]
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// An RPC server, whose first device is RPC0
    #[arg(long, value_name = "HOST:PORT")]
    rpc: Option<String>,
    /// The layers of the synthetic model, 33 MiB each
    #[arg(long, value_name = "N", default_value_t = 16)]
    layers: u32,
    /// Alternating runs of fast and computed fill
    #[arg(long, value_name = "N", default_value_t = 60, value_parser = clap::value_parser!(u16).range(1..))]
    pairs: u16,
    /// The folder for the record
    #[arg(long, value_name = "DIR", default_value = "results")]
    results: PathBuf,
    #[command(flatten)]
    style: Style,
}

impl CheckGpu {
    pub fn run(self, words: &[String]) -> Result<Outcome> {
        let check = GpuCheck::on(self.device, self.rpc, self.layers, self.pairs.into())?;
        let mut recorder = Recorder::in_folder(&self.results)?;
        let store = Store { progress: Progress::Shown, ..Store::default() };
        let runner = measuring::runner(false)?;
        let record = check.run(&store, &runner, words, &mut recorder)?;
        let results =
            self.style.render(|| report::machine::checks_table(&record.checks), &record.checks)?;
        recorder.conclude(&record, &results, &runner)
    }
}
