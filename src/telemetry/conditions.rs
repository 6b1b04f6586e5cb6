//! A row's readings, summed up.

use crate::record::{GpuReading, Reading, Record, Row};
use crate::units::{Bytes, Nanos};

/// CPU time is counted in ticks of 10 ms, so a shorter window says little about other processes.
const LEAST_CPU_WINDOW: Nanos = Nanos::from_millis(200);
/// A shorter row is judged with what ran this close to it.
const NEIGHBOURHOOD: Nanos = Nanos::from_millis(500);

/// Peaks are over the row's warm-up and timed work; all else is over its timed work.
#[derive(Clone, Debug, Default)]
pub struct Conditions {
    pub window_ns: Nanos,
    pub cpu_ns: Option<Nanos>,
    /// In CPUs kept busy.
    pub other_processes_cpus: Option<f64>,
    pub stolen_cpus: Option<f64>,
    pub throttled_ns: Option<Nanos>,
    pub major_faults: Option<u64>,
    pub swapped_pages: Option<u64>,
    pub peak_resident_bytes: Option<Bytes>,
    pub peak_private_bytes: Option<Bytes>,
    pub peak_vram_bytes: Option<Bytes>,
    /// `process`, or `device increase` where the driver does not list our process.
    pub vram_source: Option<&'static str>,
    pub unified_memory: Option<UnifiedMemory>,
}

/// The whole system's memory in use, where the GPU has none of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct UnifiedMemory {
    pub base_bytes: Bytes,
    pub peak_bytes: Bytes,
    pub increase_bytes: Bytes,
}

/// Over the readings that have the quantity, and nothing if none does.
fn total<T: std::ops::Add<Output = T>>(
    readings: &[&Reading],
    quantity: impl Fn(&Reading) -> Option<T>,
) -> Option<T> {
    readings.iter().filter_map(|reading| quantity(reading)).reduce(std::ops::Add::add)
}

/// Seconds of CPU time for each second.
fn cpus(readings: &[&Reading], seconds: impl Fn(&Reading) -> Option<f64>) -> Option<f64> {
    let window = total(readings, |reading| seconds(reading).map(|_| reading.interval_ns))?;
    let enough = window >= Nanos(LEAST_CPU_WINDOW.0 / 2);
    Some(total(readings, seconds)?.max(0.0) / window.seconds()).filter(|_| enough)
}

/// One interval's can be below zero, since the two counters tick apart. That evens out in a sum.
fn others_seconds(reading: &Reading) -> Option<f64> {
    let ours = reading.process.cpu_ns? + reading.process.parent_cpu_ns.unwrap_or_default();
    Some(reading.host.busy_ns?.seconds() - ours.seconds())
}

fn around<'a>(record: &'a Record, timed: &[&'a Reading]) -> Vec<&'a Reading> {
    let (Some(first), Some(last)) = (timed.first(), timed.last()) else { return Vec::new() };
    let (start, end) = (first.start() - NEIGHBOURHOOD, last.at_ns + NEIGHBOURHOOD);
    let near = |row: &'a Row| {
        row.telemetry[row.telemetry.partition_point(|reading| reading.at_ns < start)..]
            .iter()
            .take_while(move |reading| reading.start() <= end)
    };
    record.rows.iter().flat_map(near).collect()
}

impl Conditions {
    /// `None` for a row without readings of timed work.
    pub fn of(record: &Record, row: &Row) -> Option<Self> {
        let timed: Vec<_> = row.telemetry.iter().filter(|reading| reading.is_timed()).collect();
        let window_ns = total(&timed, |reading| Some(reading.interval_ns))?;
        let wide =
            if window_ns < LEAST_CPU_WINDOW { around(record, &timed) } else { timed.clone() };
        let running = || {
            row.telemetry.iter().filter(|reading| {
                reading.is_timed() || reading.phase == crate::record::Activity::WarmUp
            })
        };

        let effective = row.effective.as_ref()?;
        let peak_on_gpus = |bytes: fn(&GpuReading) -> Option<Bytes>| {
            let complete = running().filter(|reading| {
                !reading.gpus.is_empty() && reading.gpus.len() == effective.gpus().count()
            });
            complete
                .filter_map(|reading| reading.gpus.iter().map(bytes).sum::<Option<Bytes>>())
                .max()
        };
        let by_process = peak_on_gpus(|gpu| gpu.process_bytes).map(|bytes| (bytes, "process"));
        let increase = || {
            peak_on_gpus(|gpu| Some(gpu.used_bytes? - gpu.base_bytes?))
                .filter(|&bytes| bytes > Bytes::ZERO)
        };
        let (peak_vram_bytes, vram_source) =
            by_process.or_else(|| Some((increase()?, "device increase"))).unzip();

        let unified = || {
            let in_use = |available: Bytes| record.machine.memory_bytes - available;
            let base_bytes = in_use(record.telemetry.as_ref()?.base_available_bytes);
            let peak_bytes =
                in_use(running().filter_map(|reading| reading.host.available_bytes).min()?);
            Some(UnifiedMemory { base_bytes, peak_bytes, increase_bytes: peak_bytes - base_bytes })
        };
        Some(Self {
            window_ns,
            cpu_ns: total(&timed, |reading| reading.process.cpu_ns),
            other_processes_cpus: cpus(&wide, others_seconds),
            stolen_cpus: cpus(&wide, |reading| reading.host.steal_ns.map(Nanos::seconds)),
            throttled_ns: total(&timed, |reading| reading.host.throttled_ns),
            major_faults: total(&timed, |reading| reading.process.major_faults),
            swapped_pages: total(&timed, |reading| reading.host.swapped_pages),
            peak_resident_bytes: running()
                .filter_map(|reading| reading.process.resident_bytes)
                .max(),
            peak_private_bytes: running().filter_map(|reading| reading.process.private_bytes).max(),
            peak_vram_bytes,
            vram_source,
            unified_memory: effective.gpus().any(|gpu| gpu.is_unified).then(unified).flatten(),
        })
    }
}
