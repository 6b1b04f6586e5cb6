//! What was read from one result file. `readers.rs` does the reading.

use std::collections::HashMap;
use std::rc::Rc;

use super::audit::Audit;
use super::entry::Entry;
use super::setup::Setup;
use crate::record::{Record, Redactor};

#[derive(Default)]
pub struct Document {
    /// The file's path, with user and host names masked.
    pub name: String,
    pub entries: Vec<Entry>,
    /// What the user should know about the file, such as rows that were left out.
    pub notes: Vec<String>,
    /// The whole record, if llm-dyno wrote the file. A record holds much more than the entries do.
    pub record: Option<Record>,
    /// The findings of `show --check`. This is `None` if no check was asked for.
    pub audit: Option<Audit>,
    /// Maps each set-up, as it was read, to its copy with user and host names masked. Most rows
    /// repeat the set-up of an earlier row, so the copy is made once and shared.
    masked_setups: HashMap<Setup, Rc<Setup>>,
}

/// What a reader made of its input. A reader that knows the format but finds a fault in the input
/// returns an error message instead.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// The input is in this reader's format, and its results were added to the document.
    Read,
    /// The input is not in this reader's format, so the next reader should be tried.
    OtherFormat,
}

impl Document {
    /// Adds a note, unless the same note is already there.
    pub(super) fn note(&mut self, note: impl Into<String>) {
        let note = note.into();
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// Adds an entry and gives it its set-up. User and host names are masked in both.
    pub(super) fn push(&mut self, mut entry: Entry, setup: Setup) {
        let redactor = Redactor::for_this_machine();
        let mask = |setup: &Setup| {
            let masked = setup.iter().map(|(&key, value)| (key, redactor.setting(key, value)));
            Rc::new(Setup::from_iter(masked))
        };
        entry.setup = self.masked_setups.entry(setup).or_insert_with_key(mask).clone();
        if let Some(model) = &mut entry.model {
            *model = redactor.text(model);
        }
        if let Some(error) = &mut entry.error {
            *error = redactor.text(error);
        }
        self.entries.push(entry);
    }
}
