//! A record as one sweep for each model and set-up.

use serde_json::{Value, json};

use super::VERSION;
use crate::formats::entry::{Entry, Setup};
use crate::formats::export::{Export, slug};
use crate::formats::own;
use crate::record::Record;
use crate::units::{Bytes, Sha256};

/// How far from 8,192 or 32,768 a point may be.
const NEAR: f64 = 0.02;

fn row(entry: &Entry) -> Value {
    let interval = entry.decode.or(entry.prefill).and_then(|rate| rate.interval());
    let mut row = json!({
        "concurrency": entry.concurrency,
        "context_tokens": entry.context_tokens,
        "output_tokens": entry.output_tokens,
        "prefill_tok_s": entry.prefill,
        "decode_tok_s": entry.decode,
        "decode_tok_s_per_stream": entry.decode_tok_s_per_stream,
        "ttft_ms_p50": entry.ttft_ms,
        "peak_vram_gb": entry.memory_bytes.map(|bytes| bytes.0 as f64 / Bytes::GIB),
        "peak_vram_scope": "the engine's weights, cache and buffers on all its devices, main memory included",
        "samples": entry.samples.filter(|&count| count > 0),
        "status": "observed",
        "test": entry.test.map(|test| test.to_string()),
        "tok_s_interval_95": interval,
        "prompt_cache_hit_tokens": entry.cached_tokens.unwrap_or(0),
        "synthetic": entry.synthetic,
        "layer_cut": entry.layer_cut,
        "fill": if entry.fast_fill { "fast" } else { "computed" },
        "remark": entry.remark,
    });
    if entry.cached_tokens > Some(0) {
        row["prefill_counts_only_computed_tokens"] = true.into();
    }
    row
}

fn metrics(record: &Record, entries: &[&Entry], setup: &Setup) -> Value {
    let single = || entries.iter().copied().filter(|entry| entry.concurrency == Some(1));
    let is_near = |entry: &&Entry, size: f64| {
        entry.context_tokens.is_some_and(|it| (it as f64 / size - 1.0).abs() <= NEAR)
    };
    let decoding = || single().filter(|entry| entry.decode.is_some());
    let sized = || single().filter(|entry| entry.memory_bytes.is_some());
    let [at_8k, at_32k] =
        [8192.0, 32768.0].map(|size| decoding().find(|entry| is_near(entry, size)));
    let deepest = decoding().max_by_key(|entry| entry.context_tokens);
    let (least, most) =
        (sized().min_by_key(|it| it.context_tokens), sized().max_by_key(|it| it.context_tokens));
    let sized_8k = sized().find(|entry| is_near(entry, 8192.0));
    let first_token = single().find(|entry| entry.ttft_ms.is_some() && is_near(entry, 32768.0));

    let context = |entry: Option<&Entry>| entry?.context_tokens;
    let rate = |entry: Option<&Entry>| entry?.decode;
    let bytes = |entry: Option<&Entry>| Some(entry?.memory_bytes?.0.to_string());
    let peak = |figure: fn(&Entry) -> Option<f64>| {
        entries.iter().filter_map(|it| figure(it)).reduce(f64::max)
    };
    let prompt = |entry: &&Entry| {
        entry
            .test
            .map_or(entry.context_tokens, |test| Some(test.n_prompt.0.into()))
            .filter(|_| entry.prefill.is_some())
    };
    json!({
        "inference_engine_version": setup.get("build_commit"),
        "concurrency": entries.iter().filter_map(|entry| entry.concurrency).max(),
        "decode_mode": match setup.get("speculate").map(String::as_str) {
            None | Some("none") => "non-mtp",
            Some(mode) => mode,
        },
        "point_count": entries.len(),
        "max_prompt_tokens": entries.iter().filter_map(prompt).max(),
        "max_context_tokens": entries.iter().filter_map(|entry| entry.context_tokens).max(),
        "peak_generation_tps": peak(|entry| Some(entry.decode?.mean)),
        "peak_prompt_tps": peak(|entry| Some(entry.prefill?.mean)),
        "peak_memory_bytes": bytes(entries.iter().copied().max_by_key(|entry| entry.memory_bytes)),
        "base_memory_bytes": bytes(least),
        "base_memory_context_tokens": context(least),
        "decode8k_tps": rate(at_8k),
        "decode8k_context_tokens": context(at_8k),
        "decode32k_tps": rate(at_32k),
        "decode32k_context_tokens": context(at_32k),
        "decode_max_context_tps": rate(deepest),
        "decode_max_context_tokens": context(deepest),
        "ttft32k_seconds": first_token.and_then(|entry| Some(entry.ttft_ms? / 1e3)),
        "ttft32k_context_tokens": context(first_token),
        "ttft32k_cached_prompt_tokens": first_token.map(|entry| entry.cached_tokens.unwrap_or(0)),
        "memory8k_bytes": bytes(sized_8k),
        "memory8k_context_tokens": context(sized_8k),
        "memory_max_context_bytes": bytes(most),
        "memory_max_context_tokens": context(most),
        "latest_point_at": record.created,
    })
}

pub(in crate::formats) fn write(record: &Record, export: &mut Export) -> Result<(), String> {
    let mut all = own::entries(record)?;
    if all.iter().any(|(entry, _)| entry.interrupted) {
        export.note("interrupted rows are left out, since a sweep's metrics could not mark them");
    }
    // A candidate that `tune` dropped in screening has a test and no rate.
    all.retain(|(entry, _)| {
        entry.error.is_none() && !entry.interrupted && (entry.has_rate() || entry.test.is_none())
    });
    let mut groups: Vec<(&Setup, Vec<&Entry>)> = Vec::new();
    for (entry, setup) in &all {
        match groups.iter_mut().find(|(known, _)| *known == setup) {
            Some((_, entries)) => entries.push(entry),
            None => groups.push((setup, vec![entry])),
        }
    }
    if groups.is_empty() {
        return Err(
            "it has no finished row with a result; `llm-dyno bench --preset registry` measures a sweep"
                .into(),
        );
    }
    for (setup, entries) in groups {
        let part = |key| setup.get(key).map_or("", String::as_str);
        let hardware =
            if part("gpu_info").is_empty() { part("cpu_info") } else { part("gpu_info") };
        let mark = if entries[0].synthetic { "synthetic" } else { "" };
        let cut = entries[0].layer_cut.as_deref().unwrap_or_default();
        let recipe = slug(
            &[entries[0].model.as_deref().unwrap_or_default(), mark, cut, hardware, part("engine")]
                .join(" "),
        );
        let id = format!(
            "{recipe}-{}-sweep",
            Sha256::of(format!("{setup:?}{}", record.created)).short()
        );
        let metrics = metrics(record, &entries, setup);
        if ["decode8k_tps", "decode32k_tps", "ttft32k_seconds"]
            .iter()
            .any(|key| metrics[key].is_null())
        {
            export.note("some of the 8k and 32k metrics are null; `llm-dyno bench --preset registry` measures them");
        }
        let mut sweep = json!({
            "schema_version": VERSION,
            "id": id,
            "recipe_id": recipe,
            "measured_at": record.created,
            "accepted_at": null,
            "source": { "kind": "llm-dyno", "version": record.dyno_version, "command": record.command, "setup": setup },
            "metrics": metrics,
            "rows": Vec::from_iter(entries.into_iter().map(row)),
        });
        sweep.sort_all_objects();
        export.files.push((format!("{id}.json"), sweep));
    }
    Ok(())
}
