//! The trait that every sensor implements.

use super::missing::MissingReadings;
use crate::record::Reading;
use crate::telemetry::subject::{GpuId, Subject};
use crate::units::Nanos;

pub trait Sensor: Send {
    /// Fills in this sensor's fields of `reading`. For each quantity that it cannot read, the sensor
    /// leaves the field empty, and notes the reason in `missing`.
    fn read(&mut self, subject: &Subject, reading: &mut Reading, missing: &mut MissingReadings);

    /// Lists the GPUs that this sensor can read.
    fn gpus(&self, _missing: &mut MissingReadings) -> Vec<GpuId> {
        Vec::new()
    }

    /// Returns how long work must run without a break for this sensor to measure these GPUs' energy.
    fn energy_window(&self, _gpus: &[GpuId]) -> Nanos {
        Nanos::ZERO
    }
}
