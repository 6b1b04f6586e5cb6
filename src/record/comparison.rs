//! Rows that took turns, and what was concluded from them.

use serde::{Deserialize, Serialize};

use super::{Pass, Record, Row};
use crate::stats::{self, Ratio, Risk, Verdict};
use crate::units::{Bytes, Sha256};

/// How rows whose passes are rounds are set against each other.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Rules {
    /// Each interval's.
    pub risk: Risk,
    /// Differences within this share count as none.
    pub margin: f64,
    /// Whether the number of rounds depended on what they showed.
    pub stops_early: bool,
    /// In a race that may stop early, the round with which its time ran out.
    pub last_round: Option<usize>,
    /// False where the sides did not fit in memory together, and were loaded in turn.
    pub is_interleaved: bool,
}

impl Rules {
    /// The rate of `row` over that of `baseline`, from the rounds that both were in.
    pub fn ratio(&self, row: &Row, baseline: &Row) -> Option<Ratio> {
        if row.error().or(baseline.error()).is_some() {
            return None;
        }
        let interval = |logs: &[f64], risk| match self.stops_early {
            true => Ratio::in_race(logs, risk, self.last_round == Some(logs.len())),
            false => Ratio::of_pairs(logs, risk),
        };
        let by = |of_round: &dyn Fn(&Pass, &Pass) -> Option<f64>| {
            let rounds = row.passes.iter().zip(&baseline.passes);
            interval(&Vec::from_iter(rounds.filter_map(|(a, b)| of_round(a, b))), self.risk)
        };
        let typical = by(&|ours, theirs| {
            let rates = row.slice_rates(ours).zip(baseline.slice_rates(theirs));
            stats::trimmed_mean(&Vec::from_iter(rates.map(|(ours, theirs)| (ours / theirs).ln())))
        })?;
        // Stalls that one side has in round after round are its own, and count.
        let total =
            by(&|ours, theirs| Some((row.rate_of(ours)?.0 / baseline.rate_of(theirs)?.0).ln()))?;
        let agree =
            total.interval.zip(typical.interval).is_none_or(|(a, b)| a.0 <= b.1 && b.0 <= a.1);
        Some(if agree { typical } else { total })
    }

    /// That of the ratio, within the margin.
    pub fn verdict(&self, row: &Row, baseline: &Row) -> Verdict {
        self.ratio(row, baseline).map_or(Verdict::Inconclusive, |it| it.verdict(self.margin))
    }
}

/// Each variant has a row for every test, in the same order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Comparison {
    /// For each test.
    pub rules: Vec<Rules>,
    pub variants: Vec<Variant>,
    /// Of the text that quality was measured on.
    pub text_sha256: Option<Sha256>,
}

/// One model and set-up in a comparison.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Variant {
    pub rows: Vec<usize>,
    /// The variant that its speed is set against. Quality is set against the first.
    pub baseline: Option<usize>,
    pub quality: Option<Quality>,
}

/// Sums over the scored tokens of a text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Quality {
    pub tokens: u64,
    /// Of -ln p of the text's own next token.
    pub surprise: f64,
    /// Of the KL divergence from the baseline's distribution to this one.
    pub divergence: f64,
    /// How often the likeliest token was the baseline's.
    pub agreements: u64,
}

impl std::ops::AddAssign for Quality {
    fn add_assign(&mut self, more: Self) {
        self.tokens += more.tokens;
        self.surprise += more.surprise;
        self.divergence += more.divergence;
        self.agreements += more.agreements;
    }
}

impl Quality {
    /// Of the text.
    pub fn perplexity(&self) -> f64 {
        (self.surprise / self.tokens as f64).exp()
    }

    /// The mean for a token, in nats.
    pub fn kl_divergence(&self) -> f64 {
        self.divergence / self.tokens as f64
    }

    /// The share of tokens at which the likeliest was the baseline's.
    pub fn top_agreement(&self) -> f64 {
        self.agreements as f64 / self.tokens as f64
    }
}

impl Variant {
    /// Weights, cache and buffers of its largest test.
    pub fn memory(&self, record: &Record) -> Option<Bytes> {
        let each = self.rows.iter().map(|&row| Some(record.rows[row].memory.as_ref()?.total()));
        each.collect::<Option<Vec<_>>>()?.into_iter().max()
    }
}

impl Comparison {
    /// Those of the test that this row is of.
    pub fn rules_of(&self, row: usize) -> Rules {
        let test = self.variants.iter().find_map(|it| it.rows.iter().position(|&own| own == row));
        self.rules[test.unwrap_or_default()]
    }

    /// The first other variant that is no worse in speed, memory and divergence, and better in one.
    pub fn beaten_by(&self, record: &Record, variant: usize) -> Option<usize> {
        let costs = |it: &Variant| Some((it.memory(record)?, it.quality?.kl_divergence()));
        let ours = &self.variants[variant];
        let (memory, divergence) = costs(ours)?;
        self.variants.iter().position(|rival| {
            let rows = rival.rows.iter().zip(&ours.rows).zip(&self.rules);
            let speeds = Vec::from_iter(
                rows.map(|((&a, &b), rules)| rules.verdict(&record.rows[a], &record.rows[b])),
            );
            costs(rival).is_some_and(|theirs| {
                let is_better = speeds.contains(&Verdict::Faster) || theirs != (memory, divergence);
                let keeps_up =
                    speeds.iter().all(|it| matches!(it, Verdict::Faster | Verdict::Same));
                is_better && keeps_up && theirs.0 <= memory && theirs.1 <= divergence
            })
        })
    }
}
