//! Tests that the JSON Schema in the docs describes the record's types as they are now.

use serde_json::Value;

use super::top_level::Record;

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/record.schema.json");

#[test]
fn the_schema_in_the_docs_is_that_of_the_types() {
    let text = serde_json::to_string_pretty(&schemars::schema_for!(Record)).unwrap() + "\n";
    if std::env::var_os("DYNO_WRITE_SCHEMA").is_some() {
        std::fs::write(PATH, &text).unwrap();
    }
    let from_types: Value = serde_json::from_str(&text).unwrap();
    let in_docs: Value = crate::files::read_json(PATH.as_ref()).unwrap();
    // `assert_eq!` would print both schemas, which have thousands of lines.
    assert!(in_docs == from_types, "run this test with DYNO_WRITE_SCHEMA=1");
}
