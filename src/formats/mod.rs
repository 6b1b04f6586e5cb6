//! Other tools' result formats.

pub mod llama_bench;

use serde_json::{Map, Value};

/// One result, with its fields in order.
pub type Fields = Map<String, Value>;

/// The fields of a `json!` object.
pub(crate) fn fields(object: Value) -> Fields {
    match object {
        Value::Object(fields) => fields,
        _ => unreachable!("only object literals are passed"),
    }
}
