//! The column headings of llama-bench's Markdown table, which are shorter than its field names.

/// Each setting's field name and its heading. As in llama-bench, a table has one of these columns only
/// if some row differs from the default in that setting.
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
