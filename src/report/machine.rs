//! The tables of `devices` and `gpu-check`.

use serde_json::{Value, json};

use super::table::Table;
use crate::record::{Check, Machine};
use crate::study::Inventory;
use crate::units::{Bytes, Nanos};

/// The lines of the table of `devices`, as its two columns.
#[derive(Default)]
struct Lines {
    names: Vec<String>,
    values: Vec<String>,
}

impl Lines {
    fn add(&mut self, name: impl Into<String>, value: String) {
        self.names.push(name.into());
        self.values.push(value);
    }

    /// Adds a line for each field of a JSON object, named after `owner` and the field. A field whose
    /// name ends in `_bytes` or `_ns` loses that ending, and its value is printed with a unit.
    fn add_fields(&mut self, owner: &str, object: Value) {
        let Value::Object(fields) = object else { return };
        for (field, value) in &fields {
            // A device's name is already the `owner`.
            if field == "device" {
                continue;
            }
            let (name, text) = match (field.rsplit_once('_'), value.as_u64()) {
                (Some((name, "bytes")), Some(bytes)) => (name, Bytes(bytes).to_string()),
                (Some((name, "ns")), Some(nanos)) => (name, whole_millis(Nanos(nanos))),
                _ => (field.as_str(), value.to_string().replace(['"', '[', ']'], "")),
            };
            self.add(format!("{owner} {}", name.replace('_', " ")), text);
        }
    }
}

fn whole_millis(time: Nanos) -> String {
    format!("{:.0} ms", 1e3 * time.seconds())
}

/// Describes the CPU's cores and its vector instructions.
fn cores(machine: &Machine) -> String {
    let mut text = format!("{} of {} usable", machine.allowed_cores, machine.physical_cores);
    if let Some(count) = machine.efficiency_cores {
        text += &format!(", {count} of them efficiency cores");
    }
    format!("{text}; {}", machine.instructions.join(" "))
}

/// Lists the devices, the engines' builds, one reading of every sensor, and the missing readings.
pub fn inventory_table(inventory: &Inventory) -> Table {
    let mut lines = Lines::default();
    for device in &inventory.devices {
        lines.add(&device.name, format!("{}, {}", device.description, device.total_bytes));
    }
    lines.add("CPU cores", cores(&inventory.machine));
    #[cfg(feature = "cuda")]
    for facts in &inventory.cuda {
        lines.add_fields(&facts.device, json!(facts));
    }
    for build in &inventory.builds {
        lines.add(format!("{} build", build.engine), build.summary());
    }
    for abilities in &inventory.llama_cpp {
        let label = abilities.build.name().map_or("", |name| &name.label);
        lines.add(format!("{label} build"), abilities.build.summary());
        lines.add(
            format!("{label} parameters"),
            format!("known from its {}", abilities.layout_source),
        );
        for device in &abilities.devices {
            lines.add(
                format!("{label} {}", device.name),
                format!("{}, {}", device.description, device.total_bytes),
            );
        }
        for (feature, reason) in &abilities.lacks {
            lines.add(format!("{label} lacks"), format!("{feature}: {reason}"));
        }
    }
    let reading = &inventory.reading;
    lines.add("sensors' interval", whole_millis(reading.interval_ns));
    lines.add_fields("process", json!(reading.process));
    lines.add_fields("host", json!(reading.host));
    for gpu in &reading.gpus {
        lines.add_fields(&gpu.device, json!(gpu));
    }
    for missing in &inventory.absences {
        lines.add(&missing.quantity, format!("none: {}", missing.reason));
    }

    let mut table = Table::default();
    table.left("what", lines.names);
    table.left("value", lines.values);
    table
}

pub fn checks_table(checks: &[Check]) -> Table {
    let mut table = Table::default();
    table.left("check", checks.iter().map(|check| &check.name));
    table.left("status", checks.iter().map(|check| check.status));
    table.left("evidence", checks.iter().map(|check| &check.evidence));
    table
}
