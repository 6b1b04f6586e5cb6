use anyhow::Result;

use super::Outcome;
use super::output::Style;
use crate::report;
use crate::study::Inventory;

/// List the CPU, the GPUs, the engine builds and what each sensor reads
#[derive(clap::Args)]
#[command(after_help = "Examples:
  llm-dyno devices
  llm-dyno devices -o json")]
pub struct Devices {
    #[command(flatten)]
    style: Style,
}

impl Devices {
    pub fn run(self) -> Result<Outcome> {
        let inventory = Inventory::take(super::measuring::nvml_library().as_deref());
        self.style.print(|| report::machine::inventory_table(&inventory), &inventory)?;
        Ok(Outcome::Fine)
    }
}
