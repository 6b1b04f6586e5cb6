//! A model's tokenizer, as llama.cpp runs it.

use std::ptr;
use std::rc::Rc;

use super::api::api;
use super::c_strings::from_c_string;
use super::model::Model;
use super::sys;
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
        tokens.extend(self.tokenize_plain(text));
        tokens
    }

    fn tokenize_plain(&self, text: &str) -> Vec<u32> {
        let parse_special = false;
        self.model.run_tokenizer(text, parse_special)
    }

    /// Whether the tokenizer puts a space before whatever it is given, as SentencePiece does.
    fn adds_leading_space(&self) -> bool {
        let tokens = self.tokenize_plain("a");
        tokens.first().is_some_and(|&token| self.text_of(token as i32).starts_with(' '))
    }

    /// Appends the token's bytes to `text`. They may be only a part of a UTF-8 character.
    pub fn decode(&self, token: u32, text: &mut Vec<u8>) {
        let show_special = true;
        self.append_piece(token, show_special, text);
    }

    fn append_piece(&self, token: u32, show_special: bool, text: &mut Vec<u8>) {
        const USUAL_ROOM: usize = 64;
        let id = self.checked_id(token);
        let start = text.len();
        text.resize(start + USUAL_ROOM, 0);
        loop {
            let room = &mut text[start..];
            let (buffer, size) = (room.as_mut_ptr().cast(), room.len() as i32);
            // SAFETY: the id is checked, and llama.cpp writes at most `size` bytes.
            let length = unsafe {
                (api().llama_token_to_piece)(self.raw(), id, buffer, size, 0, show_special)
            };
            // A negative length is the room that the text needs.
            text.resize(start + length.unsigned_abs() as usize, 0);
            if length >= 0 {
                return;
            }
        }
    }

    /// Panics if there is no such token. llama.cpp would throw an exception instead.
    fn checked_id(&self, token: u32) -> i32 {
        assert!(token < self.size(), "llama.cpp has no token {token}");
        token as i32
    }

    pub fn is_control(&self, token: u32) -> bool {
        if let Some(is_control) = api().llama_vocab_is_control {
            // SAFETY: the vocabulary is alive, and the id is checked.
            return unsafe { is_control(self.raw(), self.checked_id(token)) };
        }
        // A control token has no text unless special tokens are shown.
        let mut text = Vec::new();
        self.append_piece(token, false, &mut text);
        text.is_empty()
    }

    /// Whether the token ends a generation, as EOS and an end-of-turn token do.
    pub fn ends_text(&self, token: u32) -> bool {
        // SAFETY: the vocabulary is alive, and the id is checked.
        unsafe { (api().llama_vocab_is_eog)(self.raw(), self.checked_id(token)) }
    }

    /// The tokens that the model's metadata forbids to sample. Older builds know of none.
    pub fn suppressed(&self) -> Vec<u32> {
        let Some(get_tokens) = api().llama_vocab_get_suppress_tokens else { return Vec::new() };
        let mut count = 0;
        // SAFETY: the vocabulary is alive, and owns a list of `count` tokens.
        unsafe {
            let tokens = get_tokens(self.raw(), &mut count);
            (0..count as usize).map(|index| *tokens.add(index) as u32).collect()
        }
    }

    /// Returns an empty string for the id -1, which llama.cpp gives for a token that a model lacks.
    fn text_of(&self, token: i32) -> String {
        let mut text = Vec::new();
        if let Ok(token) = u32::try_from(token) {
            self.decode(token, &mut text);
        }
        String::from_utf8_lossy(&text).into_owned()
    }

    /// Returns the texts of the BOS and the EOS token, which chat templates use. A text is empty if
    /// the model has no such token.
    pub fn bounds(&self) -> (String, String) {
        // SAFETY: the vocabulary is alive.
        let (bos, eos) =
            unsafe { ((api().llama_vocab_bos)(self.raw()), (api().llama_vocab_eos)(self.raw())) };
        (self.text_of(bos), self.text_of(eos))
    }

    /// Returns the Jinja source of the model's default chat template.
    pub fn chat_template(&self) -> Option<String> {
        // SAFETY: the model is alive, and the result is null or one of its metadata strings.
        let source = unsafe {
            from_c_string((api().llama_model_chat_template)(self.model.raw(), ptr::null()))
        };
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

    pub(super) fn raw(&self) -> *const sys::llama_vocab {
        self.model.raw_vocabulary()
    }
}
