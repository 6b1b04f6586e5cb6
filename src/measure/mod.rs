//! The one timing loop, and real requests.

mod input;
pub mod probe;
pub mod product;
pub mod quality;
pub mod respond;
pub mod slice;

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::engine::{self, Engine};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::record::{Effective, Fill, Input, Memory, Phase, Settings, Test};
use crate::units::Tokens;
pub use input::TEXT;
use input::TokenSource;

/// The tokens that a fast fill computes.
const FAST_FILL_SEED: Tokens = Tokens(64);

/// A loaded engine that takes one sample when asked.
pub struct Rig {
    engine: Box<dyn Engine>,
    source: TokenSource,
    /// The tokens of the next span, drawn before its clock starts.
    tokens: Vec<u32>,
    /// The depth that the engine rewinds to, and how it was filled.
    base: (Tokens, Fill),
}

impl Rig {
    /// Loads `model` in this process, with room for `capacity` tokens in each sequence.
    pub fn open(model: &Model, settings: &Settings, capacity: Tokens) -> Result<Self> {
        settings.validate()?;
        let engine = engine::loader(model, settings.engine).open(settings, capacity)?;
        Self::new(engine, settings.input_for(&model.info.facts))
    }

    #[doc(hidden)]
    pub fn new(engine: Box<dyn Engine>, input: Input) -> Result<Self> {
        let source = TokenSource::new(engine.as_ref(), input)?;
        Ok(Self { engine, source, tokens: Vec::new(), base: (Tokens::ZERO, Fill::Computed) })
    }

    /// The settings as the engine resolved them, and where it put the layers.
    pub fn effective(&self) -> &Effective {
        self.engine.effective()
    }

    #[doc(hidden)]
    pub fn engine(&mut self) -> &mut dyn Engine {
        self.engine.as_mut()
    }

    /// Brings the cache to `depth` in the cheapest way, and says how it is filled.
    ///
    /// Without a `fill`, it is fast where that is known to change no rate.
    pub fn reach(&mut self, depth: Tokens, fill: Option<Fill>) -> Result<Fill> {
        let automatic = if self.engine.capabilities().fast_fill_is_neutral {
            Fill::Fast
        } else {
            Fill::Computed
        };
        let wanted =
            if depth > FAST_FILL_SEED { fill.unwrap_or(automatic) } else { Fill::Computed };
        let (base, base_fill) = self.base;
        let base_serves = base_fill == wanted || fill.is_none() && wanted == Fill::Fast;
        if depth < base || !base_serves {
            self.engine.clear()?;
        }
        self.engine.rewind()?;
        if self.engine.position()? == depth && depth == base {
            return Ok(base_fill);
        }

        self.base = (Tokens::ZERO, Fill::Computed);
        let done = match wanted {
            Fill::Computed => self.compute_to(depth),
            Fill::Fast => {
                self.source.draw(&mut self.tokens, Tokens::ZERO, FAST_FILL_SEED, 1);
                match self.engine.fill_fast(&self.tokens, depth) {
                    Err(Error::Unsupported(_)) if fill.is_none() => self.compute_to(depth),
                    filled => filled.map(|()| Fill::Fast),
                }
            }
        }?;
        check_position(self.engine.as_ref(), depth)?;
        self.engine.mark()?;
        self.base = (depth, done);
        Ok(done)
    }

    fn compute_to(&mut self, depth: Tokens) -> Result<Fill> {
        let start = self.engine.position()?;
        if start < depth {
            match self.sample(Phase::Prefill, depth - start) {
                // Some models take a prompt only as a whole.
                Err(Error::Unsupported(_)) if start > Tokens::ZERO => {
                    self.engine.clear()?;
                    self.sample(Phase::Prefill, depth)
                }
                sampled => sampled,
            }?;
        }
        Ok(Fill::Computed)
    }

    /// Times `count` tokens for each sequence from where the cache stands, and checks the work.
    pub fn sample(&mut self, phase: Phase, count: Tokens) -> Result<Duration> {
        if count == Tokens::ZERO {
            return Ok(Duration::ZERO);
        }
        self.span(phase, count).map(|span| span.end - span.start)
    }

    fn span(&mut self, phase: Phase, count: Tokens) -> Result<Range<Instant>> {
        let (start, sequences) = (self.engine.position()?, self.engine.capabilities().sequences);
        self.source.draw(&mut self.tokens, start, count, sequences);
        let per_call = match phase {
            Phase::Prefill => self.tokens.len(),
            Phase::Decode => {
                input::interleave(&mut self.tokens, sequences);
                sequences as usize
            }
        };

        self.engine.synchronize()?;
        let clock = Instant::now();
        for tokens in self.tokens.chunks(per_call) {
            self.engine.feed(tokens)?;
            self.engine.synchronize()?;
        }
        let span = clock..Instant::now();

        check_position(self.engine.as_ref(), start + count)?;
        check_finite(self.engine.logits()?)?;
        Ok(span)
    }

    /// Runs a test once from its depth, and returns the time of its prompt and generation alone.
    pub fn time(&mut self, test: Test) -> Result<Duration> {
        self.reach(test.n_depth, None)?;
        Ok(self.sample(Phase::Prefill, test.n_prompt)? + self.sample(Phase::Decode, test.n_gen)?)
    }

    /// What the engine has allocated, where that can be known. It may rewind to find out.
    pub fn memory(&mut self) -> Result<Option<Memory>> {
        self.engine.memory()
    }
}

fn check_position(engine: &dyn Engine, expected: Tokens) -> Result<()> {
    match engine.position()? {
        found if found == expected => Ok(()),
        found => Err(Error::Check(format!("the cache holds {found} tokens, not {expected}"))),
    }
}

fn check_finite(logits: &[f32]) -> Result<()> {
    // Without an early exit, this runs on whole vectors.
    let are_finite = logits.iter().fold(!logits.is_empty(), |all, logit| all & logit.is_finite());
    are_finite.then_some(()).ok_or_else(|| Error::Check("the logits are not finite".into()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::Loader;
    use crate::engine::fake::{Fake, Fault};
    use crate::record::EngineKind;

    fn rig(mut fake: Fake) -> Rig {
        Rig::new(fake.open(&Settings::new(EngineKind::Llama), Tokens(1000)).unwrap(), Input::Random)
            .unwrap()
    }

    #[test]
    fn a_depth_is_computed_once_and_then_extended() {
        let fake = Fake::default();
        let mut rig = rig(fake.clone());
        for depth in [100, 100, 300, 300] {
            rig.time(Test::decode(10).at_depth(depth)).unwrap();
        }
        assert_eq!(fake.computed.get(), 300 + 4 * 10);
        rig.time(Test::prefill(10)).unwrap();
        assert_eq!(rig.engine.position().unwrap(), Tokens(10));
    }

    #[test]
    fn work_that_was_not_done_gives_no_time() {
        for (fault, reason) in [
            (Fault::NotANumber(Tokens(5)), "not finite"),
            (Fault::DropsTokens(Tokens(5)), "holds 4 tokens, not 10"),
        ] {
            let error = rig(Fake { fault: Some(fault), ..Fake::default() })
                .time(Test::decode(10))
                .unwrap_err();
            assert!(error.to_string().contains(reason), "{error}");
        }
    }

    #[test]
    fn a_fast_fill_that_was_asked_for_is_never_replaced() {
        assert!(matches!(
            rig(Fake::default()).reach(Tokens(500), Some(Fill::Fast)),
            Err(Error::Unsupported(_))
        ));
    }
}
