//! Answers a request end to end, in turns, on a clock that runs only during them.

mod chat;
mod drafters;
mod generation;
mod picker;
mod reply;

use serde::{Deserialize, Serialize};

use crate::engine::{self, Engine, Loader, Vocabulary};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::record::{Drafting, Effective, Request, Settings, Speculation, Transcript};
use crate::units::{Nanos, Tokens};
use chat::Chat;
use drafters::{DraftModel, Drafter, Lookup, OwnHeads};
use generation::Generation;
pub use generation::Turn;

/// By llama.cpp's rule, two vocabularies that differ by this many padding rows still match.
const PADDING: u32 = 128;

/// All that a [`Responder`] is opened with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub request: Request,
    pub settings: Settings,
    /// In tokens per sequence.
    pub capacity: Tokens,
    pub drafting: Drafting,
    pub draft_model: Option<Model>,
}

/// The text that the model is fed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Prompt {
    pub text: String,
    pub tokens: Vec<u32>,
}

/// A request, and what turns it into tokens.
struct Script {
    request: Request,
    vocabulary: Vocabulary,
    chat: Chat,
}

impl Script {
    fn new(loader: &mut dyn Loader, request: Request) -> Result<Self> {
        let vocabulary = loader.vocabulary()?;
        let chat = Chat::new(&request.template, vocabulary.chat_template(), vocabulary.bounds())?;
        Ok(Self { request, vocabulary, chat })
    }

    fn prompt(&self) -> Result<Prompt> {
        let text = self.chat.render(&self.request)?;
        let tokens = self.vocabulary.encode(&text)?;
        if tokens.is_empty() {
            return Err(Error::Unsupported("the prompt has no tokens in this model".into()));
        }
        Ok(Prompt { text, tokens })
    }
}

/// Checks all that can be checked of a request without weights, and gives its prompt.
pub fn preflight(
    loader: &mut dyn Loader,
    request: Request,
    modes: &[Speculation],
    draft_model: Option<&Model>,
) -> Result<Prompt> {
    let script = Script::new(loader, request)?;
    script.chat.check(&script.request)?;
    modes.iter().try_for_each(|&mode| loader.check_speculation(mode))?;
    if let Some(schema) = &script.request.json_schema {
        script.vocabulary.grammar(&schema.to_string())?;
    }
    if let Some(model) = draft_model {
        let mut loader = engine::loader(model, crate::record::EngineKind::Llama);
        loader.check()?;
        let (ours, theirs) = (&script.vocabulary, loader.vocabulary()?);
        let shared = ours.size().min(theirs.size());
        if ours.size().abs_diff(theirs.size()) > PADDING
            || ours.fingerprint(shared) != theirs.fingerprint(shared)
        {
            let sizes = format!("{} tokens against {}", theirs.size(), ours.size());
            let problem = format!(
                "a draft model needs the model's vocabulary, and this has another ({sizes})"
            );
            return Err(Error::bad_file(model.files.path(), problem));
        }
    }
    script.prompt()
}

/// A loaded engine that answers one request, any number of times.
pub struct Responder {
    script: Script,
    engine: Box<dyn Engine>,
    drafter: Option<Box<dyn Drafter>>,
    drafting: Drafting,
    generation: Option<Generation>,
}

fn no_generation() -> Error {
    Error::Engine("no request is under way".into())
}

impl Responder {
    pub fn open(loader: &mut dyn Loader, assignment: Assignment) -> Result<Self> {
        let Assignment { request, settings, capacity, drafting, draft_model } = assignment;
        let engine = match drafting.mode {
            Speculation::None => loader.open(&settings, capacity)?,
            _ => loader.open_speculative(&settings, capacity, drafting)?,
        };
        let script = Script::new(loader, request)?;
        let drafter: Option<Box<dyn Drafter>> = match drafting.mode {
            Speculation::None => None,
            Speculation::Ngram => Some(Box::new(Lookup::default())),
            Speculation::Mtp => Some(Box::new(OwnHeads)),
            Speculation::Draft => {
                let model = draft_model.ok_or_else(|| Error::Usage("no draft model".into()))?;
                let alone = Drafting::new(Speculation::None, None);
                let engine = engine::loader(&model, settings.engine)
                    .open_speculative(&settings, capacity, alone)?;
                Some(Box::new(DraftModel::new(engine, &script.vocabulary)))
            }
        };
        Ok(Self { script, engine, drafter, drafting, generation: None })
    }

    pub fn effective(&self) -> &Effective {
        self.engine.effective()
    }

    /// Empties the cache, and puts in the prefix that is to be cached. Nothing is timed.
    pub fn reset(&mut self) -> Result<()> {
        self.generation = None;
        self.engine.clear()?;
        self.drafter.iter_mut().try_for_each(|drafter| drafter.clear())?;
        if self.script.request.cached_prefix > Tokens::ZERO {
            let tokens = self.script.prompt()?.tokens;
            let prefix = &tokens[..self.script.request.cached_prefix.count().min(tokens.len() - 1)];
            self.prefill(prefix)?;
        }
        self.engine.synchronize()
    }

    fn prefill(&mut self, tokens: &[u32]) -> Result<()> {
        if !tokens.is_empty() {
            self.engine.feed_prompt(tokens)?;
            self.engine.synchronize()?;
            self.drafter.iter_mut().try_for_each(|drafter| drafter.prefill(tokens))?;
        }
        Ok(())
    }

    /// Runs the request up to each stream's first token.
    pub fn begin(&mut self, seed: u32) -> Result<Turn> {
        let (generation, turn) = Generation::begin(self, seed)?;
        self.generation = Some(generation);
        Ok(turn)
    }

    /// Generates for about `time`.
    pub fn advance(&mut self, time: Nanos) -> Result<Turn> {
        let mut generation = self.generation.take().ok_or_else(no_generation)?;
        let turn = generation.advance(self, time)?;
        self.generation = Some(generation);
        Ok(turn)
    }

    /// The transcript, and the first stream's tokens.
    pub fn finish(&mut self) -> Result<(Transcript, Vec<u32>)> {
        Ok(self.generation.take().ok_or_else(no_generation)?.into_transcript())
    }

    /// Decodes `common` again a token at a time, and gives the first rival's logit less the second's.
    pub fn logit_gap(&mut self, common: &[u32], rivals: [u32; 2]) -> Result<f32> {
        self.reset()?;
        let cached = self.engine.position()?.count();
        self.prefill(&self.script.prompt()?.tokens[cached..])?;
        common.iter().try_for_each(|&token| self.engine.step(&[Some(token)]))?;
        let logits = self.engine.logits_at(0)?;
        Ok(logits[rivals[0] as usize] - logits[rivals[1] as usize])
    }
}
