//! Answers a real request from end to end, for `run`: chat template, tokenizer, prefill, sampling and
//! speculative decoding.
//!
//! A request runs in short turns, so that several rigs can take turns with each other. The request's
//! clock runs only during its own turns.

mod chat;
mod drafters;
mod generation;
mod pipeline;
mod preflight;
mod prompt;
mod reply;
mod responder;
mod token_sampler;

pub use generation::Turn;
pub use preflight::preflight;
pub use prompt::Prompt;
pub use responder::{Assignment, Responder};
