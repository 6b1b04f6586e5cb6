//! The parts that answer a request, and that stay loaded from one run of the request to the next.

use super::drafters::Drafter;
use super::prompt::PromptBuilder;
use crate::engine::Engine;
use crate::error::Result;
use crate::units::Tokens;

pub struct Pipeline {
    pub prompt_builder: PromptBuilder,
    pub engine: Box<dyn Engine>,
    /// This is `None` without speculative decoding.
    pub drafter: Option<Box<dyn Drafter>>,
    /// The most tokens in one draft.
    pub max_draft: Tokens,
}

impl Pipeline {
    /// Empties the engine's cache, and makes the drafter forget the last run.
    pub fn clear(&mut self) -> Result<()> {
        self.engine.clear()?;
        if let Some(drafter) = &mut self.drafter {
            drafter.clear()?;
        }
        Ok(())
    }

    /// Feeds a part of the prompt to the engine and to the drafter, and waits until both are done.
    pub fn prefill(&mut self, tokens: &[u32]) -> Result<()> {
        if tokens.is_empty() {
            return Ok(());
        }
        self.engine.feed_prompt(tokens)?;
        self.engine.synchronize()?;
        if let Some(drafter) = &mut self.drafter {
            drafter.prefill(tokens)?;
        }
        Ok(())
    }
}
