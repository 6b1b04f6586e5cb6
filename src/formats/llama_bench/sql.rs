//! Rows as a script for SQLite, which can be appended to the database of any llama-bench or llm-dyno.
//!
//! Each version of those programs makes the table `llama_bench` with other columns, and SQL cannot
//! add a column only where it is missing. So the script fills whichever columns the table has, and
//! changes nothing else about it. The table `llm_dyno` keeps the whole rows.

use serde_json::Value;

use crate::formats::Fields;

const TABLES: [&str; 2] = ["llama_bench", "llm_dyno"];
const NEW_ROWS: &str = "temp.llm_dyno_new_rows";

/// The type follows from the name where a value can be absent, so that later rows find the right one.
fn column_type(name: &str, value: &Value) -> &'static str {
    let ends_with_any = |ends: &[&str]| ends.iter().any(|end| name.ends_with(end));
    if value.is_f64()
        || ends_with_any(&["_ts", "_cpus"])
        || name.starts_with("ts_")
        || name.contains("joule")
    {
        "REAL"
    } else if value.is_number()
        || value.is_boolean()
        || ends_with_any(&["_ns", "_bytes", "_number", "_layers", "_timed", "_suspected", "_only"])
    {
        "INTEGER"
    } else {
        "TEXT"
    }
}

fn literal(value: &Value) -> String {
    match value {
        Value::Null => "NULL".to_owned(),
        Value::Bool(flag) => u8::from(*flag).to_string(),
        // Line ends are spelled out, since the sqlite3 shell reads by lines.
        Value::String(text) => format!(
            "'{}'",
            text.replace('\'', "''")
                .replace('\n', "'||char(10)||'")
                .replace('\r', "'||char(13)||'")
        ),
        number => number.to_string(),
    }
}

/// `rows` hold no lists.
pub(super) fn script(rows: &[Fields]) -> String {
    let Some(first) = rows.first() else { return String::new() };
    let columns =
        first.iter().map(|(name, value)| format!("  {name} {}", column_type(name, value)));
    let columns = Vec::from_iter(columns).join(",\n");

    let mut script = String::new();
    for table in TABLES.into_iter().chain([NEW_ROWS]) {
        script += &format!("CREATE TABLE IF NOT EXISTS {table} (\n{columns}\n);\n\n");
    }
    for row in rows {
        let (names, values): (Vec<_>, Vec<_>) =
            row.iter().map(|(name, value)| (name.as_str(), literal(value))).unzip();
        let (names, values) = (names.join(", "), values.join(", "));
        script += &format!("INSERT INTO {NEW_ROWS} ({names}) VALUES ({values});\n");
    }
    script += "\n";
    // `existing.*` is the table's columns in its own order. In a right join, those that the new rows
    // have too take their values from the new rows, and the others are NULL.
    for table in TABLES {
        script += &format!(
            "INSERT INTO {table} SELECT existing.* FROM (SELECT * FROM {table} LIMIT 0) AS existing \
             NATURAL RIGHT JOIN {NEW_ROWS};\n"
        );
    }
    script + &format!("DROP TABLE {NEW_ROWS};\n")
}
