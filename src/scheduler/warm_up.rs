//! The rules that say when a rig has warmed up. Each study runs its own untimed work, and uses
//! these rules to decide when to stop.

use crate::record::{Phase, Row, Sample};
use crate::units::Nanos;

/// Warm-up ends after this many samples, if the last two agree within `AGREEMENT`.
pub const LEAST_SAMPLES: usize = 3;
const AGREEMENT: f64 = 0.05;
/// On the CPU it also ends after this much time or this many samples, whether they agree or not.
const CPU_TIME: Nanos = Nanos::from_millis(200);
const MOST_SAMPLES: usize = 100;
/// A GPU loads kernels and captures a graph in its first runs with each size of batch. So its
/// warm-up has at least this many runs, unless they take longer than `GPU_TIME`.
const GPU_RUNS: usize = 4;
const GPU_TIME: Nanos = Nanos::from_millis(20_000);

/// Whether the times of these warm-up samples have settled.
pub fn has_settled(samples: &[Sample]) -> bool {
    let total: Nanos = samples.iter().map(|sample| sample.time_ns).sum();
    if total >= CPU_TIME || samples.len() >= MOST_SAMPLES {
        return true;
    }
    match samples {
        [.., before, last] if samples.len() >= LEAST_SAMPLES => {
            (last.time_ns.seconds() / before.time_ns.seconds() - 1.0).abs() <= AGREEMENT
        }
        _ => false,
    }
}

/// Whether a row's GPU may still be setting up, after so many runs that took so much time.
pub fn is_gpu_setting_up(row: &Row, runs: usize, spent: Nanos) -> bool {
    row.uses_gpu() && runs < GPU_RUNS && spent < GPU_TIME
}

/// Whether this was so long a prompt on the CPU that the rig's later prompts need no warm-up.
pub fn warms_up_prefill(row: &Row, sample: &Sample) -> bool {
    !row.uses_gpu() && sample.phase == Phase::Prefill && sample.time_ns >= CPU_TIME
}

/// Returns how many untimed passes a finished row needs before it is timed again to measure drift.
/// They never outnumber the samples of its first warm-up. On the CPU they must also fit into
/// `CPU_TIME`, so a long pass needs none.
pub fn passes_before_repeat(row: &Row) -> u64 {
    let pass: Nanos = row.passes[0].iter().map(|sample| sample.time_ns).sum();
    let most = row.warmup.len().min(GPU_RUNS) as u64;
    if is_gpu_setting_up(row, 0, Nanos(pass.0 * most)) {
        most
    } else {
        most.min(CPU_TIME.0 / pass.0.max(1))
    }
}
