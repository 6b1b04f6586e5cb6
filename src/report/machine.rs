//! The tables of `devices` and `gpu-check`.

use serde_json::{Value, json};

use super::Table;
use crate::record::Check;
use crate::study::Inventory;
use crate::units::{Bytes, Nanos};

/// A line for each field, in the unit that its name gives.
fn fields(owner: &str, values: Value) -> Vec<(String, String)> {
    let values = values.as_object().into_iter().flatten().filter(|(name, _)| *name != "device");
    let line = |(name, value): (&String, &Value)| {
        let (name, value) = match (name.rsplit_once('_'), value.as_u64()) {
            (Some((name, "bytes")), Some(bytes)) => (name, Bytes(bytes).to_string()),
            (Some((name, "ns")), Some(nanos)) => {
                (name, format!("{:.0} ms", 1e3 * Nanos(nanos).seconds()))
            }
            _ => (name.as_str(), value.to_string().replace(['"', '[', ']'], "")),
        };
        (format!("{owner} {}", name.replace('_', " ")), value)
    };
    values.map(line).collect()
}

pub fn inventory_table(inventory: &Inventory) -> Table {
    let Inventory { machine, devices, builds, reading, absences, .. } = inventory;
    let mut lines = Vec::from_iter(devices.iter().map(|device| {
        (device.name.clone(), format!("{}, {}", device.description, device.total_bytes))
    }));
    lines.push((
        "CPU cores".into(),
        format!(
            "{} of {} usable{}; {}",
            machine.allowed_cores,
            machine.physical_cores,
            machine
                .efficiency_cores
                .map(|count| format!(", {count} of them efficiency cores"))
                .unwrap_or_default(),
            machine.instructions.join(" ")
        ),
    ));
    #[cfg(feature = "cuda")]
    lines.extend(inventory.cuda.iter().flat_map(|facts| fields(&facts.device, json!(facts))));
    lines.extend(builds.iter().map(|build| {
        (
            format!("{} build", build.engine),
            format!("{}: {}", build.version, build.instructions.join(" ")),
        )
    }));
    lines.push((
        "sensors' interval".into(),
        format!("{:.0} ms", 1e3 * reading.interval_ns.seconds()),
    ));
    lines.extend(fields("process", json!(reading.process)));
    lines.extend(fields("host", json!(reading.host)));
    lines.extend(reading.gpus.iter().flat_map(|gpu| fields(&gpu.device, json!(gpu))));
    lines.extend(
        absences
            .iter()
            .map(|absence| (absence.quantity.clone(), format!("none: {}", absence.reason))),
    );
    let mut table = Table::default();
    table
        .left("what", lines.iter().map(|(name, _)| name))
        .left("value", lines.iter().map(|(_, value)| value));
    table
}

pub fn checks_table(checks: &[Check]) -> Table {
    let mut table = Table::default();
    table
        .left("check", checks.iter().map(|check| &check.name))
        .left("status", checks.iter().map(|check| check.status));
    table.left("evidence", checks.iter().map(|check| &check.evidence));
    table
}
