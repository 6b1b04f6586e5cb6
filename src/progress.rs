//! Progress bars and messages on stderr, for long steps such as downloading or quantizing.

use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::units::Bytes;

/// Whether long steps report their progress on stderr.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Progress {
    #[default]
    Hidden,
    /// A terminal shows progress bars. If stderr is a file or a pipe, each long step writes a line.
    Shown,
}

impl Progress {
    /// Writes a line to stderr, unless progress is hidden.
    pub(crate) fn note(self, text: impl Display) {
        if self == Self::Shown {
            // A closed stderr is no reason to stop working.
            let _ = writeln!(std::io::stderr(), "{text}");
        }
    }

    /// Makes a bar from one of indicatif's templates. It shows only on a terminal, and disappears
    /// when it is dropped.
    pub(crate) fn bar(self, template: &str, length: u64) -> ProgressBar {
        if self == Self::Hidden {
            return ProgressBar::hidden();
        }
        let style = ProgressStyle::with_template(template).expect("our templates are valid");
        ProgressBar::new(length).with_style(style).with_finish(ProgressFinish::AndClear)
    }

    /// Makes a bar that counts bytes up to `total`, and estimates the time that is left.
    pub(crate) fn bytes(self, label: String, total: Bytes) -> ProgressBar {
        self.bar("{msg} {wide_bar} {binary_bytes}/{binary_total_bytes}, {eta} left", total.0)
            .with_message(label)
    }

    /// Announces a long step. A terminal gets a bar, or a spinner if `total` is unknown. A log
    /// cannot show either, so it gets the label as a line.
    pub(crate) fn step(self, label: String, total: Option<Bytes>) -> ProgressBar {
        if !std::io::stderr().is_terminal() {
            self.note(&label);
        }
        if let Some(total) = total {
            return self.bytes(label, total);
        }
        let spinner = self.bar("{msg} {spinner} {elapsed}", 0).with_message(label);
        spinner.enable_steady_tick(Duration::from_millis(200));
        spinner
    }
}
