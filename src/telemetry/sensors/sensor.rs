//! The trait that every sensor implements.

use super::missing::MissingReadings;
use crate::record::{EnergySource, Reading};
use crate::telemetry::subject::{GpuId, Subject};

pub trait Sensor: Send {
    /// Fills in this sensor's fields of `reading`. For each quantity that it cannot read, the sensor
    /// leaves the field empty, and notes the reason in `missing`.
    fn read(&mut self, subject: &Subject, reading: &mut Reading, missing: &mut MissingReadings);

    /// Lists the GPUs that this sensor can read.
    fn gpus(&self, _missing: &mut MissingReadings) -> Vec<GpuId> {
        Vec::new()
    }

    /// Returns `None` unless this sensor reads that GPU.
    fn gpu_facts(&self, _gpu: &GpuId) -> Option<GpuFacts> {
        None
    }

    fn measures_cpu_energy(&self) -> bool {
        false
    }
}

/// What a sensor knows about a GPU that does not change during a run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuFacts {
    pub driver: Option<String>,
    pub power_limit_watts: Option<f64>,
    pub energy_source: Option<EnergySource>,
}
