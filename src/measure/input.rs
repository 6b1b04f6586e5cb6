//! The tokens that are fed.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::record::Input;
use crate::units::Tokens;

/// Prose, dialogue, code and arithmetic, so that a router meets the mix that it would in use.
pub const TEXT: &str = include_str!("input.txt");

pub struct TokenSource {
    rng: SmallRng,
    vocabulary: u32,
    first_token: Option<u32>,
    /// Read round and round. Empty for random tokens.
    text: Vec<u32>,
    cursor: usize,
}

impl TokenSource {
    pub fn new(engine: &dyn Engine, input: Input) -> Result<Self> {
        let capabilities = engine.capabilities();
        let text = if input == Input::Text { engine.tokenize(TEXT)? } else { Vec::new() };
        if input == Input::Text && text.is_empty() {
            return Err(Error::Unsupported(
                "this model's tokenizer gives no tokens; use --input random".into(),
            ));
        }
        let (vocabulary, first_token) = (capabilities.vocabulary, capabilities.first_token);
        Ok(Self { rng: SmallRng::seed_from_u64(0), vocabulary, first_token, text, cursor: 0 })
    }

    /// Replaces `tokens` with `count` for each sequence in turn, to be fed at `position`.
    pub fn draw(&mut self, tokens: &mut Vec<u32>, position: Tokens, count: Tokens, sequences: u32) {
        tokens.clear();
        for sequence in 0..sequences as usize {
            // Sequences read far apart, or they would all want the same experts.
            let start = self.cursor + sequence * self.text.len() / sequences as usize;
            tokens.extend((0..count.count()).map(|index| match self.first_token {
                Some(first) if position.count() + index == 0 => first,
                _ if self.text.is_empty() => self.rng.random_range(0..self.vocabulary),
                _ => self.text[(start + index) % self.text.len()],
            }));
        }
        self.cursor += count.count();
    }
}

/// From one sequence after another to one step after another.
pub fn interleave(tokens: &mut Vec<u32>, sequences: u32) {
    if sequences > 1 {
        let (sequences, steps) = (sequences as usize, tokens.len() / sequences as usize);
        *tokens = (0..tokens.len())
            .map(|index| tokens[index % sequences * steps + index / sequences])
            .collect();
    }
}
