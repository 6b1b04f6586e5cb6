//! The formats of llama.cpp's `llama-bench`: JSON, CSV, SQL and a Markdown table. `llm-dyno bench`
//! writes the same fields, followed by its own, and the readers take the files of both tools.

mod headings;
pub(super) mod read;
pub(super) mod read_csv;
pub(super) mod read_table;
mod write;
mod write_csv;
mod write_sql;

pub(crate) use headings::HEADINGS;
pub(crate) use write::{conditions, cpu_mask, external_build};
pub use write::{row_fields, rows, settings};
pub use write_csv::csv;
pub use write_sql::sql;
