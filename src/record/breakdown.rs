//! What follows from a profile: mean times, and distances from the hardware's limits.

use super::{Bound, Ceiling, Kernel, Phase, Profile, Record, Row, Work};
use crate::stats::{self, Ratio, Risk};
use crate::units::{Bytes, Nanos, Rate, Tokens};

/// A burst in which one kind of step took this much longer than the other was interrupted.
const DISTURBED: f64 = 1.25;

/// A profile's mean step.
pub struct Breakdown<'a> {
    pub profile: &'a Profile,
    pub row: &'a Row,
    /// Of an unobserved step.
    pub step_ns: f64,
    /// For each kernel, in one step.
    pub times_ns: Vec<f64>,
    /// An observed step's time over an unobserved one's.
    pub overhead: Ratio,
    pub bursts_kept: usize,
}

/// Kernels taken together.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Total {
    pub count: usize,
    pub time_ns: f64,
    /// Of the kernels whose work is known, which the figures below are about.
    counted_ns: f64,
    pub bytes: Option<Bytes>,
    pub operations: Option<u64>,
    /// The least time that the hardware allows, from the kernels that each bound limits.
    memory_ns: f64,
    arithmetic_ns: f64,
}

impl Total {
    /// Of weights and caches read.
    pub fn gb_per_s(&self) -> Option<f64> {
        let bytes = self.bytes.filter(|&bytes| bytes > Bytes::ZERO && self.counted_ns > 0.0)?;
        Some(bytes.0 as f64 / self.counted_ns)
    }

    /// In 10^9 operations a second.
    pub fn gops(&self) -> Option<f64> {
        Some(self.operations.filter(|_| self.counted_ns > 0.0)? as f64 / self.counted_ns)
    }

    /// The limit that counts most, and how much of the speed that the limits allow was reached.
    pub fn bound(&self) -> Option<(Bound, f64)> {
        let least = self.memory_ns + self.arithmetic_ns;
        let bound =
            if self.memory_ns >= self.arithmetic_ns { Bound::Memory } else { Bound::Arithmetic };
        (least > 0.0 && self.counted_ns > 0.0).then(|| (bound, least / self.counted_ns))
    }
}

impl<'a> Breakdown<'a> {
    /// `None` for a profile that failed, or has no burst yet.
    pub fn of(record: &'a Record, profile: &'a Profile) -> Option<Self> {
        let row = record.rows.get(profile.row).filter(|row| row.error().is_none())?;
        let bursts = row.passes.iter().zip(&profile.bursts).map(|(pass, kernels)| {
            let plain: Nanos = pass.iter().map(|sample| sample.time_ns).sum();
            let observed: Nanos = kernels.iter().copied().sum();
            (plain, kernels, (observed.seconds() / plain.seconds()).ln())
        });
        let mut bursts = Vec::from_iter(bursts);
        let usual = stats::percentile(&Vec::from_iter(bursts.iter().map(|burst| burst.2)), 50)?;
        bursts.retain(|burst| (burst.2 - usual).abs() <= DISTURBED.ln());

        let steps = bursts.len() as f64 * f64::from(profile.steps);
        let mean = |total: Nanos| total.0 as f64 / steps;
        let of_kernel = |index| mean(bursts.iter().filter_map(|it| it.1.get(index)).copied().sum());
        Some(Self {
            profile,
            row,
            step_ns: mean(bursts.iter().map(|burst| burst.0).sum()),
            times_ns: (0..profile.listing.kernels.len()).map(of_kernel).collect(),
            overhead: Ratio::of_pairs(&Vec::from_iter(bursts.iter().map(|it| it.2)), Risk::USUAL)?,
            bursts_kept: bursts.len(),
        })
    }

    /// In order, each with its nanoseconds in one step.
    pub fn kernels(&self) -> impl Iterator<Item = (&'a Kernel, f64)> {
        self.profile.listing.kernels.iter().zip(self.times_ns.iter().copied())
    }

    fn ceiling_of(&self, device: &str) -> Option<&'a Ceiling> {
        self.profile.ceilings.iter().find(|ceiling| ceiling.device == device)
    }

    /// That of the one device that does all the work, if it is so.
    pub fn ceiling(&self) -> Option<&'a Ceiling> {
        match Vec::from_iter(self.row.effective.as_ref()?.working()).as_slice() {
            [only] => self.ceiling_of(&only.device),
            _ => None,
        }
    }

    pub(crate) fn add(&self, total: &mut Total, kernel: &Kernel, time_ns: f64) {
        total.count += 1;
        total.time_ns += time_ns;
        let Some(Work { bytes, operations, is_integer }) = kernel.work else { return };
        total.counted_ns += time_ns;
        *total.bytes.get_or_insert_default() += bytes;
        *total.operations.get_or_insert_default() += operations;
        let Some(ceiling) = kernel.device.as_ref().and_then(|name| self.ceiling_of(name)) else {
            return;
        };
        let peak = if is_integer { ceiling.integer_gops } else { ceiling.float_gops };
        let reading = bytes.0 as f64 / ceiling.read_gb_per_s;
        match peak.map(|peak| operations as f64 / peak) {
            Some(computing) if computing > reading => total.arithmetic_ns += computing,
            // Only with one token is it plain that arithmetic is not the limit.
            None if self.tokens() > Tokens(1) => {}
            _ => total.memory_ns += reading,
        }
    }

    /// Of the whole observed step.
    pub fn total(&self) -> Total {
        let mut total = Total::default();
        self.kernels().for_each(|(kernel, time)| self.add(&mut total, kernel, time));
        total
    }

    /// Over all sequences.
    fn tokens(&self) -> Tokens {
        let each = if self.profile.phase == Phase::Prefill { self.row.test.n_prompt.0 } else { 1 };
        Tokens(each * self.row.settings.n_parallel)
    }

    fn rate_at(&self, step_ns: f64) -> Rate {
        Rate(f64::from(self.tokens().0) * 1e9 / step_ns)
    }

    /// Of unobserved steps.
    pub fn rate(&self) -> Rate {
        self.rate_at(self.step_ns)
    }

    /// Of weights and caches, read in an unobserved step.
    pub fn gb_per_s(&self) -> Option<f64> {
        Some(self.profile.listing.bytes?.0 as f64 / self.step_ns)
    }

    /// That speed over the measured bandwidth.
    pub fn bandwidth_utilisation(&self) -> Option<f64> {
        Some(self.gb_per_s()? / self.ceiling()?.read_gb_per_s)
    }

    /// What limits the step, and its rate if every kernel ran at its bound.
    pub fn limit(&self) -> Option<(Bound, Rate)> {
        let (total, reading) = (self.total(), self.bandwidth_utilisation()? * self.step_ns);
        let knows_arithmetic = total.operations.is_some() && self.ceiling()?.integer_gops.is_some();
        if self.tokens() > Tokens(1) && !knows_arithmetic {
            return None;
        }
        let (bound, share) = total.bound().unwrap_or((Bound::Memory, 0.0));
        Some((bound, self.rate_at(reading.max(share * total.counted_ns))))
    }

    /// Whether the step's bytes fit in the CPU's last-level caches.
    pub fn fits_in_cache(&self) -> Option<bool> {
        Some(self.profile.listing.bytes? <= self.ceiling()?.cache_bytes?)
    }
}
