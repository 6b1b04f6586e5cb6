//! Reads a speed sweep of the local-ai-registry, a public collection of submitted measurements. A
//! sweep comes as a JSON file, as the reply of the registry's API, or as text copied from its web page.

use serde_json::{Value, json};

use super::write::VERSION;
use crate::formats::document::{Document, Outcome};
use crate::formats::entry::{Entry, Figure};
use crate::formats::json::{Fields, count, fields, number, string};
use crate::formats::setup::Setup;
use crate::units::Bytes;

/// A row is refused if it has one of these fields with a value that is neither a number nor null.
const NUMERIC_FIELDS: [&str; 6] = [
    "concurrency",
    "context_tokens",
    "prefill_tok_s",
    "decode_tok_s",
    "ttft_ms_p50",
    "peak_vram_gb",
];

pub fn read_object(object: &Fields, document: &mut Document) -> Result<Outcome, String> {
    // The API wraps the sweep in a field called `data`.
    let sweep = object.get("data").and_then(Value::as_object).unwrap_or(object);
    if string(sweep, "schema_version") != Some(VERSION) {
        return Ok(Outcome::OtherFormat);
    }
    // The registry's files about models and hardware have the same `schema_version`.
    let (Some(recipe), Some(Value::Array(rows))) = (string(sweep, "recipe_id"), sweep.get("rows"))
    else {
        return Err(
            "this part of the registry is not a speed sweep, which has a recipe_id and rows".into(),
        );
    };
    let no_metrics = Fields::new();
    let metrics = sweep.get("metrics").and_then(Value::as_object).unwrap_or(&no_metrics);
    let mut setup = Setup::from([("model_name", recipe.to_owned())]);
    if let Some(version) = string(metrics, "inference_engine_version") {
        setup.insert("build_commit", version.to_owned());
    }
    for row in rows {
        let row = row.as_object().ok_or("a row is not an object")?;
        document.push(entry(row, metrics, recipe)?, setup.clone());
    }
    Ok(Outcome::Read)
}

fn entry(row: &Fields, metrics: &Fields, recipe: &str) -> Result<Entry, String> {
    for key in NUMERIC_FIELDS {
        let is_given = row.get(key).is_some_and(|value| !value.is_null());
        if is_given && number(row, key).is_none() {
            return Err(format!("a row's {key} is not a number"));
        }
    }
    let concurrency = count(row, "concurrency");
    let per_stream = number(row, "decode_tok_s_per_stream");
    let decode = match number(row, "decode_tok_s") {
        None if concurrency == Some(1) => per_stream,
        total => total,
    };
    let mut entry = Entry {
        format: "registry",
        model: Some(recipe.to_owned()),
        context_tokens: count(row, "context_tokens"),
        concurrency,
        output_tokens: count(row, "output_tokens"),
        cached_tokens: cached_tokens(row, metrics),
        prefill: number(row, "prefill_tok_s").map(Figure::stated),
        decode: decode.map(Figure::stated),
        decode_tok_s_per_stream: per_stream,
        ttft_ms: number(row, "ttft_ms_p50"),
        memory_bytes: memory_bytes(row, metrics),
        samples: count(row, "samples"),
        synthetic: row.get("synthetic") == Some(&Value::Bool(true)),
        layer_cut: string(row, "layer_cut").map(str::to_owned),
        fast_fill: string(row, "fill") == Some("fast"),
        remark: string(row, "remark").map(str::to_owned),
        ..Entry::default()
    };
    if entry.prefill.is_some() && prefill_counts_cached_tokens(row, entry.cached_tokens) {
        entry.prefill = None;
        entry.remark =
            Some("its prefill rate had the help of a prompt cache, and is left out".into());
    }
    Ok(entry)
}

/// Returns how many of a row's prompt tokens came from a prompt cache. Few rows state that, but the
/// sweep's `metrics` do for one row: the one with a context of about 32k tokens, from which the
/// headline time to the first token was taken.
fn cached_tokens(row: &Fields, metrics: &Fields) -> Option<u64> {
    if let Some(stated) = count(row, "prompt_cache_hit_tokens") {
        return Some(stated);
    }
    if count(row, "context_tokens")? == count(metrics, "ttft32k_context_tokens")? {
        return count(metrics, "ttft32k_cached_prompt_tokens");
    }
    None
}

/// Whether a prompt cache may have inflated the row's prefill rate.
fn prefill_counts_cached_tokens(row: &Fields, cached_tokens: Option<u64>) -> bool {
    // Our own writer adds this key.
    if row.contains_key("prefill_counts_only_computed_tokens") {
        return false;
    }
    cached_tokens.is_some_and(|count| count > 0)
        || string(row, "cache_state").is_some_and(|state| !state.starts_with("cold"))
}

/// Returns the row's memory. Despite its name, the field `peak_vram_gb` is in GiB.
fn memory_bytes(row: &Fields, metrics: &Fields) -> Option<Bytes> {
    let bytes = number(row, "peak_vram_gb")? * Bytes::GIB;
    // In some of the registry's files, the 32k row holds the peak of the whole sweep. If the sweep
    // went deeper, that is not the memory at 32k. Rows are rounded to a thousandth of a GiB.
    let context = count(row, "context_tokens");
    let is_32k_row = context == count(metrics, "decode32k_context_tokens");
    let sweep_went_deeper = context < count(metrics, "memory_max_context_tokens");
    let equals_sweep_peak = number(metrics, "peak_memory_bytes")
        .is_some_and(|peak| (bytes - peak).abs() < Bytes::GIB / 1000.0);
    if is_32k_row && sweep_went_deeper && equals_sweep_peak {
        return None;
    }
    Some(Bytes(bytes.round() as u64))
}

/// Reads the text of a sweep's web page, by rebuilding the sweep's JSON from it.
///
/// The page has `label: value` lines and two tables with tabs between their cells. The second table
/// repeats most columns of the first with more digits, so its cells overwrite those of the first.
pub fn read_page(text: &str, document: &mut Document) -> Result<Outcome, String> {
    if value_after(text, "schema version:") != Some(VERSION) {
        return Ok(Outcome::OtherFormat);
    }
    let mut metrics = Fields::new();
    let mut rows: Vec<Fields> = Vec::new();
    let mut keys: Vec<String> = Vec::new();
    let mut row_index = 0;
    for line in text.lines().map(str::trim) {
        let cells = line.split('\t');
        if line.to_lowercase().starts_with("concurrency\t") {
            keys = cells.map(page_key).collect();
            row_index = 0;
        } else if line.contains('\t') && cells.clone().count() == keys.len() {
            if row_index == rows.len() {
                rows.push(Fields::new());
            }
            rows[row_index].extend(keys.iter().cloned().zip(cells.map(page_value)));
            row_index += 1;
        } else if let Some((label, value)) = line.split_once(": ") {
            metrics.insert(page_key(label), page_value(value));
        }
    }
    if rows.is_empty() {
        return Err(
            "this page of the registry has no table of speeds with tabs between its cells".into()
        );
    }
    let sweep = json!({
        "schema_version": VERSION,
        "recipe_id": value_after(text, "recipe id:").or(value_after(text, "Recipe:")),
        "rows": rows,
        "metrics": metrics,
    });
    read_object(&fields(sweep), document)
}

/// Returns the rest of the first line that starts with `label`.
fn value_after<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.trim().strip_prefix(label)).map(str::trim)
}

/// Turns a heading or a label of the page into the JSON key of the same value.
fn page_key(heading: &str) -> String {
    match heading.trim() {
        "Context" => "context_tokens".to_owned(),
        "Prefill" => "prefill_tok_s".to_owned(),
        "Decode" => "decode_tok_s".to_owned(),
        "TTFT ms" => "ttft_ms_p50".to_owned(),
        other => other.to_lowercase().replace(' ', "_"),
    }
}

/// Turns a cell of the page into a JSON value. Numbers lose their thousands separators.
fn page_value(cell: &str) -> Value {
    match cell.trim() {
        "—" | "Unknown" => Value::Null,
        cell => cell.replace(',', "").into(),
    }
}
