//! Writes rows as a script for SQLite, as `llama-bench -o sql` does. The script can add its rows to a
//! database that any version of llama-bench or llm-dyno made.
//!
//! Each version of those programs makes the table `llama_bench` with other columns, and SQL cannot
//! add a column only where it is missing. So the script fills whichever columns the table has, and
//! changes nothing else about it. The table `llm_dyno` keeps the whole rows.

use serde_json::Value;

use super::write::scalars;
use crate::formats::json::Fields;

const TABLES: [&str; 2] = ["llama_bench", "llm_dyno"];
/// The rows go into this temporary table first, and are copied from there into both `TABLES`.
const NEW_ROWS: &str = "temp.llm_dyno_new_rows";
/// Only some runs have these fields. The tables always get their columns, for the runs that follow.
const OPTIONAL_FIELDS: [&str; 6] = [
    "build_label",
    "build_sha256",
    "build_backends",
    "set_fields",
    "gpu_driver",
    "gpu_power_limit",
];

pub fn sql(rows: &[Fields]) -> String {
    let Some(first) = rows.first() else { return String::new() };
    let columns =
        scalars(first).map(|(name, value)| format!("  {name} {}", column_type(name, value)));
    let absent = OPTIONAL_FIELDS.iter().filter(|name| !first.contains_key(**name));
    let columns =
        Vec::from_iter(columns.chain(absent.map(|name| format!("  {name} TEXT")))).join(",\n");

    let mut script = String::new();
    for table in TABLES.into_iter().chain([NEW_ROWS]) {
        script += &format!("CREATE TABLE IF NOT EXISTS {table} (\n{columns}\n);\n\n");
    }
    for row in rows {
        let names = Vec::from_iter(scalars(row).map(|(name, _)| name.as_str())).join(", ");
        let values = Vec::from_iter(scalars(row).map(|(_, value)| literal(value))).join(", ");
        script += &format!("INSERT INTO {NEW_ROWS} ({names}) VALUES ({values});\n");
    }
    script += "\n";
    // `existing` has the table's columns, in the table's order, and no rows. The natural right join
    // gives one row of those columns for each new row. A column that the new rows lack is NULL.
    for table in TABLES {
        script += &format!(
            "INSERT INTO {table} SELECT existing.* FROM (SELECT * FROM {table} LIMIT 0) AS existing \
             NATURAL RIGHT JOIN {NEW_ROWS};\n"
        );
    }
    script + &format!("DROP TABLE {NEW_ROWS};\n")
}

/// Chooses a column's type from its value in the first row. That value may be null while later rows
/// hold numbers, so the columns that can be null are recognised by their names.
fn column_type(name: &str, value: &Value) -> &'static str {
    let ends_with_any = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
    let has_real_name =
        ends_with_any(&["_ts", "_cpus"]) || name.starts_with("ts_") || name.contains("joule");
    let has_integer_name =
        ends_with_any(&["_ns", "_bytes", "_number", "_layers", "_timed", "_suspected", "_only"]);
    if value.is_f64() || has_real_name {
        "REAL"
    } else if value.is_number() || value.is_boolean() || has_integer_name {
        "INTEGER"
    } else {
        "TEXT"
    }
}

fn literal(value: &Value) -> String {
    match value {
        Value::Null => "NULL".to_owned(),
        Value::Bool(flag) => u8::from(*flag).to_string(),
        Value::String(text) => {
            // The sqlite3 shell reads line by line, so line breaks are written as calls of `char`.
            let escaped = text
                .replace('\'', "''")
                .replace('\n', "'||char(10)||'")
                .replace('\r', "'||char(13)||'");
            format!("'{escaped}'")
        }
        number => number.to_string(),
    }
}
