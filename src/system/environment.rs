//! The operating system's version, and the environment variables that change an engine's speed.

use std::collections::BTreeMap;

/// The engines, their thread pools (OpenMP and Rayon) and CUDA read variables that start with these.
const SPEED_VARIABLE_PREFIXES: [&str; 9] = [
    "GGML_",
    "OMP_",
    "GOMP_",
    "CANDLE_",
    "RAYON_",
    "MISTRALRS_FORCE_",
    "LLAMA_GRAPH_",
    "LLAMA_ATTN_",
    "CUDA_VISIBLE_",
];

/// Returns the operating system's name with its version, such as `Linux (Ubuntu 24.04)`.
pub fn os_version() -> Option<String> {
    sysinfo::System::long_os_version()
}

/// Returns the name and the value of each variable that is set and can change an engine's speed.
pub fn speed_variables() -> BTreeMap<String, String> {
    let mut variables = BTreeMap::new();
    // `std::env::vars` would panic at a variable that is not valid Unicode.
    for (name, value) in std::env::vars_os() {
        if let Ok(name) = name.into_string()
            && let Ok(value) = value.into_string()
            && SPEED_VARIABLE_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        {
            variables.insert(name, value);
        }
    }
    variables
}
