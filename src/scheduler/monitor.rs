//! Tells the telemetry sampler which row is running, and moves its readings into the record.

use std::path::Path;
use std::time::Duration;

use crate::record::{Activity, Effective, Record, TelemetryFacts};
use crate::system::HostMemory;
use crate::telemetry::{Clock, GpuId, Sampler, Subject};
use crate::units::Nanos;

/// The default monitor does nothing, which is what a study without telemetry needs.
#[derive(Default)]
pub(super) struct Monitor {
    sampler: Option<Sampler>,
    /// A resumed record already lists quantities that its sensors could not read. `collect` keeps
    /// this many entries of that list, and replaces the rest with the sampler's current ones.
    earlier_absences: usize,
}

impl Monitor {
    pub fn start(record: &mut Record, interval: Nanos, clock: Clock, nvml: Option<&Path>) -> Self {
        let sampler = Sampler::start(interval, clock, nvml);
        let facts = record.telemetry.get_or_insert_with(|| TelemetryFacts {
            base_available_bytes: HostMemory::read().available,
            absences: Vec::new(),
        });
        Self { sampler: Some(sampler), earlier_absences: facts.absences.len() }
    }

    /// Says what the following readings belong to.
    pub fn label(&self, row: usize, phase: Activity, process: u32, effective: Option<&Effective>) {
        if let Some(sampler) = &self.sampler {
            sampler.enter(Some(Subject { row, phase, process, gpus: gpus(effective) }));
        }
    }

    /// Takes a last reading for the current label. Until the next label, nothing is read.
    pub fn end_interval(&self) {
        if let Some(sampler) = &self.sampler {
            sampler.enter(None);
        }
    }

    /// Adds the readings since the last call to their rows.
    pub fn collect(&self, record: &mut Record) {
        let (Some(sampler), Some(facts)) = (&self.sampler, &mut record.telemetry) else { return };
        facts.absences.truncate(self.earlier_absences);
        facts.absences.extend(sampler.absences());
        for (row, reading) in sampler.take_readings() {
            record.rows[row].telemetry.push(reading);
        }
    }

    /// How long a rig must run without a break for its energy to be measured, with a quarter to spare.
    pub fn energy_window(&self, effective: Option<&Effective>) -> Duration {
        match &self.sampler {
            Some(sampler) => {
                Duration::from_nanos(sampler.energy_window(&gpus(effective)).0).mul_f64(1.25)
            }
            None => Duration::ZERO,
        }
    }
}

/// The name and the PCI id of each GPU that a rig uses.
fn gpus(effective: Option<&Effective>) -> Vec<GpuId> {
    let gpus = effective.into_iter().flat_map(Effective::gpus);
    gpus.filter_map(|gpu| Some(GpuId { name: gpu.device.clone(), pci_id: gpu.pci_id.clone()? }))
        .collect()
}
