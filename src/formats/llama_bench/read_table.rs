//! Reads one row of the Markdown table that `llama-bench` and `llm-dyno bench` print by default.
//! `formats/markdown.rs` finds the tables in a file, and splits their lines into cells.

use serde_json::Value;

use super::headings::HEADINGS;
use super::read::entry;
use crate::formats::entry::Entry;
use crate::formats::json::{Fields, string};
use crate::formats::setup::Setup;
use crate::record::Test;
use crate::units::Tokens;

/// The field names and headings of the columns that `HEADINGS` does not list.
const OTHER_HEADINGS: [(&str, &str); 11] = [
    ("model_type", "model"),
    ("model_size", "size"),
    ("model_n_params", "params"),
    ("backends", "backend"),
    ("n_threads", "threads"),
    ("use_mmap", "mmap"),
    ("use_direct_io", "dio"),
    ("n_parallel", "np"),
    ("prefill_ts", "prefill t/s"),
    ("decode_ts", "decode t/s"),
    ("concerns", "doubts"),
];

/// Converts a row whose keys are the table's headings.
pub fn table_entry(cells: Fields) -> Result<(Entry, Setup), String> {
    let parsed = parse_compound_cells(&cells)?;
    let mut row = Fields::with_capacity(cells.len() + parsed.len());
    for (heading, cell) in cells {
        // A dash stands for a missing value.
        if cell != "-" {
            row.insert(field_name(heading), cell);
        }
    }
    for (name, value) in parsed {
        row.insert(name.to_owned(), value);
    }
    entry(&row)
}

fn field_name(heading: String) -> String {
    match HEADINGS.iter().chain(&OTHER_HEADINGS).find(|(_, known)| *known == heading) {
        Some(&(name, _)) => name.to_owned(),
        None => heading,
    }
}

/// Returns the fields inside the cells that hold several values: `t/s`, `engine` and `test`.
fn parse_compound_cells(cells: &Fields) -> Result<Vec<(&'static str, Value)>, String> {
    let cell = |heading: &str| string(cells, heading).unwrap_or_default();
    let test =
        parse_test(cell("test")).ok_or_else(|| format!("{:?} is not a test", cell("test")))?;
    let mut parsed = vec![
        ("n_prompt", test.n_prompt.0.into()),
        ("n_gen", test.n_gen.0.into()),
        ("n_depth", test.n_depth.0.into()),
    ];
    // The cell is `12.34 ± 0.56`. It is split at spaces, because a wrong encoding garbles the ±.
    match first_word(cell("t/s")) {
        "failed" => parsed.push(("status", "failed".into())),
        rate => parsed.push(("avg_ts", rate.into())),
    }
    if let Some((_, deviation)) = cell("t/s").rsplit_once(' ') {
        parsed.push(("stddev_ts", deviation.into()));
    }
    // llm-dyno prints the compute type after the engine, as in `candle f32`.
    let engine = first_word(cell("engine"));
    if !engine.is_empty() {
        parsed.push(("engine", engine.into()));
    }
    Ok(parsed)
}

fn first_word(text: &str) -> &str {
    text.split(' ').next().unwrap_or_default()
}

/// Parses a test such as `pp512`, `tg 128` or `pp512+tg128 @ d4096`.
fn parse_test(label: &str) -> Option<Test> {
    let mut test = Test { n_prompt: Tokens::ZERO, n_gen: Tokens::ZERO, n_depth: Tokens::ZERO };
    for part in label.replace(' ', "").split(['+', '@']) {
        if let Some(digits) = part.strip_prefix("pp") {
            test.n_prompt = Tokens(digits.parse().ok()?);
        } else if let Some(digits) = part.strip_prefix("tg") {
            test.n_gen = Tokens(digits.parse().ok()?);
        } else {
            test.n_depth = Tokens(part.strip_prefix('d')?.parse().ok()?);
        }
    }
    Some(test)
}
