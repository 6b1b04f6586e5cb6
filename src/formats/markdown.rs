//! Reads the Markdown tables that `llama-bench`, `llama-batched-bench` and `llm-dyno bench` print.
//! People paste these into reports, so log lines and prose may stand around and between the rows.

use std::rc::Rc;

use serde_json::Value;

use super::document::{Document, Outcome};
use super::json::Fields;
use super::{batched_bench, llama_bench};

/// The settings from log lines are copied into every row, so their number is limited.
const MOST_SETTINGS_PER_LINE: usize = 32;
const MOST_SETTINGS: usize = 64;

pub fn read_tables(text: &str, document: &mut Document) -> Result<Outcome, String> {
    let mut reader = TableReader::default();
    for (line, number) in text.lines().zip(1..) {
        match cells(line) {
            Some(cells) => reader.read_table_line(line, cells, number, document)?,
            None => reader.read_other_line(line, document),
        }
    }
    Ok(if reader.has_seen_table { Outcome::Read } else { Outcome::OtherFormat })
}

/// What the lines so far have said about the rows that follow.
#[derive(Default)]
struct TableReader {
    /// The headings of the current table. This is empty outside a table of results.
    header: Vec<String>,
    has_seen_table: bool,
    /// llama-batched-bench's table names neither its model nor its settings. These fields come from
    /// the `##` title and the log lines above it.
    fields_from_above: Fields,
    /// The index of the first entry that no `build:` line has followed yet.
    first_without_build: usize,
}

impl TableReader {
    fn read_table_line(
        &mut self,
        line: &str,
        cells: Vec<String>,
        number: u64,
        document: &mut Document,
    ) -> Result<(), String> {
        if is_header(&cells) {
            self.header = cells;
            self.has_seen_table = true;
            return Ok(());
        }
        if is_separator(&cells) {
            // A separator of another width belongs to some other table, whose rows are not results.
            if cells.len() != self.header.len() && !cells.is_empty() {
                self.header.clear();
            }
            return Ok(());
        }
        let has_digit = line.bytes().any(|byte| byte.is_ascii_digit());
        if self.header.is_empty() || !has_digit {
            return Ok(());
        }
        if cells.len() != self.header.len() {
            document.note(format!(
                "line {number} has {} cells under {} headings, and is left out",
                cells.len(),
                self.header.len()
            ));
            return Ok(());
        }
        let row = self.header.iter().cloned().zip(cells.into_iter().map(Value::from));
        let converted = if contains(&self.header, "test") {
            llama_bench::read_table::table_entry(row.collect())
        } else {
            let mut fields = self.fields_from_above.clone();
            fields.extend(row);
            batched_bench::table_entry(&fields)
        };
        let (entry, setup) = converted.map_err(|problem| format!("line {number}: {problem}"))?;
        document.push(entry, setup);
        Ok(())
    }

    fn read_other_line(&mut self, line: &str, document: &mut Document) {
        if let Some(title) = line.strip_prefix("## ") {
            self.fields_from_above.clear();
            self.fields_from_above.insert("model_name".into(), title.trim().into());
        } else if let Some((_, list)) = line.split_once("main: ")
            && list.contains(" = ")
        {
            self.read_settings(list);
        } else if line.starts_with("+--") {
            // This is the frame of a table such as nvidia-smi's, whose rows begin with a bar too.
            self.header.clear();
        } else if let Some((commit, number)) = build_of(line) {
            self.set_build(commit, number, document);
        }
    }

    /// Reads llama-batched-bench's list of settings, such as `n_batch = 2048, n_threads = 8`.
    fn read_settings(&mut self, list: &str) {
        let pairs = list.split(',').filter_map(|pair| pair.split_once(" = "));
        for (key, value) in pairs.take(MOST_SETTINGS_PER_LINE) {
            let key = key.trim();
            let settings = &mut self.fields_from_above;
            if settings.len() < MOST_SETTINGS || settings.contains_key(key) {
                settings.insert(key.into(), value.trim().into());
            }
        }
    }

    /// llama-bench prints its build below its table, so the build belongs to the rows already read.
    fn set_build(&mut self, commit: &str, number: &str, document: &mut Document) {
        for entry in document.entries.split_off(self.first_without_build) {
            let mut setup = Rc::unwrap_or_clone(entry.setup.clone());
            setup.insert("build_commit", commit.to_owned());
            setup.insert("build_number", number.to_owned());
            document.push(entry, setup);
        }
        self.first_without_build = document.entries.len();
    }
}

/// Splits a line of a table into its cells, without any empty ones at the end. Returns `None` for a
/// line that does not start with a bar.
fn cells(line: &str) -> Option<Vec<String>> {
    let mut characters = line.trim().strip_prefix('|')?.chars();
    let mut cells = Vec::new();
    let mut cell = String::new();
    while let Some(character) = characters.next() {
        match character {
            '|' => {
                cells.push(cell.trim().to_owned());
                cell.clear();
            }
            // A backslash escapes the next character, so `\|` is a bar inside the cell.
            '\\' => cell.extend(characters.next()),
            other => cell.push(other),
        }
    }
    // Text after the last bar is dropped, because it may be a number that was cut short.
    while cells.last().is_some_and(String::is_empty) {
        cells.pop();
    }
    Some(cells)
}

fn contains(cells: &[String], text: &str) -> bool {
    cells.iter().any(|cell| cell == text)
}

fn is_header(cells: &[String]) -> bool {
    let is_llama_bench = contains(cells, "test") && contains(cells, "t/s");
    is_llama_bench || contains(cells, batched_bench::DECODE_HEADING)
}

/// Whether this is the line below a table's headings, such as `| --- | --: |`.
fn is_separator(cells: &[String]) -> bool {
    cells.iter().all(|cell| cell.chars().all(|character| matches!(character, '-' | ':' | ' ')))
}

/// Returns the commit and the build number of a line such as `build: 0a1b2c3 (1234)`.
fn build_of(line: &str) -> Option<(&str, &str)> {
    line.trim().strip_prefix("build: ")?.strip_suffix(')')?.split_once(" (")
}
