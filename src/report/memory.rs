//! The table and the JSON of `memory`.

use serde_json::json;

use super::cells::or_absent;
use super::columns::{add_engine, add_model, add_settings};
use super::table::Table;
use crate::formats::{Fields, llama_bench, merged};
use crate::record::{DeviceMemory, Memory, MemoryRow, Record, Required, Row, Status, Test};
use crate::units::Bytes;

/// One line of the table, which is about one device of one row.
struct Line<'a> {
    row: &'a MemoryRow,
    /// A row that failed has a single line, without a device.
    device: Option<&'a DeviceMemory>,
}

impl Line<'_> {
    fn device_name(&self) -> &str {
        self.device.map_or("failed", |device| &device.device)
    }

    fn required(&self) -> Option<Bytes> {
        Some(self.device?.required(&self.row.settings).total())
    }

    fn kv_per_token(&self) -> Option<Bytes> {
        kv_per_token(self.row, self.device?.kv_bytes)
    }

    /// Returns what must be resident on all of the row's devices together, if it has several.
    fn required_on_all_devices(&self) -> Option<Bytes> {
        let memory = self.row.memory.as_ref()?;
        (memory.devices.len() > 1).then(|| memory.required(&self.row.settings).total())
    }
}

fn lines(record: &Record) -> Vec<Line<'_>> {
    let mut lines = Vec::new();
    for row in &record.memory {
        match &row.memory {
            Some(memory) if row.status == Status::Ok => {
                lines
                    .extend(memory.devices.iter().map(|device| Line { row, device: Some(device) }));
            }
            _ => lines.push(Line { row, device: None }),
        }
    }
    lines
}

/// Divides the size of a KV cache by the tokens that all its sequences can hold. With a sliding
/// window, the result falls as the context grows.
fn kv_per_token(row: &MemoryRow, kv_bytes: Option<Bytes>) -> Option<Bytes> {
    let tokens = u64::from(row.memory.as_ref()?.n_ctx.0) * u64::from(row.settings.n_parallel);
    let Bytes(kv_bytes) = kv_bytes?;
    kv_bytes.checked_div(tokens).map(Bytes)
}

pub fn table(record: &Record) -> Table {
    let lines = lines(record);
    // The shared columns take the rows of a benchmark, so each line is given as one without a test.
    let as_row = |line: &Line| Row::new(line.row.model, line.row.settings.clone(), Test::default());
    let owned_rows = Vec::from_iter(lines.iter().map(as_row));
    let rows = Vec::from_iter(&owned_rows);
    let sizes = |size_of: fn(&DeviceMemory) -> Option<Bytes>| {
        lines.iter().map(move |line| line.device.and_then(size_of))
    };
    let unless_zero = |size: Option<Bytes>| size.filter(|&size| size > Bytes::ZERO);

    let mut table = Table::default();
    add_model(&mut table, record, &rows);
    add_engine(&mut table, &rows);
    add_settings(&mut table, &rows);
    table.optional("largest within", lines.iter().map(|line| line.row.budget_bytes));
    table.right("n_ctx", lines.iter().map(|line| line.row.n_ctx));
    table.left("device", lines.iter().map(Line::device_name));
    table.right("weights", sizes(|device| device.weights_bytes).map(or_absent));
    table.optional("repacked copy", sizes(|device| device.repacked_bytes).map(unless_zero));
    table.right("KV cache", sizes(|device| device.kv_bytes).map(or_absent));
    table.optional("recurrent", sizes(|device| device.recurrent_bytes).map(unless_zero));
    table.right("compute", sizes(|device| device.compute_bytes).map(or_absent));
    table.right("must be resident", lines.iter().map(Line::required).map(or_absent));
    table.right("KV per token", lines.iter().map(Line::kv_per_token).map(or_absent));
    table.optional("all devices", lines.iter().map(Line::required_on_all_devices));
    table.optional("measured peak", lines.iter().map(|line| line.row.resident_bytes));
    table
}

/// Returns a JSON object for each row. Its sizes are sums over the row's devices.
pub fn rows(record: &Record) -> Vec<Fields> {
    record.memory.iter().map(|row| row_object(record, row)).collect()
}

fn row_object(record: &Record, row: &MemoryRow) -> Fields {
    let model = &record.models[row.model];
    let memory = row.memory.as_ref();
    let sum = |size_of: fn(&DeviceMemory) -> Option<Bytes>| memory?.sum(size_of);
    let (type_k, type_v) = row.settings.cache_types();
    let required = memory.map(|memory| memory.required(&row.settings));
    let error = match &row.status {
        Status::Failed(reason) => Some(reason),
        _ => None,
    };
    let own = json!({
        "model_filename": model.name,
        "model_sha256": model.sha256,
        "synthetic": model.facts.synthetic,
        "layer_cut": model.facts.cut_text(),
        "engine": row.settings.engine,
        "type_k": type_k,
        "type_v": type_v,
        "flash_attn": row.settings.flash_attn,
        "n_ubatch": row.settings.n_ubatch,
        "n_parallel": row.settings.n_parallel,
        "n_ctx": row.n_ctx,
        "n_ctx_allocated": memory.map(|memory| memory.n_ctx),
        "budget_bytes": row.budget_bytes,
        "status": if row.status == Status::Ok { "ok" } else { "failed" },
        "error": error,
        "weights_bytes": sum(|device| device.weights_bytes),
        "repacked_bytes": sum(|device| device.repacked_bytes),
        "kv_bytes": sum(|device| device.kv_bytes),
        "recurrent_bytes": sum(|device| device.recurrent_bytes),
        "compute_bytes": sum(|device| device.compute_bytes),
        "total_bytes": memory.map(Memory::total),
        "required_bytes": required.map(Required::total),
        "mapped_bytes": required.map(|required| required.mapped),
        "kv_bytes_per_token": kv_per_token(row, sum(|device| device.kv_bytes)),
        "resident_bytes": row.resident_bytes,
        "devices": memory.map(|memory| &memory.devices),
    });
    let as_row = Row::new(row.model, row.settings.clone(), Test::default());
    merged([own, llama_bench::external_build(record, &as_row)])
}
