//! Writes a record as speed sweeps for the local-ai-registry, a public collection of submitted
//! measurements. Each model and set-up gets a sweep of its own.

use serde_json::{Value, json};

use crate::formats::entry::Entry;
use crate::formats::export::{Export, slug};
use crate::formats::json::maximum;
use crate::formats::own;
use crate::formats::setup::Setup;
use crate::record::Record;
use crate::units::{Bytes, Sha256};

/// The `schema_version` of every file in the registry.
pub const VERSION: &str = "local-ai-registry/v1";

/// The registry has headline metrics at these two context sizes.
const CONTEXT_8K: f64 = 8192.0;
const CONTEXT_32K: f64 = 32768.0;
/// A row counts as measured at one of those sizes if its context is within this share of the size.
const CONTEXT_TOLERANCE: f64 = 0.02;

/// The results that share one set-up. There is always at least one.
struct Sweep {
    setup: Setup,
    entries: Vec<Entry>,
}

pub fn add_files(record: &Record, export: &mut Export) -> Result<(), String> {
    let mut sweeps: Vec<Sweep> = Vec::new();
    for (entry, setup) in own::entries(record)? {
        if entry.interrupted {
            export
                .note("interrupted rows are left out, since a sweep's metrics could not mark them");
            continue;
        }
        // A candidate that `tune` dropped in screening has a test and no rate.
        let is_unmeasured = entry.test.is_some() && !entry.has_rate();
        if entry.error.is_some() || is_unmeasured {
            continue;
        }
        match sweeps.iter_mut().find(|sweep| sweep.setup == setup) {
            Some(sweep) => sweep.entries.push(entry),
            None => sweeps.push(Sweep { setup, entries: vec![entry] }),
        }
    }
    if sweeps.is_empty() {
        return Err(
            "it has no finished row with a result; `llm-dyno bench --preset registry` measures a sweep"
                .into(),
        );
    }
    for sweep in &sweeps {
        add_file(record, sweep, export);
    }
    Ok(())
}

fn add_file(record: &Record, sweep: &Sweep, export: &mut Export) {
    let recipe = recipe_id(sweep);
    let hash = Sha256::of(format!("{:?}{}", sweep.setup, record.created)).short();
    let id = format!("{recipe}-{hash}-sweep");
    let metrics = metrics(record, sweep);
    let headline_keys = ["decode8k_tps", "decode32k_tps", "ttft32k_seconds"];
    if headline_keys.iter().any(|key| metrics[key].is_null()) {
        export.note("some of the 8k and 32k metrics are null; `llm-dyno bench --preset registry` measures them");
    }
    let mut file = json!({
        "schema_version": VERSION,
        "id": id,
        "recipe_id": recipe,
        "measured_at": record.created,
        // Only the registry itself can accept a sweep, so an export leaves this date empty.
        "accepted_at": null,
        "source": {
            "kind": "llm-dyno",
            "version": record.dyno_version,
            "command": record.command,
            "setup": sweep.setup,
        },
        "metrics": metrics,
        "rows": Vec::from_iter(sweep.entries.iter().map(row)),
    });
    // The registry keeps its files with sorted keys.
    file.sort_all_objects();
    export.files.push((format!("{id}.json"), file));
}

/// Names the model, the hardware and the engine, which together are what the registry calls a recipe.
fn recipe_id(sweep: &Sweep) -> String {
    let setting = |key| sweep.setup.get(key).map_or("", String::as_str);
    let hardware = match setting("gpu_info") {
        "" => setting("cpu_info"),
        gpus => gpus,
    };
    let entry = &sweep.entries[0];
    let model = entry.model.as_deref().unwrap_or_default();
    let synthetic = if entry.synthetic { "synthetic" } else { "" };
    let layer_cut = entry.layer_cut.as_deref().unwrap_or_default();
    slug(&[model, synthetic, layer_cut, hardware, setting("engine")].join(" "))
}

/// The format allows extra keys in a row, so our caveats and the interval go there.
fn row(entry: &Entry) -> Value {
    let interval = entry.decode.or(entry.prefill).and_then(|rate| rate.interval());
    let cached_tokens = entry.cached_tokens.unwrap_or(0);
    let mut row = json!({
        "concurrency": entry.concurrency,
        "context_tokens": entry.context_tokens,
        "output_tokens": entry.output_tokens,
        "prefill_tok_s": entry.prefill,
        "decode_tok_s": entry.decode,
        "decode_tok_s_per_stream": entry.decode_tok_s_per_stream,
        "ttft_ms_p50": entry.ttft_ms,
        "peak_vram_gb": entry.memory_bytes.map(|Bytes(bytes)| bytes as f64 / Bytes::GIB),
        "peak_vram_scope": "the engine's weights, cache and buffers on all its devices, main memory included",
        "samples": entry.samples.filter(|&count| count > 0),
        "status": "observed",
        "test": entry.test.map(|test| test.to_string()),
        "tok_s_interval_95": interval,
        "prompt_cache_hit_tokens": cached_tokens,
        "synthetic": entry.synthetic,
        "layer_cut": entry.layer_cut,
        "fill": if entry.fast_fill { "fast" } else { "computed" },
        "remark": entry.remark,
    });
    if cached_tokens > 0 {
        row["prefill_counts_only_computed_tokens"] = true.into();
    }
    row
}

/// Returns the headline figures. Those at a given context size come from single-stream rows only.
fn metrics(record: &Record, sweep: &Sweep) -> Value {
    let entries = &sweep.entries;
    let single_stream = || entries.iter().filter(|entry| entry.concurrency == Some(1));

    let with_decode = || single_stream().filter(|entry| entry.decode.is_some());
    let decode_8k = with_decode().find(|entry| is_near(entry, CONTEXT_8K));
    let decode_32k = with_decode().find(|entry| is_near(entry, CONTEXT_32K));
    let decode_deepest = with_decode().max_by_key(|entry| entry.context_tokens);

    let with_memory = || single_stream().filter(|entry| entry.memory_bytes.is_some());
    let memory_shallowest = with_memory().min_by_key(|entry| entry.context_tokens);
    let memory_8k = with_memory().find(|entry| is_near(entry, CONTEXT_8K));
    let memory_deepest = with_memory().max_by_key(|entry| entry.context_tokens);
    let memory_peak = entries.iter().max_by_key(|entry| entry.memory_bytes);

    let ttft_32k =
        single_stream().find(|entry| entry.ttft_ms.is_some() && is_near(entry, CONTEXT_32K));
    let decode_rates = Vec::from_iter(entries.iter().filter_map(|entry| Some(entry.decode?.mean)));
    let prefill_rates =
        Vec::from_iter(entries.iter().filter_map(|entry| Some(entry.prefill?.mean)));

    let context = |entry: Option<&Entry>| entry?.context_tokens;
    let decode_rate = |entry: Option<&Entry>| entry?.decode;
    // The format gives byte counts as strings.
    let bytes = |entry: Option<&Entry>| entry?.memory_bytes.map(|Bytes(bytes)| bytes.to_string());
    json!({
        "inference_engine_version": sweep.setup.get("build_commit"),
        "concurrency": entries.iter().filter_map(|entry| entry.concurrency).max(),
        "decode_mode": match sweep.setup.get("speculate").map(String::as_str) {
            // This is the registry's word for decoding without speculation.
            None | Some("none") => "non-mtp",
            Some(mode) => mode,
        },
        "point_count": entries.len(),
        "max_prompt_tokens": entries.iter().filter_map(timed_prompt_tokens).max(),
        "max_context_tokens": entries.iter().filter_map(|entry| entry.context_tokens).max(),
        "peak_generation_tps": maximum(&decode_rates),
        "peak_prompt_tps": maximum(&prefill_rates),
        "peak_memory_bytes": bytes(memory_peak),
        "base_memory_bytes": bytes(memory_shallowest),
        "base_memory_context_tokens": context(memory_shallowest),
        "decode8k_tps": decode_rate(decode_8k),
        "decode8k_context_tokens": context(decode_8k),
        "decode32k_tps": decode_rate(decode_32k),
        "decode32k_context_tokens": context(decode_32k),
        "decode_max_context_tps": decode_rate(decode_deepest),
        "decode_max_context_tokens": context(decode_deepest),
        "ttft32k_seconds": ttft_32k.and_then(|entry| entry.ttft_ms).map(|millis| millis / 1e3),
        "ttft32k_context_tokens": context(ttft_32k),
        "ttft32k_cached_prompt_tokens": ttft_32k.map(|entry| entry.cached_tokens.unwrap_or(0)),
        "memory8k_bytes": bytes(memory_8k),
        "memory8k_context_tokens": context(memory_8k),
        "memory_max_context_bytes": bytes(memory_deepest),
        "memory_max_context_tokens": context(memory_deepest),
        "latest_point_at": record.created,
    })
}

fn is_near(entry: &Entry, context_size: f64) -> bool {
    let Some(tokens) = entry.context_tokens else { return false };
    (tokens as f64 / context_size - 1.0).abs() <= CONTEXT_TOLERANCE
}

/// Returns the length of the prompt that an entry timed, or `None` if it has no prefill rate.
fn timed_prompt_tokens(entry: &Entry) -> Option<u64> {
    match (entry.prefill, entry.test) {
        (None, _) => None,
        (Some(_), Some(test)) => Some(test.n_prompt.0.into()),
        (Some(_), None) => entry.context_tokens,
    }
}
