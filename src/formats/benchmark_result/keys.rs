//! The names that the reader and the writer of `benchmark-result` must agree on.

pub const VERSION: &str = "benchmark-result-1.0.0";

/// Each key of the format's `configuration` object, with llama-bench's name for the same setting.
pub const SETTINGS: [(&str, &str); 8] = [
    ("threads", "n_threads"),
    ("prompt_batch_size", "n_batch"),
    ("prompt_micro_batch_size", "n_ubatch"),
    ("kv_cache_k_type", "type_k"),
    ("kv_cache_v_type", "type_v"),
    ("flash_attention", "flash_attn"),
    ("gpu_layers", "n_gpu_layers"),
    ("device", "devices"),
];

/// The format has no field for an interruption, so we give such a result this error message.
pub const INTERRUPTED: &str = "it was interrupted";
