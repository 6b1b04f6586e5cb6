//! The candidates of `tune`, and how each one stands.
//!
//! Screening and the final run at different times, and a machine's speed drifts in between. So only
//! the final gives rates, and screening gives ratios among its own candidates.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::{Record, Row, Rules};
use crate::stats::{Ratio, Verdict};

/// The search for one test's fastest settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Tuning {
    pub rules: Rules,
    pub candidates: Vec<Candidate>,
    /// The row of the default settings in the final.
    pub defaults: usize,
}

/// One set-up that `tune` tried.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Candidate {
    /// The row that holds its settings and its samples from the heats.
    pub row: usize,
    pub fate: Fate,
}

/// How far a candidate got.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    /// With the row of its fresh samples.
    Finalist(usize),
    /// The heats did not tell it from the finalists.
    Close,
    /// With its rate over the leader's, unless it was dropped on a short prompt.
    Slower(Option<f64>),
    /// In this test it does the very work of the candidate with this index.
    SameAs(usize),
    /// Its row has the reason.
    Failed,
}

/// What a set-up is to the one that `tune` recommends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Rank {
    Best,
    Tie,
    Slower,
    Failed,
}

/// How one set-up ended. Every table, export and page of a tuning is made from these.
pub(crate) struct Ranked<'a> {
    /// Counted from 1. The defaults have none unless they were a candidate.
    pub number: Option<usize>,
    /// It has passes, and so a rate, only if it ran in the final.
    pub row: Cow<'a, Row>,
    pub is_default: bool,
    /// Whether it did not run, because another candidate does the same work.
    pub is_repeat: bool,
    pub rank: Rank,
    pub reason: String,
    /// Its rate over the best's.
    pub in_final: Option<Ratio>,
    /// Its rate over the leader's, if it did not reach the final.
    pub in_screening: Option<f64>,
}

impl Ranked<'_> {
    /// The rank with its reason: `slower: in the final`.
    pub fn standing(&self) -> String {
        let rank = match self.rank {
            Rank::Best => "best",
            Rank::Tie => "tie",
            Rank::Slower => "slower",
            Rank::Failed => "failed",
        };
        if self.reason.is_empty() { rank.to_owned() } else { format!("{rank}: {}", self.reason) }
    }

    /// Its rate over that of the best set-up that it took turns with.
    pub fn ratio(&self) -> Option<f64> {
        self.in_final.map(|ratio| ratio.value).or(self.in_screening)
    }
}

fn mean_rate(row: &Row) -> Option<f64> {
    row.estimate(None).map(|estimate| estimate.mean.0)
}

impl Tuning {
    /// Each finalist that has a rate, with its row of fresh samples.
    fn finalists<'a>(&self, record: &'a Record) -> Vec<(usize, &'a Row)> {
        let mut finalists = Vec::new();
        for (index, candidate) in self.candidates.iter().enumerate() {
            if let Fate::Finalist(row) = candidate.fate
                && let Some(row) = record.rows.get(row)
                && mean_rate(row).is_some()
            {
                finalists.push((index, row));
            }
        }
        finalists
    }

    fn fastest<'a>(&self, finalists: Vec<(usize, &'a Row)>) -> Option<(usize, &'a Row)> {
        finalists.into_iter().reduce(|best, next| match self.rules.ratio(next.1, best.1) {
            Some(ratio) if ratio.value > 1.0 => next,
            _ => best,
        })
    }

    /// The verdict leaves out stalls and the mean rates do not, so a win needs both.
    fn beats(&self, row: &Row, other: &Row) -> bool {
        self.rules.verdict(row, other) == Verdict::Faster && mean_rate(row) > mean_rate(other)
    }

    /// The finalist that was fastest on fresh samples, with its row of them. Its lead may be
    /// chance: [`Tuning::recommended`] says which settings to use.
    pub fn best<'a>(&self, record: &'a Record) -> Option<(usize, &'a Row)> {
        self.fastest(self.finalists(record))
    }

    /// The fastest finalist that is known to beat the defaults, and else the defaults.
    /// Absent if every candidate failed.
    pub fn recommended<'a>(&self, record: &'a Record) -> Option<&'a Row> {
        let (_, fastest) = self.best(record)?;
        let defaults = record.rows.get(self.defaults)?;
        if mean_rate(defaults).is_none() {
            return Some(fastest);
        }
        let mut winners = self.finalists(record);
        winners.retain(|(_, row)| self.beats(row, defaults));
        Some(self.fastest(winners).map_or(defaults, |(_, row)| row))
    }

    /// The recommended settings' rate over the defaults'. Absent if those failed, or are to be kept.
    pub fn gain(&self, record: &Record) -> Option<Ratio> {
        let (recommended, defaults) = (self.recommended(record)?, record.rows.get(self.defaults)?);
        if std::ptr::eq(recommended, defaults) {
            return None;
        }
        self.rules.ratio(recommended, defaults)
    }

    /// Every candidate and the defaults, the best first.
    pub(crate) fn ranking<'a>(&self, record: &'a Record) -> Vec<Ranked<'a>> {
        let best = self.recommended(record);
        let mut ranking = Vec::new();
        for index in 0..self.candidates.len() {
            ranking.push(self.rank_candidate(record, index, best));
        }
        if !ranking.iter().any(|ranked| ranked.is_default) {
            ranking.push(self.rank_finalist(record, self.defaults, best));
        }
        let rate = |ranked: &Ranked| mean_rate(&ranked.row).unwrap_or(0.0);
        let ratio = |ranked: &Ranked| ranked.ratio().unwrap_or(0.0);
        ranking.sort_by(|a, b| {
            a.rank
                .cmp(&b.rank)
                .then(rate(b).total_cmp(&rate(a)))
                .then(ratio(b).total_cmp(&ratio(a)))
        });
        ranking
    }

    fn rank_finalist<'a>(
        &self,
        record: &'a Record,
        index: usize,
        best: Option<&Row>,
    ) -> Ranked<'a> {
        let row = &record.rows[index];
        let (rank, reason) = match (row.error(), best) {
            (Some(reason), _) => (Rank::Failed, reason),
            (None, Some(best)) if std::ptr::eq(row, best) => (Rank::Best, ""),
            (None, Some(best)) if self.beats(best, row) => (Rank::Slower, "in the final"),
            (None, Some(best)) if self.rules.verdict(row, best) == Verdict::Same => {
                (Rank::Tie, "the same in the final")
            }
            (None, _) => (Rank::Tie, "not told apart in the final"),
        };
        let other_best = best.filter(|_| rank != Rank::Best);
        Ranked {
            number: None,
            row: Cow::Borrowed(row),
            is_default: index == self.defaults,
            is_repeat: false,
            rank,
            reason: reason.to_owned(),
            in_final: other_best.and_then(|best| self.rules.ratio(row, best)),
            in_screening: None,
        }
    }

    fn rank_candidate<'a>(
        &self,
        record: &'a Record,
        index: usize,
        best: Option<&Row>,
    ) -> Ranked<'a> {
        let (Candidate { row, fate }, number) = (self.candidates[index], Some(index + 1));
        let row = &record.rows[row];
        let without_rate = |rank, reason: &str, in_screening| Ranked {
            number,
            row: Cow::Owned(Row { passes: Vec::new(), ..row.clone() }),
            is_default: false,
            is_repeat: false,
            rank,
            reason: reason.to_owned(),
            in_final: None,
            in_screening,
        };
        match (fate, row.error()) {
            (Fate::Finalist(final_row), _) => {
                Ranked { number, ..self.rank_finalist(record, final_row, best) }
            }
            (_, Some(reason)) => without_rate(Rank::Failed, reason, None),
            (Fate::Failed, None) => without_rate(Rank::Failed, "", None),
            (Fate::Slower(ratio), None) => {
                without_rate(Rank::Slower, "dropped in the heats", ratio)
            }
            (Fate::Close, None) => {
                let ratio = self.share_of_leader(record, row);
                without_rate(Rank::Tie, "not told apart in the heats", ratio)
            }
            (Fate::SameAs(same), None) => {
                let original = self.rank_candidate(record, same, best);
                let reason = format!("the same work as #{}", same + 1);
                let rank = original.rank.max(Rank::Tie);
                let repeat = without_rate(rank, &reason, original.in_screening);
                Ranked { is_repeat: true, in_final: original.in_final, ..repeat }
            }
        }
    }

    /// A row's rate in screening over the highest among the candidates that lasted to its end.
    fn share_of_leader(&self, record: &Record, row: &Row) -> Option<f64> {
        let lasted =
            self.candidates.iter().filter(|it| matches!(it.fate, Fate::Finalist(_) | Fate::Close));
        let leader = lasted.filter_map(|it| mean_rate(&record.rows[it.row])).reduce(f64::max)?;
        Some(mean_rate(row)? / leader)
    }

    /// The index of each row that it speaks for.
    pub(super) fn rows(&self) -> Vec<usize> {
        let mut rows = vec![self.defaults];
        for candidate in &self.candidates {
            rows.push(candidate.row);
            if let Fate::Finalist(row) = candidate.fate {
                rows.push(row);
            }
        }
        rows
    }
}

impl Record {
    /// Whether `tune` made it, even if no test has reached its end.
    pub(crate) fn is_of_tune(&self) -> bool {
        !self.tunings.is_empty() || self.command.first().is_some_and(|word| word == "tune")
    }

    /// What was measured for a test whose tuning did not reach its end. A set-up that had begun the
    /// final is there once, with its rate in screening, where all set-ups took turns.
    pub(crate) fn unranked_rows(&self) -> Vec<&Row> {
        let ranked =
            std::collections::HashSet::<_>::from_iter(self.tunings.iter().flat_map(Tuning::rows));
        let mut rows: Vec<&Row> = Vec::new();
        for (index, row) in self.rows.iter().enumerate() {
            let is_measured = row.error().is_some() || row.rounds() > 0;
            let is_same = |earlier: &&Row| {
                (earlier.model, earlier.test, &earlier.settings)
                    == (row.model, row.test, &row.settings)
            };
            if is_measured && !ranked.contains(&index) && !rows.iter().any(is_same) {
                rows.push(row);
            }
        }
        rows
    }
}
