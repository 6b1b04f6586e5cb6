//! Which settings `tune` recommends. This is decided by the final alone, in which the best
//! candidates and the default settings took turns.

use crate::record::row::Row;
use crate::record::top_level::Record;
use crate::record::tuning::{Fate, Tuning};
use crate::stats::{Ratio, Verdict};

/// A candidate that has a rate from the final.
#[derive(Clone, Copy)]
struct Finalist<'a> {
    /// An index into the tuning's candidates.
    candidate: usize,
    /// The row with its samples from the final.
    row: &'a Row,
}

impl Tuning {
    /// Returns the index of the candidate that was fastest in the final, and its row from the
    /// final. Its lead may be due to chance, so [`Tuning::recommended`] says which settings to use.
    pub fn best<'a>(&self, record: &'a Record) -> Option<(usize, &'a Row)> {
        let fastest = self.fastest(&self.finalists(record))?;
        Some((fastest.candidate, fastest.row))
    }

    /// Returns the row of the fastest finalist that is shown to beat the default settings. If there
    /// is none, it returns the row of the defaults. The result is `None` if every candidate failed.
    pub fn recommended<'a>(&self, record: &'a Record) -> Option<&'a Row> {
        let mut finalists = self.finalists(record);
        let fastest = self.fastest(&finalists)?;
        let defaults = record.rows.get(self.defaults)?;
        if defaults.mean_rate().is_none() {
            // The defaults failed, so there is nothing to beat.
            return Some(fastest.row);
        }
        finalists.retain(|finalist| self.beats(finalist.row, defaults));
        match self.fastest(&finalists) {
            Some(winner) => Some(winner.row),
            None => Some(defaults),
        }
    }

    /// Returns the rate of the recommended settings divided by that of the defaults. It is `None`
    /// if the defaults failed, or if they are themselves recommended.
    pub fn gain(&self, record: &Record) -> Option<Ratio> {
        let recommended = self.recommended(record)?;
        let defaults = record.rows.get(self.defaults)?;
        if std::ptr::eq(recommended, defaults) {
            return None;
        }
        self.rules.ratio(recommended, defaults)
    }

    /// Whether the final shows `row` to be faster than `other`. The verdict usually leaves out
    /// stalls, while the mean rates in the table include them, so both must agree.
    pub(super) fn beats(&self, row: &Row, other: &Row) -> bool {
        self.rules.verdict(row, other) == Verdict::Faster && row.mean_rate() > other.mean_rate()
    }

    fn finalists<'a>(&self, record: &'a Record) -> Vec<Finalist<'a>> {
        let mut finalists = Vec::new();
        for (index, candidate) in self.candidates.iter().enumerate() {
            if let Fate::Finalist(final_row) = candidate.fate
                && let Some(row) = record.rows.get(final_row)
                && row.mean_rate().is_some()
            {
                finalists.push(Finalist { candidate: index, row });
            }
        }
        finalists
    }

    fn fastest<'a>(&self, finalists: &[Finalist<'a>]) -> Option<Finalist<'a>> {
        let (mut fastest, others) = finalists.split_first()?;
        for finalist in others {
            if self.rules.ratio(finalist.row, fastest.row).is_some_and(|ratio| ratio.value > 1.0) {
                fastest = finalist;
            }
        }
        Some(*fastest)
    }
}
