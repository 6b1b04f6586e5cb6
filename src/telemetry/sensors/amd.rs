//! Reads AMD GPUs through the files of Linux's amdgpu driver. The kernel documents them under
//! "GPU Power/Thermal Controls and Monitoring".

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

use super::missing::MissingReadings;
use super::power::PowerIntegrator;
use super::sensor::{GpuFacts, Sensor};
use crate::files;
use crate::record::{EnergySource, GpuReading, Reading};
use crate::telemetry::subject::{GpuId, Subject};
use crate::units::{Bytes, Nanos};

pub struct Amd {
    driver: Option<String>,
    gpus: Vec<Gpu>,
}

struct Gpu {
    pci_id: String,
    folder: PathBuf,
    /// The folder with the power, the clocks and the temperature.
    hwmon: PathBuf,
    base_bytes: Option<Bytes>,
    base_utilization_percent: Option<u32>,
    power: PowerIntegrator,
}

fn number_in(path: &Path) -> Result<u64, String> {
    let name = files::name_of(path);
    let text = read_to_string(path).map_err(|cause| format!("amdgpu's {name}: {cause}"))?;
    text.trim().parse().map_err(|_| format!("amdgpu's {name} holds no number"))
}

impl Amd {
    /// `sysfs` is the folder `/sys`.
    pub fn new(sysfs: &Path) -> Self {
        let mut gpus = Vec::new();
        // The driver's folder has a link to each of its devices, named by the PCI address.
        for folder in files::entries(&sysfs.join("bus/pci/drivers/amdgpu")).unwrap_or_default() {
            let pci_id = files::name_of(&folder);
            if pci_id.contains(':') {
                gpus.push(Gpu::new(pci_id, folder));
            }
        }
        // Only a driver that was installed apart from the kernel has a version of its own.
        let driver = match read_to_string(sysfs.join("module/amdgpu/version")) {
            Ok(version) => Some(format!("amdgpu {}", version.trim())),
            Err(_) => sysinfo::System::kernel_version().map(|it| format!("amdgpu of Linux {it}")),
        };
        Self { driver, gpus }
    }
}

impl Gpu {
    fn new(pci_id: String, folder: PathBuf) -> Self {
        let hwmon = files::entries(&folder.join("hwmon")).unwrap_or_default().pop();
        Self {
            pci_id,
            hwmon: hwmon.unwrap_or(folder.join("hwmon")),
            base_bytes: Self::used_bytes(&folder).ok(),
            base_utilization_percent: Self::utilization(&folder).ok(),
            folder,
            power: PowerIntegrator::default(),
        }
    }

    fn used_bytes(folder: &Path) -> Result<Bytes, String> {
        number_in(&folder.join("mem_info_vram_used")).map(Bytes)
    }

    fn utilization(folder: &Path) -> Result<u32, String> {
        number_in(&folder.join("gpu_busy_percent")).map(|percent| percent as u32)
    }

    /// Some GPUs tell their mean power, and others only the power at this instant.
    fn watts(&self) -> Result<f64, String> {
        let mean = number_in(&self.hwmon.join("power1_average"));
        let microwatts = mean.or_else(|_| number_in(&self.hwmon.join("power1_input")))?;
        Ok(microwatts as f64 / 1e6)
    }

    fn read(&mut self, name: &str, interval: Nanos, missing: &mut MissingReadings) -> GpuReading {
        let label = |quantity: &str| format!("{name} {quantity}");
        let power_watts = missing.ok_or_note(&label("energy and power"), self.watts());
        let mut of_hwmon = |quantity: &str, file: &str, divisor: u64| {
            let value = missing.ok_or_note(&label(quantity), number_in(&self.hwmon.join(file)));
            value.map(|value| (value / divisor) as u32)
        };
        GpuReading {
            device: name.to_owned(),
            core_mhz: of_hwmon("core clock", "freq1_input", 1_000_000),
            memory_mhz: of_hwmon("memory clock", "freq2_input", 1_000_000),
            temperature_celsius: of_hwmon("temperature", "temp1_input", 1000),
            used_bytes: missing.ok_or_note(&label("memory"), Self::used_bytes(&self.folder)),
            base_bytes: self.base_bytes,
            utilization_percent: missing
                .ok_or_note(&label("utilization"), Self::utilization(&self.folder)),
            base_utilization_percent: self.base_utilization_percent,
            power_watts,
            energy_joules: self.power.advance(power_watts, interval),
            energy_source: power_watts.map(|_| EnergySource::AmdgpuPower),
            ..GpuReading::default()
        }
    }
}

impl Sensor for Amd {
    fn read(&mut self, subject: &Subject, reading: &mut Reading, missing: &mut MissingReadings) {
        for id in &subject.gpus {
            if let Some(gpu) = self.gpus.iter_mut().find(|gpu| id.is_at(&gpu.pci_id)) {
                reading.gpus.push(gpu.read(&id.name, reading.interval_ns, missing));
            }
        }
    }

    fn gpus(&self, _: &mut MissingReadings) -> Vec<GpuId> {
        self.gpus.iter().map(|gpu| GpuId::at(&gpu.pci_id)).collect()
    }

    fn gpu_facts(&self, id: &GpuId) -> Option<GpuFacts> {
        let gpu = self.gpus.iter().find(|gpu| id.is_at(&gpu.pci_id))?;
        let microwatts = number_in(&gpu.hwmon.join("power1_cap")).ok();
        Some(GpuFacts {
            driver: self.driver.clone(),
            power_limit_watts: microwatts.map(|microwatts| microwatts as f64 / 1e6),
            energy_source: gpu.watts().ok().map(|_| EnergySource::AmdgpuPower),
        })
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::super::testing::write_file;
    use super::*;
    use crate::record::Activity;
    use crate::units::Joules;

    #[test]
    fn a_gpu_is_found_by_its_pci_address_and_read_in_our_units() {
        let sysfs = tempfile::tempdir().unwrap();
        let write = |gpu: &str, file: &str, text: &str| {
            write_file(&sysfs.path().join("bus/pci/drivers/amdgpu").join(gpu).join(file), text);
        };
        write("0000:03:00.0", "hwmon/hwmon1/power1_average", "9000000\n");
        let ours = "0000:0c:00.0";
        write(ours, "mem_info_vram_used", "1000\n");
        write(ours, "gpu_busy_percent", "40\n");
        for (file, value) in [
            ("power1_input", "100000000"),
            ("power1_cap", "303000000"),
            ("freq1_input", "2500000000"),
            ("temp1_input", "61000"),
        ] {
            write(ours, &format!("hwmon/hwmon4/{file}"), value);
        }
        write_file(&sysfs.path().join("module/amdgpu/version"), "6.12.12\n");

        let mut sensor = Amd::new(sysfs.path());
        let id = GpuId { name: "Vulkan0".into(), pci_id: "0000:0C:00.0".into() };
        let subject =
            Subject { row: 0, phase: Activity::Decode, process: 0, gpus: vec![id.clone()] };
        let mut missing = MissingReadings::default();
        let mut read = || {
            let mut reading =
                Reading { interval_ns: Nanos::from_millis(500), ..Reading::default() };
            sensor.read(&subject, &mut reading, &mut missing);
            reading.gpus.remove(0)
        };
        assert_eq!(read().energy_joules, None);
        write(ours, "hwmon/hwmon4/power1_input", "300000000");
        write(ours, "mem_info_vram_used", "5000\n");
        let gpu = read();
        assert_eq!(gpu.energy_joules, Some(Joules(100.0)));
        assert_eq!((gpu.base_bytes, gpu.used_bytes), (Some(Bytes(1000)), Some(Bytes(5000))));
        assert_eq!(
            (gpu.core_mhz, gpu.temperature_celsius, gpu.memory_mhz),
            (Some(2500), Some(61), None)
        );
        assert_eq!(gpu.base_utilization_percent, Some(40));
        assert_eq!(missing.entries[0].quantity, "Vulkan0 memory clock");

        let facts = sensor.gpu_facts(&id).unwrap();
        assert_eq!(
            (facts.driver.unwrap().as_str(), facts.power_limit_watts),
            ("amdgpu 6.12.12", Some(303.0))
        );
    }
}
