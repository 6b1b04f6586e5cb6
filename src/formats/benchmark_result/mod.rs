//! `benchmark-result-1.0.0`: runs of one request against a server, and their summaries.

pub(super) mod read;
mod summaries;
pub(super) mod write;

const VERSION: &str = "benchmark-result-1.0.0";

/// Its `configuration`'s keys, with ours.
const SETTINGS: [(&str, &str); 8] = [
    ("threads", "n_threads"),
    ("prompt_batch_size", "n_batch"),
    ("prompt_micro_batch_size", "n_ubatch"),
    ("kv_cache_k_type", "type_k"),
    ("kv_cache_v_type", "type_v"),
    ("flash_attention", "flash_attn"),
    ("gpu_layers", "n_gpu_layers"),
    ("device", "devices"),
];

/// Our error message for a result with fewer runs than were planned.
const INTERRUPTED: &str = "it was interrupted";
