//! Reads NVIDIA GPUs through NVML, the driver's management library, which nvidia-smi also uses.
//!
//! NVML does not number the GPUs as CUDA does, so a GPU is found by its address on the PCI bus.

use std::collections::BTreeSet;
use std::path::Path;

use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::counter::Counter;
use super::missing::MissingReadings;
use super::power::PowerIntegrator;
use super::sensor::{GpuFacts, Sensor};
use crate::record::{EnergySource, GpuReading, Reading};
use crate::telemetry::subject::{GpuId, Subject};
use crate::units::{Bytes, Joules, Nanos};

pub struct Nvidia {
    /// The library, or the reason why it could not be loaded.
    library: Result<Nvml, String>,
    gpus: Vec<Gpu>,
}

/// What is kept about one GPU from one reading to the next.
struct Gpu {
    nvml_index: u32,
    pci_id: String,
    /// The memory that was in use when the sensor started, before any model was loaded.
    base_bytes: Option<Bytes>,
    energy_source: Option<EnergySource>,
    millijoules: Counter,
    power: PowerIntegrator,
    base_utilization_percent: Option<u32>,
    /// Every process that has run an engine of ours on this GPU.
    own_processes: BTreeSet<u32>,
    /// The time of the latest sample of a process's utilization, in NVML's microseconds.
    last_sample_time: Option<u64>,
}

impl Nvidia {
    /// `path` is that of a library to load in place of the driver's.
    pub fn new(path: Option<&Path>) -> Self {
        let library = match path {
            Some(path) => Nvml::builder().lib_path(path.as_os_str()).init(),
            None => Nvml::init(),
        };
        let library = library.map_err(|cause| match cause {
            NvmlError::LibloadingError(_) => "no NVIDIA driver is installed".to_owned(),
            other => other.to_string(),
        });
        let mut gpus = Vec::new();
        if let Ok(nvml) = &library {
            for index in 0..nvml.device_count().unwrap_or(0) {
                if let Ok(gpu) = Gpu::new(nvml, index) {
                    gpus.push(gpu);
                }
            }
        }
        Self { library, gpus }
    }

    /// Reads one GPU. The error is the reason why nothing at all could be read from it.
    fn read_gpu(
        &mut self,
        id: &GpuId,
        process_id: u32,
        interval: Nanos,
        missing: &mut MissingReadings,
    ) -> Result<GpuReading, String> {
        // Under any other name than CUDA's, the GPU may be another maker's.
        let nvml = self.library.as_ref().map_err(|reason| {
            if id.name.starts_with("CUDA") {
                reason.clone()
            } else {
                format!("amdgpu does not drive it, and {reason}")
            }
        })?;
        let Some(gpu) = self.gpus.iter_mut().find(|gpu| id.is_at(&gpu.pci_id)) else {
            return Err(format!("NVML has no GPU at {}", id.pci_id));
        };
        match nvml.device_by_index(gpu.nvml_index) {
            Ok(device) => Ok(gpu.read(&device, &id.name, process_id, interval, missing)),
            Err(cause) => {
                // Otherwise the next reading would count this interval's energy as its own.
                gpu.millijoules = Counter::default();
                gpu.power = PowerIntegrator::default();
                Err(cause.to_string())
            }
        }
    }
}

impl Sensor for Nvidia {
    fn read(&mut self, subject: &Subject, reading: &mut Reading, missing: &mut MissingReadings) {
        for id in &subject.gpus {
            if reading.gpus.iter().any(|gpu| gpu.device == id.name) {
                continue;
            }
            match self.read_gpu(id, subject.process, reading.interval_ns, missing) {
                Ok(gpu) => reading.gpus.push(gpu),
                Err(reason) => missing.note(&format!("{} energy and all else", id.name), &reason),
            }
        }
    }

    fn gpus(&self, missing: &mut MissingReadings) -> Vec<GpuId> {
        if let Err(reason) = &self.library {
            missing.note("NVIDIA GPUs", reason);
        }
        self.gpus.iter().map(|gpu| GpuId::at(&gpu.pci_id)).collect()
    }

    fn gpu_facts(&self, id: &GpuId) -> Option<GpuFacts> {
        let nvml = self.library.as_ref().ok()?;
        let gpu = self.gpus.iter().find(|gpu| id.is_at(&gpu.pci_id))?;
        let milliwatts =
            nvml.device_by_index(gpu.nvml_index).and_then(|it| it.enforced_power_limit());
        Some(GpuFacts {
            driver: nvml.sys_driver_version().ok().map(|version| format!("NVIDIA {version}")),
            power_limit_watts: milliwatts.ok().map(|milliwatts| f64::from(milliwatts) / 1e3),
            energy_source: gpu.energy_source,
        })
    }
}

impl Gpu {
    fn new(nvml: &Nvml, nvml_index: u32) -> Result<Self, NvmlError> {
        let device = nvml.device_by_index(nvml_index)?;
        // An older GPU has no energy counter, and tells only its power.
        let energy_source = if device.total_energy_consumption().is_ok() {
            Some(EnergySource::NvmlCounter)
        } else if device.power_usage().is_ok() {
            Some(EnergySource::NvmlPower)
        } else {
            None
        };
        Ok(Self {
            nvml_index,
            pci_id: device.pci_info()?.bus_id,
            base_bytes: device.memory_info().ok().map(|memory| Bytes(memory.used)),
            energy_source,
            millijoules: Counter::default(),
            power: PowerIntegrator::default(),
            base_utilization_percent: device.utilization_rates().ok().map(|rates| rates.gpu),
            own_processes: BTreeSet::new(),
            last_sample_time: None,
        })
    }

    /// Returns how busy other processes have kept the GPU since the last call. That is unknown unless
    /// NVML lists our own process, since in a container it gives all processes other ids.
    fn utilization_by_others(&mut self, device: &Device, process_id: u32) -> Option<u32> {
        self.own_processes.insert(process_id);
        let samples = device.process_utilization_stats(self.last_sample_time).ok()?;
        let is_first_call = self.last_sample_time.is_none();
        self.last_sample_time =
            samples.iter().map(|it| it.timestamp).max().or(self.last_sample_time);
        // The first call returns the driver's whole buffer, which reaches back before our run.
        if is_first_call || samples.iter().all(|sample| sample.pid != process_id) {
            return None;
        }
        let others = samples.iter().filter(|sample| !self.own_processes.contains(&sample.pid));
        Some(others.map(|sample| sample.sm_util).max().unwrap_or(0))
    }

    /// `name` is the engine's name for this GPU, which the reading and any missing quantity carry.
    fn read(
        &mut self,
        device: &Device,
        name: &str,
        process_id: u32,
        interval: Nanos,
        missing: &mut MissingReadings,
    ) -> GpuReading {
        let label = |quantity: &str| format!("{name} {quantity}");
        let has_energy_counter = self.energy_source == Some(EnergySource::NvmlCounter);

        let power_label = label(if has_energy_counter { "power" } else { "energy and power" });
        let milliwatts = missing.ok_or_note(&power_label, device.power_usage());
        let watts = milliwatts.map(|milliwatts| f64::from(milliwatts) / 1e3);
        let energy_joules = if has_energy_counter {
            let total = missing.ok_or_note(&label("energy"), device.total_energy_consumption());
            self.millijoules.advance(total).map(|millijoules| Joules(millijoules as f64 / 1e3))
        } else {
            self.power.advance(watts, interval)
        };

        let throttle_reasons =
            missing.ok_or_note(&label("throttle reasons"), throttle_reasons(device));
        let memory = missing.ok_or_note(&label("memory"), device.memory_info());
        let process_bytes =
            missing.ok_or_note(&label("process memory"), process_memory(device, process_id));
        let utilization = missing.ok_or_note(&label("utilization"), device.utilization_rates());
        // NVIDIA calls a GPU's cores streaming multiprocessors (SM).
        let core_mhz = missing.ok_or_note(&label("core clock"), device.clock_info(Clock::SM));
        let memory_mhz =
            missing.ok_or_note(&label("memory clock"), device.clock_info(Clock::Memory));
        let temperature_celsius =
            missing.ok_or_note(&label("temperature"), device.temperature(TemperatureSensor::Gpu));
        GpuReading {
            device: name.to_owned(),
            used_bytes: memory.map(|memory| Bytes(memory.used)),
            base_bytes: self.base_bytes,
            process_bytes,
            utilization_percent: utilization.map(|utilization| utilization.gpu),
            base_utilization_percent: self.base_utilization_percent,
            other_processes_percent: self.utilization_by_others(device, process_id),
            power_watts: watts,
            energy_joules,
            energy_source: self.energy_source,
            core_mhz,
            memory_mhz,
            temperature_celsius,
            throttle_reasons,
        }
    }
}

/// Returns why the GPU runs below its highest clock, in names such as "hw_thermal_slowdown".
fn throttle_reasons(device: &Device) -> Result<Vec<String>, NvmlError> {
    let flags = device.current_throttle_reasons()?;
    Ok(flags.iter_names().map(|(name, _)| name.to_lowercase()).collect())
}

/// Returns the memory that one process holds on the GPU.
fn process_memory(device: &Device, process_id: u32) -> Result<Bytes, String> {
    let processes = device.running_compute_processes().map_err(|cause| cause.to_string())?;
    let Some(process) = processes.iter().find(|process| process.pid == process_id) else {
        return Err("NVML does not list our process id, as happens in a container".into());
    };
    match process.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => Ok(Bytes(bytes)),
        UsedGpuMemory::Unavailable => Err("the driver does not tell it".into()),
    }
}
