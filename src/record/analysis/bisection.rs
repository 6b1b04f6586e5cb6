//! Where a bisection stands after its steps so far: what to compare next, or what it has found.

use std::collections::BTreeSet;

use crate::record::bisection::{BisectAnswer, BisectQuestion, BisectStage, BisectStep, Bisection};
use crate::record::row::Row;
use crate::record::settings::Test;
use crate::stats::Ratio;

/// If a search's result is not confirmed, noise has misled one of its steps, and it starts again.
const MOST_SEARCHES: usize = 3;

#[derive(Clone, Debug, PartialEq)]
pub enum BisectState {
    Asking(BisectQuestion),
    /// The bad commit is not known to be slower than the good one in any test.
    NoRegression,
    /// The slowdown comes with one of `suspects`. There are several if all but the last were
    /// skipped. `ratio` is the last one's rate over that of the commit before the first.
    Found {
        suspects: std::ops::RangeInclusive<usize>,
        ratio: Ratio,
    },
    /// No search ended at a commit that is slower than its parent.
    Unconfirmed,
}

impl BisectStep {
    /// The commit's rate over the baseline's.
    pub fn ratio(&self, rows: &[Row]) -> Option<Ratio> {
        match &self.answer {
            BisectAnswer::Timed { row, baseline_row, rules, .. } => {
                rules.ratio(&rows[*row], &rows[*baseline_row])
            }
            BisectAnswer::Skipped(_) => None,
        }
    }

    pub fn is_slow(&self) -> bool {
        matches!(self.answer, BisectAnswer::Timed { is_slow: true, .. })
    }
}

impl Bisection {
    /// Returns the test whose regression is the most certain, with the bad commit's ratio in it.
    pub fn regression(&self, rows: &[Row]) -> Option<(Test, Ratio)> {
        let mut found = Vec::new();
        for step in &self.steps {
            if step.question.stage == BisectStage::Regression && step.is_slow() {
                found.extend(step.ratio(rows).map(|ratio| (step.question.test, ratio)));
            }
        }
        let high_end = |ratio: &Ratio| ratio.interval.map_or(f64::MAX, |(_, high)| high);
        found.into_iter().min_by(|(_, a), (_, b)| high_end(a).total_cmp(&high_end(b)))
    }

    pub fn state(&self, rows: &[Row]) -> BisectState {
        let bad = self.commits.len() - 1;
        let ask = |stage, commit, baseline, test| {
            BisectState::Asking(BisectQuestion { stage, commit, baseline, test })
        };
        // The first steps compare the two ends, once in each test.
        if let Some(&test) = self.tests.get(self.steps.len()) {
            return ask(BisectStage::Regression, bad, 0, test);
        }
        let Some((test, _)) = self.regression(rows) else { return BisectState::NoRegression };

        let (mut last_fast, mut first_slow) = (0, bad);
        let mut skipped = BTreeSet::new();
        let mut failed_searches = 0;
        for step in &self.steps[self.tests.len()..] {
            let BisectQuestion { stage, commit, baseline, .. } = step.question;
            if stage == BisectStage::Confirmation {
                if let Some(ratio) = step.ratio(rows).filter(|_| step.is_slow()) {
                    return BisectState::Found { suspects: baseline + 1..=commit, ratio };
                }
                failed_searches += 1;
                (last_fast, first_slow) = (0, bad);
            } else if matches!(step.answer, BisectAnswer::Skipped(_)) {
                skipped.insert(commit);
            } else if step.is_slow() {
                first_slow = commit;
            } else {
                last_fast = commit;
            }
        }
        if failed_searches >= MOST_SEARCHES {
            return BisectState::Unconfirmed;
        }
        let middle = last_fast.midpoint(first_slow);
        let untried = (last_fast + 1..first_slow).filter(|commit| !skipped.contains(commit));
        match untried.min_by_key(|commit| commit.abs_diff(middle)) {
            Some(commit) => ask(BisectStage::Search, commit, 0, test),
            None => ask(BisectStage::Confirmation, first_slow, last_fast, test),
        }
    }
}
