//! A model's tokenizer, as llama.cpp runs it.

use std::ptr;
use std::rc::Rc;

use llama_cpp_2::sampling::LlamaSampler;
use llama_cpp_2::token::LlamaToken;
use llama_cpp_2::token::data::LlamaTokenData;
use llama_cpp_2::token::data_array::LlamaTokenDataArray;

use super::c_strings::from_c_string;
use super::model::Model;
use super::{log, sys};
use crate::error::{Error, Result};
use crate::units::Sha256;

/// The tokenizer of a model that has one.
#[derive(Clone)]
pub struct Vocabulary {
    model: Rc<Model>,
}

impl Vocabulary {
    pub(crate) fn of(model: Rc<Model>) -> Result<Self> {
        if !model.has_tokenizer() {
            return Err(Error::Unsupported("this model has no tokenizer".into()));
        }
        Ok(Self { model })
    }

    pub fn size(&self) -> u32 {
        self.model.vocabulary_size()
    }

    /// Tokenizes a prompt, in which text such as `<|im_start|>` stands for its special token.
    /// If the model wants a BOS token, and the text does not start with one, one is added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = self.model.tokenize(text)?;
        if let Some(bos) = self.model.first_token()
            && tokens.first() != Some(&bos)
        {
            tokens.insert(0, bos);
        }
        Ok(tokens)
    }

    /// Tokenizes one part of a longer text that has no special tokens. Either the part is the start
    /// of the text, and gets the BOS token that the model may want, or it begins with a space.
    pub fn encode_plain(&self, mut text: &str, is_start: bool) -> Vec<u32> {
        let mut tokens = Vec::new();
        if is_start {
            if let Some(bos) = self.model.first_token() {
                tokens.push(bos);
            }
        } else if self.adds_leading_space() {
            // Otherwise the part would begin with two spaces.
            text = text.strip_prefix(' ').unwrap_or(text);
        }
        for token in self.tokenize_plain(text) {
            tokens.push(token.0 as u32);
        }
        tokens
    }

    fn tokenize_plain(&self, text: &str) -> Vec<LlamaToken> {
        let add_special = false;
        let parse_special = false;
        self.model.wrapper().vocab().tokenize(text.as_bytes(), add_special, parse_special)
    }

    /// Whether the tokenizer puts a space before whatever it is given, as SentencePiece does.
    fn adds_leading_space(&self) -> bool {
        let tokens = self.tokenize_plain("a");
        tokens.first().is_some_and(|&token| self.text_of(token).starts_with(' '))
    }

    /// Appends the token's bytes to `text`. They may be only a part of a UTF-8 character.
    pub fn decode(&self, token: u32, text: &mut Vec<u8>) {
        assert!(token < self.size(), "llama.cpp has no token {token}");
        let show_special = true;
        let vocabulary = self.model.wrapper().vocab();
        vocabulary.token_to_piece_into(LlamaToken(token as i32), text, show_special, None);
    }

    pub fn is_control(&self, token: u32) -> bool {
        self.model.wrapper().vocab().is_control(LlamaToken(token as i32))
    }

    /// Whether the token ends a generation, as EOS and an end-of-turn token do.
    pub fn ends_text(&self, token: u32) -> bool {
        self.model.wrapper().vocab().is_eog(LlamaToken(token as i32))
    }

    /// The tokens that the model's metadata forbids to sample.
    pub fn suppressed(&self) -> Vec<u32> {
        self.model.wrapper().vocab().suppress_tokens().iter().map(|token| token.0 as u32).collect()
    }

    /// Returns an empty string for the id -1, which llama.cpp gives for a token that a model lacks.
    fn text_of(&self, token: LlamaToken) -> String {
        let mut text = Vec::new();
        if let Ok(token) = u32::try_from(token.0) {
            self.decode(token, &mut text);
        }
        String::from_utf8_lossy(&text).into_owned()
    }

    /// Returns the texts of the BOS and the EOS token, which chat templates use. A text is empty if
    /// the model has no such token.
    pub fn bounds(&self) -> (String, String) {
        let vocabulary = self.model.wrapper().vocab();
        (self.text_of(vocabulary.bos()), self.text_of(vocabulary.eos()))
    }

    /// Returns the Jinja source of the model's default chat template.
    pub fn chat_template(&self) -> Option<String> {
        // SAFETY: the model is alive, and the result is null or one of its metadata strings.
        let source =
            unsafe { from_c_string(sys::llama_model_chat_template(self.model.raw(), ptr::null())) };
        if source.is_empty() { None } else { Some(source) }
    }

    /// Hashes the first `count` tokens. Two vocabularies get the same hash if each of those ids has
    /// the same text in both.
    pub fn fingerprint(&self, count: u32) -> Sha256 {
        let mut texts_and_ids = Vec::new();
        for token in 0..count.min(self.size()) {
            self.decode(token, &mut texts_and_ids);
            texts_and_ids.extend(token.to_le_bytes());
        }
        Sha256::of(texts_and_ids)
    }

    /// Builds the grammar that allows only JSON that matches `schema`.
    pub(crate) fn grammar(&self, schema: &str) -> Result<Grammar> {
        let (sampler, _) = log::capture(|| {
            let rules = llama_cpp_2::json_schema_to_grammar(schema).ok()?;
            LlamaSampler::grammar(self.model.wrapper(), &rules, "root").ok()
        });
        let sampler = sampler.ok_or_else(|| {
            Error::Unsupported("llama.cpp cannot turn this JSON schema into a grammar".into())
        })?;
        let one_candidate = LlamaTokenDataArray::new(Vec::with_capacity(1), false);
        Ok(Grammar { sampler, one_candidate, _vocabulary: self.clone() })
    }
}

/// Follows a generation token by token, and knows which tokens a JSON schema allows next.
pub struct Grammar {
    sampler: LlamaSampler,
    /// The buffer that `allows` reuses, so that it does not allocate.
    one_candidate: LlamaTokenDataArray,
    /// The vocabulary must stay alive, because the sampler points to it.
    _vocabulary: Vocabulary,
}

impl Grammar {
    /// Tests one token, which is far quicker than `restrict` on the whole vocabulary.
    pub fn allows(&mut self, token: u32) -> bool {
        self.one_candidate.data.clear();
        self.one_candidate.data.push(LlamaTokenData::new(LlamaToken(token as i32), 0.0, 0.0));
        self.sampler.apply(&mut self.one_candidate);
        self.one_candidate.data[0].logit().is_finite()
    }

    /// Sets the logit of each candidate that the grammar forbids to minus infinity.
    pub fn restrict(&mut self, candidates: &mut LlamaTokenDataArray) {
        self.sampler.apply(candidates);
    }

    /// Moves the grammar past a token that was generated.
    pub fn accept(&mut self, token: u32) -> Result<()> {
        let accepted = self.sampler.try_accept(LlamaToken(token as i32));
        accepted.map_err(|_| Error::Engine(format!("the grammar cannot go on after token {token}")))
    }
}
