//! The checks behind the warnings that concern GPUs. Each returns its evidence, if it found any.

use std::collections::BTreeMap;

use crate::record::{Record, Row, Shortfall};
use crate::stats;
use crate::units::Tokens;

/// A desktop keeps its GPU this busy, in percent, without slowing a benchmark much.
const TOLERATED_UTILIZATION: f64 = 10.0;
/// llama.cpp splits a graph wherever the device changes. A healthy graph has a split for each
/// device, and a few more because some inputs are looked up on the CPU.
const TOLERATED_SPLITS_PER_DEVICE: usize = 4;

/// llama.cpp gives the CPU any operation that a GPU has no kernel for, and still counts the layer as
/// the GPU's. The only sign of that is a graph with many splits.
pub fn cpu_fallback(row: &Row) -> Option<String> {
    let effective = row.effective.as_ref()?;
    let load = &row.settings.load;
    let expects_cpu_work = effective.computes_on_cpu()
        || row.settings.no_kv_offload
        || load.n_cpu_moe > 0
        || !load.tensor_overrides.is_empty()
        || load.asks_for_fit();
    let splits = effective.graph_parts?;
    if expects_cpu_work || splits <= TOLERATED_SPLITS_PER_DEVICE * effective.placement.len() {
        return None;
    }
    Some(format!(
        "every layer is on a GPU, yet a step changes device {} times, so some of its work runs on \
         the CPU",
        splits - 1
    ))
}

/// Where the driver does not tell processes apart, the GPU's load before ours began stands in.
pub fn gpu_contention(row: &Row) -> Option<String> {
    let mut of_others: BTreeMap<&str, Vec<f64>> = BTreeMap::new();
    let mut before: BTreeMap<&str, u32> = BTreeMap::new();
    for gpu in row.telemetry.iter().filter(|reading| reading.is_timed()).flat_map(|it| &it.gpus) {
        of_others
            .entry(&gpu.device)
            .or_default()
            .extend(gpu.other_processes_percent.map(f64::from));
        before.extend(gpu.base_utilization_percent.map(|percent| (gpu.device.as_str(), percent)));
    }
    for (device, percents) in of_others {
        match (stats::mean(&percents), before.get(device)) {
            (Some(mean), _) if mean > TOLERATED_UTILIZATION => {
                return Some(format!("another process kept {device} {mean:.0}% busy"));
            }
            (None, Some(&percent)) if f64::from(percent) > TOLERATED_UTILIZATION => {
                return Some(format!("{device} was {percent}% busy before the model was loaded"));
            }
            _ => {}
        }
    }
    None
}

pub fn gpu_memory(row: &Row) -> Option<String> {
    let Shortfall { device, needed_bytes, free_bytes } = row.shortfalls.first()?;
    Some(format!(
        "it needs {needed_bytes} on {device}, which had {free_bytes} free, so the driver may have moved some to main memory"
    ))
}

/// A CUDA or ROCm build lists the pairs that it has kernels for, as `FA_QUANTS = q8_0-q8_0,f16-f16`.
/// Those are the kernels for single tokens, so only decode is concerned.
pub fn cache_conversion(record: &Record, row: &Row) -> Option<String> {
    let effective = row.effective.as_ref()?;
    let options = &record.build_for(row)?.instructions;
    let compiled = options.iter().find_map(|option| option.strip_prefix("FA_QUANTS = "))?;
    let pair = format!("{}-{}", effective.type_k, effective.type_v);
    let has_kernel = compiled == "all" || compiled.split(',').any(|known| known == pair);
    let uses_cuda =
        effective.gpus().any(|gpu| ["CUDA", "ROCm"].iter().any(|it| gpu.device.starts_with(it)));
    let converts = uses_cuda && effective.flash_attn && !has_kernel && pair != "f16-f16";
    (converts && row.test.n_gen > Tokens::ZERO).then(|| {
        format!("this build has no attention kernel for the cache types {pair}, and converts them to f16")
    })
}
