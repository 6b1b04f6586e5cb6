//! Chooses the tokens that a rig feeds to its engine: random ones, or those of a real text.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::record::Input;
use crate::units::Tokens;

/// The text for `--input text`. It mixes prose, dialogue, code and arithmetic, so that a
/// mixture-of-experts model uses as many different experts as it would in real use.
pub const TEXT: &str = include_str!("input.txt");

#[derive(Clone)]
pub struct TokenSource {
    rng: SmallRng,
    vocabulary_size: u32,
    /// The beginning-of-sequence (BOS) token, if the model wants one at position 0.
    first_token: Option<u32>,
    /// The tokens of [`TEXT`], which are read in an endless loop. This is empty for random input.
    text: Vec<u32>,
    /// How many tokens have been drawn for each sequence so far.
    drawn: usize,
}

impl TokenSource {
    pub fn new(engine: &dyn Engine, input: Input) -> Result<Self> {
        let mut text = Vec::new();
        if input == Input::Text {
            text = engine.tokenize(TEXT)?;
            if text.is_empty() {
                return Err(Error::Unsupported(
                    "this model's tokenizer gives no tokens; use --input random".into(),
                ));
            }
        }
        let capabilities = engine.capabilities();
        Ok(Self {
            rng: SmallRng::seed_from_u64(0),
            vocabulary_size: capabilities.vocabulary,
            first_token: capabilities.first_token,
            text,
            drawn: 0,
        })
    }

    /// Replaces the contents of `tokens` with `count` tokens for the first sequence, then `count` for
    /// the second, and so on. `position` is where in its sequence each of those runs will start.
    pub fn draw(&mut self, tokens: &mut Vec<u32>, position: Tokens, count: Tokens, sequences: u32) {
        let sequences = sequences as usize;
        tokens.clear();
        tokens.reserve(sequences * count.count());
        for sequence in 0..sequences {
            // The sequences read different parts of the text, or they would all use the same experts.
            let text_offset = self.drawn + sequence * self.text.len() / sequences;
            for index in 0..count.count() {
                tokens.push(self.token(position.count() + index, text_offset + index));
            }
        }
        self.drawn += count.count();
    }

    fn token(&mut self, position: usize, text_offset: usize) -> u32 {
        if position == 0
            && let Some(first_token) = self.first_token
        {
            return first_token;
        }
        if self.text.is_empty() {
            return self.rng.random_range(0..self.vocabulary_size);
        }
        self.text[text_offset % self.text.len()]
    }
}

/// Reorders tokens for decode, in which each step feeds one token to every sequence. With sequences
/// `a` and `b`, `[a1, a2, b1, b2]` becomes `[a1, b1, a2, b2]`.
pub fn interleave(tokens: &mut Vec<u32>, sequences: u32) {
    if sequences <= 1 {
        return;
    }
    let sequences = sequences as usize;
    let steps = tokens.len() / sequences;
    let mut by_step = Vec::with_capacity(tokens.len());
    for step in 0..steps {
        for sequence in 0..sequences {
            by_step.push(tokens[sequence * steps + step]);
        }
    }
    *tokens = by_step;
}
