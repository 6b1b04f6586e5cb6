//! Checks that the builds in a comparison compute the same thing, since a wrong kernel is often fast.

use crate::error::{Error, Result};
use crate::measure::logits::LogitSample;
use crate::record::{LogitCheck, Redactor, Settings};
use crate::scheduler::{Group, Reload, RigKind, RigPlan, Scheduler};
use crate::worker::calls;

/// Compares the logits of each variant that differs from its baseline only in its build.
pub fn check_builds(scheduler: &mut Scheduler) -> Result<()> {
    let variants = scheduler.record.comparison.iter().flat_map(|it| it.variants.clone());
    let variants = Vec::from_iter(variants);
    // A baseline's variants follow one another, so its logits are kept only until the next baseline.
    let mut of_baseline: Option<(usize, Result<LogitSample, String>)> = None;
    for (index, variant) in variants.iter().enumerate() {
        let Some(baseline) = variant.baseline else { continue };
        let (row, baseline_row) = (variant.rows[0], variants[baseline].rows[0]);
        if !scheduler.row(row).differs_only_in_build_from(scheduler.row(baseline_row)) {
            continue;
        }
        let (_, expected) = match of_baseline.take() {
            Some(kept) if kept.0 == baseline => of_baseline.insert(kept),
            _ => of_baseline.insert((baseline, sample(scheduler, baseline_row)?)),
        };
        let check = match (sample(scheduler, row)?, &*expected) {
            (Ok(logits), Ok(expected)) => logits.compare_with(expected),
            (Err(reason), _) => LogitCheck::Skipped(reason),
            (_, Err(reason)) => LogitCheck::Skipped(reason.clone()),
        };
        if let Some(comparison) = &mut scheduler.record.comparison {
            comparison.variants[index].logits = Some(check);
        }
    }
    Ok(())
}

/// Takes the logits of a row's model and settings, in a rig of its own. The inner error says why
/// there are none.
fn sample(scheduler: &mut Scheduler, row: usize) -> Result<Result<LogitSample, String>> {
    let timed = scheduler.rig(scheduler.rig_of(row));
    let settings = Settings { n_parallel: 1, ..timed.settings.clone() };
    let plan = RigPlan::new(timed.model, &settings, RigKind::Sized(LogitSample::CAPACITY));
    let rig = scheduler.add_rig(plan);
    scheduler.load(&Group::of(vec![rig]), Reload::Workers);
    let sample = scheduler.call(calls::Logits { rig });
    scheduler.unload();
    match sample {
        Ok(sample) => Ok(Ok(sample)),
        Err(Error::Interrupted) => Err(Error::Interrupted),
        Err(error) => {
            let reason = Redactor::servers(&error.to_string(), &settings.load.rpc);
            Ok(Err(Redactor::for_this_machine().text(&reason)))
        }
    }
}
