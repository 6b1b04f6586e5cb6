//! Keeps the JSON Schema in the docs true to the types.

use serde_json::Value;

use super::Record;

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/record.schema.json");

#[test]
fn the_schema_in_the_docs_is_that_of_the_types() {
    let schema = serde_json::to_string_pretty(&schemars::schema_for!(Record)).unwrap() + "\n";
    if std::env::var_os("DYNO_WRITE_SCHEMA").is_some() {
        std::fs::write(PATH, &schema).unwrap();
    }
    let written: Value = crate::files::read_json(PATH.as_ref()).unwrap();
    assert!(
        written == serde_json::from_str::<Value>(&schema).unwrap(),
        "run this test with DYNO_WRITE_SCHEMA=1"
    );
}
