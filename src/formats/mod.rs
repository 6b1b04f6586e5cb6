//! Other tools' result formats.

pub mod flags;
pub mod llama_bench;
pub mod run_config;
pub mod saved;
pub mod suite;
pub mod traces;

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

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
