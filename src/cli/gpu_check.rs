//! `llm-dyno gpu-check`, which tests llm-dyno's own measurements on a GPU.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::build_flags::BuildFlags;
use super::measuring;
use super::outcome::Outcome;
use super::output::OutputFlag;
use super::recorder::Recorder;
use crate::model::Store;
use crate::progress::Progress;
use crate::report;
use crate::study::{GpuCheck, Runner};

/// Check that llm-dyno measures correctly on this GPU: layer placement, timing, memory, energy and
/// --fill fast
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno gpu-check
  llm-dyno gpu-check --device CUDA1
  llm-dyno gpu-check --llama-cpp ~/llama.cpp")]
pub struct CheckGpu {
    /// The device to check, as `llm-dyno devices` names it [default: the first GPU]
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// Add the devices of this RPC server. The first is named RPC0
    #[arg(long, value_name = "HOST:PORT")]
    rpc: Option<String>,
    /// The number of layers in the test model, which has random weights. Each takes 33 MiB
    #[arg(long, value_name = "N", default_value_t = 16)]
    layers: u32,
    /// How many pairs of runs to make when comparing --fill fast with --fill computed
    #[arg(long, value_name = "N", default_value_t = 60, value_parser = clap::value_parser!(u16).range(1..))]
    pairs: u16,
    /// The folder in which the record, a JSON file with the results, is saved
    #[arg(long, value_name = "DIR", default_value = "results")]
    results: PathBuf,
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    builds: BuildFlags,
}

impl CheckGpu {
    pub fn run(self, arguments: &[String]) -> Result<Outcome> {
        ensure!(self.builds.values().len() <= 1, "gpu-check takes one build");
        let build = self.builds.all()?.iter().flatten().next();
        let check = GpuCheck::on(self.device, self.rpc, self.layers, self.pairs.into(), build)?;
        let mut recorder = Recorder::in_folder(&self.results)?;
        let store = Store { progress: Progress::Shown, ..Store::default() };
        let runner = Runner { builds: self.builds.opened(), ..measuring::runner(false)? };
        let record = check.run(&store, &runner, arguments, &mut recorder)?;
        let results =
            self.output.render(|| report::machine::checks_table(&record.checks), &record.checks)?;
        recorder.conclude(&record, &results, &runner)
    }
}
