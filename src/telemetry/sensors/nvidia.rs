//! NVIDIA GPUs through NVML. They are matched by PCI id, since NVML numbers them in its own way.

use std::path::Path;

use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::{Counter, Gaps, Sensor, Subject};
use crate::record::{EnergySource, GpuReading, Reading};
use crate::units::{Bytes, Joules, Nanos};

pub struct Nvidia {
    library: Result<Nvml, String>,
    gpus: Vec<Gpu>,
}

struct Gpu {
    index: u32,
    pci_id: String,
    base: Option<Bytes>,
    source: Option<EnergySource>,
    millijoules: Counter,
    last_watts: Option<f64>,
}

/// NVML writes eight digits for the domain and in upper case, and ggml four in lower case.
fn is_same_slot(a: &str, b: &str) -> bool {
    let numbers = |id: &str| {
        id.split([':', '.'])
            .map(|part| u32::from_str_radix(part, 16).ok())
            .collect::<Option<Vec<_>>>()
    };
    numbers(a).is_some_and(|a| Some(a) == numbers(b))
}

impl Gpu {
    fn find(nvml: &Nvml, index: u32) -> Result<Self, NvmlError> {
        let device = nvml.device_by_index(index)?;
        let by_counter = device.total_energy_consumption().map(|_| EnergySource::NvmlCounter);
        Ok(Self {
            index,
            pci_id: device.pci_info()?.bus_id,
            base: device.memory_info().ok().map(|memory| Bytes(memory.used)),
            source: by_counter
                .or_else(|_| device.power_usage().map(|_| EnergySource::NvmlPower))
                .ok(),
            millijoules: Counter::default(),
            last_watts: None,
        })
    }

    fn read(
        &mut self,
        device: &Device,
        name: &str,
        subject: &Subject,
        interval: Nanos,
        gaps: &mut Gaps,
    ) -> GpuReading {
        let named = |quantity: &str| format!("{name} {quantity}");
        let power = named(if self.source == Some(EnergySource::NvmlCounter) {
            "power"
        } else {
            "energy and power"
        });
        let watts =
            gaps.keep(&power, device.power_usage()).map(|milliwatts| f64::from(milliwatts) / 1e3);
        let last_watts = std::mem::replace(&mut self.last_watts, watts);
        let joules = match self.source {
            Some(EnergySource::NvmlCounter) => {
                let total = gaps.keep(&named("energy"), device.total_energy_consumption());
                self.millijoules.advance(total).map(|millijoules| millijoules as f64 / 1e3)
            }
            _ => {
                watts.zip(last_watts).map(|(now, before)| now.midpoint(before) * interval.seconds())
            }
        };
        let throttle_reasons =
            gaps.keep(&named("throttle reasons"), device.current_throttle_reasons());
        GpuReading {
            device: name.to_owned(),
            used_bytes: gaps
                .keep(&named("memory"), device.memory_info())
                .map(|memory| Bytes(memory.used)),
            base_bytes: self.base,
            process_bytes: gaps
                .keep(&named("process memory"), process_memory(device, subject.process)),
            utilization_percent: gaps
                .keep(&named("utilization"), device.utilization_rates())
                .map(|rates| rates.gpu),
            power_watts: watts,
            energy_joules: joules.map(Joules),
            energy_source: self.source,
            core_mhz: gaps.keep(&named("core clock"), device.clock_info(Clock::SM)),
            memory_mhz: gaps.keep(&named("memory clock"), device.clock_info(Clock::Memory)),
            temperature_celsius: gaps
                .keep(&named("temperature"), device.temperature(TemperatureSensor::Gpu)),
            throttle_reasons: throttle_reasons
                .map(|reasons| reasons.iter_names().map(|(name, _)| name.to_lowercase()).collect()),
        }
    }
}

fn process_memory(device: &Device, process: u32) -> Result<Bytes, String> {
    let processes = device.running_compute_processes().map_err(|cause| cause.to_string())?;
    match processes
        .into_iter()
        .find(|listed| listed.pid == process)
        .map(|listed| listed.used_gpu_memory)
    {
        Some(UsedGpuMemory::Used(bytes)) => Ok(Bytes(bytes)),
        Some(UsedGpuMemory::Unavailable) => Err("the driver does not tell it".into()),
        None => Err("NVML does not list our process id, as happens in a container".into()),
    }
}

impl Nvidia {
    pub fn new(library: Option<&Path>) -> Self {
        let library = match library {
            Some(path) => Nvml::builder().lib_path(path.as_os_str()).init(),
            None => Nvml::init(),
        };
        let library = library.map_err(|cause| match cause {
            NvmlError::LibloadingError(_) => "no NVIDIA driver is installed".to_owned(),
            other => other.to_string(),
        });
        let gpus = library.iter().flat_map(|nvml| {
            (0..nvml.device_count().unwrap_or(0)).flat_map(move |index| Gpu::find(nvml, index))
        });
        Self { gpus: gpus.collect(), library }
    }
}

impl Sensor for Nvidia {
    fn read(&mut self, subject: &Subject, reading: &mut Reading, gaps: &mut Gaps) {
        for (name, pci_id) in &subject.gpus {
            let gpu = self.gpus.iter_mut().find(|gpu| is_same_slot(&gpu.pci_id, pci_id));
            let found = self.library.as_ref().map_err(String::clone).and_then(|nvml| {
                let gpu = gpu.ok_or_else(|| format!("NVML has no GPU at {pci_id}"))?;
                Ok((nvml.device_by_index(gpu.index).map_err(|cause| cause.to_string())?, gpu))
            });
            match gaps.keep(&format!("{name} energy and all else"), found) {
                Some((device, gpu)) => {
                    reading.gpus.push(gpu.read(&device, name, subject, reading.interval_ns, gaps))
                }
                None => self.gpus.iter_mut().for_each(|gpu| {
                    if is_same_slot(&gpu.pci_id, pci_id) {
                        (gpu.millijoules, gpu.last_watts) = Default::default();
                    }
                }),
            }
        }
    }

    fn gpus(&self, gaps: &mut Gaps) -> Vec<(String, String)> {
        gaps.keep("NVIDIA GPUs", self.library.as_ref());
        self.gpus.iter().map(|gpu| (format!("GPU {}", gpu.pci_id), gpu.pci_id.clone())).collect()
    }

    fn least_window(&self, used: &[(String, String)]) -> Nanos {
        let gpus = self
            .gpus
            .iter()
            .filter(|gpu| used.iter().any(|(_, pci_id)| is_same_slot(&gpu.pci_id, pci_id)));
        gpus.filter_map(|gpu| gpu.source).map(EnergySource::least_window).max().unwrap_or_default()
    }
}
