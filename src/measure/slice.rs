//! Runs a slice, which is the short piece of a test that a rig times in one turn of a comparison.

use serde::{Deserialize, Serialize};

use super::rig::Rig;
use crate::error::Result;
use crate::record::{Fill, FillCheck, Phase, Test};
use crate::units::{Nanos, Tokens};

/// The work of one turn. If the test has a prompt, a slice is the whole test. Otherwise a slice is the
/// next few tokens of the generation, and the generation starts again when it reaches its end.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slice {
    pub test: Test,
    /// The number of tokens that are timed in a slice of a generation.
    pub stride: Tokens,
    /// The number of untimed steps, or untimed prompts, that come first. They wake the engine's
    /// threads and refill the CPU's caches after another rig's turn.
    #[serde(rename = "lead")]
    pub warm_up_steps: u32,
    /// How the cache is filled to the test's depth. With `None`, the rig chooses.
    pub fill: Option<Fill>,
}

/// The times that one slice measured.
#[derive(Debug, Serialize, Deserialize)]
pub struct Timed {
    /// This has an entry for each phase that the slice timed, with its tokens and its time.
    pub spans: Vec<(Phase, Tokens, Nanos)>,
    /// How the cache was filled to the depth. This is `None` if the slice went on from where the
    /// previous slice ended.
    pub fill: Option<Fill>,
    /// The check by which the rig chose its fill, if it needed one.
    #[serde(default)]
    pub fill_check: Option<FillCheck>,
}

impl Rig {
    pub(crate) fn slice(&mut self, slice: Slice) -> Result<Timed> {
        if slice.test.n_prompt == Tokens::ZERO {
            return self.slice_of_generation(slice);
        }
        for _ in 0..slice.warm_up_steps {
            self.whole_test(slice)?;
        }
        self.whole_test(slice)
    }

    fn whole_test(&mut self, Slice { test, fill, .. }: Slice) -> Result<Timed> {
        let fill = self.reach(test.n_depth, fill)?;
        let mut spans = Vec::new();
        for (phase, tokens) in [(Phase::Prefill, test.n_prompt), (Phase::Decode, test.n_gen)] {
            if tokens > Tokens::ZERO {
                spans.push((phase, tokens, self.sample(phase, tokens)?.into()));
            }
        }
        Ok(Timed { spans, fill: Some(fill), fill_check: self.fill_check })
    }

    fn slice_of_generation(&mut self, slice: Slice) -> Result<Timed> {
        let Slice { test, stride, .. } = slice;
        let warm_up = Tokens(slice.warm_up_steps);
        let position = self.engine.position()?;
        let mut fill = None;
        let has_started = position > test.n_depth;
        let has_room = position + warm_up + stride <= test.context();
        if !has_started || !has_room {
            fill = Some(self.reach(test.n_depth, slice.fill)?);
        }
        self.sample(Phase::Decode, warm_up)?;
        let time = self.sample(Phase::Decode, stride)?;
        Ok(Timed {
            spans: vec![(Phase::Decode, stride, time.into())],
            fill,
            fill_check: self.fill_check,
        })
    }
}
