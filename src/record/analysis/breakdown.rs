//! What follows from a profile: each kernel's mean time, and how close it comes to the hardware's
//! peak rates. docs/profile.md explains this roofline model.
//!
//! Times are in nanoseconds, so bytes divided by a time are GB/s, and operations divided by a time
//! are 10^9 operations a second.

use crate::record::choices::Bound;
use crate::record::profile::{Ceiling, Kernel, Profile, Work};
use crate::record::row::Row;
use crate::record::sample::Phase;
use crate::record::top_level::Record;
use crate::stats::{self, Ratio, Risk};
use crate::units::{Bytes, Nanos, Rate, Tokens};

/// Steps run a few at a time, in bursts. Half of a burst's steps are observed,
/// meaning that each kernel is timed. A burst is left out if its ratio of observed to unobserved
/// time is off by more than this factor from the median ratio, since something must have
/// interrupted it.
const DISTURBED_FACTOR: f64 = 1.25;

/// The mean step of a profile, kernel by kernel. A step processes one prompt or generates one
/// token.
///
/// A step is observed if each of its kernels is timed. That slows it a little, so rates come from
/// the unobserved steps that ran in turns with the observed ones.
pub struct Breakdown<'a> {
    pub profile: &'a Profile,
    pub row: &'a Row,
    /// The mean time of an unobserved step.
    pub step_ns: f64,
    /// Each kernel's mean time in one observed step, in the order of the kernel list.
    pub times_ns: Vec<f64>,
    /// The time of an observed step divided by that of an unobserved one.
    pub overhead: Ratio,
    /// The number of bursts that these means come from. Disturbed bursts were left out.
    pub bursts_kept: usize,
}

/// The sums over some of a step's kernels, such as those in one line of the profile's table.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Total {
    /// The number of kernels.
    pub count: usize,
    pub time_ns: f64,
    /// The time of only those kernels whose work is known. The fields below cover the same kernels.
    known_work_ns: f64,
    /// The bytes of weights and caches that the kernels read.
    pub bytes: Option<Bytes>,
    pub operations: Option<u64>,
    /// The time that the memory-bound kernels would take at the peak bandwidth.
    least_memory_ns: f64,
    /// The time that the compute-bound kernels would take at the peak rate of arithmetic.
    least_arithmetic_ns: f64,
}

impl Total {
    /// Returns the speed at which these kernels read weights and caches.
    pub fn gb_per_s(&self) -> Option<f64> {
        match self.bytes? {
            Bytes::ZERO => None,
            Bytes(bytes) => self.per_nanosecond(bytes as f64),
        }
    }

    /// Returns the speed of these kernels' arithmetic, in 10^9 operations a second.
    pub fn gops(&self) -> Option<f64> {
        self.per_nanosecond(self.operations? as f64)
    }

    /// Returns what limits these kernels most, and the share of their highest possible speed that
    /// they reached. The share is 1 if they ran at the hardware's peak rates.
    pub fn bound(&self) -> Option<(Bound, f64)> {
        let least_ns = self.least_memory_ns + self.least_arithmetic_ns;
        let is_known = least_ns > 0.0 && self.known_work_ns > 0.0;
        if !is_known {
            return None;
        }
        let bound = if self.least_memory_ns >= self.least_arithmetic_ns {
            Bound::Memory
        } else {
            Bound::Arithmetic
        };
        Some((bound, least_ns / self.known_work_ns))
    }

    fn per_nanosecond(&self, amount: f64) -> Option<f64> {
        if self.known_work_ns > 0.0 { Some(amount / self.known_work_ns) } else { None }
    }
}

/// The times of one burst, which has the same number of observed and unobserved steps.
struct BurstTimes<'a> {
    /// The time of all its unobserved steps together.
    unobserved: Nanos,
    /// Each kernel's time in all its observed steps together.
    kernel_times: &'a [Nanos],
    /// The natural logarithm of the observed time divided by the unobserved time.
    log_overhead: f64,
}

/// Returns the profile's bursts without the disturbed ones, or `None` if it has no burst yet.
fn undisturbed_bursts<'a>(profile: &'a Profile, row: &Row) -> Option<Vec<BurstTimes<'a>>> {
    let mut bursts = Vec::new();
    for (pass, kernel_times) in row.passes.iter().zip(&profile.bursts) {
        let unobserved: Nanos = pass.iter().map(|sample| sample.time_ns).sum();
        let observed: Nanos = kernel_times.iter().copied().sum();
        let log_overhead = (observed.seconds() / unobserved.seconds()).ln();
        bursts.push(BurstTimes { unobserved, kernel_times, log_overhead });
    }
    let median = stats::percentile(&log_overheads(&bursts), 50)?;
    bursts.retain(|burst| (burst.log_overhead - median).abs() <= DISTURBED_FACTOR.ln());
    Some(bursts)
}

fn log_overheads(bursts: &[BurstTimes]) -> Vec<f64> {
    bursts.iter().map(|burst| burst.log_overhead).collect()
}

impl<'a> Breakdown<'a> {
    /// Returns `None` for a profile that failed, or that has no burst yet.
    pub fn of(record: &'a Record, profile: &'a Profile) -> Option<Self> {
        let row = record.rows.get(profile.row)?;
        if row.error().is_some() {
            return None;
        }
        let bursts = undisturbed_bursts(profile, row)?;
        let steps = bursts.len() as f64 * f64::from(profile.steps);
        let per_step = |total: Nanos| total.0 as f64 / steps;

        let mut times_ns = Vec::new();
        for kernel in 0..profile.listing.kernels.len() {
            let times = bursts.iter().filter_map(|burst| burst.kernel_times.get(kernel));
            times_ns.push(per_step(times.copied().sum()));
        }
        Some(Self {
            profile,
            row,
            step_ns: per_step(bursts.iter().map(|burst| burst.unobserved).sum()),
            times_ns,
            overhead: Ratio::of_pairs(&log_overheads(&bursts), Risk::USUAL)?,
            bursts_kept: bursts.len(),
        })
    }

    /// Lists the kernels in the order in which they run, each with its nanoseconds in one step.
    pub fn kernels(&self) -> impl Iterator<Item = (&'a Kernel, f64)> {
        self.profile.listing.kernels.iter().zip(self.times_ns.iter().copied())
    }

    /// Returns the peak rates of the device that does the work. It is `None` if several devices
    /// share the work, or if the peaks were not measured.
    pub fn ceiling(&self) -> Option<&'a Ceiling> {
        let devices = Vec::from_iter(self.row.effective.as_ref()?.working());
        match devices[..] {
            [only] => self.peaks_of(&only.device),
            _ => None,
        }
    }

    fn peaks_of(&self, device: &str) -> Option<&'a Ceiling> {
        self.profile.ceilings.iter().find(|peaks| peaks.device == device)
    }

    /// Adds a kernel that took `time_ns` to `total`.
    pub(crate) fn add(&self, total: &mut Total, kernel: &Kernel, time_ns: f64) {
        total.count += 1;
        total.time_ns += time_ns;

        let Some(Work { bytes, operations, is_integer }) = kernel.work else { return };
        total.known_work_ns += time_ns;
        *total.bytes.get_or_insert_default() += bytes;
        *total.operations.get_or_insert_default() += operations;

        let Some(device) = &kernel.device else { return };
        let Some(peaks) = self.peaks_of(device) else { return };
        let peak_gops = if is_integer { peaks.integer_gops } else { peaks.float_gops };
        let reading_ns = bytes.0 as f64 / peaks.read_gb_per_s;
        if let Some(peak_gops) = peak_gops {
            // The kernel is bound by whichever takes longer at the peak rates.
            let computing_ns = operations as f64 / peak_gops;
            if computing_ns > reading_ns {
                total.least_arithmetic_ns += computing_ns;
            } else {
                total.least_memory_ns += reading_ns;
            }
        } else if !self.is_batched() {
            // The peak of arithmetic is unknown, but a single token is memory-bound in any case.
            total.least_memory_ns += reading_ns;
        }
    }

    /// Adds up all the kernels of an observed step.
    pub fn total(&self) -> Total {
        let mut total = Total::default();
        for (kernel, time_ns) in self.kernels() {
            self.add(&mut total, kernel, time_ns);
        }
        total
    }

    /// Counts the tokens of one step, in all sequences together.
    fn tokens_per_step(&self) -> Tokens {
        let per_sequence = match self.profile.phase {
            Phase::Prefill => self.row.test.n_prompt.0,
            Phase::Decode => 1,
        };
        Tokens(per_sequence * self.row.settings.n_parallel)
    }

    fn is_batched(&self) -> bool {
        self.tokens_per_step() > Tokens(1)
    }

    /// Returns the rate that steps of this duration would give.
    fn rate_at(&self, step_ns: f64) -> Rate {
        Rate(f64::from(self.tokens_per_step().0) * 1e9 / step_ns)
    }

    /// Returns the rate of the unobserved steps.
    pub fn rate(&self) -> Rate {
        self.rate_at(self.step_ns)
    }

    /// Returns the speed at which an unobserved step reads weights and caches.
    pub fn gb_per_s(&self) -> Option<f64> {
        Some(self.profile.listing.bytes?.0 as f64 / self.step_ns)
    }

    /// Returns [`Self::gb_per_s`] as a share of the device's peak bandwidth.
    pub fn bandwidth_utilisation(&self) -> Option<f64> {
        Some(self.gb_per_s()? / self.ceiling()?.read_gb_per_s)
    }

    /// Returns what limits the step, and the rate that it would have if every kernel ran at the
    /// hardware's peak rates.
    pub fn limit(&self) -> Option<(Bound, Rate)> {
        // This is how long reading the step's bytes takes at the peak bandwidth. It is known even
        // if the work of the single kernels is not.
        let reading_ns = self.bandwidth_utilisation()? * self.step_ns;
        let total = self.total();
        let knows_arithmetic = total.operations.is_some() && self.ceiling()?.integer_gops.is_some();
        if self.is_batched() && !knows_arithmetic {
            // A batch may be compute-bound, so the bandwidth alone would give a wrong limit.
            return None;
        }
        let (bound, share_of_peak) = total.bound().unwrap_or((Bound::Memory, 0.0));
        let least_kernel_ns = share_of_peak * total.known_work_ns;
        Some((bound, self.rate_at(reading_ns.max(least_kernel_ns))))
    }

    /// Whether the bytes that a step reads fit in the CPU's last-level caches. If they do, the step
    /// can be faster than main memory's bandwidth allows.
    pub fn fits_in_cache(&self) -> Option<bool> {
        Some(self.profile.listing.bytes? <= self.ceiling()?.cache_bytes?)
    }
}
