//! Reads the CSV that `llama-bench -o csv` and `llm-dyno bench -o csv` write. The file may have log
//! lines among its rows, and a spreadsheet may have saved it again with `;` and decimal commas.

use csv::StringRecord;
use serde_json::Value;

use super::read::entry;
use crate::formats::document::{Document, Outcome};
use crate::formats::json::{Fields, string};

/// The column of the mean rate, by which the header is found.
const RATE_COLUMN: &str = "avg_ts";

pub fn read_csv(text: &str, document: &mut Document) -> Result<Outcome, String> {
    let Some(rate_column_at) = text.find(RATE_COLUMN) else { return Ok(Outcome::OtherFormat) };
    let header_at = text[..rate_column_at].rfind('\n').map_or(0, |line_end| line_end + 1);
    // The delimiter is whatever stands before that column's name in the header.
    let before_rate_column = text[header_at..rate_column_at].trim_end_matches(['"', ' ']);
    let Some(delimiter @ (b',' | b';' | b'\t')) = before_rate_column.bytes().last() else {
        return Ok(Outcome::OtherFormat);
    };
    let mut parser = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .from_reader(&text.as_bytes()[header_at..]);
    let lines_before_header = text[..header_at].matches('\n').count() as u64;
    let mut reader = RowReader { delimiter, header: Vec::new(), first_cell: String::new() };
    for cells in parser.records() {
        let cells = cells.map_err(|cause| cause.to_string())?;
        let position = cells.position().expect("a reader gives positions");
        reader.read_line(&cells, lines_before_header + position.line(), document)?;
    }
    Ok(Outcome::Read)
}

struct RowReader {
    delimiter: u8,
    /// The names in the latest header. Appending several runs to one file repeats the header.
    header: Vec<String>,
    /// The first cell of the latest good row. This is the build's commit, so the next row repeats it.
    first_cell: String,
}

impl RowReader {
    fn read_line(
        &mut self,
        cells: &StringRecord,
        line: u64,
        document: &mut Document,
    ) -> Result<(), String> {
        // A spreadsheet pads every line with empty cells to the width of the widest.
        let padding = cells.iter().rev().take_while(|cell| cell.trim().is_empty()).count();
        let width = cells.len() - padding;
        if is_header(cells) {
            self.header = cells.iter().take(width).map(|name| name.trim().to_owned()).collect();
            return Ok(());
        }
        // Reading starts at a line with `avg_ts`. If that line was not accepted as a header, the
        // only possible reason is that it lacks `n_gen`, so the error names that column.
        let rate_column = self.column(RATE_COLUMN).ok_or("the header lacks n_gen")?;
        if width <= rate_column || cells.len() < self.header.len() {
            // A short line that does not begin like a row is a log line, and needs no note.
            if width > 0 && cells[0] == self.first_cell {
                document.note(format!("the row on line {line} is cut short, and is left out"));
            }
            return Ok(());
        }
        let extra_cells = width.saturating_sub(self.header.len());
        if extra_cells > 0 {
            document.note("its rows are longer than its header, and were read from their end");
        }
        let row = self.fields(cells, extra_cells);
        if string(&row, "model_type") == Some("") {
            document.note(format!(
                "line {line} names no model, as a line of totals would, and is left out"
            ));
            return Ok(());
        }
        let (entry, setup) = entry(&row).map_err(|problem| format!("line {line}: {problem}"))?;
        cells[0].clone_into(&mut self.first_cell);
        document.push(entry, setup);
        Ok(())
    }

    fn column(&self, name: &str) -> Option<usize> {
        self.header.iter().position(|heading| heading == name)
    }

    /// Pairs the cells with the header's names.
    ///
    /// One version of llama-bench left some names before `cpu_info` out of its header. So a row with
    /// extra cells is aligned at its end, and the columns before `cpu_info` are dropped.
    fn fields(&self, cells: &StringRecord, extra_cells: usize) -> Fields {
        let first_trusted = if extra_cells > 0 { self.column("cpu_info").unwrap_or(0) } else { 0 };
        let values = cells.iter().skip(extra_cells).map(|cell| self.value(cell.trim()));
        self.header.iter().cloned().zip(values).skip(first_trusted).collect()
    }

    /// Where the comma is not the delimiter, it may be the decimal mark of a number.
    fn value(&self, cell: &str) -> Value {
        if self.delimiter != b',' {
            let with_point = cell.replace(',', ".");
            if with_point.parse::<f64>().is_ok() {
                return with_point.into();
            }
        }
        cell.into()
    }
}

fn is_header(cells: &StringRecord) -> bool {
    let has = |name: &str| cells.iter().any(|cell| cell.trim() == name);
    has(RATE_COLUMN) && has("n_gen")
}
