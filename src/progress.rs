//! Progress on stderr.

use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::units::Bytes;

/// Whether long steps say so on stderr.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Progress {
    #[default]
    Hidden,
    /// Bars on a terminal, and a line for each long step elsewhere.
    Shown,
}

impl Progress {
    pub(crate) fn note(self, text: impl Display) {
        if self == Self::Shown {
            // A closed stderr is no reason to stop working.
            let _ = writeln!(std::io::stderr(), "{text}");
        }
    }

    /// A bar that shows only on a terminal, and goes when dropped.
    pub(crate) fn bar(self, template: &str, length: u64) -> ProgressBar {
        if self == Self::Hidden {
            return ProgressBar::hidden();
        }
        let style = ProgressStyle::with_template(template).expect("our templates are valid");
        ProgressBar::new(length).with_style(style).with_finish(ProgressFinish::AndClear)
    }

    pub(crate) fn bytes(self, label: String, total: Bytes) -> ProgressBar {
        self.bar("{msg} {wide_bar} {binary_bytes}/{binary_total_bytes}, {eta} left", total.0)
            .with_message(label)
    }

    /// A step that is worth a line in a log too. Its length may be unknown.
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
