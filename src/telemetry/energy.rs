//! A row's energy: that of its GPUs, and of the CPU packages if any layer is there.

use super::sensors::CPU_ENERGY;
use crate::record::{EnergySource, Reading, Record, Row};
use crate::units::{Joules, Nanos};

/// What whole devices used during a row's timed work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Energy {
    pub joules: Joules,
    /// The tokens of all sequences, and the time, that it was spent on.
    pub tokens: u64,
    pub window: Nanos,
    /// The coarsest of its sources.
    pub source: EnergySource,
    pub includes_cpu: bool,
}

/// What the devices used in one interval, with the coarsest source among them.
fn spent(reading: &Reading, gpus: &[&str], includes_cpu: bool) -> Option<(Joules, EnergySource)> {
    let cpu = if includes_cpu { reading.host.energy_joules? } else { Joules(0.0) };
    gpus.iter().try_fold((cpu, EnergySource::Rapl), |(sum, source), name| {
        let gpu = reading.gpus.iter().find(|gpu| gpu.device == *name)?;
        Some((Joules(sum.0 + gpu.energy_joules?.0), source.max(gpu.energy_source?)))
    })
}

impl Energy {
    /// Over the stretches of the row's timed work that are unbroken, fully read and long enough.
    /// The error is the reason for having no figure.
    pub fn of(record: &Record, row: &Row) -> Result<Self, String> {
        let facts = record.telemetry.as_ref().ok_or("telemetry was off")?;
        let effective = row
            .effective
            .as_ref()
            .filter(|_| row.estimate(None).is_some())
            .ok_or("the row has no result")?;
        let gpus: Vec<_> = effective.gpus().map(|gpu| gpu.device.as_str()).collect();
        let includes_cpu = effective.has_cpu_layers();
        let timed: Vec<_> = row.telemetry.iter().filter(|reading| reading.is_timed()).collect();

        let (mut usable, mut too_short) = (Vec::new(), None);
        for stretch in timed.chunk_by(|before, after| before.at_ns == after.start()) {
            let Some(parts) = stretch
                .iter()
                .map(|reading| spent(reading, &gpus, includes_cpu))
                .collect::<Option<Vec<_>>>()
            else {
                continue;
            };
            let (start, end, source) =
                (stretch[0].start(), stretch[stretch.len() - 1].at_ns, parts[0].1);
            let spans: Vec<_> = row
                .passes
                .iter()
                .flatten()
                .filter(|span| start < span.at_ns && span.at_ns <= end)
                .collect();
            let tokens = spans
                .iter()
                .map(|span| u64::from(span.tokens.0) * u64::from(row.settings.n_parallel))
                .sum();
            let busy: Nanos = spans.iter().map(|span| span.time_ns).sum();
            let joules = Joules(parts.iter().map(|(joules, _)| joules.0).sum());
            // Otherwise much of the energy went to waiting, or to a pass that was never finished.
            let is_dense = busy.seconds() >= 0.9 * (end - start).seconds();
            if end - start >= source.least_window() && is_dense && joules.0 > 0.0 {
                usable.push(Self { joules, tokens, window: end - start, source, includes_cpu });
            } else {
                too_short = Some(source);
            }
        }
        let add = |sum: Self, more: Self| Self {
            joules: Joules(sum.joules.0 + more.joules.0),
            tokens: sum.tokens + more.tokens,
            window: sum.window + more.window,
            ..sum
        };
        usable.into_iter().reduce(add).ok_or_else(|| {
            let is_ours = |quantity: &str| {
                includes_cpu && quantity == CPU_ENERGY
                    || gpus.iter().any(|gpu| quantity.starts_with(&format!("{gpu} energy")))
            };
            match (too_short, facts.absences.iter().rfind(|absence| is_ours(&absence.quantity))) {
                (Some(source), _) => format!(
                    "the window is too short: the sensor needs {} s of unbroken work",
                    source.least_window().seconds()
                ),
                (None, Some(absence)) => absence.reason.clone(),
                (None, None) => format!("there is no energy sensor for {}", gpus.join(", ")),
            }
        })
    }

    pub(crate) fn sources(&self) -> String {
        match self.source {
            gpu if self.includes_cpu && gpu != EnergySource::Rapl => {
                format!("{gpu}+{}", EnergySource::Rapl)
            }
            only => only.to_string(),
        }
    }

    /// Over all sequences.
    pub fn per_token(&self) -> Joules {
        Joules(self.joules.0 / self.tokens as f64)
    }
}
