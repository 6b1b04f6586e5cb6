//! The sensor readings that show what the machine was doing while a row ran.
//!
//! A value that is absent from a reading was not measured, and an [`Absence`] says why.

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::sample::Phase;
use crate::units::{Bytes, Joules, Nanos};

/// What the engine was doing during a reading.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Activity {
    /// It was loading the model.
    #[default]
    Load,
    /// It was filling the KV cache up to the test's depth.
    Fill,
    WarmUp,
    Prefill,
    Decode,
}

impl From<Phase> for Activity {
    fn from(phase: Phase) -> Self {
        match phase {
            Phase::Prefill => Self::Prefill,
            Phase::Decode => Self::Decode,
        }
    }
}

/// What all sensors gave for one interval of time. A level, such as a temperature or the memory in
/// use, is the one at the end of the interval. Times, counts and energy are the amounts within it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Reading {
    /// When the interval ended, counted from the record's creation as for samples.
    pub at_ns: Nanos,
    /// The length of the interval.
    pub interval_ns: Nanos,
    pub phase: Activity,
    pub process: ProcessReading,
    pub host: HostReading,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<GpuReading>,
}

impl Reading {
    /// Whether the engine was doing timed work, as opposed to loading, filling or warming up.
    pub fn is_timed(&self) -> bool {
        matches!(self.phase, Activity::Prefill | Activity::Decode)
    }

    /// Returns the time at which the interval began.
    pub fn start(&self) -> Nanos {
        self.at_ns - self.interval_ns
    }
}

/// The part of a reading that is about the process in which the engine runs.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct ProcessReading {
    pub id: Option<u32>,
    pub resident_bytes: Option<Bytes>,
    /// The resident memory that no file backs. Memory-mapped weights are not part of it.
    pub private_bytes: Option<Bytes>,
    pub threads: Option<u64>,
    pub cpu_ns: Option<Nanos>,
    /// The CPU time of llm-dyno's main process, if the engine runs in a separate worker process.
    pub parent_cpu_ns: Option<Nanos>,
    /// The number of page faults that did not need the disk.
    pub minor_faults: Option<u64>,
    /// The number of page faults that had to read from the disk.
    pub major_faults: Option<u64>,
}

/// The part of a reading that is about the whole machine.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct HostReading {
    /// The system's load average over the last minute.
    pub load_average: Option<f64>,
    /// The CPU time of all processes together, on the CPUs that llm-dyno may use.
    pub busy_ns: Option<Nanos>,
    /// In a virtual machine, the CPU time that the hypervisor gave to other guests.
    pub steal_ns: Option<Nanos>,
    /// How long the cgroup was stopped for exceeding its CPU quota.
    pub throttled_ns: Option<Nanos>,
    /// The main memory that was still available.
    pub available_bytes: Option<Bytes>,
    pub swap_used_bytes: Option<Bytes>,
    /// The number of pages that were swapped in or out.
    pub swapped_pages: Option<u64>,
    /// The frequency of the fastest CPU.
    pub frequency_mhz: Option<u64>,
    /// The CPU's temperature.
    pub temperature_celsius: Option<f32>,
    /// The energy that the CPU packages used.
    pub energy_joules: Option<Joules>,
}

/// The part of a reading that is about one of the GPUs that the row used.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct GpuReading {
    pub device: String,
    /// The GPU memory that all processes together use.
    pub used_bytes: Option<Bytes>,
    /// The GPU memory that was in use before the first model was loaded.
    pub base_bytes: Option<Bytes>,
    /// The GPU memory that the engine's process uses.
    pub process_bytes: Option<Bytes>,
    pub utilization_percent: Option<u32>,
    /// How busy the GPU was before the first model was loaded, which was the work of other processes.
    pub base_utilization_percent: Option<u32>,
    /// How busy other processes kept the GPU in this interval, if the driver tells processes apart.
    pub other_processes_percent: Option<u32>,
    pub power_watts: Option<f64>,
    pub energy_joules: Option<Joules>,
    pub energy_source: Option<EnergySource>,
    pub core_mhz: Option<u32>,
    pub memory_mhz: Option<u32>,
    pub temperature_celsius: Option<u32>,
    /// The driver's reasons for holding the GPU's clocks down.
    pub throttle_reasons: Option<Vec<String>>,
}

/// Where an energy figure comes from. The sources are ordered from the most precise to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum EnergySource {
    /// The energy counters of the CPU packages, which are called RAPL (running average power limit).
    Rapl,
    /// A GPU's energy counter, read through NVML, which is NVIDIA's management library.
    NvmlCounter,
    /// The energy counters of an Apple chip's GPU, read through IOReport.
    Ioreport,
    /// The power readings of Linux's driver for AMD GPUs, multiplied by time.
    AmdgpuPower,
    /// NVML's power readings multiplied by time, for a GPU that has no energy counter.
    NvmlPower,
}

impl std::fmt::Display for EnergySource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // serde can write a variant's name to a formatter, so text and JSON spell it the same way.
        self.serialize(f)
    }
}

impl EnergySource {
    /// Returns how long work must go on without a break for this source to measure its energy.
    /// That is several times the source's lag: RAPL is updated every millisecond, NVML's counter
    /// every 100 ms, and NVML's power is a mean over a second.
    pub(crate) fn least_window(self) -> Nanos {
        Nanos::from_millis(match self {
            Self::Rapl => 10,
            Self::NvmlCounter | Self::Ioreport => 1000,
            Self::AmdgpuPower => 2000,
            Self::NvmlPower => 5000,
        })
    }
}

/// A missing reading: a quantity that a sensor could not read, with the reason.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Absence {
    pub quantity: String,
    pub reason: String,
    /// When it was first missing, counted from the record's creation.
    pub first_ns: Nanos,
    /// When it was last missing.
    pub last_ns: Nanos,
}

/// The part of the telemetry that belongs to the whole record, and not to one row.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct TelemetryFacts {
    /// The main memory that was available before the first model was loaded.
    pub base_available_bytes: Bytes,
    /// The missing readings.
    pub absences: Vec<Absence>,
}
