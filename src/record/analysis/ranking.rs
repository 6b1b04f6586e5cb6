//! Ranks all the candidates of `tune`, for its tables and exports.
//!
//! Screening and the final run at different times, and a machine's speed drifts in between. So only
//! the final gives rates. A candidate that ran only in screening gets a ratio to the fastest there.

use std::borrow::Cow;
use std::collections::HashSet;

use serde::Serialize;

use crate::record::row::Row;
use crate::record::top_level::Record;
use crate::record::tuning::{Candidate, Fate, Tuning};
use crate::stats::{Ratio, Verdict};

/// How a candidate compares with the settings that `tune` recommends. Better ranks sort first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Rank {
    /// It is the one that is recommended.
    Best,
    /// Nothing shows that it is slower.
    Tie,
    Slower,
    Failed,
}

/// One line of a ranking, for a candidate or for the default settings. Every table, export and page
/// of a tuning is made from these.
pub(crate) struct Ranked<'a> {
    /// The candidate's number, counted from 1. The defaults have one only if they were a candidate.
    pub number: Option<usize>,
    /// For a finalist, this is its row from the final. For the others it is a copy of their row
    /// without its passes, so that no output can show a rate from screening.
    pub row: Cow<'a, Row>,
    pub is_default: bool,
    /// Whether it did not run, because another candidate does the same work.
    pub is_repeat: bool,
    pub rank: Rank,
    /// Why it has this rank. This is empty if there is nothing to add.
    pub reason: String,
    /// Its rate in the final, divided by that of the recommended settings.
    pub in_final: Option<Ratio>,
    /// If it did not reach the final, its rate in screening divided by the fastest rate there.
    pub in_screening: Option<f64>,
}

impl Ranked<'_> {
    /// Returns the rank with its reason, such as `slower: in the final`.
    pub fn standing(&self) -> String {
        let rank = match self.rank {
            Rank::Best => "best",
            Rank::Tie => "tie",
            Rank::Slower => "slower",
            Rank::Failed => "failed",
        };
        if self.reason.is_empty() { rank.to_owned() } else { format!("{rank}: {}", self.reason) }
    }

    /// Returns its rate divided by that of the best settings in the last stage that it ran in.
    pub fn ratio(&self) -> Option<f64> {
        match self.in_final {
            Some(ratio) => Some(ratio.value),
            None => self.in_screening,
        }
    }
}

impl Tuning {
    /// Ranks every candidate and the defaults, with the best first.
    pub(crate) fn ranking<'a>(&self, record: &'a Record) -> Vec<Ranked<'a>> {
        let ranker = Ranker { tuning: self, record, recommended: self.recommended(record) };
        let mut ranking = Vec::new();
        for index in 0..self.candidates.len() {
            ranking.push(ranker.rank_candidate(index));
        }
        if !ranking.iter().any(|ranked| ranked.is_default) {
            ranking.push(ranker.rank_row_of_final(self.defaults));
        }

        // Within a rank, those with a rate come first, by their rate, and then the rest by ratio.
        let rate = |ranked: &Ranked| ranked.row.mean_rate().unwrap_or(0.0);
        let ratio = |ranked: &Ranked| ranked.ratio().unwrap_or(0.0);
        ranking.sort_by(|a, b| {
            a.rank
                .cmp(&b.rank)
                .then(rate(b).total_cmp(&rate(a)))
                .then(ratio(b).total_cmp(&ratio(a)))
        });
        ranking
    }
}

/// Makes the lines of one tuning's ranking.
struct Ranker<'t, 'a> {
    tuning: &'t Tuning,
    record: &'a Record,
    /// The row of the recommended settings. It is `None` if every candidate failed.
    recommended: Option<&'a Row>,
}

impl<'a> Ranker<'_, 'a> {
    /// Ranks the candidate with this index.
    fn rank_candidate(&self, index: usize) -> Ranked<'a> {
        let Candidate { row, fate } = self.tuning.candidates[index];
        let row = &self.record.rows[row];
        let number = Some(index + 1);
        let outside_final = |rank: Rank, reason: &str| Ranked {
            number,
            row: Cow::Owned(Row { passes: Vec::new(), ..row.clone() }),
            is_default: false,
            is_repeat: false,
            rank,
            reason: reason.to_owned(),
            in_final: None,
            in_screening: None,
        };
        match (fate, row.error()) {
            (Fate::Finalist(final_row), _) => {
                Ranked { number, ..self.rank_row_of_final(final_row) }
            }
            (_, Some(error)) => outside_final(Rank::Failed, error),
            (Fate::Failed, None) => outside_final(Rank::Failed, ""),
            (Fate::Slower(ratio), None) => Ranked {
                in_screening: ratio,
                ..outside_final(Rank::Slower, "dropped in screening")
            },
            (Fate::Close, None) => Ranked {
                in_screening: self.ratio_to_fastest_in_screening(row),
                ..outside_final(Rank::Tie, "not told apart in screening")
            },
            (Fate::SameAs(original_index), None) => {
                let original = self.rank_candidate(original_index);
                // Only one line may be the best, so a repeat of the best is a tie.
                let rank = if original.rank == Rank::Best { Rank::Tie } else { original.rank };
                Ranked {
                    is_repeat: true,
                    in_final: original.in_final,
                    in_screening: original.in_screening,
                    ..outside_final(rank, &format!("the same work as #{}", original_index + 1))
                }
            }
        }
    }

    /// Ranks the row with this index, in which a finalist or the defaults ran in the final.
    fn rank_row_of_final(&self, index: usize) -> Ranked<'a> {
        let row = &self.record.rows[index];
        let rules = &self.tuning.rules;
        let (rank, reason) = match (row.error(), self.recommended) {
            (Some(error), _) => (Rank::Failed, error),
            (None, Some(best)) if std::ptr::eq(row, best) => (Rank::Best, ""),
            (None, Some(best)) if self.tuning.beats(best, row) => (Rank::Slower, "in the final"),
            (None, Some(best)) if rules.verdict(row, best) == Verdict::Same => {
                (Rank::Tie, "the same in the final")
            }
            (None, _) => (Rank::Tie, "not told apart in the final"),
        };
        let in_final = match self.recommended {
            Some(best) if rank != Rank::Best => rules.ratio(row, best),
            _ => None,
        };
        Ranked {
            number: None,
            row: Cow::Borrowed(row),
            is_default: index == self.tuning.defaults,
            is_repeat: false,
            rank,
            reason: reason.to_owned(),
            in_final,
            in_screening: None,
        }
    }

    /// Divides a row's rate in screening by the highest rate among the candidates that were not
    /// dropped there.
    fn ratio_to_fastest_in_screening(&self, row: &Row) -> Option<f64> {
        let mut rates = Vec::new();
        for candidate in &self.tuning.candidates {
            if matches!(candidate.fate, Fate::Finalist(_) | Fate::Close)
                && let Some(rate) = self.record.rows[candidate.row].mean_rate()
            {
                rates.push(rate);
            }
        }
        let highest = rates.into_iter().reduce(f64::max)?;
        Some(row.mean_rate()? / highest)
    }
}

impl Record {
    /// Lists the rows that `tune` measured for a test that it was interrupted in, and so did not
    /// rank. A candidate that had reached the final has two rows. Only its row from screening is
    /// listed, since that is where all candidates took turns and their rates can be compared.
    pub(crate) fn unranked_rows(&self) -> Vec<&Row> {
        let ranked: HashSet<usize> = self.tunings.iter().flat_map(Tuning::rows).collect();
        let mut unranked: Vec<&Row> = Vec::new();
        for (index, row) in self.rows.iter().enumerate() {
            let has_run = row.error().is_some() || row.rounds() > 0;
            if !has_run || ranked.contains(&index) {
                continue;
            }
            if !unranked.iter().any(|listed| is_same_candidate(listed, row)) {
                unranked.push(row);
            }
        }
        unranked
    }
}

fn is_same_candidate(a: &Row, b: &Row) -> bool {
    a.model == b.model && a.test == b.test && a.settings == b.settings
}
