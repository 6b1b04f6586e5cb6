//! What `run` asks of a model.

use serde::{Deserialize, Serialize};

use super::{FinishReason, Speculation};
use crate::error::{Result, refuse_first};
use crate::units::Tokens;

/// Samplers apply in llama.cpp's order: top-k, top-p, min-p, temperature.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Samplers {
    /// Zero is greedy.
    pub temperature: f32,
    /// Zero is off.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    /// For every run. `None` gives the nth run the seed n.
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

/// How a prompt becomes the model's input.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub enum Template {
    #[default]
    Own,
    /// Jinja source.
    Given(String),
    /// The prompt is the input.
    None,
}

/// Records hold none of its texts, only the hash of what the model was fed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Request {
    pub prompt: String,
    pub system: Option<String>,
    pub template: Template,
    /// `None` leaves it to the template.
    pub thinking: Option<bool>,
    pub max_tokens: Tokens,
    pub samplers: Samplers,
    pub json_schema: Option<serde_json::Value>,
    /// The prompt's tokens that are in the cache before the clock starts; never its last.
    pub cached_prefix: Tokens,
}

impl Request {
    /// Far beyond any context.
    const MAX_PROMPT_BYTES: usize = 64 << 20;

    /// Greedy, cold, and up to 128 tokens.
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
        let Samplers { temperature, top_p, min_p, .. } = self.samplers;
        let is_chat = self.system.is_some() || self.thinking.is_some();
        let problems = [
            (self.prompt.trim().is_empty(), "the prompt is empty"),
            (self.prompt.len() > Self::MAX_PROMPT_BYTES, "the prompt is over 64 MiB"),
            (self.max_tokens == Tokens::ZERO, "-n must be at least 1"),
            (!(0.0..=100.0).contains(&temperature), "the temperature must be from 0 to 100"),
            (!(0.0..=1.0).contains(&top_p), "top-p must be from 0 to 1"),
            (!(0.0..=1.0).contains(&min_p), "min-p must be from 0 to 1"),
            (
                is_chat && self.template == Template::None,
                "a system message and thinking need a chat template, which --raw leaves out",
            ),
        ];
        refuse_first(problems)
    }
}

/// What a run must show to count.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Acceptance {
    pub least_output: Option<Tokens>,
    pub finish_reason: Option<FinishReason>,
    /// Inclusive.
    pub prompt_range: Option<(Tokens, Tokens)>,
}

/// A request with a name.
#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub name: String,
    pub request: Request,
    pub acceptance: Acceptance,
}

impl Workload {
    /// With no conditions on its runs.
    pub fn new(name: impl Into<String>, request: Request) -> Self {
        Self { name: name.into(), request, acceptance: Acceptance::default() }
    }
}

/// How tokens are guessed ahead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Drafting {
    pub mode: Speculation,
    /// The most tokens in one draft.
    pub most: Tokens,
}

impl Drafting {
    pub(crate) const LONGEST: Tokens = Tokens(63);

    /// With the token before it, a default draft fills whole tiles of llama.cpp's CPU kernels.
    pub fn new(mode: Speculation, most: Option<Tokens>) -> Self {
        let most = match mode {
            Speculation::None => Tokens::ZERO,
            Speculation::Ngram => most.unwrap_or(Tokens(15)),
            Speculation::Draft | Speculation::Mtp => most.unwrap_or(Tokens(3)),
        };
        Self { mode, most }
    }
}
