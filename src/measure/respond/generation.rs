//! One run of a request: the loop that steps, or drafts, verifies and rolls back.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::Responder;
use super::picker::Picker;
use super::reply::Reply;
use crate::engine::Speculative;
use crate::error::{Error, Result};
use crate::record::{Costs, Drafts, FinishReason, Transcript};
use crate::units::{Nanos, Sha256, Tokens};

/// Keeps the seeds of one run's streams from being those of the next run's.
const SEED_STRIDE: u32 = 1_000_003;

/// What one turn did, for the stream that got furthest.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Turn {
    pub tokens: Tokens,
    pub time_ns: Nanos,
    pub is_last: bool,
}

pub struct Generation {
    prompt_tokens: Tokens,
    prompt_sha256: Sha256,
    cached_tokens: Tokens,
    top_logit: f32,
    /// The prompt, and the first stream's tokens.
    history: Vec<u32>,
    streams: Vec<(Reply, Picker)>,
    costs: Costs,
    drafts: Drafts,
    /// The request's time at the last lap, and that moment.
    clock: (Nanos, Instant),
}

fn speculative(responder: &mut Responder) -> Result<&mut dyn Speculative> {
    responder.engine.speculative().ok_or_else(cannot_speculate)
}

fn cannot_speculate() -> Error {
    Error::Unsupported("this engine cannot speculate".into())
}

impl Generation {
    /// The time since the last lap.
    fn lap(&mut self) -> Nanos {
        let now = Instant::now();
        let lap = Nanos::from(now - self.clock.1);
        self.clock = (self.clock.0 + lap, now);
        lap
    }

    fn charge(&mut self, account: fn(&mut Costs) -> &mut Nanos) {
        let lap = self.lap();
        *account(&mut self.costs) += lap;
    }

    pub fn begin(responder: &mut Responder, seed: u32) -> Result<(Self, Turn)> {
        let cached_tokens = responder.engine.position()?;
        let (script, streams) = (&responder.script, responder.engine.capabilities().sequences);
        let start = Instant::now();
        let mut prompt = script.prompt()?;
        // Each request is templated and tokenized for itself.
        for _ in 1..streams {
            prompt = script.prompt()?;
        }
        let stream = |index: u32| {
            let seed = seed.wrapping_add(index.wrapping_mul(SEED_STRIDE));
            (
                Reply::to(&prompt.text),
                Picker::new(&script.vocabulary, &script.request.samplers, seed),
            )
        };
        let mut this = Self {
            prompt_tokens: Tokens(prompt.tokens.len() as u32),
            prompt_sha256: Sha256::of(&prompt.text),
            cached_tokens,
            top_logit: f32::MIN,
            streams: (0..streams).map(stream).collect(),
            history: prompt.tokens,
            costs: Costs::default(),
            drafts: Drafts::default(),
            clock: (Nanos::ZERO, start),
        };
        this.charge(|costs| &mut costs.prompt_ns);

        responder.prefill(this.history.get(cached_tokens.count()..).unwrap_or_default())?;
        this.charge(|costs| &mut costs.prefill_ns);
        for stream in 0..this.streams.len() {
            this.emit(responder, stream, stream)?;
        }
        this.top_logit = responder.engine.logits_at(0)?.iter().copied().fold(f32::MIN, f32::max);
        let turn = this.end_turn(responder, this.prompt_tokens - cached_tokens, Nanos::ZERO)?;
        Ok((this, turn))
    }

    /// Chooses a stream's next token from the engine's output number `output`.
    fn emit(&mut self, responder: &mut Responder, stream: usize, output: usize) -> Result<u32> {
        let (vocabulary, request) = (&responder.script.vocabulary, &responder.script.request);
        let (reply, picker) = &mut self.streams[stream];
        if let Some(schema) = &request.json_schema
            && picker.grammar.is_none()
            && !reply.is_still_reasoning()
        {
            picker.grammar = Some(vocabulary.grammar(&schema.to_string())?);
            self.charge(|costs| &mut costs.grammar_setup_ns);
        }

        let (reply, picker) = &mut self.streams[stream];
        let (token, grammar_ns) = picker.pick(responder.engine.logits_at(output)?)?;
        if vocabulary.ends_text(token) {
            reply.finish = Some(FinishReason::Stop);
        } else {
            let start = reply.bytes.len();
            vocabulary.decode(token, &mut reply.bytes);
            // A grammar takes their spelling for text.
            if vocabulary.is_control(token) && picker.grammar.is_none() {
                reply.hidden.push(start..reply.bytes.len());
            }
            let is_full = reply.tokens.len() + 1 == request.max_tokens.count();
            reply.finish = is_full.then_some(FinishReason::Length);
        }
        let lap = self.lap();
        self.costs.sampling_ns += lap - grammar_ns;
        self.costs.grammar_ns += grammar_ns;
        self.streams[stream].0.arrived(token, self.clock.0);
        self.history.extend((stream == 0).then_some(token));
        Ok(token)
    }

    fn is_finished(&self) -> bool {
        self.streams.iter().all(|(reply, _)| reply.finish.is_some())
    }

    fn longest(&self) -> Tokens {
        Tokens(self.streams.iter().map(|(reply, _)| reply.tokens.len()).max().unwrap_or(0) as u32)
    }

    pub fn advance(&mut self, responder: &mut Responder, time: Nanos) -> Result<Turn> {
        let (before, start) = (self.longest(), self.clock.0);
        self.clock.1 = Instant::now();
        while !self.is_finished() && self.clock.0 - start < time {
            match self.draft(responder)? {
                Some(draft) => self.verify(responder, &draft)?,
                None => self.step(responder)?,
            }
        }
        self.end_turn(responder, self.longest() - before, start)
    }

    fn end_turn(&self, responder: &Responder, tokens: Tokens, start: Nanos) -> Result<Turn> {
        // The last token has been chosen, and not fed.
        let expected = self.prompt_tokens + self.longest() - Tokens(1);
        crate::measure::check_position(responder.engine.as_ref(), expected)?;
        Ok(Turn { tokens, time_ns: self.clock.0 - start, is_last: self.is_finished() })
    }

    fn step(&mut self, responder: &mut Responder) -> Result<()> {
        let next = |(reply, _): &(Reply, Picker)| {
            reply.tokens.last().copied().filter(|_| reply.finish.is_none())
        };
        let tokens = Vec::from_iter(self.streams.iter().map(next));
        responder.engine.step(&tokens)?;
        responder.engine.synchronize()?;
        self.charge(|costs| &mut costs.decode_ns);
        for stream in (0..tokens.len()).filter(|&stream| tokens[stream].is_some()) {
            self.emit(responder, stream, stream)?;
        }
        Ok(())
    }

    fn draft(&mut self, responder: &mut Responder) -> Result<Option<Vec<u32>>> {
        // Verifying gives one token more than it accepts.
        let room = responder.script.request.max_tokens - self.longest() - Tokens(1);
        let most = responder.drafting.most.min(room).count();
        let Some(drafter) = responder.drafter.as_mut().filter(|_| most > 0) else {
            return Ok(None);
        };
        let model = responder.engine.speculative().ok_or_else(cannot_speculate)?;
        let draft = drafter.draft(model, &self.history, most)?;
        self.drafts.rounds += 1;
        self.charge(|costs| &mut costs.drafting_ns);
        Ok((!draft.is_empty()).then_some(draft))
    }

    /// Every token is sampled from the model's own logits, so a draft changes only the time.
    fn verify(&mut self, responder: &mut Responder, draft: &[u32]) -> Result<()> {
        let model = speculative(responder)?;
        model.checkpoint()?;
        model.feed_draft(&[&self.history[self.history.len() - 1..], draft].concat())?;
        model.synchronize()?;
        self.charge(|costs| &mut costs.decode_ns);

        let mut accepted = 0;
        while Some(&self.emit(responder, 0, accepted)?) == draft.get(accepted) {
            accepted += 1;
            if self.is_finished() {
                break;
            }
        }
        let model = speculative(responder)?;
        model.cut(Tokens(self.history.len() as u32 - 1))?;
        model.synchronize()?;
        // After the last token, nobody waits for that.
        if !self.is_finished() {
            self.charge(|costs| &mut costs.decode_ns);
        }
        let first = |count| (0..draft.len()).map(|position| u32::from(position < count)).collect();
        self.drafts +=
            &Drafts { rounds: 0, drafted: first(draft.len()), accepted: first(accepted) };
        Ok(())
    }

    pub fn into_transcript(self) -> (Transcript, Vec<u32>) {
        let Self { prompt_tokens, prompt_sha256, cached_tokens, top_logit, costs, drafts, .. } =
            self;
        let (streams, mut tokens): (_, Vec<_>) =
            self.streams.into_iter().map(|(reply, _)| reply.into_stream()).unzip();
        let transcript = Transcript {
            prompt_tokens,
            prompt_sha256,
            cached_tokens,
            top_logit,
            costs,
            streams,
            drafts,
        };
        (transcript, tokens.swap_remove(0))
    }
}
