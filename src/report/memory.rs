//! The table and the JSON of `memory`.

use serde_json::{Value, json};

use super::{Table, add_settings, model_label, or_absent};
use crate::record::{DeviceMemory, Memory, MemoryRow, Record, Required, Row, Status, Test};
use crate::units::Bytes;

/// The mean over all cells. A sliding window makes it fall as the context grows.
fn kv_per_token(row: &MemoryRow, kv: Option<Bytes>) -> Option<Bytes> {
    let cells = u64::from(row.memory.as_ref()?.n_ctx.0) * u64::from(row.settings.n_parallel);
    kv?.0.checked_div(cells).map(Bytes)
}

/// A line for each device of each row.
pub fn table(record: &Record) -> Table {
    let lines = record.memory.iter().flat_map(|row| match &row.memory {
        Some(memory) if row.status == Status::Ok => {
            memory.devices.iter().map(|device| (row, Some(device))).collect()
        }
        _ => vec![(row, None)],
    });
    let lines: Vec<_> = lines.collect();
    let bytes = |kind: fn(&DeviceMemory) -> Option<Bytes>| {
        lines.iter().map(move |(_, device)| device.and_then(kind))
    };
    let if_any = |bytes: Option<Bytes>| bytes.filter(|&bytes| bytes > Bytes::ZERO);
    let as_rows: Vec<_> = lines
        .iter()
        .map(|(row, _)| Row::new(row.model, row.settings.clone(), Test::default()))
        .collect();

    let mut table = Table::default();
    table.left("model", lines.iter().map(|(row, _)| model_label(&record.models, row.model)));
    table.left("engine", lines.iter().map(|(row, _)| row.settings.engine));
    add_settings(&mut table, &Vec::from_iter(&as_rows));
    table.sparse("largest within", lines.iter().map(|(row, _)| row.budget_bytes));
    table.right("n_ctx", lines.iter().map(|(row, _)| row.n_ctx));
    table.left(
        "device",
        lines.iter().map(|(_, device)| device.map_or("failed", |device| &device.device)),
    );
    table.right("weights", bytes(|device| device.weights_bytes).map(or_absent));
    table.sparse("repacked copy", bytes(|device| device.repacked_bytes).map(if_any));
    table.right("KV cache", bytes(|device| device.kv_bytes).map(or_absent));
    table.sparse("recurrent", bytes(|device| device.recurrent_bytes).map(if_any));
    table.right("compute", bytes(|device| device.compute_bytes).map(or_absent));
    table.right(
        "must be resident",
        lines
            .iter()
            .map(|(row, device)| or_absent(device.map(|it| it.required(&row.settings).total()))),
    );
    table.right(
        "KV per token",
        lines.iter().map(|(row, device)| {
            or_absent(kv_per_token(row, device.and_then(|device| device.kv_bytes)))
        }),
    );
    let over_devices = |row: &MemoryRow| {
        let memory = row.memory.as_ref().filter(|memory| memory.devices.len() > 1)?;
        Some(memory.required(&row.settings).total())
    };
    table.sparse("all devices", lines.iter().map(|(row, _)| over_devices(row)));
    table.sparse("measured peak", lines.iter().map(|(row, _)| row.resident_bytes));
    table
}

pub fn rows(record: &Record) -> Vec<Value> {
    let row = |row: &MemoryRow| {
        let (model, memory) = (&record.models[row.model], row.memory.as_ref());
        let sum =
            |kind: fn(&DeviceMemory) -> Option<Bytes>| memory.and_then(|memory| memory.sum(kind));
        let (type_k, type_v) = row.settings.cache_types();
        let required = memory.map(|memory| memory.required(&row.settings));
        json!({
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
            "error": if let Status::Failed(reason) = &row.status { Some(reason) } else { None },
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
        })
    };
    record.memory.iter().map(row).collect()
}
