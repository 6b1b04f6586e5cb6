//! `llm-dyno devices`, which describes this machine.

use anyhow::Result;

use super::build_flags::BuildFlags;
use super::outcome::Outcome;
use super::output::OutputFlag;
use crate::report;
use crate::study::Inventory;

/// List the CPU, the GPUs, the engines' versions and the current sensor readings
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno devices
  llm-dyno devices --llama-cpp ~/llama.cpp
  llm-dyno devices -o json")]
pub struct Devices {
    #[command(flatten)]
    output: OutputFlag,
    #[command(flatten)]
    builds: BuildFlags,
}

impl Devices {
    pub fn run(self) -> Result<Outcome> {
        let inventory =
            Inventory::take(super::measuring::nvml_library().as_deref(), self.builds.all()?);
        self.output.print(|| report::machine::inventory_table(&inventory), &inventory)?;
        Ok(Outcome::Fine)
    }
}
