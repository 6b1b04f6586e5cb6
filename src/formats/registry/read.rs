//! A sweep, bare, in the API's envelope, or as the text of its web page.

use serde_json::{Value, json};

use super::VERSION;
use crate::formats::document::{Document, Outcome};
use crate::formats::entry::{Entry, Figure, Setup};
use crate::formats::{Fields, count, fields, number};
use crate::units::Bytes;

fn entry(row: &Fields, metrics: &Fields, recipe: &str) -> Result<Entry, String> {
    const NUMBERS: [&str; 6] = [
        "concurrency",
        "context_tokens",
        "prefill_tok_s",
        "decode_tok_s",
        "ttft_ms_p50",
        "peak_vram_gb",
    ];
    if let Some(key) = NUMBERS
        .iter()
        .find(|key| row.get(**key).is_some_and(|it| !it.is_null()) && number(row, key).is_none())
    {
        return Err(format!("a row's {key} is not a number"));
    }
    let (context, concurrency, ttft_ms) =
        (count(row, "context_tokens"), count(row, "concurrency"), number(row, "ttft_ms_p50"));
    let is_ttft_point = context.is_some() && context == count(metrics, "ttft32k_context_tokens");
    let cached_tokens =
        count(row, "prompt_cache_hit_tokens")
            .or(count(metrics, "ttft32k_cached_prompt_tokens").filter(|_| is_ttft_point));
    let state = row.get("cache_state").and_then(Value::as_str);
    let is_warm = cached_tokens > Some(0) || state.is_some_and(|state| !state.starts_with("cold"));
    let prefill = number(row, "prefill_tok_s").map(Figure::stated);
    let is_inflated =
        is_warm && prefill.is_some() && !row.contains_key("prefill_counts_only_computed_tokens");

    let memory = number(row, "peak_vram_gb").map(|gib| gib * Bytes::GIB);
    // The registry's importer gives its 32k row the peak of the whole sweep.
    let is_sweep_peak = context == count(metrics, "decode32k_context_tokens")
        && context < count(metrics, "memory_max_context_tokens")
        && memory
            .zip(number(metrics, "peak_memory_bytes"))
            .is_some_and(|(own, peak)| (own - peak).abs() < Bytes::GIB / 1000.0);
    let per_stream = number(row, "decode_tok_s_per_stream");
    Ok(Entry {
        format: "registry",
        model: Some(recipe.to_owned()),
        context_tokens: context,
        concurrency,
        output_tokens: count(row, "output_tokens"),
        cached_tokens,
        prefill: prefill.filter(|_| !is_inflated),
        decode: number(row, "decode_tok_s")
            .or(per_stream.filter(|_| concurrency == Some(1)))
            .map(Figure::stated),
        decode_tok_s_per_stream: per_stream,
        ttft_ms,
        memory_bytes: memory.filter(|_| !is_sweep_peak).map(|bytes| Bytes(bytes.round() as u64)),
        samples: count(row, "samples"),
        synthetic: row.get("synthetic") == Some(&Value::Bool(true)),
        layer_cut: row.get("layer_cut").and_then(Value::as_str).map(str::to_owned),
        fast_fill: row.get("fill").is_some_and(|fill| fill == "fast"),
        remark: is_inflated
            .then(|| "its prefill rate had the help of a prompt cache, and is left out".into())
            .or_else(|| Some(row.get("remark")?.as_str()?.to_owned())),
        ..Entry::default()
    })
}

pub(in crate::formats) fn object(object: &Fields, document: &mut Document) -> Outcome {
    let sweep = object.get("data").and_then(Value::as_object).unwrap_or(object);
    sweep.get("schema_version").filter(|it| *it == VERSION)?;
    let (Some(recipe), Some(rows)) = (
        sweep.get("recipe_id").and_then(Value::as_str),
        sweep.get("rows").and_then(Value::as_array),
    ) else {
        return Some(Err(
            "this part of the registry is not a speed sweep, which has a recipe_id and rows".into(),
        ));
    };
    let none = Fields::new();
    let metrics = sweep.get("metrics").and_then(Value::as_object).unwrap_or(&none);
    let mut setup = Setup::from([("model_name", recipe.to_owned())]);
    setup.extend(
        metrics
            .get("inference_engine_version")
            .and_then(Value::as_str)
            .map(|it| ("build_commit", it.to_owned())),
    );
    Some(rows.iter().try_for_each(|row| {
        let entry = entry(row.as_object().ok_or("a row is not an object")?, metrics, recipe)?;
        document.push(entry, setup.clone());
        Ok(())
    }))
}

/// The page has a rounded table, and then most columns again with more digits.
pub(in crate::formats) fn page(text: &str, document: &mut Document) -> Outcome {
    let labelled =
        |label: &str| text.lines().find_map(|line| Some(line.trim().strip_prefix(label)?.trim()));
    labelled("schema version:").filter(|it| *it == VERSION)?;
    let key = |heading: &str| match heading.trim() {
        "Context" => "context_tokens".to_owned(),
        "Prefill" => "prefill_tok_s".to_owned(),
        "Decode" => "decode_tok_s".to_owned(),
        "TTFT ms" => "ttft_ms_p50".to_owned(),
        other => other.to_lowercase().replace(' ', "_"),
    };
    let value = |cell: &str| match cell.trim() {
        "—" | "Unknown" => Value::Null,
        cell => cell.replace(',', "").into(),
    };
    let (mut rows, mut header, mut next, mut metrics) =
        (Vec::<Fields>::new(), Vec::new(), 0, Fields::new());
    for line in text.lines().map(str::trim) {
        if line.to_lowercase().starts_with("concurrency\t") {
            (header, next) = (line.split('\t').map(key).collect(), 0);
        } else if line.contains('\t') && line.split('\t').count() == header.len() {
            rows.resize(rows.len().max(next + 1), Fields::new());
            rows[next].extend(header.iter().cloned().zip(line.split('\t').map(value)));
            next += 1;
        } else if let Some((label, stated)) = line.split_once(": ") {
            metrics.insert(key(label), value(stated));
        }
    }
    if rows.is_empty() {
        return Some(Err(
            "this page of the registry has no table of speeds with tabs between its cells".into(),
        ));
    }
    let recipe = labelled("recipe id:").or(labelled("Recipe:"));
    object(
        &fields(
            json!({ "schema_version": VERSION, "recipe_id": recipe, "rows": rows, "metrics": metrics }),
        ),
        document,
    )
}
