//! The energy that a row used: that of its GPUs, plus that of the CPUs if a layer or a part of one
//! ran there.

use super::sensors::CPU_ENERGY;
use crate::record::{Absence, EnergySource, Reading, Record, Row};
use crate::units::{Joules, Nanos};

/// A stretch counts only if timed steps fill this share of it. Otherwise much of its energy went to
/// waiting, or to a pass that was never finished.
const LEAST_BUSY_SHARE: f64 = 0.9;

/// The energy used during a row's timed work. It is that of whole devices, and so includes their
/// idle draw and what other processes did on them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Energy {
    pub joules: Joules,
    /// The tokens, of all sequences together, that the energy was spent on.
    pub tokens: u64,
    /// The time during which the energy was spent.
    pub window: Nanos,
    /// The least precise of the sensors that contributed.
    pub source: EnergySource,
    pub includes_cpu: bool,
}

/// The devices whose energy counts for a row.
struct Devices<'a> {
    gpus: Vec<&'a str>,
    includes_cpu: bool,
    /// A GPU is on the same chip as the CPU.
    is_unified: bool,
}

impl Devices<'_> {
    /// Returns the energy that the devices used in one reading's interval, and the least precise
    /// of its sources. Returns `None` if any device's energy is missing.
    fn energy_in(&self, reading: &Reading) -> Option<(Joules, EnergySource)> {
        // For a GPU on the CPU's chip, amdgpu tells the power of both together.
        let is_amd =
            reading.gpus.iter().any(|gpu| gpu.energy_source == Some(EnergySource::AmdgpuPower));
        let adds_cpu = self.includes_cpu && !(self.is_unified && is_amd);
        let mut joules = if adds_cpu { reading.host.energy_joules?.0 } else { 0.0 };
        // Sources are ordered from the most precise, which is the CPU's RAPL counter.
        let mut source = EnergySource::Rapl;
        for name in &self.gpus {
            let gpu = reading.gpus.iter().find(|gpu| gpu.device == *name)?;
            joules += gpu.energy_joules?.0;
            source = source.max(gpu.energy_source?);
        }
        Some((Joules(joules), source))
    }

    /// Says why the devices' energy could not be read.
    fn reason_for_no_energy(&self, missing_readings: &[Absence]) -> String {
        for missing in missing_readings.iter().rev() {
            let quantity = &missing.quantity;
            let is_of_cpu = self.includes_cpu && quantity == CPU_ENERGY;
            let is_of_gpu =
                self.gpus.iter().any(|gpu| quantity.starts_with(&format!("{gpu} energy")));
            if is_of_cpu || is_of_gpu {
                return missing.reason.clone();
            }
        }
        format!("there is no energy sensor for {}", self.gpus.join(", "))
    }
}

/// A run of a row's readings with no gap between them. Rows take turns, so a row has several.
struct Stretch {
    energy: Energy,
    /// The part of the stretch that was spent in timed steps.
    busy: Nanos,
}

impl Stretch {
    /// Returns `None` if any of the readings lacks a device's energy.
    fn of(readings: &[&Reading], row: &Row, devices: &Devices) -> Option<Self> {
        let first = readings.first()?;
        let start = first.start();
        let end = readings.last()?.at_ns;
        let (_, source) = devices.energy_in(first)?;

        let mut joules = Joules(0.0);
        for reading in readings {
            let (used, _) = devices.energy_in(reading)?;
            joules.0 += used.0;
        }
        let mut tokens = 0;
        let mut busy = Nanos::ZERO;
        for span in row.passes.iter().flatten() {
            if start < span.at_ns && span.at_ns <= end {
                tokens += u64::from(span.tokens.0) * u64::from(row.settings.n_parallel);
                busy += span.time_ns;
            }
        }
        let includes_cpu = devices.includes_cpu;
        let energy = Energy { joules, tokens, window: end - start, source, includes_cpu };
        Some(Self { energy, busy })
    }

    fn is_usable(&self) -> bool {
        let Energy { joules, window, source, .. } = self.energy;
        window >= source.least_window()
            && self.busy.seconds() >= LEAST_BUSY_SHARE * window.seconds()
            && joules.0 > 0.0
    }
}

impl Energy {
    /// Adds up the stretches of the row's timed work that have no gap, have a reading for every
    /// device, and are long enough for the sensor. The error says why there is no figure.
    pub fn of(record: &Record, row: &Row) -> Result<Self, String> {
        let telemetry = record.telemetry.as_ref().ok_or("telemetry was off")?;
        let effective = match &row.effective {
            Some(effective) if row.estimate(None).is_some() => effective,
            _ => return Err("the row has no result".into()),
        };
        let devices = Devices {
            gpus: effective.gpus().map(|gpu| gpu.device.as_str()).collect(),
            includes_cpu: effective.computes_on_cpu(),
            is_unified: effective.gpus().any(|gpu| gpu.is_unified),
        };
        let timed: Vec<_> = row.telemetry.iter().filter(|reading| reading.is_timed()).collect();

        let mut total: Option<Self> = None;
        let mut source_of_short_stretch = None;
        for readings in timed.chunk_by(|earlier, later| earlier.at_ns == later.start()) {
            let Some(stretch) = Stretch::of(readings, row, &devices) else { continue };
            if !stretch.is_usable() {
                source_of_short_stretch = Some(stretch.energy.source);
            } else if let Some(total) = &mut total {
                total.joules.0 += stretch.energy.joules.0;
                total.tokens += stretch.energy.tokens;
                total.window += stretch.energy.window;
            } else {
                total = Some(stretch.energy);
            }
        }

        if let Some(total) = total {
            return Ok(total);
        }
        match source_of_short_stretch {
            Some(source) => Err(format!(
                "the window is too short: the sensor needs {} s of unbroken work",
                source.least_window().seconds()
            )),
            None => Err(devices.reason_for_no_energy(&telemetry.absences)),
        }
    }

    /// Names the sensors that were used, such as "nvml-counter+rapl".
    pub(crate) fn sources(&self) -> String {
        let includes_gpu = self.source != EnergySource::Rapl;
        if includes_gpu && self.includes_cpu {
            format!("{}+{}", self.source, EnergySource::Rapl)
        } else {
            self.source.to_string()
        }
    }

    /// The energy for one token. With several sequences, each sequence's tokens count.
    pub fn per_token(&self) -> Joules {
        Joules(self.joules.0 / self.tokens as f64)
    }
}
