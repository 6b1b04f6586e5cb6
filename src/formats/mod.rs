//! Other tools' result formats.

pub mod audit;
mod batched_bench;
mod benchmark_result;
mod document;
pub mod entry;
pub mod export;
pub mod flags;
pub mod llama_bench;
mod markdown;
pub mod matching;
mod own;
mod registry;
pub mod run_config;
pub mod suite;
mod thread_arm;
pub mod traces;

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub use document::Document;

use crate::error::{Error, Result};
use crate::files;

/// One result, with its fields in order.
pub type Fields = Map<String, Value>;

/// The fields of a `json!` object.
pub(crate) fn fields(object: Value) -> Fields {
    match object {
        Value::Object(fields) => fields,
        _ => unreachable!("only object literals are passed"),
    }
}

/// Reads JSON whose `schema_version` says that it is a `kind`.
fn read_versioned<T: DeserializeOwned>(path: &Path, version: &str, kind: &str) -> Result<T> {
    let (text, bad) = (files::read_text(path)?, |cause| Error::bad_file(path, cause));
    if serde_json::from_str::<Value>(&text).map_err(bad)?["schema_version"] != version {
        return Err(Error::bad_file(
            path,
            format!("not a {kind}, whose schema_version is {version}"),
        ));
    }
    // From the text, since a `Value` hides repeated keys.
    serde_json::from_str(&text).map_err(bad)
}

/// A finite number that is not negative, also where a table has it as text.
fn number(row: &Fields, key: &str) -> Option<f64> {
    let value = row.get(key)?;
    value
        .as_f64()
        .or_else(|| value.as_str()?.trim().parse().ok())
        .filter(|it: &f64| it.is_finite() && *it >= 0.0)
}

fn count(row: &Fields, key: &str) -> Option<u64> {
    number(row, key).filter(|it| it.fract() == 0.0).map(|it| it as u64)
}

/// The keys of a set-up that a row has, in one spelling whatever the file's age or kind.
fn setup_of(row: &Fields) -> entry::Setup {
    let keys =
        entry::MODEL_KEYS.into_iter().chain(entry::SETTING_KEYS).chain(entry::CIRCUMSTANCE_KEYS);
    let spelled = |key: &'static str| {
        let text = match row.get(key)? {
            Value::Null => return None,
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        let usual = match (key, text.as_str()) {
            (_, "") => return None,
            // llama-bench does not say what "auto" came to, which is nearly always on.
            (_, "true" | "TRUE") | ("flash_attn", "-1" | "auto" | "on") => "1",
            (_, "false" | "FALSE") | ("flash_attn", "off") | ("tensor_split", "0.00") => "0",
            ("n_gpu_layers", layers)
                if layers.parse().is_ok_and(|it: i64| !(0..99).contains(&it)) =>
            {
                "all"
            }
            _ => return Some((key, text)),
        };
        Some((key, usual.to_owned()))
    };
    keys.filter_map(spelled).collect()
}
