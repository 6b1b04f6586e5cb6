//! A short turn at a test, for a rig that shares the machine with its rivals.

use serde::{Deserialize, Serialize};

use super::Rig;
use crate::error::Result;
use crate::record::{Fill, Phase, Test};
use crate::units::{Nanos, Tokens};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slice {
    /// With a prompt, a slice is all of it. Otherwise slices walk through its generation.
    pub test: Test,
    /// The tokens of such a slice.
    pub stride: Tokens,
    /// Untimed steps, or prompts, that come first: they wake the threads and refill the CPU's caches.
    pub lead: u32,
    pub fill: Option<Fill>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Timed {
    pub spans: Vec<(Phase, Tokens, Nanos)>,
    /// Of the depth, if the slice went back to it.
    pub fill: Option<Fill>,
}

impl Rig {
    pub(crate) fn slice(&mut self, slice: Slice) -> Result<Timed> {
        let Slice { test, stride, lead, fill } = slice;
        let mut filled = None;
        let spans = if test.n_prompt > Tokens::ZERO {
            (0..lead).try_for_each(|_| self.slice(Slice { lead: 0, ..slice }).map(drop))?;
            filled = Some(self.reach(test.n_depth, fill)?);
            vec![(Phase::Prefill, test.n_prompt), (Phase::Decode, test.n_gen)]
        } else {
            let (lead, position) = (Tokens(lead), self.engine.position()?);
            if position <= test.n_depth || position + lead + stride > test.context() {
                filled = Some(self.reach(test.n_depth, fill)?);
            }
            self.sample(Phase::Decode, lead)?;
            vec![(Phase::Decode, stride)]
        };
        let timed = spans.into_iter().filter(|(_, tokens)| *tokens > Tokens::ZERO);
        let timed =
            timed.map(|(phase, tokens)| Ok((phase, tokens, self.sample(phase, tokens)?.into())));
        Ok(Timed { spans: timed.collect::<Result<_>>()?, fill: filled })
    }
}
