//! Settings as llama.cpp's tools and Ollama take them.

use crate::engine::Features;
use crate::record::{Effective, EngineKind, Row, Settings};
use crate::units::Tokens;

/// As one word of a POSIX shell.
pub(crate) fn quoted(text: &str) -> String {
    if !text.is_empty()
        && text.chars().all(|it| it.is_ascii_alphanumeric() || "-_.,/:=@%+".contains(it))
    {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

fn ran(row: &Row) -> Option<(&Settings, &Effective)> {
    Some((&row.settings, row.effective.as_ref()?))
        .filter(|_| Features::of(row.settings.engine).has_llama_cpp_flags)
}

/// For llama-cli and llama-server, where prefill has threads of its own. Absent for candle.
pub fn llama_cpp(row: &Row) -> Option<String> {
    let ((settings, effective), plain) = (ran(row)?, Settings::new(EngineKind::Llama));
    let (load, scheduling, usual) = (&settings.load, &settings.scheduling, &plain.load);
    let (has_prompt, generates) = (row.test.n_prompt > Tokens::ZERO, row.test.n_gen > Tokens::ZERO);
    let overrides =
        load.tensor_overrides.iter().map(|(pattern, buffer)| format!("{pattern}={buffer}"));

    let devices = |names: &Vec<String>| {
        if names.is_empty() { "none".into() } else { quoted(&names.join(",")) }
    };
    let layers = if load.n_gpu_layers < 0 { "all".into() } else { load.n_gpu_layers.to_string() };
    let both = |flag: &str, value: String| {
        let each = [(generates, ""), (has_prompt, "-batch")].into_iter().filter(|it| it.0);
        Vec::from_iter(each.map(|(_, suffix)| format!("--{flag}{suffix} {value}"))).join(" ")
    };
    let flags = [
        generates.then(|| format!("-t {}", settings.n_threads)),
        has_prompt.then(|| {
            format!("-tb {} -b {} -ub {}", settings.n_threads, settings.n_batch, settings.n_ubatch)
        }),
        Some(format!("-fa {}", if effective.flash_attn { "on" } else { "off" })),
        settings.type_k.map(|kind| format!("-ctk {kind}")),
        settings.type_v.map(|kind| format!("-ctv {kind}")),
        (settings.n_parallel > 1).then(|| format!("-np {}", settings.n_parallel)),
        load.devices.as_ref().map(|names| format!("-dev {}", devices(names))),
        (!effective.is_cpu_only()).then(|| format!("-ngl {layers}")),
        (load.n_cpu_moe > 0).then(|| format!("-ncmoe {}", load.n_cpu_moe)),
        (!load.tensor_overrides.is_empty())
            .then(|| format!("-ot {}", quoted(&Vec::from_iter(overrides).join(",")))),
        (load.shares().len() > 1).then(|| {
            format!("-ts {}", Vec::from_iter(load.shares().iter().map(f32::to_string)).join(","))
        }),
        (load.split_mode != usual.split_mode).then(|| format!("-sm {}", load.split_mode)),
        (load.main_gpu > 0).then(|| format!("-mg {}", load.main_gpu)),
        (load.load_mode != usual.load_mode).then(|| format!("-lm {}", load.load_mode)),
        (load.lazy_mode != usual.lazy_mode).then(|| format!("-lzm {}", load.lazy_mode)),
        load.numa.map(|numa| format!("--numa {numa}")),
        (!load.repack).then(|| "--no-repack".into()),
        load.no_host.then(|| "--no-host".into()),
        settings.no_kv_offload.then(|| "-nkvo".into()),
        settings.no_op_offload.then(|| "--no-op-offload".into()),
        (!load.rpc.is_empty()).then(|| "--rpc NODES".into()),
        (!scheduling.cpus.is_empty())
            .then(|| both("cpu-mask", super::llama_bench::cpu_mask(&scheduling.cpus))),
        scheduling.cpu_strict.then(|| both("cpu-strict", 1.to_string())),
        (scheduling.poll != plain.scheduling.poll)
            .then(|| both("poll", scheduling.poll.to_string())),
        (scheduling.priority != 0).then(|| both("prio", scheduling.priority.to_string())),
    ];
    Some(Vec::from_iter(flags.into_iter().flatten()).join(" "))
}

/// Lines for a Modelfile, then variables for the server. Ollama has no other of these settings.
pub fn ollama(row: &Row) -> Option<Vec<String>> {
    let (settings, effective) = ran(row)?;
    let batch = settings.n_ubatch.min(settings.n_batch);
    // It cannot place single tensors, without which these layers may not fit.
    let is_by_layer = settings.load.n_cpu_moe == 0 && settings.load.tensor_overrides.is_empty();
    let limits_gpu = is_by_layer && (!effective.is_cpu_only() || settings.load.devices.is_some());
    let lines = [
        Some(format!("PARAMETER num_thread {}", settings.n_threads)),
        (row.test.n_prompt > Tokens::ZERO).then(|| format!("PARAMETER num_batch {batch}")),
        limits_gpu.then(|| format!("PARAMETER num_gpu {}", effective.gpu_layers())),
        Some(format!("OLLAMA_FLASH_ATTENTION={}", u8::from(effective.flash_attn))),
        settings
            .type_k
            .filter(|_| settings.type_k == settings.type_v)
            .map(|kind| format!("OLLAMA_KV_CACHE_TYPE={kind}")),
    ];
    Some(lines.into_iter().flatten().collect())
}
