//! What a running study tells its caller.

use crate::error::Result;
use crate::record::Record;

/// Follows a study, to save its record or to show its progress.
///
/// The methods are called only between samples, so their time is in no measurement. An error from
/// one ends the study with that error.
pub trait Observer {
    /// Every model has passed its checks, and the first weights are about to be loaded.
    fn started(&mut self, _record: &Record) -> Result<()> {
        Ok(())
    }

    /// The record has grown, and can be saved as it is. This comes whenever rows have finished,
    /// and between turns or rounds about once a second.
    fn checkpoint(&mut self, _record: &Record) -> Result<()> {
        Ok(())
    }

    /// A row has its result, or has failed. `checkpoint` has just been called with that outcome.
    fn row_finished(&mut self, _record: &Record, _row: usize) -> Result<()> {
        Ok(())
    }

    /// A row of a sweep gets a turn. `under_way` is for showing progress: it is the sum, over the
    /// unfinished rows, of the share of each that is done.
    fn turn_started(&mut self, _record: &Record, _row: usize, _under_way: f64) -> Result<()> {
        Ok(())
    }

    /// Every row that takes turns has had its share of a round of `compare`, `tune` or `profile`,
    /// or of a repetition of `run`.
    fn round_finished(&mut self, _record: &Record) -> Result<()> {
        Ok(())
    }
}

/// For a caller that wants only the final record.
pub(crate) struct Unobserved;

impl Observer for Unobserved {}

/// Calls a function after each round.
pub(crate) struct EachRound<F>(pub F);

impl<F: FnMut(&Record) -> Result<()>> Observer for EachRound<F> {
    fn round_finished(&mut self, record: &Record) -> Result<()> {
        self.0(record)
    }
}
