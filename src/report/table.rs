//! A Markdown table that also reads well on a terminal. It is built column by column.

use std::borrow::Cow;
use std::fmt;

use super::cells::or_absent;

/// Cells are padded to at most this width, so that one very long cell does not widen every line.
const WIDEST: usize = 120;
/// The line below the headings needs room for `-:`.
const NARROWEST: usize = 2;

/// The HTML page's template reads a table through its `Serialize`.
#[derive(Default, serde::Serialize)]
pub struct Table {
    columns: Vec<Column>,
}

#[derive(serde::Serialize)]
struct Column {
    /// The first cell is the heading. Then comes a cell for each row.
    cells: Vec<String>,
    is_right_aligned: bool,
}

/// Replaces control characters with spaces, so that text from a file or a model can neither break a
/// line nor send commands to the terminal.
pub fn plain(text: &str) -> String {
    text.chars().map(|character| if character.is_control() { ' ' } else { character }).collect()
}

/// Makes text `plain`, and puts a backslash before each character that Markdown would interpret.
pub(super) fn escape(text: &str) -> Cow<'_, str> {
    let is_markup = |character: char| matches!(character, '\\' | '|' | '<' | '[' | '`' | '*');
    if !text.contains(|character: char| character.is_control() || is_markup(character)) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::new();
    for character in plain(text).chars() {
        if is_markup(character) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    Cow::Owned(escaped)
}

impl Table {
    /// Adds a left-aligned column.
    pub fn left(&mut self, heading: &str, cells: impl IntoIterator<Item = impl ToString>) {
        self.columns.push(Column { cells: with_heading(heading, cells), is_right_aligned: false });
    }

    /// Adds a right-aligned column.
    pub fn right(&mut self, heading: &str, cells: impl IntoIterator<Item = impl ToString>) {
        self.columns.push(Column { cells: with_heading(heading, cells), is_right_aligned: true });
    }

    /// Adds a right-aligned column, but only if at least one row has a value for it.
    pub fn optional(
        &mut self,
        heading: &str,
        cells: impl IntoIterator<Item = Option<impl ToString>>,
    ) {
        let cells = Vec::from_iter(cells);
        if cells.iter().any(Option::is_some) {
            self.right(heading, cells.into_iter().map(or_absent));
        }
    }

    /// Returns `HEADING CELL` for each column in which the last row differs from the first.
    pub(super) fn changes(&self) -> Vec<String> {
        let mut changes = Vec::new();
        for column in &self.columns {
            if let [heading, first, .., last] = column.cells.as_slice()
                && first != last
            {
                changes.push(format!("{heading} {last}"));
            }
        }
        changes
    }

    /// Writes the cells at `index`, where index 0 is the headings.
    fn write_line(&self, f: &mut fmt::Formatter, index: usize, widths: &[usize]) -> fmt::Result {
        for (column, width) in self.columns.iter().zip(widths) {
            let cell = escape(&column.cells[index]);
            let padding = " ".repeat(width.saturating_sub(cell.chars().count()));
            if column.is_right_aligned {
                write!(f, "| {padding}{cell} ")?;
            } else {
                write!(f, "| {cell}{padding} ")?;
            }
        }
        writeln!(f, "|")
    }

    fn write_separator(&self, f: &mut fmt::Formatter, widths: &[usize]) -> fmt::Result {
        for (column, width) in self.columns.iter().zip(widths) {
            let last = if column.is_right_aligned { ':' } else { '-' };
            write!(f, "| {}{last} ", "-".repeat(width - 1))?;
        }
        writeln!(f, "|")
    }
}

fn with_heading(heading: &str, cells: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    let cells = cells.into_iter().map(|cell| cell.to_string());
    std::iter::once(heading.to_owned()).chain(cells).collect()
}

impl Column {
    fn width(&self) -> usize {
        let longest = self.cells.iter().map(|cell| escape(cell).chars().count()).max();
        longest.unwrap_or(0).clamp(NARROWEST, WIDEST)
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(first_column) = self.columns.first() else { return Ok(()) };
        let widths = Vec::from_iter(self.columns.iter().map(Column::width));
        self.write_line(f, 0, &widths)?;
        self.write_separator(f, &widths)?;
        for index in 1..first_column.cells.len() {
            self.write_line(f, index, &widths)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_in_its_cell() {
        let mut table = Table::default();
        table.left("name", ["a|b\n<i>"]);
        table.right("n", [7]);
        table.optional("none", [None::<u8>]);
        assert_eq!(
            table.to_string(),
            "| name      |  n |\n| --------- | -: |\n| a\\|b \\<i> |  7 |\n"
        );
    }
}
