//! Sums a row's sensor readings up into the conditions under which the row ran.

use std::ops::Add;

use crate::record::{Activity, GpuReading, Reading, Record, Row};
use crate::units::{Bytes, Nanos};

/// The system counts CPU time in ticks of 10 ms, so a row shorter than this says little about other
/// processes. Such a row is judged together with its neighbours.
const SHORT_ROW: Nanos = Nanos::from_millis(200);
/// A short row's neighbours are the readings within this time before and after it.
const NEIGHBOURHOOD: Nanos = Nanos::from_millis(500);
/// If the readings cover less time than this, even with the neighbours, no CPU load is reported.
const SHORTEST_CPU_WINDOW: Nanos = Nanos::from_millis(100);

/// The conditions under which a row ran. The peaks cover the row's warm-up and its timed work.
/// All other fields cover only the timed work. A field is `None` if it was not measured.
#[derive(Clone, Debug, Default)]
pub struct Conditions {
    /// The time that the readings of timed work cover.
    pub window_ns: Nanos,
    /// The CPU time of the engine's process.
    pub cpu_ns: Option<Nanos>,
    /// The mean number of CPUs that other processes kept busy.
    pub other_processes_cpus: Option<f64>,
    /// The mean number of CPUs that a hypervisor gave to other virtual machines ("steal" in `top`).
    pub stolen_cpus: Option<f64>,
    /// How long the container was stopped for exceeding its CPU quota.
    pub throttled_ns: Option<Nanos>,
    /// The page faults for which the engine's process had to wait for the disk.
    pub major_faults: Option<u64>,
    /// The pages that the whole system moved to or from swap.
    pub swapped_pages: Option<u64>,
    pub peak_resident_bytes: Option<Bytes>,
    /// The peak of the resident memory that no file backs, which leaves out mapped weights.
    pub peak_private_bytes: Option<Bytes>,
    pub peak_vram_bytes: Option<Bytes>,
    /// This is `process` if the driver told our process's VRAM. It is `device increase` if the peak
    /// is how far the whole device's use rose, because the driver does not list our process.
    pub vram_source: Option<&'static str>,
    pub unified_memory: Option<UnifiedMemory>,
}

/// The memory in use by the whole system. It stands in for VRAM on a GPU that shares main memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct UnifiedMemory {
    /// The memory in use before the first model was loaded.
    pub base_bytes: Bytes,
    pub peak_bytes: Bytes,
    /// The peak less the base.
    pub increase_bytes: Bytes,
}

impl Conditions {
    /// Returns `None` for a row that has no readings of timed work.
    pub fn of(record: &Record, row: &Row) -> Option<Self> {
        let effective = row.effective.as_ref()?;
        let timed: Vec<_> = row.telemetry.iter().filter(|reading| reading.is_timed()).collect();
        let window_ns = total(&timed, |reading| Some(reading.interval_ns))?;
        let for_cpu_load =
            if window_ns < SHORT_ROW { with_neighbours(record, &timed) } else { timed.clone() };
        let for_peaks: Vec<_> = row
            .telemetry
            .iter()
            .filter(|reading| reading.is_timed() || reading.phase == Activity::WarmUp)
            .collect();

        let has_unified_memory = effective.gpus().any(|gpu| gpu.is_unified);
        // For such a GPU, the device's figure covers only the memory that the firmware set aside.
        let vram = peak_vram(&for_peaks, effective.gpus().count())
            .filter(|vram| !has_unified_memory || vram.source == "process");
        Some(Self {
            window_ns,
            cpu_ns: total(&timed, |reading| reading.process.cpu_ns),
            other_processes_cpus: mean_cpus(&for_cpu_load, cpu_seconds_of_other_processes),
            stolen_cpus: mean_cpus(&for_cpu_load, stolen_cpu_seconds),
            throttled_ns: total(&timed, |reading| reading.host.throttled_ns),
            major_faults: total(&timed, |reading| reading.process.major_faults),
            swapped_pages: total(&timed, |reading| reading.host.swapped_pages),
            peak_resident_bytes: peak(&for_peaks, |reading| reading.process.resident_bytes),
            peak_private_bytes: peak(&for_peaks, |reading| reading.process.private_bytes),
            peak_vram_bytes: vram.map(|vram| vram.bytes),
            vram_source: vram.map(|vram| vram.source),
            unified_memory: if has_unified_memory {
                UnifiedMemory::of(record, &for_peaks)
            } else {
                None
            },
        })
    }
}

impl UnifiedMemory {
    fn of(record: &Record, readings: &[&Reading]) -> Option<Self> {
        let available_at_start = record.telemetry.as_ref()?.base_available_bytes;
        let least_available =
            readings.iter().filter_map(|reading| reading.host.available_bytes).min()?;
        let base_bytes = record.machine.memory_bytes - available_at_start;
        let peak_bytes = record.machine.memory_bytes - least_available;
        Some(Self { base_bytes, peak_bytes, increase_bytes: peak_bytes - base_bytes })
    }
}

/// Adds a quantity up over the readings that have it. Returns `None` if no reading has it.
fn total<T: Add<Output = T>>(
    readings: &[&Reading],
    quantity: impl Fn(&Reading) -> Option<T>,
) -> Option<T> {
    readings.iter().filter_map(|reading| quantity(reading)).reduce(Add::add)
}

/// Returns the highest value of a quantity. Returns `None` if no reading has it.
fn peak(readings: &[&Reading], quantity: impl Fn(&Reading) -> Option<Bytes>) -> Option<Bytes> {
    readings.iter().filter_map(|reading| quantity(reading)).max()
}

/// Returns the readings of all rows that lie within [`NEIGHBOURHOOD`] of the `timed` readings.
fn with_neighbours<'a>(record: &'a Record, timed: &[&Reading]) -> Vec<&'a Reading> {
    let (Some(first), Some(last)) = (timed.first(), timed.last()) else { return Vec::new() };
    let start = first.start() - NEIGHBOURHOOD;
    let end = last.at_ns + NEIGHBOURHOOD;
    let mut found = Vec::new();
    for row in &record.rows {
        // A row's readings are in the order of time.
        let too_early = row.telemetry.partition_point(|reading| reading.at_ns < start);
        let later = row.telemetry[too_early..].iter();
        found.extend(later.take_while(|reading| reading.start() <= end));
    }
    found
}

/// Divides CPU time by the time that passed, which gives the mean number of busy CPUs.
fn mean_cpus(readings: &[&Reading], cpu_seconds: fn(&Reading) -> Option<f64>) -> Option<f64> {
    let mut busy_seconds = 0.0;
    let mut window = Nanos::ZERO;
    for reading in readings {
        if let Some(seconds) = cpu_seconds(reading) {
            busy_seconds += seconds;
            window += reading.interval_ns;
        }
    }
    if window < SHORTEST_CPU_WINDOW {
        return None;
    }
    Some(busy_seconds.max(0.0) / window.seconds())
}

/// Subtracts our CPU time from that of all processes. For one reading, the result can be negative,
/// because the two counters do not advance at the same moments. That evens out in a sum.
fn cpu_seconds_of_other_processes(reading: &Reading) -> Option<f64> {
    let ours = reading.process.cpu_ns? + reading.process.parent_cpu_ns.unwrap_or_default();
    Some(reading.host.busy_ns?.seconds() - ours.seconds())
}

fn stolen_cpu_seconds(reading: &Reading) -> Option<f64> {
    reading.host.steal_ns.map(Nanos::seconds)
}

#[derive(Clone, Copy)]
struct PeakVram {
    bytes: Bytes,
    /// See [`Conditions::vram_source`].
    source: &'static str,
}

fn peak_vram(readings: &[&Reading], gpu_count: usize) -> Option<PeakVram> {
    if let Some(bytes) = peak_on_all_gpus(readings, gpu_count, |gpu| gpu.process_bytes) {
        return Some(PeakVram { bytes, source: "process" });
    }
    let increase =
        peak_on_all_gpus(readings, gpu_count, |gpu| Some(gpu.used_bytes? - gpu.base_bytes?))?;
    // A model on a GPU takes some memory, so no increase means that this measure has failed.
    if increase == Bytes::ZERO {
        return None;
    }
    Some(PeakVram { bytes: increase, source: "device increase" })
}

/// Returns the peak of a quantity's sum over the row's GPUs. A reading that lacks the quantity for
/// any of those GPUs is left out.
fn peak_on_all_gpus(
    readings: &[&Reading],
    gpu_count: usize,
    quantity: fn(&GpuReading) -> Option<Bytes>,
) -> Option<Bytes> {
    peak(readings, |reading| {
        if reading.gpus.is_empty() || reading.gpus.len() != gpu_count {
            return None;
        }
        reading.gpus.iter().map(quantity).sum()
    })
}
