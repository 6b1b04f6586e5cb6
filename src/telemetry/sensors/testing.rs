//! Helpers for testing a sensor on files that imitate the system's.

use std::path::Path;

use super::missing::MissingReadings;
use super::sensor::Sensor;
use crate::record::{Activity, HostReading, Reading};
use crate::telemetry::subject::Subject;

/// Writes a file, and creates the folders above it.
pub fn write_file(path: &Path, text: &str) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, text).unwrap();
}

/// Takes one reading, and returns the part of it that is about the whole machine.
pub fn read_host(sensor: &mut impl Sensor) -> HostReading {
    let mut reading = Reading::default();
    let subject = Subject { row: 0, phase: Activity::Decode, process: 0, gpus: Vec::new() };
    sensor.read(&subject, &mut reading, &mut MissingReadings::default());
    reading.host
}
