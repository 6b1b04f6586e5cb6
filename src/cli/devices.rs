use anyhow::Result;
use llm_dyno::record::Machine;
use llm_dyno::report::Table;
use llm_dyno::{EngineKind, engine};
use serde_json::json;

use super::Outcome;
use super::output::Style;

const ENGINES: [EngineKind; 2] = [EngineKind::Llama, EngineKind::Candle];

/// List the devices and the engine builds
#[derive(clap::Args)]
pub struct Devices {
    #[command(flatten)]
    style: Style,
}

pub fn table() -> Table {
    let devices = engine::devices()
        .into_iter()
        .map(|device| (device.name, format!("{}, {}", device.description, device.total_bytes)));
    let builds = ENGINES.map(engine::build).map(|build| {
        (build.engine.to_string(), format!("{}: {}", build.version, build.instructions.join(" ")))
    });
    let (names, details): (Vec<_>, Vec<_>) = devices.chain(builds).unzip();
    let mut table = Table::default();
    table.left("name", names).left("what it is", details);
    table
}

impl Devices {
    pub fn run(self) -> Result<Outcome> {
        self.style.print(table, &json!({ "machine": Machine::detect(), "devices": engine::devices(), "builds": ENGINES.map(engine::build) }))?;
        Ok(Outcome::Fine)
    }
}
