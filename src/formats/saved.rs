//! Saved rows of llama-bench or of our own, and which of two files' rows measure the same.

use std::collections::HashMap;
use std::path::Path;

use serde_json::Value;

use super::{Fields, llama_bench};
use crate::error::{Error, Result};
use crate::files;
use crate::record::Record;
use crate::stats::{Margin, Ratio, Risk};

/// What must be equal in two rows that both have it, with its value in files that lack it.
#[rustfmt::skip]
const SETTINGS: [(&str, Option<&str>); 24] = [
    ("engine", Some("llama")), ("n_parallel", Some("1")), ("n_threads", None), ("n_batch", None),
    ("n_ubatch", None), ("type_k", None), ("type_v", None), ("flash_attn", None),
    ("n_gpu_layers", None), ("n_cpu_moe", Some("0")), ("split_mode", None), ("main_gpu", None),
    ("no_kv_offload", None), ("devices", None), ("tensor_split", None), ("embeddings", None),
    ("tensor_buft_overrides", None), ("no_op_offload", None), ("no_host", None), ("repack", None),
    ("fit_target", Some("0")), ("fit_min_ctx", Some("0")), ("model_sha256", None), ("model_type", None),
];
/// What may differ, and is then listed.
#[rustfmt::skip]
const CIRCUMSTANCES: [&str; 16] = [
    "build_commit", "build_number", "cpu_info", "gpu_info", "backends", "model_filename", "use_mmap",
    "use_direct_io", "load_mode", "lazy_mode", "cpu_mask", "cpu_strict", "poll", "fill", "input", "concerns",
];
/// What says which test on which model a row is.
const IDENTITY: [&str; 5] = ["model_size", "model_n_params", "n_prompt", "n_gen", "n_depth"];

/// The rows of a record of `bench`, or of llama-bench's or our `-o json` or `-o jsonl`.
pub fn read(path: &Path) -> Result<Vec<Fields>> {
    let text = files::read_text(path)?;
    let values = serde_json::Deserializer::from_str(&text).into_iter::<Value>();
    let values = values.collect::<Result<Vec<_>, _>>();
    let values = values
        .map_err(|cause| Error::bad_file(path, format!("not the JSON of a benchmark: {cause}")))?;
    if values.first().is_some_and(|first| first.get("dyno_version").is_some()) {
        let record = Record::parse(&text, path)?;
        return match record.sampling {
            Some(_) => Ok(llama_bench::rows(&record)),
            None => Err(Error::bad_file(path, "this record is not of `bench`")),
        };
    }
    let all = values.into_iter().flat_map(|value| match value {
        Value::Array(rows) => rows,
        row => vec![row],
    });
    let is_row = |row: &Fields| {
        row.contains_key("avg_ts") && IDENTITY[..4].iter().all(|key| row.contains_key(*key))
    };
    let rows = all.map(|row| serde_json::from_value(row).ok().filter(is_row));
    rows.collect::<Option<_>>()
        .ok_or_else(|| Error::bad_file(path, "not rows of llama-bench or of `bench`"))
}

/// In one spelling, whatever the age of the file. `None` says nothing.
fn spelled(row: &Fields, key: &str) -> Option<String> {
    match (key, row.get(key)?) {
        (_, Value::Null) => None,
        // llama-bench does not say what "auto" came to, which is nearly always on.
        ("flash_attn", value) if value == -1 => Some("1".into()),
        // Only the quant: the rest of it changes between versions.
        ("model_type", Value::String(text)) => {
            let is_quant = |word: &&str| {
                ["Q", "IQ", "TQ", "F", "BF", "MXFP", "NVFP"].iter().any(|start| {
                    word.strip_prefix(start)
                        .is_some_and(|rest| rest.starts_with(|it: char| it.is_ascii_digit()))
                })
            };
            text.split(' ').find(is_quant).map(str::to_owned)
        }
        ("n_gpu_layers", value) if value.as_i64().is_some_and(|it| !(0..99).contains(&it)) => {
            Some("all".into())
        }
        (_, Value::Bool(flag)) => Some(u8::from(*flag).to_string()),
        (_, Value::String(text)) => Some(text.clone()),
        (_, other) => Some(other.to_string()),
    }
}

/// `key: a, b` for each of these keys that both rows have, with different values.
fn differing<'a>(
    a: &'a Fields,
    b: &'a Fields,
    keys: impl Iterator<Item = (&'a str, Option<&'a str>)>,
) -> impl Iterator<Item = String> {
    keys.filter_map(move |(key, usual)| {
        let [a, b] = [a, b].map(|row| spelled(row, key).or(usual.map(str::to_owned)));
        a.zip(b).filter(|(a, b)| a != b).map(|(a, b)| format!("{key}: {a:?} against {b:?}"))
    })
}

pub fn other_differences(a: &Fields, b: &Fields) -> Vec<String> {
    differing(a, b, CIRCUMSTANCES.into_iter().map(|key| (key, None))).collect()
}

/// For each of `rows`, the row of `baseline` with its model, test and settings. Each serves once.
pub fn matches(baseline: &[Fields], rows: &[Fields]) -> Vec<Option<usize>> {
    let identity = |row: &Fields| IDENTITY.map(|key| spelled(row, key).unwrap_or("0".into()));
    let mut free = HashMap::<_, Vec<usize>>::new();
    baseline
        .iter()
        .enumerate()
        .for_each(|(index, row)| free.entry(identity(row)).or_default().push(index));
    let mut found = vec![None; rows.len()];
    // First the rows that differ least, which a looser match must not take away.
    for most in 0..=CIRCUMSTANCES.len() {
        for (row, found) in rows.iter().zip(&mut found).filter(|(_, found)| found.is_none()) {
            let Some(same_test) = free.get_mut(&identity(row)) else { continue };
            let fits = |&it: &usize| {
                differing(&baseline[it], row, SETTINGS.into_iter()).next().is_none()
                    && other_differences(&baseline[it], row).len() <= most
            };
            *found = same_test.iter().position(fits).map(|place| same_test.remove(place));
        }
    }
    found
}

/// How the nearest row of the baseline differs from one that has no match.
pub fn mismatch(baseline: &[Fields], row: &Fields) -> Option<String> {
    let keys = || IDENTITY.into_iter().map(|key| (key, Some("0"))).chain(SETTINGS);
    let each = baseline.iter().map(|theirs| Vec::from_iter(differing(theirs, row, keys())));
    each.min_by_key(Vec::len).map(|nearest| nearest.join(", "))
}

/// The mean rate, and the 95% margin within its own run.
fn estimate(row: &Fields) -> Option<(f64, Option<Margin>)> {
    let number = |key| row.get(key).and_then(Value::as_f64).filter(|it| *it > 0.0);
    let samples = || serde_json::from_value::<Vec<f64>>(row.get("samples_ts")?.clone()).ok();
    let stated = number("ts_ci_high")
        .zip(number("ts_ci_low"))
        .map(|(high, low)| Margin((high / low).ln() / 2.0));
    let derived = || Margin::of(&samples().filter(|rates| rates.iter().all(|it| *it > 0.0))?);
    Some((number("avg_ts")?, stated.or_else(derived)))
}

/// Absent if a row has no rate.
pub fn ratio(baseline: &Fields, row: &Fields, risk: Risk) -> Option<Ratio> {
    Some(Ratio::of_estimates(estimate(row)?, estimate(baseline)?, risk))
}
