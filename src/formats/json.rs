//! Helpers for building JSON objects, and for reading values out of other tools' JSON.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Error, Result};
use crate::files;

/// The fields of a JSON object, in the order in which they were added. A row of a CSV file or of a
/// Markdown table is held in the same way, with every value as text.
pub type Fields = Map<String, Value>;

/// Returns the fields of an object that was written with `json!({ ... })`.
pub fn fields(object: Value) -> Fields {
    match object {
        Value::Object(fields) => fields,
        _ => unreachable!("only object literals are passed"),
    }
}

/// Joins the fields of several objects into one. Where a key repeats, the last value wins.
pub fn merged(objects: impl IntoIterator<Item = Value>) -> Fields {
    objects.into_iter().flat_map(fields).collect()
}

/// Reads a field as a finite number that is not negative. The number may be given as text.
pub fn number(row: &Fields, key: &str) -> Option<f64> {
    let number: f64 = match row.get(key)? {
        Value::String(text) => text.trim().parse().ok()?,
        other => other.as_f64()?,
    };
    (number.is_finite() && number >= 0.0).then_some(number)
}

/// Reads a field as a whole number that is not negative. The number may be given as text.
pub fn count(row: &Fields, key: &str) -> Option<u64> {
    let number = number(row, key)?;
    (number.fract() == 0.0).then_some(number as u64)
}

/// Reads a count that must be present, and must fit in 32 bits.
pub fn required_count(row: &Fields, key: &str) -> Result<u32, String> {
    match count(row, key).map(u32::try_from) {
        Some(Ok(count)) => Ok(count),
        _ => Err(format!("{key} is not a count")),
    }
}

pub fn string<'a>(row: &'a Fields, key: &str) -> Option<&'a str> {
    row.get(key)?.as_str()
}

pub fn minimum(values: &[f64]) -> Option<f64> {
    values.iter().copied().reduce(f64::min)
}

pub fn maximum(values: &[f64]) -> Option<f64> {
    values.iter().copied().reduce(f64::max)
}

/// Reads a JSON file whose `schema_version` must be `version`. `kind` names such a file in the error.
pub fn read_versioned<T: DeserializeOwned>(path: &Path, version: &str, kind: &str) -> Result<T> {
    let text = files::read_text(path)?;
    let bad_file = |cause| Error::bad_file(path, cause);
    let untyped: Value = serde_json::from_str(&text).map_err(bad_file)?;
    if untyped["schema_version"] != version {
        let problem = format!("not a {kind}, whose schema_version is {version}");
        return Err(Error::bad_file(path, problem));
    }
    // The text is parsed again, because a `Value` silently drops repeated keys, which are an error.
    serde_json::from_str(&text).map_err(bad_file)
}
