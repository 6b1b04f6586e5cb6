//! Tells the telemetry sampler which row is running, and moves its readings into the record.

use std::path::Path;
use std::time::Duration;

use crate::record::{Activity, Effective, Placed, Record, TelemetryFacts};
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
    /// It is zero if any of its devices has no sensor, since no length would then give a figure.
    pub fn energy_window(&self, effective: Option<&Effective>) -> Duration {
        let (Some(sampler), Some(effective)) = (&self.sampler, effective) else {
            return Duration::ZERO;
        };
        let mut longest = Nanos::ZERO;
        for gpu in effective.gpus() {
            match gpu_id(gpu).and_then(|id| sampler.gpu_facts(&id).energy_source) {
                Some(source) => longest = longest.max(source.least_window()),
                None => return Duration::ZERO,
            }
        }
        if longest > Nanos::ZERO && effective.computes_on_cpu() && !sampler.measures_cpu_energy() {
            return Duration::ZERO;
        }
        Duration::from_nanos(longest.0).mul_f64(1.25)
    }

    /// Notes a GPU's driver and power limit, as they are now.
    pub fn describe(&self, gpu: &mut Placed) {
        if let (Some(sampler), Some(id)) = (&self.sampler, gpu_id(gpu)) {
            let facts = sampler.gpu_facts(&id);
            (gpu.driver, gpu.power_limit_watts) = (facts.driver, facts.power_limit_watts);
        }
    }
}

/// Returns `None` for a device that no sensor could find, such as an RPC server's.
fn gpu_id(gpu: &Placed) -> Option<GpuId> {
    let is_apple = gpu.device.starts_with("MTL");
    let pci_id = gpu.pci_id.clone().or(is_apple.then(String::new))?;
    Some(GpuId { name: gpu.device.clone(), pci_id })
}

fn gpus(effective: Option<&Effective>) -> Vec<GpuId> {
    effective.into_iter().flat_map(Effective::gpus).filter_map(gpu_id).collect()
}
