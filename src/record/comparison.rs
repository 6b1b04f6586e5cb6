//! What `compare` stores: which rows took turns with each other, and the rules for judging them.

use serde::{Deserialize, Serialize};

use crate::stats::Risk;
use crate::units::Sha256;

/// The result of `compare`. Each variant has a row for every test, in the same order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Comparison {
    /// There is one entry for each test.
    pub rules: Vec<Rules>,
    pub variants: Vec<Variant>,
    /// The hash of the text that quality was measured on, if it was measured.
    pub text_sha256: Option<Sha256>,
}

impl Comparison {
    pub(super) fn has_parted_logits(&self) -> bool {
        self.variants
            .iter()
            .filter_map(|variant| variant.logits.as_ref())
            .any(LogitCheck::have_parted)
    }

    /// Returns the rules of the test that the row with this index belongs to. A row that is not in
    /// the comparison gets those of the first test.
    pub fn rules_of(&self, row: usize) -> Rules {
        for variant in &self.variants {
            if let Some(test) = variant.rows.iter().position(|&index| index == row) {
                return self.rules[test];
            }
        }
        self.rules[0]
    }
}

/// The rules for comparing two rows that took turns. In a round, each row's model is loaded afresh
/// and timed, and each of the row's passes holds the samples of one round.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Rules {
    /// The chance that any one ratio's interval misses the true ratio.
    pub risk: Risk,
    /// Two rates count as the same if they differ by less than this share, such as 0.02.
    pub margin: f64,
    /// Whether the comparison was allowed to stop as soon as it had a verdict. That needs wider
    /// intervals than a number of rounds that does not depend on the results.
    pub stops_early: bool,
    /// The number of rounds after which the time budget ran out, if it did. It matters only for a
    /// comparison that may stop early.
    pub last_round: Option<usize>,
    /// Whether the rows took turns within each round. It is false if they did not fit in memory
    /// together, and so were loaded and timed one after another.
    pub is_interleaved: bool,
}

/// One of the things that are compared: a model with its settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Variant {
    /// For each test, an index into the record's rows.
    pub rows: Vec<usize>,
    /// The index of the variant that this one's speed is compared with. Quality is always compared
    /// with the first variant.
    pub baseline: Option<usize>,
    pub quality: Option<Quality>,
    /// How its logits compare with its baseline's. This is present only if the two differ in nothing
    /// but their build of llama.cpp.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub logits: Option<LogitCheck>,
}

/// How far the logits of two builds are apart on the same tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum LogitCheck {
    /// Each figure is the standard deviation of the logits' differences, as a share of the standard
    /// deviation of the baseline's logits. It is the median over several tokens.
    Differences {
        prefill: f64,
        decode: f64,
        /// The largest difference that rounding can explain for this model.
        limit: f64,
    },
    /// The logits could not be compared, for this reason.
    Skipped(String),
}

impl LogitCheck {
    /// The larger of the differences in prefill and in decode.
    pub fn difference(&self) -> Option<f64> {
        match self {
            Self::Differences { prefill, decode, .. } => Some(prefill.max(*decode)),
            Self::Skipped(_) => None,
        }
    }

    /// Whether the logits differ by more than rounding explains, so that one build must be wrong.
    pub fn have_parted(&self) -> bool {
        match self {
            Self::Differences { prefill, decode, limit } => prefill.max(*decode) > *limit,
            Self::Skipped(_) => false,
        }
    }
}

/// How well a variant predicts a text. Each field is a sum over the tokens that were scored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Quality {
    /// The number of tokens that were scored.
    pub tokens: u64,
    /// The negative log-likelihood: the sum of -ln p, where p is the probability that the model
    /// gave to the token that really comes next.
    pub surprise: f64,
    /// The sum of the KL divergences from the first variant's token distribution to this one's.
    pub divergence: f64,
    /// How often this variant and the first one had the same likeliest token.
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
