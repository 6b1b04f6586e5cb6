//! Keeps the reasons why quantities could not be read, to explain a record's empty fields.

use std::fmt::Display;

use crate::record::Absence;
use crate::units::Nanos;

/// The reason that is given on other systems for a quantity that only Linux tells.
#[cfg(not(target_os = "linux"))]
pub const ONLY_LINUX: &str = "it is read only on Linux";

#[derive(Default)]
pub struct MissingReadings {
    /// The time of the reading that is being taken.
    pub now: Nanos,
    /// There is one entry for each quantity and reason, however often that occurred.
    pub entries: Vec<Absence>,
}

impl MissingReadings {
    /// Works like `Result::ok`, but notes an error as the reason why `quantity` is missing.
    pub fn ok_or_note<T>(&mut self, quantity: &str, result: Result<T, impl Display>) -> Option<T> {
        match result {
            Ok(value) => Some(value),
            Err(reason) => {
                self.note(quantity, &reason.to_string());
                None
            }
        }
    }

    /// Notes that `quantity` is missing from the current reading.
    pub fn note(&mut self, quantity: &str, reason: &str) {
        for entry in &mut self.entries {
            if entry.quantity == quantity && entry.reason == reason {
                entry.last_ns = self.now;
                return;
            }
        }
        self.entries.push(Absence {
            quantity: quantity.to_owned(),
            reason: reason.to_owned(),
            first_ns: self.now,
            last_ns: self.now,
        });
    }
}
