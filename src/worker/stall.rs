//! Tells a worker that has stalled from one that is only slow.
//!
//! Killing a slow worker would lose good work, so the limits assume a machine far slower than any
//! that people run models on.

use std::time::Duration;

use crate::error::{Error, Result};
use crate::record::{ModelFacts, Settings};
use crate::units::Tokens;

/// Every call gets this time, however little work it holds.
const GRACE: Duration = Duration::from_secs(30);
/// The assumed speed of reading the weights, or of sending them to an RPC server.
const SLOWEST_BYTES_PER_SECOND: f64 = 20e6;
/// The assumed speed of arithmetic.
const SLOWEST_OPERATIONS_PER_SECOND: f64 = 10e9;
/// At about this depth, attention costs a small model as much as its weights do. Larger models get
/// there later, so the estimate errs on the long side for them.
const DEPTH_THAT_DOUBLES_WORK: f64 = 4096.0;
/// A worker that keeps a CPU busy is probably working, so it gets this many times as long.
const BUSY_FACTOR: f64 = 20.0;

/// The worker's counters are read this often.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Less CPU time than this between two checks may be no more than a GPU driver's own threads.
const BUSY_CPU_TIME: Duration = Duration::from_millis(100);

/// How long a worker may take over one call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct StallLimit {
    /// The longest that it may sleep in one stretch, as it does while a GPU or an RPC server
    /// computes a batch.
    asleep: Duration,
    /// The longest that the whole call may take. This catches a worker that spins for ever.
    whole_call: Duration,
}

impl StallLimit {
    /// For the first exchange with a new process, which has nothing to compute for its answer.
    pub const GREETING: Self = Self { asleep: GRACE, whole_call: GRACE };

    /// For calls that neither load weights nor compute with them.
    pub const WITHOUT_WEIGHTS: Self =
        Self { asleep: GRACE, whole_call: GRACE.saturating_mul(BUSY_FACTOR as u32) };

    /// For any call on a rig with room for `capacity` tokens in each sequence.
    pub fn for_rig(model: &ModelFacts, settings: &Settings, capacity: Tokens) -> Self {
        let tokens = (f64::from(capacity.0) * f64::from(settings.n_parallel)).max(1.0);
        let batch = tokens.min(f64::from(settings.n_ubatch.0));
        let attention = 1.0 + f64::from(capacity.0) / DEPTH_THAT_DOUBLES_WORK;
        let operations = 2.0 * model.n_params as f64 * batch * attention;
        let asleep = GRACE.as_secs_f64()
            + model.weight_bytes().0 as f64 / SLOWEST_BYTES_PER_SECOND
            + operations / SLOWEST_OPERATIONS_PER_SECOND;
        let whole_call = BUSY_FACTOR * asleep * (tokens / batch).ceil();
        let duration = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        Self { asleep: duration(asleep), whole_call: duration(whole_call) }
    }
}

/// Watches a worker during one call.
pub struct StallTimer {
    process: u32,
    limit: StallLimit,
    /// The sum of the waits that were passed to `add`. The wall clock is not used, because it would
    /// also count time in which the whole program was suspended.
    waited: Duration,
    last_check: Duration,
    last_progress: Duration,
    counters: Option<Counters>,
}

impl StallTimer {
    pub fn new(process: u32, limit: StallLimit) -> Self {
        let zero = Duration::ZERO;
        Self { process, limit, waited: zero, last_check: zero, last_progress: zero, counters: None }
    }

    /// Counts a wait that brought no reply, and fails if the worker has stalled.
    pub fn add(&mut self, wait: Duration) -> Result<()> {
        self.waited += wait;
        if self.waited - self.last_check < CHECK_INTERVAL {
            return Ok(());
        }
        self.check(Counters::read(self.process))
    }

    fn check(&mut self, now: Option<Counters>) -> Result<()> {
        let is_asleep = match (self.counters, now) {
            (Some(before), Some(now)) => {
                now.wake_ups == before.wake_ups && now.cpu_time < before.cpu_time + BUSY_CPU_TIME
            }
            // Without readings nothing is known, and only the limit on the whole call applies.
            _ => false,
        };
        if !is_asleep {
            self.last_progress = self.waited;
        }
        self.counters = now;
        self.last_check = self.waited;

        let asleep = self.waited - self.last_progress;
        if asleep > self.limit.asleep {
            let seconds = asleep.as_secs();
            return Err(Error::Stalled(format!("the engine made no progress for {seconds} s")));
        }
        if self.waited > self.limit.whole_call {
            let seconds = self.waited.as_secs();
            return Err(Error::Stalled(format!("the engine gave no answer in {seconds} s")));
        }
        Ok(())
    }
}

/// What the system has counted for a process since it started.
#[derive(Clone, Copy)]
struct Counters {
    /// The CPU time of all its threads together.
    cpu_time: Duration,
    /// Grows whenever the thread that drives the engine runs, however briefly.
    wake_ups: u64,
}

impl Counters {
    #[cfg(target_os = "linux")]
    fn read(process: u32) -> Option<Self> {
        let process = procfs::process::Process::new(process as i32).ok()?;
        let stat = process.stat().ok()?;
        let cpu_millis = (stat.utime + stat.stime) * 1000 / procfs::ticks_per_second();
        // A process's status counts the context switches of its main thread only.
        let wake_ups = process.status().ok()?.voluntary_ctxt_switches?;
        Some(Self { cpu_time: Duration::from_millis(cpu_millis), wake_ups })
    }

    /// Other systems have no counters for single threads, so any use of the CPU counts as a
    /// wake-up.
    #[cfg(not(target_os = "linux"))]
    fn read(process: u32) -> Option<Self> {
        use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};
        let id = Pid::from_u32(process);
        let mut system = System::new();
        let cpu_only = ProcessRefreshKind::nothing().with_cpu();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), true, cpu_only);
        let cpu_millis = system.process(id)?.accumulated_cpu_time();
        Some(Self { cpu_time: Duration::from_millis(cpu_millis), wake_ups: cpu_millis })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second at which a worker is given up, if `counters` gives its counters at each second.
    fn given_up_at(counters: impl Fn(u64) -> Counters) -> u64 {
        let mut timer = StallTimer::new(0, StallLimit::WITHOUT_WEIGHTS);
        for second in 1.. {
            timer.waited = Duration::from_secs(second);
            if timer.check(Some(counters(second))).is_err() {
                return second;
            }
        }
        unreachable!()
    }

    #[test]
    fn a_sleeping_worker_is_given_up_soon_even_if_a_drivers_thread_runs() {
        let driver_only =
            |second| Counters { cpu_time: Duration::from_millis(second), wake_ups: 7 };
        assert_eq!(given_up_at(driver_only), 32);
    }

    #[test]
    fn a_worker_that_computes_or_wakes_between_batches_gets_the_longer_limit() {
        let computing = |second| Counters { cpu_time: Duration::from_secs(second), wake_ups: 7 };
        let waking = |second| Counters { cpu_time: Duration::ZERO, wake_ups: second / 25 };
        assert_eq!((given_up_at(computing), given_up_at(waking)), (601, 601));
    }
}
