//! llama-bench's rows, with ours added, as JSON fields, CSV and SQL.

pub(super) mod read;
mod sql;

use serde_json::{Value, json};

use super::{Fields, fields};
use crate::record::{CPU, Effective, LoadMode, Memory, Phase, Record, Row, Switch};
use crate::stats;
use crate::telemetry::{self, Concern, Conditions, Energy};
use crate::units::Tokens;

/// llama-bench's fields that get a column when they are not at their default, by their headings.
pub(crate) const HEADINGS: [(&str, &str); 24] = [
    ("n_gpu_layers", "ngl"),
    ("n_cpu_moe", "n_cpu_moe"),
    ("cpu_mask", "cpu_mask"),
    ("cpu_strict", "cpu_strict"),
    ("poll", "poll"),
    ("n_batch", "n_batch"),
    ("n_ubatch", "n_ubatch"),
    ("type_k", "type_k"),
    ("type_v", "type_v"),
    ("main_gpu", "main_gpu"),
    ("split_mode", "sm"),
    ("no_kv_offload", "nkvo"),
    ("flash_attn", "fa"),
    ("devices", "dev"),
    ("tensor_split", "ts"),
    ("tensor_buft_overrides", "ot"),
    ("load_mode", "lm"),
    ("lazy_mode", "lzm"),
    ("embeddings", "embd"),
    ("no_op_offload", "nopo"),
    ("no_host", "noh"),
    ("repack", "repack"),
    ("fit_target", "fitt"),
    ("fit_min_ctx", "fitc"),
];

/// The rows that have a result.
pub fn rows(record: &Record) -> Vec<Fields> {
    record.rows.iter().filter(|row| row.has_result()).map(|row| row_fields(record, row)).collect()
}

pub fn row_fields(record: &Record, row: &Row) -> Fields {
    [
        identity(record, row),
        settings(row),
        times(row),
        additions(record, row),
        conditions(record, row),
    ]
    .into_iter()
    .flat_map(fields)
    .collect()
}

/// The kinds of device that do the work: `CPU`, `CUDA`, `CUDA,CPU`.
fn backends(effective: &Effective) -> String {
    let kinds = effective.working().map(|placed| placed.device.trim_end_matches(char::is_numeric));
    let mut kinds: Vec<_> = kinds.collect();
    kinds.dedup();
    kinds.sort_by_key(|kind| *kind == CPU);
    kinds.join(",")
}

fn identity(record: &Record, row: &Row) -> Value {
    let (model, effective) = (&record.models[row.model], row.effective.as_ref());
    let facts = &model.facts;
    let description = effective.and_then(|effective| effective.description.clone());
    let description =
        description.unwrap_or_else(|| format!("{} {}", facts.architecture, facts.quant));
    json!({
        "build_commit": record.build_for(row).map(|build| &build.version),
        "build_number": null,
        "cpu_info": record.machine.cpu,
        "gpu_info": effective.map(|effective| Vec::from_iter(effective.gpus().filter_map(|gpu| gpu.description.as_deref())).join(", ")),
        "backends": effective.map(backends),
        "model_filename": model.name,
        "model_type": facts.marked(&description),
        "model_size": facts.weight_bytes(),
        "model_n_params": facts.n_params,
    })
}

pub(super) fn cpu_mask(cpus: &[usize]) -> String {
    let digits = cpus.iter().max().map_or(1, |last| last / 4 + 1);
    let digit = |place: usize| {
        cpus.iter().filter(|&&cpu| cpu / 4 == place).fold(0, |digit, cpu| digit | 1 << (cpu % 4))
    };
    (0..digits).rev().fold("0x".to_owned(), |mask, place| format!("{mask}{:x}", digit(place)))
}

/// llama-bench's settings. Flash attention, cache types, threads and the load mode are as the engine resolved them.
pub fn settings(row: &Row) -> Value {
    let (asked, effective) = (&row.settings, row.effective.as_ref());
    let (load, scheduling) = (&asked.load, &asked.scheduling);
    let load_mode = effective.and_then(|effective| effective.load_mode).unwrap_or(load.load_mode);
    let joined = |parts: Vec<String>, separator: &str, none: &str| {
        if parts.is_empty() { none.to_owned() } else { parts.join(separator) }
    };

    json!({
        "n_batch": asked.n_batch,
        "n_ubatch": asked.n_ubatch,
        "n_threads": effective.map_or(asked.n_threads, |effective| effective.n_threads),
        "cpu_mask": cpu_mask(&scheduling.cpus),
        "cpu_strict": scheduling.cpu_strict,
        "poll": scheduling.poll,
        "type_k": effective.map_or(asked.cache_types().0, |effective| effective.type_k),
        "type_v": effective.map_or(asked.cache_types().1, |effective| effective.type_v),
        "n_gpu_layers": load.n_gpu_layers,
        "n_cpu_moe": load.n_cpu_moe,
        "split_mode": load.split_mode,
        "main_gpu": load.main_gpu,
        "no_kv_offload": asked.no_kv_offload,
        "flash_attn": match (effective, asked.flash_attn) {
            (Some(effective), _) => i32::from(effective.flash_attn),
            (None, Switch::Auto) => -1,
            (None, switch) => i32::from(switch == Switch::On),
        },
        "devices": load.devices.clone().map_or("auto".to_owned(), |devices| joined(devices, "/", "none")),
        "tensor_split": joined(load.shares().iter().map(|share| format!("{share:.2}")).collect(), "/", "0.00"),
        "tensor_buft_overrides": joined(load.tensor_overrides.iter().map(|(pattern, buffer)| format!("{pattern}={buffer}")).collect(), ";", "none"),
        "load_mode": load_mode,
        "lazy_mode": load.lazy_mode,
        "use_mmap": matches!(load_mode, LoadMode::Auto | LoadMode::Mmap | LoadMode::MmapMlock),
        "use_direct_io": load_mode == LoadMode::DirectIo,
        "embeddings": asked.embeddings,
        "no_op_offload": u8::from(asked.no_op_offload),
        "no_host": load.no_host,
        "repack": load.repack,
        "fit_target": load.fit_target,
        "fit_min_ctx": load.fit_min_ctx,
    })
}

fn times(row: &Row) -> Value {
    let rates = row.estimate(None).map(|estimate| estimate.pass_rates).unwrap_or_default();
    // Readers divide the test's tokens by these, so a shortened pass gives the time of a whole one.
    let tokens = f64::from(row.test.length().0) * f64::from(row.settings.n_parallel);
    let nanos: Vec<f64> = rates.iter().map(|rate| 1e9 * tokens / rate).collect();
    let whole = |value: f64| value.round() as u64;
    json!({
        "n_prompt": row.test.n_prompt,
        "n_gen": row.test.n_gen,
        "n_depth": row.test.n_depth,
        "test_time": row.started.map(|time| format!("{time:.0}")),
        "avg_ns": stats::mean(&nanos).map(whole),
        "stddev_ns": stats::deviation(&nanos).map(whole),
        "avg_ts": stats::mean(&rates),
        "stddev_ts": stats::deviation(&rates),
        "samples_ns": Vec::from_iter(nanos.iter().copied().map(whole)),
        "samples_ts": rates,
    })
}

fn additions(record: &Record, row: &Row) -> Value {
    let (model, effective, estimate) =
        (&record.models[row.model], row.effective.as_ref(), row.estimate(None));
    let (low, high) = estimate.as_ref().and_then(|estimate| estimate.interval()).unzip();
    let rate = |phase| row.estimate(Some(phase)).map(|estimate| estimate.mean);
    let memory = row.memory.as_ref().filter(|_| row.error().is_none());
    json!({
        "engine": row.settings.engine,
        "status": row.status.word(),
        "error": row.error(),
        "ts_ci_low": low,
        "ts_ci_high": high,
        "prefill_ts": rate(Phase::Prefill),
        "decode_ts": rate(Phase::Decode),
        "n_parallel": row.settings.n_parallel,
        "per_stream_ts": estimate.map(|estimate| estimate.mean.0 / f64::from(row.settings.n_parallel)),
        "n_timed": row.timed_tokens().map(|Tokens(count)| count),
        "kv_bytes": memory.and_then(Memory::kv_bytes),
        "recurrent_bytes": memory.and_then(|memory| memory.sum(|device| device.recurrent_bytes)),
        "compute_bytes": memory.and_then(|memory| memory.sum(|device| device.compute_bytes)),
        "fill": row.fill,
        "input": row.input,
        "gpu_layers": effective.map(Effective::gpu_layers),
        "model_sha256": model.sha256,
        "weight_types": model.facts.types(),
        "bits_per_weight": model.facts.bits_per_weight(),
        "compute_type": effective.map(|effective| &effective.compute_type),
        "synthetic": model.facts.synthetic,
    })
}

pub(crate) fn conditions(record: &Record, row: &Row) -> Value {
    let (conditions, warnings) =
        (Conditions::of(record, row).unwrap_or_default(), telemetry::warnings(record, row));
    let (effective, energy, unified) =
        (row.effective.as_ref(), Energy::of(record, row), conditions.unified_memory);
    let per_token = energy.as_ref().ok().map(Energy::per_token);
    let is_judged = conditions.other_processes_cpus.is_some() && row.error().is_none();
    json!({
        "contention_suspected": is_judged.then(|| warnings.iter().any(|warning| warning.kind == Concern::Contention)),
        "concerns": Vec::from_iter(warnings.iter().map(|warning| warning.kind.to_string())).join(","),
        "warnings": warnings,
        "cpu_only": effective.map(Effective::is_cpu_only),
        "placement": effective.map_or(&[][..], |effective| &effective.placement),
        "other_processes_cpus": conditions.other_processes_cpus,
        "cpu_ns": conditions.cpu_ns,
        "shared_allocation": row.shared_allocation,
        "peak_resident_bytes": conditions.peak_resident_bytes,
        "peak_private_bytes": conditions.peak_private_bytes,
        "peak_vram_bytes": conditions.peak_vram_bytes,
        "vram_source": conditions.vram_source,
        "unified_base_bytes": unified.map(|memory| memory.base_bytes),
        "unified_peak_bytes": unified.map(|memory| memory.peak_bytes),
        "unified_increase_bytes": unified.map(|memory| memory.increase_bytes),
        "joules_per_token": per_token,
        "tokens_per_joule": per_token.map(|joules| joules.0.recip()),
        "energy_source": energy.as_ref().ok().map(Energy::sources),
        "energy_absent": energy.err(),
    })
}

/// CSV and SQL have no place for lists.
fn scalars(row: &Fields) -> impl Iterator<Item = (&String, &Value)> {
    row.iter().filter(|(_, value)| !value.is_array())
}

pub fn csv(rows: &[Fields]) -> String {
    let cell = |value: &Value| match value {
        Value::Null => String::new(),
        Value::Bool(flag) => u8::from(*flag).to_string(),
        // A spreadsheet would run these as formulas.
        Value::String(text)
            if text.trim_start_matches(' ').starts_with(['=', '+', '-', '@', '\t', '\r', '\n']) =>
        {
            format!("'{text}")
        }
        Value::String(text) => text.clone(),
        number => number.to_string(),
    };
    let header = rows
        .first()
        .map(|row| Vec::from_iter(scalars(row).map(|(name, _)| name.as_str())).join(",") + "\n");
    let mut writer = csv::WriterBuilder::new()
        .quote_style(csv::QuoteStyle::Always)
        .from_writer(header.unwrap_or_default().into_bytes());
    for row in rows {
        writer
            .write_record(scalars(row).map(|(_, value)| cell(value)))
            .expect("all rows have the same fields");
    }
    String::from_utf8(writer.into_inner().expect("writing to memory succeeds"))
        .expect("every cell is text")
}

pub fn sql(rows: &[Fields]) -> String {
    let without_lists =
        |row| scalars(row).map(|(name, value)| (name.clone(), value.clone())).collect();
    sql::script(&Vec::from_iter(rows.iter().map(without_lists)))
}
