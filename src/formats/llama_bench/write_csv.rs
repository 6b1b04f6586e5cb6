//! Writes rows as `llama-bench -o csv` does: a header without quotes, and then every cell in quotes.

use serde_json::Value;

use super::write::scalars;
use crate::formats::json::Fields;

/// A spreadsheet runs a cell as a formula if it starts with one of these characters.
const FORMULA_STARTS: [char; 7] = ['=', '+', '-', '@', '\t', '\r', '\n'];

pub fn csv(rows: &[Fields]) -> String {
    let Some(first) = rows.first() else { return String::new() };
    let names = Vec::from_iter(scalars(first).map(|(name, _)| name.as_str()));
    let header = names.join(",") + "\n";
    let mut writer = csv::WriterBuilder::new()
        .quote_style(csv::QuoteStyle::Always)
        .from_writer(header.into_bytes());
    for row in rows {
        let cells = scalars(row).map(|(_, value)| cell(value));
        writer.write_record(cells).expect("all rows have the same fields");
    }
    let bytes = writer.into_inner().expect("writing to memory succeeds");
    String::from_utf8(bytes).expect("every cell is text")
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::Bool(flag) => u8::from(*flag).to_string(),
        // A leading apostrophe makes a spreadsheet treat the cell as text.
        Value::String(text) if text.trim_start_matches(' ').starts_with(FORMULA_STARTS) => {
            format!("'{text}")
        }
        Value::String(text) => text.clone(),
        number => number.to_string(),
    }
}
