//! A model's tokenizer, as llama.cpp runs it.

use std::ptr;
use std::rc::Rc;

use llama_cpp_2::sampling::LlamaSampler;
use llama_cpp_2::token::LlamaToken;
use llama_cpp_2::token::data::LlamaTokenData;
use llama_cpp_2::token::data_array::LlamaTokenDataArray;

use super::model::Model;
use super::{log, owned, sys};
use crate::error::{Error, Result};
use crate::units::Sha256;

#[derive(Clone)]
pub struct Vocabulary(Rc<Model>);

impl Vocabulary {
    pub(crate) fn of(model: Rc<Model>) -> Result<Self> {
        if !model.has_tokenizer() {
            return Err(Error::Unsupported("this model has no tokenizer".into()));
        }
        Ok(Self(model))
    }

    pub fn size(&self) -> u32 {
        self.0.vocabulary_size()
    }

    /// Special tokens are read as such. A model that wants a first token gets it once.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = self.0.tokenize(text)?;
        if let Some(first) = self.0.first_token().filter(|first| tokens.first() != Some(first)) {
            tokens.insert(0, first);
        }
        Ok(tokens)
    }

    /// A part of a plain text, which is its start or begins with a space.
    pub fn encode_plain(&self, text: &str, is_start: bool) -> Vec<u32> {
        let vocabulary = self.0.safe().vocab();
        // SentencePiece puts a space before whatever it is given.
        let adds_space = vocabulary
            .tokenize(b"a", false, false)
            .first()
            .is_some_and(|&it| self.spelling(it).starts_with(' '));
        let text = text.strip_prefix(' ').filter(|_| adds_space && !is_start).unwrap_or(text);
        let tokens =
            vocabulary.tokenize(text.as_bytes(), false, false).into_iter().map(|it| it.0 as u32);
        self.0.first_token().filter(|_| is_start).into_iter().chain(tokens).collect()
    }

    /// Appends the token's bytes, which may be part of a character.
    pub fn decode(&self, token: u32, text: &mut Vec<u8>) {
        assert!(token < self.size(), "llama.cpp has no token {token}");
        self.0.safe().vocab().token_to_piece_into(LlamaToken(token as i32), text, true, None);
    }

    pub fn is_control(&self, token: u32) -> bool {
        self.0.safe().vocab().is_control(LlamaToken(token as i32))
    }

    pub fn ends_text(&self, token: u32) -> bool {
        self.0.safe().vocab().is_eog(LlamaToken(token as i32))
    }

    /// The tokens that the model's metadata forbids to sample.
    pub fn suppressed(&self) -> Vec<u32> {
        self.0.safe().vocab().suppress_tokens().iter().map(|token| token.0 as u32).collect()
    }

    fn spelling(&self, token: LlamaToken) -> String {
        let mut text = Vec::new();
        u32::try_from(token.0).into_iter().for_each(|token| self.decode(token, &mut text));
        String::from_utf8_lossy(&text).into_owned()
    }

    /// The texts of the tokens that begin and end a sequence; empty where there is none.
    pub fn bounds(&self) -> (String, String) {
        let vocabulary = self.0.safe().vocab();
        (self.spelling(vocabulary.bos()), self.spelling(vocabulary.eos()))
    }

    pub fn chat_template(&self) -> Option<String> {
        // SAFETY: the model is alive, and the text is null or one of its metadata strings.
        let source = unsafe { owned(sys::llama_model_chat_template(self.0.raw(), ptr::null())) };
        (!source.is_empty()).then_some(source)
    }

    /// Equal for two vocabularies whose first `count` tokens mean the same.
    pub fn fingerprint(&self, count: u32) -> Sha256 {
        let mut all = Vec::new();
        for token in 0..count.min(self.size()) {
            self.decode(token, &mut all);
            all.extend(token.to_le_bytes());
        }
        Sha256::of(all)
    }

    pub(crate) fn grammar(&self, schema: &str) -> Result<Grammar> {
        let (sampler, _) = log::capture(|| {
            let rules = llama_cpp_2::json_schema_to_grammar(schema).ok()?;
            LlamaSampler::grammar(self.0.safe(), &rules, "root").ok()
        });
        let sampler = sampler.ok_or_else(|| {
            Error::Unsupported("llama.cpp cannot turn this JSON schema into a grammar".into())
        })?;
        let probe = LlamaTokenDataArray::new(Vec::with_capacity(1), false);
        Ok(Grammar { sampler, probe, _vocabulary: self.clone() })
    }
}

/// The tokens that a JSON schema allows next.
pub struct Grammar {
    sampler: LlamaSampler,
    probe: LlamaTokenDataArray,
    /// The sampler points into it.
    _vocabulary: Vocabulary,
}

impl Grammar {
    pub fn allows(&mut self, token: u32) -> bool {
        self.probe.data.clear();
        self.probe.data.push(LlamaTokenData::new(LlamaToken(token as i32), 0.0, 0.0));
        self.sampler.apply(&mut self.probe);
        self.probe.data[0].logit().is_finite()
    }

    /// Gives every other candidate a logit of minus infinity.
    pub fn restrict(&mut self, candidates: &mut LlamaTokenDataArray) {
        self.sampler.apply(candidates);
    }

    pub fn accept(&mut self, token: u32) -> Result<()> {
        let accepted = self.sampler.try_accept(LlamaToken(token as i32));
        accepted.map_err(|_| Error::Engine(format!("the grammar cannot go on after token {token}")))
    }
}
