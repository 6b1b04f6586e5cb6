//! What `run` asks of a model: a prompt, how to sample the reply, and how to speculate.

use serde::{Deserialize, Serialize};

use super::choices::{FinishReason, Speculation};
use crate::error::{Error, Result};
use crate::units::Tokens;

/// How each token is sampled. The samplers apply in llama.cpp's order: top-k, top-p, min-p,
/// temperature.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Samplers {
    /// At zero, sampling is greedy: the likeliest token is always taken.
    pub temperature: f32,
    /// Zero turns top-k off.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    /// The seed that every run uses. Without one, the nth run has the seed n.
    pub seed: Option<u32>,
}

impl Default for Samplers {
    fn default() -> Self {
        Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: None }
    }
}

impl Samplers {
    pub(crate) fn is_greedy(&self) -> bool {
        self.temperature == 0.0
    }
}

/// The chat template that turns a prompt into the model's input.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub enum Template {
    /// The template that comes with the model.
    #[default]
    Own,
    /// A template that the user gave, as Jinja source.
    Given(String),
    /// No template is used, and the model gets the prompt as it is.
    None,
}

/// One request to a model. A record stores none of its texts, only their hashes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Request {
    /// The user's message.
    pub prompt: String,
    /// The system message.
    pub system: Option<String>,
    pub template: Template,
    /// Whether the model should reason before it answers. `None` leaves that to the template.
    pub thinking: Option<bool>,
    /// The most tokens to generate.
    pub max_tokens: Tokens,
    pub samplers: Samplers,
    /// A schema that the reply is constrained to follow.
    pub json_schema: Option<serde_json::Value>,
    /// How many of the prompt's tokens are put in the KV cache before the clock starts. The last
    /// one never is, since computing it gives the logits for the first token of the reply.
    pub cached_prefix: Tokens,
}

impl Request {
    /// No model's context holds a prompt of this size, so a larger one must be a mistake.
    const MAX_PROMPT_BYTES: usize = 64 << 20;

    /// Makes a request for up to 128 tokens, with greedy sampling and nothing cached.
    pub fn new(prompt: impl Into<String>) -> Self {
        Self {
            prompt: prompt.into(),
            system: None,
            template: Template::Own,
            thinking: None,
            max_tokens: Tokens(128),
            samplers: Samplers::default(),
            json_schema: None,
            cached_prefix: Tokens::ZERO,
        }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let refuse = |problem: &str| Err(Error::Usage(problem.to_owned()));
        if self.prompt.trim().is_empty() {
            return refuse("the prompt is empty");
        }
        if self.prompt.len() > Self::MAX_PROMPT_BYTES {
            return refuse("the prompt is over 64 MiB");
        }
        if self.max_tokens == Tokens::ZERO {
            return refuse("-n must be at least 1");
        }
        if !(0.0..=100.0).contains(&self.samplers.temperature) {
            return refuse("the temperature must be from 0 to 100");
        }
        if !(0.0..=1.0).contains(&self.samplers.top_p) {
            return refuse("top-p must be from 0 to 1");
        }
        if !(0.0..=1.0).contains(&self.samplers.min_p) {
            return refuse("min-p must be from 0 to 1");
        }
        let needs_template = self.system.is_some() || self.thinking.is_some();
        if needs_template && self.template == Template::None {
            return refuse(
                "a system message and thinking need a chat template, which --raw leaves out",
            );
        }
        Ok(())
    }
}

/// The conditions that a run must meet to count in the statistics. A prompt suite can set them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Acceptance {
    /// The fewest tokens that each reply may have.
    pub least_output: Option<Tokens>,
    /// The way in which each reply must end.
    pub finish_reason: Option<FinishReason>,
    /// The fewest and the most tokens that the prompt may have.
    pub prompt_range: Option<(Tokens, Tokens)>,
}

/// A request with a name, and with the conditions that its runs must meet.
#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub name: String,
    pub request: Request,
    pub acceptance: Acceptance,
}

impl Workload {
    /// Makes a workload that sets no conditions for its runs.
    pub fn new(name: impl Into<String>, request: Request) -> Self {
        Self { name: name.into(), request, acceptance: Acceptance::default() }
    }
}

/// The settings of speculative decoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Drafting {
    pub mode: Speculation,
    /// The most tokens in one draft.
    pub most: Tokens,
}

impl Drafting {
    /// The highest value that `--draft-max` accepts.
    pub(crate) const LONGEST: Tokens = Tokens(63);

    /// If `most` is `None`, drafts have the mode's default length.
    pub fn new(mode: Speculation, most: Option<Tokens>) -> Self {
        // A draft is verified in one batch with the token before it. The defaults make batches of
        // 16 and of 4 tokens, which fill whole tiles of llama.cpp's matmul kernels for the CPU.
        let most = match mode {
            Speculation::None => Tokens::ZERO,
            Speculation::Ngram => most.unwrap_or(Tokens(15)),
            Speculation::Draft | Speculation::Mtp => most.unwrap_or(Tokens(3)),
        };
        Self { mode, most }
    }
}
