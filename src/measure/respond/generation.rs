//! One run of a request: the generation loop, with or without speculative decoding.
//!
//! With `-np`, the request is answered several times at once. Each of those answers is a stream, and
//! has one of the engine's sequences. Speculative decoding always has a single stream.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::pipeline::Pipeline;
use super::reply::Reply;
use super::token_sampler::TokenSampler;
use crate::engine::{Engine, Speculative};
use crate::error::{Error, Result};
use crate::measure::checks::check_position;
use crate::native::grammar::Grammar;
use crate::record::{Costs, Drafts, FinishReason, Transcript};
use crate::units::{Nanos, Sha256, Tokens};

/// The seeds of a run's streams lie this far apart. The seeds of successive runs lie close together,
/// so with a small stride one run's second stream would repeat the next run's first.
const SEED_STRIDE: u32 = 1_000_003;

/// What one turn of a request did.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Turn {
    /// For the first turn, this is the prompt tokens that were fed. For a later turn, it is the tokens
    /// by which the longest reply grew.
    pub tokens: Tokens,
    pub time_ns: Nanos,
    /// Whether every reply has ended.
    pub is_last: bool,
}

/// A stopwatch for the request's own time, which leaves out the pauses between turns.
struct RequestClock {
    /// The sum of all laps so far.
    elapsed: Nanos,
    lap_start: Instant,
}

impl RequestClock {
    fn start() -> Self {
        Self { elapsed: Nanos::ZERO, lap_start: Instant::now() }
    }

    /// Starts a new lap, without counting the time since the last lap ended.
    fn resume(&mut self) {
        self.lap_start = Instant::now();
    }

    /// Ends the current lap, starts the next, and returns the length of the lap that ended.
    fn lap(&mut self) -> Nanos {
        let now = Instant::now();
        let lap = Nanos::from(now - self.lap_start);
        self.elapsed += lap;
        self.lap_start = now;
        lap
    }
}

struct ActiveStream {
    reply: Reply,
    sampler: TokenSampler,
}

impl ActiveStream {
    /// Returns the token that was sampled last and must be fed next, or `None` if the reply has ended.
    fn token_to_feed(&self) -> Option<u32> {
        if self.reply.finish.is_some() {
            return None;
        }
        self.reply.tokens.last().copied()
    }
}

pub struct Generation {
    prompt_tokens: Tokens,
    prompt_sha256: Sha256,
    /// The tokens of the prompt that were in the cache before the clock started.
    cached_tokens: Tokens,
    /// The largest logit after the prompt. It differs between runs if a cache was not really emptied.
    top_logit: f32,
    /// The prompt's tokens followed by the first stream's, which is the text that a drafter continues.
    history: Vec<u32>,
    streams: Vec<ActiveStream>,
    /// Every lap of `clock` is added to one of these costs, so they add up to the request's time.
    costs: Costs,
    drafts: Drafts,
    clock: RequestClock,
}

fn as_speculative(engine: &mut dyn Engine) -> Result<&mut dyn Speculative> {
    engine.speculative().ok_or_else(|| Error::Unsupported("this engine cannot speculate".into()))
}

impl Generation {
    /// Runs the first turn: builds the prompt, feeds it, and samples each stream's first token.
    pub fn begin(pipeline: &mut Pipeline, seed: u32) -> Result<(Self, Turn)> {
        let cached_tokens = pipeline.engine.position()?;
        let stream_count = pipeline.engine.capabilities().sequences;
        let builder = &pipeline.prompt_builder;

        let clock = RequestClock::start();
        // A server would template and tokenize each stream's request, so that cost is paid for each.
        let mut prompt = builder.build()?;
        for _ in 1..stream_count {
            prompt = builder.build()?;
        }
        let mut streams = Vec::with_capacity(stream_count as usize);
        for index in 0..stream_count {
            let seed = seed.wrapping_add(index.wrapping_mul(SEED_STRIDE));
            streams.push(ActiveStream {
                reply: Reply::new(&prompt.text),
                sampler: TokenSampler::new(&builder.vocabulary, &builder.request.samplers, seed),
            });
        }
        let mut run = Self {
            prompt_tokens: Tokens(prompt.tokens.len() as u32),
            prompt_sha256: Sha256::of(&prompt.text),
            cached_tokens,
            top_logit: f32::MIN,
            history: prompt.tokens,
            streams,
            costs: Costs::default(),
            drafts: Drafts::default(),
            clock,
        };
        run.costs.prompt_ns += run.clock.lap();

        let uncached = run.history.get(cached_tokens.count()..).unwrap_or_default();
        pipeline.prefill(uncached)?;
        run.costs.prefill_ns += run.clock.lap();

        for stream in 0..run.streams.len() {
            run.sample_token(pipeline, stream, stream)?;
        }
        run.top_logit = pipeline.engine.logits_at(0)?.iter().copied().fold(f32::MIN, f32::max);
        let turn = run.end_turn(pipeline, run.prompt_tokens - cached_tokens, Nanos::ZERO)?;
        Ok((run, turn))
    }

    /// Runs a later turn, which generates for about `time` or until every reply has ended.
    pub fn advance(&mut self, pipeline: &mut Pipeline, time: Nanos) -> Result<Turn> {
        let length_before = self.longest_reply();
        let turn_start = self.clock.elapsed;
        self.clock.resume();
        while !self.is_finished() && self.clock.elapsed - turn_start < time {
            let draft = self.draft(pipeline)?;
            if draft.is_empty() {
                self.step(pipeline)?;
            } else {
                self.verify(pipeline, &draft)?;
            }
        }
        self.end_turn(pipeline, self.longest_reply() - length_before, turn_start)
    }

    /// Checks the engine's cache, and describes the turn that began at `turn_start` on `self.clock`.
    fn end_turn(&self, pipeline: &Pipeline, tokens: Tokens, turn_start: Nanos) -> Result<Turn> {
        // The newest token has been sampled but not yet fed, so the cache lacks it.
        let expected = self.prompt_tokens + self.longest_reply() - Tokens(1);
        check_position(pipeline.engine.as_ref(), expected)?;
        Ok(Turn { tokens, time_ns: self.clock.elapsed - turn_start, is_last: self.is_finished() })
    }

    fn is_finished(&self) -> bool {
        self.streams.iter().all(|stream| stream.reply.finish.is_some())
    }

    fn longest_reply(&self) -> Tokens {
        let lengths = self.streams.iter().map(|stream| stream.reply.tokens.len());
        Tokens(lengths.max().unwrap_or(0) as u32)
    }

    /// Samples a token from the engine's `logits_at(logits_index)`, and adds it to a stream's reply.
    fn sample_token(
        &mut self,
        pipeline: &mut Pipeline,
        stream: usize,
        logits_index: usize,
    ) -> Result<u32> {
        let vocabulary = &pipeline.prompt_builder.vocabulary;
        let request = &pipeline.prompt_builder.request;
        let ActiveStream { reply, sampler } = &mut self.streams[stream];
        // A JSON schema constrains only the answer, so its grammar starts once reasoning has ended.
        if let Some(schema) = &request.json_schema
            && sampler.grammar.is_none()
            && !reply.is_still_reasoning()
        {
            sampler.grammar = Some(Grammar::of_schema(vocabulary, &schema.to_string())?);
            self.costs.grammar_setup_ns += self.clock.lap();
        }

        let (token, grammar_ns) = sampler.sample(pipeline.engine.logits_at(logits_index)?)?;
        if vocabulary.ends_text(token) {
            reply.finish = Some(FinishReason::Stop);
        } else {
            let start = reply.bytes.len();
            vocabulary.decode(token, &mut reply.bytes);
            // A control token is hidden from the reply's text, unless a grammar is in force. A
            // grammar treats the token's spelling as ordinary text, so the JSON needs those bytes.
            if vocabulary.is_control(token) && sampler.grammar.is_none() {
                reply.hidden.push(start..reply.bytes.len());
            }
            if reply.tokens.len() + 1 == request.max_tokens.count() {
                reply.finish = Some(FinishReason::Length);
            }
        }
        self.costs.sampling_ns += self.clock.lap() - grammar_ns;
        self.costs.grammar_ns += grammar_ns;

        reply.add_token(token, self.clock.elapsed);
        if stream == 0 {
            self.history.push(token);
        }
        Ok(token)
    }

    /// Generates one token, without a draft, for each stream that has not ended.
    fn step(&mut self, pipeline: &mut Pipeline) -> Result<()> {
        let tokens: Vec<Option<u32>> =
            self.streams.iter().map(ActiveStream::token_to_feed).collect();
        pipeline.engine.step(&tokens)?;
        pipeline.engine.synchronize()?;
        self.costs.decode_ns += self.clock.lap();
        for (stream, token) in tokens.iter().enumerate() {
            if token.is_some() {
                self.sample_token(pipeline, stream, stream)?;
            }
        }
        Ok(())
    }

    /// Returns the drafter's guess at the next tokens. The draft is empty if there is no drafter, if
    /// the drafter has no guess, or if the reply has no room for one.
    fn draft(&mut self, pipeline: &mut Pipeline) -> Result<Vec<u32>> {
        let Some(drafter) = &mut pipeline.drafter else { return Ok(Vec::new()) };
        // Verifying a draft yields the accepted tokens and one more, and all must fit in the reply.
        let room = pipeline.prompt_builder.request.max_tokens - self.longest_reply() - Tokens(1);
        let max_length = pipeline.max_draft.min(room).count();
        if max_length == 0 {
            return Ok(Vec::new());
        }
        let engine = as_speculative(pipeline.engine.as_mut())?;
        let draft = drafter.draft(engine, &self.history, max_length)?;
        self.drafts.rounds += 1;
        self.costs.drafting_ns += self.clock.lap();
        Ok(draft)
    }

    /// Feeds the draft in one batch, and accepts its tokens for as long as they equal the tokens that
    /// are sampled from the model's own logits. So a draft changes the time, but not the reply.
    fn verify(&mut self, pipeline: &mut Pipeline, draft: &[u32]) -> Result<()> {
        let last_sampled = self.history[self.history.len() - 1];
        let engine = as_speculative(pipeline.engine.as_mut())?;
        engine.checkpoint()?;
        engine.feed_draft(&[&[last_sampled], draft].concat())?;
        engine.synchronize()?;
        self.costs.decode_ns += self.clock.lap();

        let mut accepted = 0;
        while !self.is_finished() {
            let token = self.sample_token(pipeline, 0, accepted)?;
            if draft.get(accepted) != Some(&token) {
                break;
            }
            accepted += 1;
        }

        // The cache must hold the whole history but the newest token. This removes the rejected rest.
        let engine = as_speculative(pipeline.engine.as_mut())?;
        engine.truncate(Tokens(self.history.len() as u32 - 1))?;
        engine.synchronize()?;
        // A rollback after the reply's last token delays no user, and so is not counted.
        if !self.is_finished() {
            self.costs.decode_ns += self.clock.lap();
        }
        self.count_draft(draft.len(), accepted);
        Ok(())
    }

    /// Adds one draft to the counts of how often each of a draft's positions was filled and accepted.
    fn count_draft(&mut self, length: usize, accepted: usize) {
        let mut counts = Drafts { rounds: 0, drafted: vec![1; length], accepted: vec![0; length] };
        counts.accepted[..accepted].fill(1);
        self.drafts += &counts;
    }

    /// Returns the run's transcript, and the tokens of the first stream.
    pub fn into_transcript(self) -> (Transcript, Vec<u32>) {
        let first_tokens = self.streams[0].reply.tokens.clone();
        let transcript = Transcript {
            prompt_tokens: self.prompt_tokens,
            prompt_sha256: self.prompt_sha256,
            cached_tokens: self.cached_tokens,
            top_logit: self.top_logit,
            costs: self.costs,
            streams: self.streams.iter().map(|stream| stream.reply.to_record()).collect(),
            drafts: self.drafts,
        };
        (transcript, first_tokens)
    }
}
