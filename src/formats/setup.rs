//! The set-up of a result: which model ran, with which settings, and on which machine and build.

use std::collections::BTreeMap;

use serde_json::Value;

use super::json::Fields;

/// The keys are llama-bench's field names. Each value has one spelling, whatever file it came from,
/// so that set-ups can be compared as text. A key is missing if the file does not give its value.
pub type Setup = BTreeMap<&'static str, String>;

/// The keys that say which model ran.
pub const MODEL_KEYS: [&str; 5] =
    ["model_sha256", "model_name", "model_size", "model_n_params", "quant"];

/// The keys that say how the model was run. `compare` pairs only results that agree in these.
#[rustfmt::skip]
pub const SETTING_KEYS: [&str; 24] = [
    "engine", "workload", "n_threads", "n_batch", "n_ubatch", "type_k", "type_v", "flash_attn",
    "n_gpu_layers", "n_cpu_moe", "split_mode", "main_gpu", "no_kv_offload", "devices", "tensor_split",
    "embeddings", "tensor_buft_overrides", "no_op_offload", "no_host", "repack", "fit_target",
    "fit_min_ctx", "is_pp_shared", "set_fields",
];

/// The keys in which two results may differ and still be paired, such as the build and the machine.
#[rustfmt::skip]
pub const CIRCUMSTANCE_KEYS: [&str; 19] = [
    "build_commit", "build_number", "cpu_info", "gpu_info", "backends", "model_filename", "use_mmap",
    "use_direct_io", "load_mode", "lazy_mode", "cpu_mask", "cpu_strict", "poll", "input", "speculate",
    "build_label", "build_sha256", "gpu_driver", "gpu_power_limit",
];

/// Picks the set-up out of a row whose fields have llama-bench's names.
pub(super) fn setup_of(row: &Fields) -> Setup {
    let keys = MODEL_KEYS.into_iter().chain(SETTING_KEYS).chain(CIRCUMSTANCE_KEYS);
    keys.filter_map(|key| Some((key, normalized(key, row.get(key)?)?))).collect()
}

/// Returns a value in our one spelling, or `None` if the value is null or empty.
fn normalized(key: &str, value: &Value) -> Option<String> {
    let text = match value {
        Value::Null => return None,
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    let spelling = match (key, text.as_str()) {
        (_, "") => return None,
        (_, "true" | "TRUE") => "1",
        (_, "false" | "FALSE") => "0",
        // llama-bench does not say how "auto" (-1) was resolved, but it is nearly always on.
        ("flash_attn", "-1" | "auto" | "on") => "1",
        ("flash_attn", "off") => "0",
        ("tensor_split", "0.00") => "0",
        ("n_gpu_layers", layers) if means_all_layers(layers) => "all",
        _ => return Some(text),
    };
    Some(spelling.to_owned())
}

/// People ask for all layers with `-ngl -1`, or with a large number such as 99 or 999.
fn means_all_layers(layers: &str) -> bool {
    layers.parse().is_ok_and(|count: i64| !(0..99).contains(&count))
}
