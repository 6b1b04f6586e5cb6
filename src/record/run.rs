//! What `run` stores: each repetition of a request, with its replies and the time of every token.

use serde::{Deserialize, Serialize};

use super::check::Check;
use super::choices::FinishReason;
use super::request::{Acceptance, Drafting, Samplers};
use crate::units::{Nanos, Sha256, Tokens};

/// The repeated runs of one request, on one model with one set of settings and one mode of
/// speculative decoding.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Series {
    /// The name of the request.
    pub workload: String,
    /// The hash of the user's message, as UTF-8.
    pub user_sha256: Sha256,
    /// The length of the user's message, as UTF-8.
    pub user_bytes: usize,
    /// The most tokens that a reply was allowed to have.
    pub max_tokens: Tokens,
    pub samplers: Samplers,
    /// Whether the model was told to reason before it answers. If absent, the template decided.
    pub thinking: Option<bool>,
    /// Whether a JSON schema constrained the replies.
    pub has_schema: bool,
    pub acceptance: Acceptance,
    pub drafting: Drafting,
    /// An index into the record's models.
    pub draft_model: Option<usize>,
    /// The index of the series without speculation that this one took turns with.
    pub baseline: Option<usize>,
    /// Whether the user asked for this mode. It is false for plain decoding that ran only to be
    /// the baseline of other modes.
    pub is_asked: bool,
    /// The number of runs that were planned, without the warm-up runs.
    pub repetitions: u32,
    /// The pause between runs that `--delay` asked for.
    pub delay_ns: Nanos,
    /// The longest time between two sensor readings. It is absent if telemetry was off.
    pub telemetry_ns: Option<Nanos>,
    pub runs: Vec<Run>,
}

/// One repetition of a request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Run {
    /// An index into the record's rows. That row has the run's settings, status and telemetry, and
    /// its samples as a single pass.
    pub row: usize,
    pub is_warm_up: bool,
    pub seed: u32,
    /// This is absent if the engine failed.
    pub transcript: Option<Transcript>,
    pub checks: Vec<Check>,
    /// Where this run's tokens start to differ from those of the baseline's run, if they do.
    pub divergence: Option<Divergence>,
}

/// The first token at which the output of speculative decoding differs from that of plain decoding.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Divergence {
    /// The number of tokens before it, on which the two outputs agree.
    pub common_tokens: Tokens,
    /// In a greedy run, plain decoding's logit for its own token there, minus its logit for the
    /// token that speculation chose. A small gap means that rounding decided a near tie.
    pub logit_gap: Option<f32>,
}

/// What happened in one run of a request. All times count from the start of the request, on a
/// clock that stands still while the other modes of speculation take their turns.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Transcript {
    pub prompt_tokens: Tokens,
    /// The hash of the prompt's text after the chat template was applied.
    pub prompt_sha256: Sha256,
    /// The number of tokens in the KV cache when the clock started, as the engine counted them.
    pub cached_tokens: Tokens,
    /// The largest logit after the prompt. It should be the same in every run, and would differ if
    /// an earlier run had left something in a cache.
    pub top_logit: f32,
    pub costs: Costs,
    /// There is one reply for each of the parallel sequences (`-np`).
    pub streams: Vec<Stream>,
    pub drafts: Drafts,
}

/// Where a request's time went. No time counts in more than one of these parts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Costs {
    /// The time for applying the chat template and for tokenizing.
    pub prompt_ns: Nanos,
    pub prefill_ns: Nanos,
    /// The time for the model's decode steps, including verifying drafts and undoing rejected ones.
    pub decode_ns: Nanos,
    /// The time for making drafts.
    pub drafting_ns: Nanos,
    /// The time for sampling tokens and for turning them into text.
    pub sampling_ns: Nanos,
    /// The time for making a grammar from the JSON schema.
    pub grammar_setup_ns: Nanos,
    /// The time for checking tokens against the grammar, and for sampling again if it refused one.
    pub grammar_ns: Nanos,
}

/// The reply in one sequence, with the time of each of its tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Stream {
    /// When each token was sampled. The end-of-text token is included.
    pub token_ns: Vec<Nanos>,
    /// When the first token of `text` was sampled, which is after any reasoning.
    pub first_content_ns: Option<Nanos>,
    pub finish_reason: FinishReason,
    /// What the model wrote between `<think>` and `</think>`, or between similar markers.
    pub reasoning: Option<String>,
    /// The reply without its reasoning.
    pub text: String,
    pub text_sha256: Sha256,
}

/// How many tokens speculative decoding drafted, and how many of them the model accepted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Drafts {
    /// How often a draft was asked for. Some of those drafts may have been empty.
    pub rounds: u32,
    /// For each position in a draft, the number of drafts that had a token there.
    pub drafted: Vec<u32>,
    /// For each position in a draft, the number of drafts whose token there was accepted.
    pub accepted: Vec<u32>,
}

impl std::ops::AddAssign<&Self> for Drafts {
    fn add_assign(&mut self, more: &Self) {
        self.rounds += more.rounds;
        add_by_position(&mut self.drafted, &more.drafted);
        add_by_position(&mut self.accepted, &more.accepted);
    }
}

fn add_by_position(counts: &mut Vec<u32>, more: &[u32]) {
    if counts.len() < more.len() {
        counts.resize(more.len(), 0);
    }
    for (position, count) in more.iter().enumerate() {
        counts[position] += count;
    }
}
