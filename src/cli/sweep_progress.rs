//! Shows how far a sweep has come.

use super::output::say;
use super::recorder::Recorder;
use crate::error::Result;
use crate::progress::Progress;
use crate::record::{Record, Status};
use crate::report;
use crate::study::Observer;

/// The bar counts in whole numbers, so each row is split into this many steps to show partial
/// progress.
const STEPS_PER_ROW: f64 = 100.0;

/// An observer that moves the recorder's progress bar, and passes checkpoints on to the recorder.
pub struct SweepProgress<'a> {
    recorder: &'a mut Recorder,
    /// The number of rows that were already finished when the sweep was resumed.
    finished_before: usize,
    /// Whether `--progress` was given.
    prints_each_row: bool,
}

impl<'a> SweepProgress<'a> {
    pub fn new(recorder: &'a mut Recorder, record: &Record, prints_each_row: bool) -> Self {
        let finished_before = finished_rows(record);
        let steps = (record.rows.len() - finished_before) as f64 * STEPS_PER_ROW;
        recorder.bar = Progress::Shown.bar("{bar:24} {eta} left, {wide_msg}", steps as u64);
        Self { recorder, finished_before, prints_each_row }
    }
}

fn finished_rows(record: &Record) -> usize {
    record.rows.iter().filter(|row| row.status != Status::Pending).count()
}

impl Observer for SweepProgress<'_> {
    fn started(&mut self, record: &Record) -> Result<()> {
        self.recorder.started(record)
    }

    fn checkpoint(&mut self, record: &Record) -> Result<()> {
        self.recorder.checkpoint(record)
    }

    fn turn_started(&mut self, record: &Record, row: usize, under_way: f64) -> Result<()> {
        // `under_way` sums the finished fractions of the rows that are still being measured.
        let rows_done = (finished_rows(record) - self.finished_before) as f64 + under_way;
        self.recorder.bar.set_position((rows_done * STEPS_PER_ROW) as u64);
        self.recorder.bar.set_message(report::plain(&report::bench::label(record, row)));
        Ok(())
    }

    fn row_finished(&mut self, record: &Record, row: usize) -> Result<()> {
        if self.prints_each_row {
            let label = report::plain(&report::bench::label(record, row));
            self.recorder.bar.suspend(|| say(&label, report::bench::rate(&record.rows[row])));
        }
        Ok(())
    }
}
