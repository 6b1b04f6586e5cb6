//! Writes our rows with the fields of llama.cpp's `llama-bench -o json`, so that scripts for that tool
//! can read them. Our own fields follow llama-bench's. docs/bench.md describes them.

use serde_json::{Value, json};

use crate::formats::json::{Fields, merged};
use crate::record::{CPU, Effective, LoadMode, Memory, Phase, Record, Row, Switch};
use crate::stats;
use crate::telemetry::{self, Concern, Conditions, Energy};
use crate::units::{Rate, Tokens};

/// Returns the fields of each row that has a result.
pub fn rows(record: &Record) -> Vec<Fields> {
    record.rows.iter().filter(|row| row.has_result()).map(|row| row_fields(record, row)).collect()
}

pub fn row_fields(record: &Record, row: &Row) -> Fields {
    merged([
        build_and_model(record, row),
        settings(row),
        times(row),
        additions(record, row),
        external_build(record, row),
        gpu_circumstances(record, row),
        conditions(record, row),
    ])
}

/// Returns llama-bench's fields about the build, the hardware and the model.
fn build_and_model(record: &Record, row: &Row) -> Value {
    let model = &record.models[row.model];
    let facts = &model.facts;
    let effective = row.effective.as_ref();
    let description = match effective.and_then(|effective| effective.description.clone()) {
        Some(from_engine) => from_engine,
        None => format!("{} {}", facts.architecture, facts.quant),
    };
    json!({
        // For a user's own build of llama.cpp, `external_build` supplies other values for
        // `build_commit` and `build_number`.
        "build_commit": record.build_for(row).map(|build| &build.version),
        "build_number": null,
        "cpu_info": record.machine.cpu,
        "gpu_info": effective.map(gpu_names),
        "backends": effective.map(backends),
        "model_filename": model.name,
        "model_type": facts.marked(&description),
        "model_size": facts.weight_bytes(),
        "model_n_params": facts.n_params,
    })
}

/// Returns the fields that name a user's own build of llama.cpp, and the values of `--set`. A record
/// without either gets none. Otherwise all its rows get them, since CSV needs the same in each row.
pub fn external_build(record: &Record, row: &Row) -> Value {
    let mut fields = json!({});
    if record.builds.iter().any(|build| build.external.is_some()) {
        let build = record.build_for(row);
        let external = build.and_then(|build| build.external.as_ref());
        fields = json!({
            "build_commit": match external {
                Some(external) => external.commit.as_ref(),
                None => build.map(|build| &build.version),
            },
            "build_number": external.and_then(|external| external.number),
            "build_label": row.settings.build_label(),
            "build_sha256": external.map(|external| external.name.sha256),
            "build_backends": external.map(|external| external.backends.join(",")),
        });
    }
    if record.rows.iter().any(|row| !row.settings.load.fields.is_empty()) {
        fields["set_fields"] = json!(row.settings.load.fields_text());
    }
    fields
}

/// Returns the GPUs' drivers and power limits. A record in which no sensor has told them gets neither.
fn gpu_circumstances(record: &Record, row: &Row) -> Value {
    let mut all_gpus = record.rows.iter().flat_map(|row| &row.effective).flat_map(Effective::gpus);
    if !all_gpus.any(|gpu| gpu.driver.is_some() || gpu.power_limit_watts.is_some()) {
        return json!({});
    }
    let (mut drivers, mut limits) = (Vec::new(), Vec::new());
    for gpu in row.effective.iter().flat_map(Effective::gpus) {
        drivers.extend(gpu.driver.clone());
        limits.extend(gpu.power_limit_watts.map(|watts| format!("{watts} W")));
    }
    drivers.dedup();
    json!({ "gpu_driver": drivers.join(", "), "gpu_power_limit": limits.join(", ") })
}

fn gpu_names(effective: &Effective) -> String {
    Vec::from_iter(effective.gpus().filter_map(|gpu| gpu.description.as_deref())).join(", ")
}

/// Names the kinds of device that do the work, with the CPU last: `CPU`, `CUDA` or `CUDA,CPU`.
fn backends(effective: &Effective) -> String {
    // `CUDA0` and `CUDA1` are both of the kind `CUDA`.
    let kinds = effective.working().map(|placed| placed.device.trim_end_matches(char::is_numeric));
    let mut kinds = Vec::from_iter(kinds);
    kinds.dedup();
    kinds.sort_by_key(|kind| *kind == CPU);
    kinds.join(",")
}

/// Writes CPU numbers as a hexadecimal bit mask, in which CPU 0 is the lowest bit: `[0, 5]` is `0x21`.
pub fn cpu_mask(cpus: &[usize]) -> String {
    // Each hex digit stands for four CPUs.
    let highest = cpus.iter().copied().max().unwrap_or(0);
    let mut digits = vec![0u8; highest / 4 + 1];
    for cpu in cpus {
        digits[cpu / 4] |= 1 << (cpu % 4);
    }
    let mut mask = "0x".to_owned();
    for digit in digits.iter().rev() {
        mask += &format!("{digit:x}");
    }
    mask
}

/// Returns llama-bench's fields for the settings. If the row ran, then flash attention, the cache
/// types, the threads and the load mode are what the engine really used, not what was asked for.
pub fn settings(row: &Row) -> Value {
    let asked = &row.settings;
    let load = &asked.load;
    let scheduling = &asked.scheduling;
    let effective = row.effective.as_ref();

    let load_mode = effective.and_then(|effective| effective.load_mode).unwrap_or(load.load_mode);
    let (type_k, type_v) = match effective {
        Some(effective) => (effective.type_k, effective.type_v),
        None => asked.cache_types(),
    };
    let flash_attn = match (effective, asked.flash_attn) {
        (Some(effective), _) => i32::from(effective.flash_attn),
        (None, Switch::Auto) => -1,
        (None, switch) => i32::from(switch == Switch::On),
    };
    let devices = match &load.devices {
        Some(names) => joined_or(names, "/", "none"),
        None => "auto".to_owned(),
    };
    let shares = Vec::from_iter(load.shares().iter().map(|share| format!("{share:.2}")));
    let overrides = Vec::from_iter(
        load.tensor_overrides.iter().map(|(pattern, buffer)| format!("{pattern}={buffer}")),
    );
    json!({
        "n_batch": asked.n_batch,
        "n_ubatch": asked.n_ubatch,
        "n_threads": effective.map_or(asked.n_threads, |effective| effective.n_threads),
        "cpu_mask": cpu_mask(&scheduling.cpus),
        "cpu_strict": scheduling.cpu_strict,
        "poll": scheduling.poll,
        "type_k": type_k,
        "type_v": type_v,
        "n_gpu_layers": load.n_gpu_layers,
        "n_cpu_moe": load.n_cpu_moe,
        "split_mode": load.split_mode,
        "main_gpu": load.main_gpu,
        "no_kv_offload": asked.no_kv_offload,
        "flash_attn": flash_attn,
        "devices": devices,
        "tensor_split": joined_or(&shares, "/", "0.00"),
        "tensor_buft_overrides": joined_or(&overrides, ";", "none"),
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

fn joined_or(parts: &[String], separator: &str, if_empty: &str) -> String {
    if parts.is_empty() { if_empty.to_owned() } else { parts.join(separator) }
}

/// Returns llama-bench's fields for the test and its times. `ts` stands for tokens per second.
fn times(row: &Row) -> Value {
    let rates = row.estimate(None).map(|estimate| estimate.pass_rates).unwrap_or_default();
    // A deep pass may have timed only its first tokens. Scripts divide all of the test's tokens by
    // these times, so each is the time that a whole pass would take at the measured rate.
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

/// Returns the fields that llama-bench does not have, other than those from the telemetry.
fn additions(record: &Record, row: &Row) -> Value {
    let model = &record.models[row.model];
    let effective = row.effective.as_ref();
    let estimate = row.estimate(None);
    let (low, high) = estimate.as_ref().and_then(|estimate| estimate.interval()).unzip();
    let streams = f64::from(row.settings.n_parallel);
    let per_stream = estimate.map(|estimate| estimate.mean).map(|Rate(total)| total / streams);
    let rate = |phase| row.estimate(Some(phase)).map(|estimate| estimate.mean);
    let memory = if row.error().is_none() { row.memory.as_ref() } else { None };
    json!({
        "engine": row.settings.engine,
        "status": row.status.word(),
        "error": row.error(),
        "ts_ci_low": low,
        "ts_ci_high": high,
        "prefill_ts": rate(Phase::Prefill),
        "decode_ts": rate(Phase::Decode),
        "n_parallel": row.settings.n_parallel,
        "per_stream_ts": per_stream,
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

/// Returns the fields about the conditions of the measurement: warnings, placement, peaks and energy.
pub fn conditions(record: &Record, row: &Row) -> Value {
    let conditions = Conditions::of(record, row).unwrap_or_default();
    let warnings = telemetry::warnings(record, row);
    let effective = row.effective.as_ref();
    let unified = conditions.unified_memory;
    let energy = Energy::of(record, row);
    let per_token = energy.as_ref().ok().map(Energy::per_token);
    // Without a reading of other processes' CPU use, contention is unknown rather than false.
    let can_tell_contention = conditions.other_processes_cpus.is_some() && row.error().is_none();
    let is_contended = warnings.iter().any(|warning| warning.kind == Concern::Contention);
    let warning_kinds = Vec::from_iter(warnings.iter().map(|warning| warning.kind.to_string()));
    json!({
        "contention_suspected": can_tell_contention.then_some(is_contended),
        "concerns": warning_kinds.join(","),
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

/// Returns the fields of a row that are not lists. CSV and SQL have no place for a list.
pub(super) fn scalars(row: &Fields) -> impl Iterator<Item = (&String, &Value)> {
    row.iter().filter(|(_, value)| !value.is_array())
}
