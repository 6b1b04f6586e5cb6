//! The limit on the size of a study.

use crate::error::{Error, Result};

/// The most rows in one study.
pub const MAX_ROWS: usize = 4096;

pub(crate) fn check_row_count(rows: usize) -> Result<()> {
    match rows {
        0 => Err(Error::Usage("there is nothing to measure".into())),
        1..=MAX_ROWS => Ok(()),
        _ => Err(Error::Usage(format!(
            "these lists make more than {MAX_ROWS} rows, which is the limit"
        ))),
    }
}
