//! The [`Rig`], which holds the one loop that times an engine's prefill and decode.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::checks::{check_finite, check_position};
use super::input::{self, TokenSource};
use crate::engine::{self, Engine, FastFill};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::record::{Effective, Fill, FillCheck, Input, Memory, Phase, Settings, Test};
use crate::units::Tokens;

/// A fast fill computes this many tokens, and repeats their cache entries to reach the depth.
const FAST_FILL_SEED: Tokens = Tokens(64);

/// A loaded engine that takes one timed sample when asked.
pub struct Rig {
    pub(super) engine: Box<dyn Engine>,
    pub(super) source: TokenSource,
    /// The tokens of the next sample. They are chosen before the clock starts.
    tokens: Vec<u32>,
    marked: MarkedDepth,
    /// The check of fast fill, once a depth has needed one.
    pub(crate) fill_check: Option<FillCheck>,
    has_tried_fill_check: bool,
}

/// The depth that the engine rewinds to, and how the cache was filled up to that depth.
#[derive(Clone, Copy)]
struct MarkedDepth {
    depth: Tokens,
    fill: Fill,
}

impl MarkedDepth {
    const EMPTY: Self = Self { depth: Tokens::ZERO, fill: Fill::Computed };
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
        Ok(Self {
            engine,
            source,
            tokens: Vec::new(),
            marked: MarkedDepth::EMPTY,
            fill_check: None,
            has_tried_fill_check: false,
        })
    }

    /// Returns the settings that the engine really uses, and the devices that hold the layers.
    pub fn effective(&self) -> &Effective {
        self.engine.effective()
    }

    #[doc(hidden)]
    pub fn engine(&mut self) -> &mut dyn Engine {
        self.engine.as_mut()
    }

    /// Makes the KV cache hold exactly `depth` tokens, and returns how those tokens were filled in.
    /// What the cache already holds is reused where possible.
    ///
    /// If `fill` is `None`, a fast fill is used where that is known to change no rate, and otherwise
    /// every token is computed.
    pub fn reach(&mut self, depth: Tokens, fill: Option<Fill>) -> Result<Fill> {
        let is_automatic = fill.is_none();
        let wanted = self.choose_fill(depth, fill)?;
        // If a fast fill was only our own choice, computed tokens are just as good.
        let accepts_any_fill = is_automatic && wanted == Fill::Fast;
        let marked = self.marked;
        let can_reuse = marked.depth <= depth && (marked.fill == wanted || accepts_any_fill);
        if !can_reuse {
            self.engine.clear()?;
        }
        self.engine.rewind()?;
        // The position must be checked too, since some engines can only rewind to an empty cache.
        if self.engine.position()? == depth && marked.depth == depth {
            return Ok(marked.fill);
        }

        // If filling fails, the next call must not count on the old mark.
        self.marked = MarkedDepth::EMPTY;
        let mut used = wanted;
        match wanted {
            Fill::Computed => self.compute_to(depth)?,
            Fill::Fast => match self.fill_fast(depth) {
                Err(Error::Unsupported(_)) if is_automatic => {
                    self.compute_to(depth)?;
                    used = Fill::Computed;
                }
                result => result?,
            },
        }
        check_position(self.engine.as_ref(), depth)?;
        self.engine.mark()?;
        self.marked = MarkedDepth { depth, fill: used };
        Ok(used)
    }

    fn choose_fill(&mut self, depth: Tokens, asked: Option<Fill>) -> Result<Fill> {
        // At such a small depth, a fast fill would save nothing.
        if depth <= FAST_FILL_SEED {
            return Ok(Fill::Computed);
        }
        if let Some(fill) = asked {
            return Ok(fill);
        }
        let is_sound = match self.engine.capabilities().fast_fill {
            FastFill::Absent => false,
            FastFill::Sound => true,
            FastFill::ToBeChecked => {
                if !self.has_tried_fill_check {
                    self.has_tried_fill_check = true;
                    self.fill_check = match self.check_fast_fill() {
                        // The cache has turned out to be of a kind that has no fast fill.
                        Err(Error::Unsupported(_)) => None,
                        check => check?,
                    };
                }
                self.fill_check.is_some_and(|check| check.is_passed)
            }
        };
        Ok(if is_sound { Fill::Fast } else { Fill::Computed })
    }

    /// Empties the cache, so that the next `reach` fills it anew.
    pub(super) fn forget_depth(&mut self) -> Result<()> {
        self.marked = MarkedDepth::EMPTY;
        self.engine.clear()
    }

    pub(super) fn fill_fast(&mut self, depth: Tokens) -> Result<()> {
        // The seed is the start of a single sequence, which the engine copies to all the others.
        self.source.draw(&mut self.tokens, Tokens::ZERO, FAST_FILL_SEED, 1);
        self.engine.fill_fast(&self.tokens, depth)
    }

    /// Feeds a prompt that takes the cache from its current position to `depth`.
    fn compute_to(&mut self, depth: Tokens) -> Result<()> {
        let start = self.engine.position()?;
        match self.sample(Phase::Prefill, depth - start) {
            Ok(_) => Ok(()),
            // Some models cannot add a prompt to cached tokens, and must start from an empty cache.
            Err(Error::Unsupported(_)) if start > Tokens::ZERO => {
                self.engine.clear()?;
                self.sample(Phase::Prefill, depth)?;
                Ok(())
            }
            Err(error) => Err(error),
        }
    }

    /// Feeds `count` more tokens to each sequence, and returns the time that this took. Prefill feeds
    /// them as one prompt, and decode one token at a time.
    ///
    /// It fails unless the cache grew by `count` tokens and the logits are finite.
    pub fn sample(&mut self, phase: Phase, count: Tokens) -> Result<Duration> {
        if count == Tokens::ZERO {
            return Ok(Duration::ZERO);
        }
        let span = self.timed_span(phase, count)?;
        Ok(span.end - span.start)
    }

    /// Does the work of `sample`, and returns the clock's readings before and after that work.
    pub(super) fn timed_span(&mut self, phase: Phase, count: Tokens) -> Result<Range<Instant>> {
        let start = self.engine.position()?;
        let sequences = self.engine.capabilities().sequences;
        self.source.draw(&mut self.tokens, start, count, sequences);
        let per_call = match phase {
            Phase::Prefill => self.tokens.len(),
            Phase::Decode => {
                input::interleave(&mut self.tokens, sequences);
                sequences as usize
            }
        };

        // Only the engine may run between the two clock reads, and the device is idle at both.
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

    /// Runs a test once, and returns the time of its prompt and its generation. Filling the cache to
    /// the test's depth is not timed.
    pub fn time(&mut self, test: Test) -> Result<Duration> {
        self.reach(test.n_depth, None)?;
        let prefill = self.sample(Phase::Prefill, test.n_prompt)?;
        let decode = self.sample(Phase::Decode, test.n_gen)?;
        Ok(prefill + decode)
    }

    /// Returns the memory that the engine has allocated, or `None` if the engine cannot tell. To find
    /// out, the engine may rewind or empty its cache.
    pub fn memory(&mut self) -> Result<Option<Memory>> {
        self.engine.memory()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::Loader;
    use crate::engine::fake::{Fake, Fault};
    use crate::record::EngineKind;

    fn rig(mut fake: Fake) -> Rig {
        let engine = fake.open(&Settings::new(EngineKind::Llama), Tokens(1000)).unwrap();
        Rig::new(engine, Input::Random).unwrap()
    }

    #[test]
    fn a_depth_is_computed_once_and_then_extended() {
        let fake = Fake::default();
        let mut rig = rig(fake.clone());
        for depth in [100, 100, 300, 300] {
            rig.time(Test::decode(10).at_depth(depth)).unwrap();
        }
        // The depth of 300 was computed only once, and each of the four tests generated 10 tokens.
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
