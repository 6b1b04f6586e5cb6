//! What the machine was doing. An absent value was not measured, and an [`Absence`] says why.

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::units::{Bytes, Joules, Nanos};

/// What the engine was doing during a reading.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Activity {
    #[default]
    Load,
    Fill,
    WarmUp,
    Prefill,
    Decode,
}

impl From<super::Phase> for Activity {
    fn from(phase: super::Phase) -> Self {
        match phase {
            super::Phase::Prefill => Self::Prefill,
            super::Phase::Decode => Self::Decode,
        }
    }
}

/// Levels are as at the end of the interval; times, counts and energy are what it added.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Reading {
    /// On the clock of the row's samples.
    pub at_ns: Nanos,
    pub interval_ns: Nanos,
    pub phase: Activity,
    pub process: ProcessReading,
    pub host: HostReading,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<GpuReading>,
}

impl Reading {
    /// Whether it is of prefill or decode that counts.
    pub fn is_timed(&self) -> bool {
        matches!(self.phase, Activity::Prefill | Activity::Decode)
    }

    /// Of its interval.
    pub fn start(&self) -> Nanos {
        self.at_ns - self.interval_ns
    }
}

/// The engine's process.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct ProcessReading {
    pub id: Option<u32>,
    pub resident_bytes: Option<Bytes>,
    /// Resident, and backed by no file.
    pub private_bytes: Option<Bytes>,
    pub threads: Option<u64>,
    pub cpu_ns: Option<Nanos>,
    /// The CPU time of the process that directs the engine's, if that is another.
    pub parent_cpu_ns: Option<Nanos>,
    pub minor_faults: Option<u64>,
    pub major_faults: Option<u64>,
}

/// The whole machine.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct HostReading {
    /// Over one minute.
    pub load_average: Option<f64>,
    /// All processes' time on the CPUs that we may use.
    pub busy_ns: Option<Nanos>,
    /// What a hypervisor gave to other guests.
    pub steal_ns: Option<Nanos>,
    /// How long the cgroup was stopped for exceeding its CPU quota.
    pub throttled_ns: Option<Nanos>,
    pub available_bytes: Option<Bytes>,
    pub swap_used_bytes: Option<Bytes>,
    pub swapped_pages: Option<u64>,
    pub frequency_mhz: Option<u64>,
    pub temperature_celsius: Option<f32>,
    pub energy_joules: Option<Joules>,
}

/// One GPU that a row used.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct GpuReading {
    pub device: String,
    /// By all processes, now and before the first load.
    pub used_bytes: Option<Bytes>,
    pub base_bytes: Option<Bytes>,
    /// By the engine's process.
    pub process_bytes: Option<Bytes>,
    pub utilization_percent: Option<u32>,
    pub power_watts: Option<f64>,
    pub energy_joules: Option<Joules>,
    pub energy_source: Option<EnergySource>,
    pub core_mhz: Option<u32>,
    pub memory_mhz: Option<u32>,
    pub temperature_celsius: Option<u32>,
    pub throttle_reasons: Option<Vec<String>>,
}

/// Where an energy figure comes from, from the finest to the coarsest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum EnergySource {
    /// The counters of the CPU packages.
    Rapl,
    NvmlCounter,
    /// Integrated from power readings, on a GPU without a counter.
    NvmlPower,
}

impl std::fmt::Display for EnergySource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl EnergySource {
    /// The shortest unbroken work that it can measure: well above its lag. RAPL is updated
    /// every millisecond and NVML's counter every 100; NVML's power is a mean over a second.
    pub(crate) fn least_window(self) -> Nanos {
        Nanos::from_millis(match self {
            Self::Rapl => 10,
            Self::NvmlCounter => 1000,
            Self::NvmlPower => 5000,
        })
    }
}

/// A quantity that could not be read, from the first time to the last.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Absence {
    pub quantity: String,
    pub reason: String,
    pub first_ns: Nanos,
    pub last_ns: Nanos,
}

/// What holds for all of a record's readings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct TelemetryFacts {
    /// Main memory that was available before the first load.
    pub base_available_bytes: Bytes,
    pub absences: Vec<Absence>,
}
