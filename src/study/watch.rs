//! Tells the sampler what runs, and files its readings in the record.

use std::time::Duration;

use super::Runner;
use crate::record::{Activity, Effective, HostMemory, Record, TelemetryFacts};
use crate::telemetry::{Clock, Sampler, Subject};
use crate::units::Nanos;

/// Does nothing where telemetry is off.
pub struct Watch {
    sampler: Option<Sampler>,
    /// Those of an earlier run of this sweep.
    earlier_absences: usize,
}

fn gpus(effective: Option<&Effective>) -> Vec<(String, String)> {
    let gpus = effective.into_iter().flat_map(Effective::gpus);
    gpus.filter_map(|gpu| Some((gpu.device.clone(), gpu.pci_id.clone()?))).collect()
}

impl Watch {
    pub fn start(
        record: &mut Record,
        interval: Option<Nanos>,
        clock: Clock,
        runner: &Runner,
    ) -> Self {
        let sampler = interval
            .map(|interval| Sampler::start(interval, clock, runner.nvml_library.as_deref()));
        if sampler.is_some() {
            record.telemetry.get_or_insert_with(|| TelemetryFacts {
                base_available_bytes: HostMemory::read().available,
                absences: Vec::new(),
            });
        }
        Self {
            sampler,
            earlier_absences: record.telemetry.as_ref().map_or(0, |facts| facts.absences.len()),
        }
    }

    pub fn enter(&self, row: usize, phase: Activity, process: u32, effective: Option<&Effective>) {
        if let Some(sampler) = &self.sampler {
            sampler.enter(Some(Subject { row, phase, process, gpus: gpus(effective) }));
        }
    }

    /// Ends the current interval, and begins none.
    pub fn rest(&self) {
        self.sampler.iter().for_each(|sampler| sampler.enter(None));
    }

    pub fn file(&self, record: &mut Record) {
        let (Some(sampler), Some(facts)) = (&self.sampler, &mut record.telemetry) else { return };
        facts.absences.truncate(self.earlier_absences);
        facts.absences.extend(sampler.absences());
        for (row, reading) in sampler.take_readings() {
            record.rows[row].telemetry.push(reading);
        }
    }

    /// How long a row must run unbroken for its energy to be measured, with some to spare.
    pub fn least_run(&self, effective: Option<&Effective>) -> Duration {
        let window = self.sampler.as_ref().map(|sampler| sampler.energy_window(&gpus(effective)));
        Duration::from_nanos(window.unwrap_or_default().0).mul_f64(1.25)
    }
}
