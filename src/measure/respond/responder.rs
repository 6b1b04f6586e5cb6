//! The [`Responder`], through which a worker runs a request one turn at a time.

use serde::{Deserialize, Serialize};

use super::drafters::{DraftModel, Drafter, MtpHeads, NgramLookup};
use super::generation::{Generation, Turn};
use super::pipeline::Pipeline;
use super::prompt::PromptBuilder;
use crate::engine::{self, Loader};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::record::{Drafting, Effective, Request, Settings, Speculation, Transcript};
use crate::units::{Nanos, Tokens};

/// Everything that is needed to open a [`Responder`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub request: Request,
    pub settings: Settings,
    /// The context size, in tokens for each sequence.
    pub capacity: Tokens,
    /// The kind of speculative decoding, and the length of its drafts.
    pub drafting: Drafting,
    /// Only [`Speculation::Draft`] uses this model.
    pub draft_model: Option<Model>,
}

/// A loaded engine that answers one request, any number of times.
///
/// One run is `reset`, `begin`, `advance` until a turn is the last, and then `finish`.
pub struct Responder {
    pipeline: Pipeline,
    /// The run that is under way, from `begin` until `finish`.
    generation: Option<Generation>,
}

impl Responder {
    pub fn open(loader: &mut dyn Loader, assignment: Assignment) -> Result<Self> {
        let Assignment { request, settings, capacity, drafting, draft_model } = assignment;
        let engine = match drafting.mode {
            Speculation::None => loader.open(&settings, capacity)?,
            _ => loader.open_speculative(&settings, capacity, drafting)?,
        };
        let prompt_builder = PromptBuilder::new(loader, request)?;
        let drafter: Option<Box<dyn Drafter>> = match drafting.mode {
            Speculation::None => None,
            Speculation::Ngram => Some(Box::new(NgramLookup::default())),
            Speculation::Mtp => Some(Box::new(MtpHeads)),
            Speculation::Draft => {
                let model = draft_model.ok_or_else(|| Error::Usage("no draft model".into()))?;
                // The draft model must be able to roll back, but nothing drafts for it in turn.
                let no_drafting = Drafting::new(Speculation::None, None);
                let draft_engine = engine::draft_loader(&model).open_speculative(
                    &settings,
                    capacity,
                    no_drafting,
                )?;
                Some(Box::new(DraftModel::new(draft_engine, &prompt_builder.vocabulary)))
            }
        };
        let pipeline = Pipeline { prompt_builder, engine, drafter, max_draft: drafting.most };
        Ok(Self { pipeline, generation: None })
    }

    pub fn effective(&self) -> &Effective {
        self.pipeline.engine.effective()
    }

    /// Empties the cache, and then feeds the start of the prompt if the request wants that cached.
    /// None of this is timed.
    pub fn reset(&mut self) -> Result<()> {
        self.generation = None;
        self.pipeline.clear()?;
        let cached_prefix = self.pipeline.prompt_builder.request.cached_prefix;
        if cached_prefix > Tokens::ZERO {
            let tokens = self.pipeline.prompt_builder.build()?.tokens;
            // The last token is never cached, since the request needs that token's logits.
            let length = cached_prefix.count().min(tokens.len() - 1);
            self.pipeline.prefill(&tokens[..length])?;
        }
        self.pipeline.engine.synchronize()
    }

    /// Starts a run, and takes it as far as the first token of each reply. `seed` is for sampling.
    pub fn begin(&mut self, seed: u32) -> Result<Turn> {
        let (generation, turn) = Generation::begin(&mut self.pipeline, seed)?;
        self.generation = Some(generation);
        Ok(turn)
    }

    /// Generates tokens for about `time`, or until every reply has ended. An error ends the run.
    pub fn advance(&mut self, time: Nanos) -> Result<Turn> {
        let mut generation = self.take_generation()?;
        let turn = generation.advance(&mut self.pipeline, time)?;
        self.generation = Some(generation);
        Ok(turn)
    }

    /// Ends the run. Returns its transcript, and the tokens of the first reply.
    pub fn finish(&mut self) -> Result<(Transcript, Vec<u32>)> {
        Ok(self.take_generation()?.into_transcript())
    }

    fn take_generation(&mut self) -> Result<Generation> {
        self.generation.take().ok_or_else(|| Error::Engine("no request is under way".into()))
    }

    /// Tells how close the choice was at which two replies parted. Both replies start with the tokens
    /// `common`, and then each has one of the `candidates`.
    ///
    /// This feeds the prompt and `common` again without speculation, and returns the first
    /// candidate's logit minus the second's.
    pub fn logit_gap(&mut self, common: &[u32], candidates: [u32; 2]) -> Result<f32> {
        self.reset()?;
        let cached = self.pipeline.engine.position()?.count();
        let prompt = self.pipeline.prompt_builder.build()?;
        self.pipeline.prefill(&prompt.tokens[cached..])?;
        for &token in common {
            self.pipeline.engine.step(&[Some(token)])?;
        }
        let logits = self.pipeline.engine.logits_at(0)?;
        let [first, second] = candidates;
        Ok(logits[first as usize] - logits[second as usize])
    }
}
