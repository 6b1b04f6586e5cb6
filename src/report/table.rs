//! A Markdown table that also reads well on a terminal.

use std::borrow::Cow;
use std::fmt;

/// One very long cell does not pad every other row.
const WIDEST: usize = 120;

#[derive(Default, serde::Serialize)]
pub struct Table {
    columns: Vec<Column>,
}

#[derive(serde::Serialize)]
struct Column {
    /// The heading, then a cell for each row.
    cells: Vec<String>,
    is_right_aligned: bool,
}

/// Text that can neither break a line nor steer a terminal.
pub fn plain(text: &str) -> String {
    text.chars().map(|character| if character.is_control() { ' ' } else { character }).collect()
}

pub(super) fn escape(text: &str) -> Cow<'_, str> {
    let is_markup = |character: char| matches!(character, '\\' | '|' | '<' | '[' | '`' | '*');
    if !text.contains(|it: char| it.is_control() || is_markup(it)) {
        return text.into();
    }
    plain(text)
        .chars()
        .flat_map(|it| is_markup(it).then_some('\\').into_iter().chain([it]))
        .collect()
}

impl Table {
    pub fn left(
        &mut self,
        heading: &str,
        cells: impl IntoIterator<Item = impl ToString>,
    ) -> &mut Self {
        let cells = cells.into_iter().map(|cell| cell.to_string());
        self.columns.push(Column {
            cells: std::iter::once(heading.to_owned()).chain(cells).collect(),
            is_right_aligned: false,
        });
        self
    }

    pub fn right(
        &mut self,
        heading: &str,
        cells: impl IntoIterator<Item = impl ToString>,
    ) -> &mut Self {
        self.left(heading, cells).columns.last_mut().expect("it was just added").is_right_aligned =
            true;
        self
    }

    /// The last row's cells that differ from the first's, each after its heading.
    pub(super) fn changes(&self) -> Vec<String> {
        let change = |column: &Column| match &column.cells[..] {
            [heading, first, .., last] if first != last => Some(format!("{heading} {last}")),
            _ => None,
        };
        self.columns.iter().filter_map(change).collect()
    }

    /// Adds the column only if some row has a value for it.
    pub fn sparse(
        &mut self,
        heading: &str,
        cells: impl IntoIterator<Item = Option<impl ToString>>,
    ) -> &mut Self {
        let cells: Vec<_> = cells.into_iter().collect();
        if cells.iter().any(Option::is_some) {
            self.right(heading, cells.into_iter().map(super::or_absent))
        } else {
            self
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let widths: Vec<_> = self
            .columns
            .iter()
            .map(|column| {
                column
                    .cells
                    .iter()
                    .map(|cell| escape(cell).chars().count())
                    .fold(2, usize::max)
                    .min(WIDEST)
            })
            .collect();
        for line in 0..self.columns.first().map_or(0, |column| column.cells.len()) {
            for (column, &width) in self.columns.iter().zip(&widths) {
                let cell = escape(&column.cells[line]);
                let padding = " ".repeat(width.saturating_sub(cell.chars().count()));
                if column.is_right_aligned {
                    write!(f, "| {padding}{cell} ")
                } else {
                    write!(f, "| {cell}{padding} ")
                }?;
            }
            writeln!(f, "|")?;
            if line == 0 {
                for (column, &width) in self.columns.iter().zip(&widths) {
                    write!(
                        f,
                        "| {}{} ",
                        "-".repeat(width - 1),
                        if column.is_right_aligned { ':' } else { '-' }
                    )?;
                }
                writeln!(f, "|")?;
            }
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
        table.left("name", ["a|b\n<i>"]).right("n", [7]).sparse("none", [None::<u8>]);
        assert_eq!(
            table.to_string(),
            "| name      |  n |\n| --------- | -: |\n| a\\|b \\<i> |  7 |\n"
        );
    }
}
