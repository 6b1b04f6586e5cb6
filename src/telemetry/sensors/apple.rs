//! Reads the GPU of an Apple chip through IOReport, with the macmon crate.
//!
//! macmon waits for the interval that it measures. So it runs on a thread of its own, which adds up
//! the energy, and a reading takes what that thread has found so far.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Instant;

use super::counter::Counter;
use super::missing::MissingReadings;
use super::sensor::{GpuFacts, Sensor};
use crate::record::{EnergySource, GpuReading, Reading};
use crate::telemetry::subject::{GpuId, Subject};
use crate::units::Joules;

const INTERVAL_MS: u32 = 100;
/// ggml's name for the GPU. It has no PCI address.
const NAME: &str = "MTL0";

#[derive(Default)]
struct Latest {
    gpu: Option<GpuReading>,
    total_microjoules: u64,
    failure: Option<String>,
}

pub struct Apple {
    latest: Arc<Mutex<Latest>>,
    microjoules: Counter,
}

fn lock(latest: &Mutex<Latest>) -> MutexGuard<'_, Latest> {
    latest.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Samples until the sensor is dropped.
fn sample(latest: &Weak<Mutex<Latest>>) -> Result<(), String> {
    let mut sampler = macmon::Sampler::new().map_err(|cause| cause.to_string())?;
    let mut last_time = Instant::now();
    loop {
        let metrics = sampler.get_metrics(INTERVAL_MS).map_err(|cause| cause.to_string())?;
        let seconds = std::mem::replace(&mut last_time, Instant::now()).elapsed().as_secs_f64();
        let Some(latest) = latest.upgrade() else { return Ok(()) };
        let mut latest = lock(&latest);
        let watts = f64::from(metrics.gpu_power);
        latest.total_microjoules += (1e6 * watts * seconds) as u64;
        latest.gpu = Some(GpuReading {
            device: NAME.to_owned(),
            utilization_percent: Some((100.0 * metrics.gpu_active_ratio) as u32),
            power_watts: Some(watts),
            energy_source: Some(EnergySource::Ioreport),
            core_mhz: Some(metrics.gpu_freq_mhz),
            temperature_celsius: metrics.temp.gpu_temp_avg.map(|celsius| celsius as u32),
            ..GpuReading::default()
        });
    }
}

impl Apple {
    pub fn new() -> Self {
        let latest = Arc::new(Mutex::new(Latest::default()));
        let for_thread = Arc::downgrade(&latest);
        std::thread::spawn(move || {
            if let (Err(reason), Some(latest)) = (sample(&for_thread), for_thread.upgrade()) {
                *lock(&latest) = Latest { failure: Some(reason), ..Latest::default() };
            }
        });
        Self { latest, microjoules: Counter::default() }
    }
}

impl Sensor for Apple {
    fn read(&mut self, subject: &Subject, reading: &mut Reading, missing: &mut MissingReadings) {
        if subject.gpus.iter().all(|id| id.name != NAME) {
            return;
        }
        let latest = lock(&self.latest);
        let total = latest.gpu.as_ref().map(|_| latest.total_microjoules);
        let energy_joules = self.microjoules.advance(total).map(|micro| Joules(micro as f64 / 1e6));
        // Even an empty entry tells the next sensor that this GPU is not its own.
        let empty = GpuReading { device: NAME.to_owned(), ..GpuReading::default() };
        reading.gpus.push(GpuReading { energy_joules, ..latest.gpu.clone().unwrap_or(empty) });
        if let Some(reason) = &latest.failure {
            missing.note(&format!("{NAME} energy and all else"), reason);
        }
    }

    fn gpus(&self, _: &mut MissingReadings) -> Vec<GpuId> {
        vec![GpuId { name: NAME.to_owned(), pci_id: String::new() }]
    }

    /// Metal's driver is a part of macOS, whose version the record already has.
    fn gpu_facts(&self, id: &GpuId) -> Option<GpuFacts> {
        let energy_source = lock(&self.latest).failure.is_none().then_some(EnergySource::Ioreport);
        (id.name == NAME).then_some(GpuFacts { energy_source, ..GpuFacts::default() })
    }
}
