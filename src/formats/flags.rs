//! Writes a row's settings as flags for llama.cpp's tools and as settings for Ollama, so that what
//! `tune` recommends can be pasted.

use super::llama_bench::cpu_mask;
use crate::engine::Features;
use crate::record::{Effective, EngineKind, Row, Settings};
use crate::units::Tokens;

/// Quotes text, if that is needed for a POSIX shell to read it as one word.
pub(crate) fn quoted(text: &str) -> String {
    let is_safe =
        |character: char| character.is_ascii_alphanumeric() || "-_.,/:=@%+".contains(character);
    if !text.is_empty() && text.chars().all(is_safe) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Returns what the engine really did for a row, if the row ran on an engine with llama.cpp's flags.
fn effective_on_llama_cpp(row: &Row) -> Option<&Effective> {
    if !Features::of(row.settings.engine).has_llama_cpp_flags {
        return None;
    }
    row.effective.as_ref()
}

/// Returns the flags for llama-cli and llama-server, or `None` for a row of another engine.
///
/// Those tools have separate flags for the threads of prefill and of decode. Only the flags of the
/// phases that the row measured are given.
pub fn llama_cpp(row: &Row) -> Option<String> {
    let effective = effective_on_llama_cpp(row)?;
    let settings = &row.settings;
    let mut flags = Vec::new();
    if row.test.n_gen > Tokens::ZERO {
        flags.push(format!("-t {}", settings.n_threads));
    }
    if row.test.n_prompt > Tokens::ZERO {
        let Settings { n_threads, n_batch, n_ubatch, .. } = settings;
        flags.push(format!("-tb {n_threads} -b {n_batch} -ub {n_ubatch}"));
    }
    flags.push(format!("-fa {}", if effective.flash_attn { "on" } else { "off" }));
    if let Some(type_k) = settings.type_k {
        flags.push(format!("-ctk {type_k}"));
    }
    if let Some(type_v) = settings.type_v {
        flags.push(format!("-ctv {type_v}"));
    }
    if settings.n_parallel > 1 {
        flags.push(format!("-np {}", settings.n_parallel));
    }
    flags.extend(placement_flags(settings, effective));
    flags.extend(loading_flags(settings));
    flags.extend(scheduling_flags(row));
    Some(flags.join(" "))
}

/// Returns the flags that say which device holds which tensors.
fn placement_flags(settings: &Settings, effective: &Effective) -> Vec<String> {
    let load = &settings.load;
    let mut flags = Vec::new();
    match &load.devices {
        Some(names) if names.is_empty() => flags.push("-dev none".into()),
        Some(names) => flags.push(format!("-dev {}", quoted(&names.join(",")))),
        None => {}
    }
    if !effective.is_cpu_only() {
        let layers = load.n_gpu_layers;
        flags.push(if layers < 0 { "-ngl all".into() } else { format!("-ngl {layers}") });
    }
    if load.n_cpu_moe > 0 {
        flags.push(format!("-ncmoe {}", load.n_cpu_moe));
    }
    if !load.tensor_overrides.is_empty() {
        let overrides =
            load.tensor_overrides.iter().map(|(pattern, buffer)| format!("{pattern}={buffer}"));
        flags.push(format!("-ot {}", quoted(&Vec::from_iter(overrides).join(","))));
    }
    if load.shares().len() > 1 {
        let shares = Vec::from_iter(load.shares().iter().map(f32::to_string));
        flags.push(format!("-ts {}", shares.join(",")));
    }
    if load.split_mode != Settings::new(EngineKind::Llama).load.split_mode {
        flags.push(format!("-sm {}", load.split_mode));
    }
    if load.main_gpu > 0 {
        flags.push(format!("-mg {}", load.main_gpu));
    }
    flags
}

/// Returns the flags that say how the model is loaded, and what may be offloaded.
fn loading_flags(settings: &Settings) -> Vec<String> {
    let load = &settings.load;
    let default = Settings::new(EngineKind::Llama).load;
    let mut flags = Vec::new();
    if load.load_mode != default.load_mode {
        flags.push(format!("-lm {}", load.load_mode));
    }
    if load.lazy_mode != default.lazy_mode {
        flags.push(format!("-lzm {}", load.lazy_mode));
    }
    if let Some(numa) = load.numa {
        flags.push(format!("--numa {numa}"));
    }
    if !load.repack {
        flags.push("--no-repack".into());
    }
    if load.no_host {
        flags.push("--no-host".into());
    }
    if settings.no_kv_offload {
        flags.push("-nkvo".into());
    }
    if settings.no_op_offload {
        flags.push("--no-op-offload".into());
    }
    if !load.rpc.is_empty() {
        // A record holds no host names, so the user must fill in the servers.
        flags.push("--rpc NODES".into());
    }
    flags
}

/// Returns the flags that say on which CPUs the threads run, how they wait, and at what priority.
fn scheduling_flags(row: &Row) -> Vec<String> {
    let scheduling = &row.settings.scheduling;
    let mut flags = Vec::new();
    // `--poll` is for the threads of decode, `--poll-batch` for those of prefill, and so on.
    let mut add = |flag: &str, value: String| {
        if row.test.n_gen > Tokens::ZERO {
            flags.push(format!("--{flag} {value}"));
        }
        if row.test.n_prompt > Tokens::ZERO {
            flags.push(format!("--{flag}-batch {value}"));
        }
    };
    if !scheduling.cpus.is_empty() {
        add("cpu-mask", cpu_mask(&scheduling.cpus));
    }
    if scheduling.cpu_strict {
        add("cpu-strict", "1".into());
    }
    if scheduling.poll != Settings::new(EngineKind::Llama).scheduling.poll {
        add("poll", scheduling.poll.to_string());
    }
    if scheduling.priority != 0 {
        add("prio", scheduling.priority.to_string());
    }
    flags
}

/// Returns lines for a Modelfile, followed by environment variables for Ollama's server. Settings
/// that Ollama does not offer are left out.
pub fn ollama(row: &Row) -> Option<Vec<String>> {
    let effective = effective_on_llama_cpp(row)?;
    let settings = &row.settings;
    let load = &settings.load;
    let mut lines = vec![format!("PARAMETER num_thread {}", settings.n_threads)];
    if row.test.n_prompt > Tokens::ZERO {
        lines.push(format!("PARAMETER num_batch {}", settings.n_ubatch.min(settings.n_batch)));
    }
    // Ollama cannot keep single tensors on the CPU. If the row did that, Ollama may not fit as many
    // layers on the GPU as the row had there, so their number is then left out.
    let places_whole_layers = load.n_cpu_moe == 0 && load.tensor_overrides.is_empty();
    let involves_gpus = !effective.is_cpu_only() || load.devices.is_some();
    if places_whole_layers && involves_gpus {
        lines.push(format!("PARAMETER num_gpu {}", effective.gpu_layers()));
    }
    lines.push(format!("OLLAMA_FLASH_ATTENTION={}", u8::from(effective.flash_attn)));
    // Ollama has a single setting for the types of K and V.
    if let Some(cache_type) = settings.type_k
        && settings.type_k == settings.type_v
    {
        lines.push(format!("OLLAMA_KV_CACHE_TYPE={cache_type}"));
    }
    Some(lines)
}
