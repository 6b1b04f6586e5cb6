//! One short turn at a test, for a rig that takes turns with others.

use serde::{Deserialize, Serialize};

use super::Rig;
use crate::error::Result;
use crate::record::{Fill, Phase, Test};
use crate::units::{Nanos, Tokens};

/// The work of one turn. If the test has a prompt, that is the whole test. Otherwise it is the next
/// few tokens of the generation, which starts again when it reaches its end.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slice {
    pub test: Test,
    /// The tokens that a slice of a generation times.
    pub stride: Tokens,
    /// Untimed steps, or untimed prompts, that come first. They wake the engine's threads and
    /// refill the CPU's caches after another rig's turn.
    #[serde(rename = "lead")]
    pub warm_up_steps: u32,
    pub fill: Option<Fill>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Timed {
    pub spans: Vec<(Phase, Tokens, Nanos)>,
    /// How the depth was filled. `None` if the slice went on from where the last one ended.
    pub fill: Option<Fill>,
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
        Ok(Timed { spans, fill: Some(fill) })
    }

    fn slice_of_generation(&mut self, slice: Slice) -> Result<Timed> {
        let Slice { test, stride, .. } = slice;
        let warm_up = Tokens(slice.warm_up_steps);
        let position = self.engine.position()?;
        let mut fill = None;
        if position <= test.n_depth || position + warm_up + stride > test.context() {
            fill = Some(self.reach(test.n_depth, slice.fill)?);
        }
        self.sample(Phase::Decode, warm_up)?;
        let time = self.sample(Phase::Decode, stride)?;
        Ok(Timed { spans: vec![(Phase::Decode, stride, time.into())], fill })
    }
}
