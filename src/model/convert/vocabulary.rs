//! Turns a Hugging Face tokenizer into GGUF metadata.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde_json::Value as Json;

use super::tokenizer_json::TokenizerJson;
use crate::error::{Error, Result};
use crate::files;
use crate::model::checkpoint::{CHAT_TEMPLATE, CHAT_TEMPLATE_JSON, TOKENIZER_CONFIG};
use crate::model::config::Config;
use crate::model::local::ModelFiles;
use crate::native::gguf::Value;

/// llama.cpp's `llama_token_type`.
#[derive(Clone, Copy, PartialEq)]
enum TokenType {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

struct Token {
    text: String,
    kind: TokenType,
}

/// A checkpoint's tokenizer, gathered from its several files.
pub struct Tokenizer {
    /// The path of tokenizer.json, for error messages.
    pub path: PathBuf,
    pub definition: TokenizerJson,
    /// The content of tokenizer_config.json, with the chat template added if that has its own file.
    pub settings: Json,
}

fn read_if_present(path: &Path) -> Result<serde_json::Map<String, Json>> {
    if path.exists() { files::read_json(path) } else { Ok(serde_json::Map::new()) }
}

/// The metadata entry `tokenizer.ggml.KEY`.
fn entry(key: &str, value: Value) -> (String, Value) {
    (format!("tokenizer.ggml.{key}"), value)
}

impl Tokenizer {
    pub fn read(checkpoint: &ModelFiles) -> Result<Self> {
        let path = checkpoint.tokenizer();
        let mut settings = read_if_present(&checkpoint.beside(TOKENIZER_CONFIG))?;
        // `transformers` prefers the Jinja file to the tokenizer's config. chat_template.json is
        // written for prompts with images, so it comes last, as in llama.cpp's converter.
        let jinja = checkpoint.beside(CHAT_TEMPLATE);
        if jinja.exists() {
            settings.insert("chat_template".into(), files::read_text(&jinja)?.into());
        } else if settings.get("chat_template").is_none_or(Json::is_null) {
            let mut older_file = read_if_present(&checkpoint.beside(CHAT_TEMPLATE_JSON))?;
            if let Some(template) = older_file.remove("chat_template") {
                settings.insert("chat_template".into(), template);
            }
        }
        Ok(Self { definition: files::read_json(&path)?, settings: settings.into(), path })
    }

    /// All `tokenizer.*` keys. `vocab_size` is the number of rows in the model's embedding table.
    pub fn metadata(&self, config: &Config, vocab_size: u32) -> Result<Vec<(String, Value)>> {
        let tokens = self.tokens(vocab_size);
        let mut metadata = if self.definition.model.byte_fallback {
            self.sentencepiece_metadata(&tokens)
        } else {
            self.byte_level_metadata()?
        };

        for (role, gguf_key) in [
            ("bos", "bos_token_id"),
            ("eos", "eos_token_id"),
            ("unk", "unknown_token_id"),
            ("pad", "padding_token_id"),
        ] {
            if let Some(id) = self.special_token_id(role, &tokens, config) {
                metadata.push(entry(gguf_key, Value::U32(id)));
            }
        }
        let has_bos = self.special_token_id("bos", &tokens, config).is_some();
        let wants_bos =
            self.definition.leading_token().is_some() || self.settings["add_bos_token"] == true;
        metadata.push(entry("add_bos_token", Value::Bool(has_bos && wants_bos)));

        let types = tokens.iter().map(|token| token.kind as i32).collect();
        let texts = tokens.into_iter().map(|token| token.text).collect();
        metadata.push(entry("token_type", Value::I32s(types)));
        metadata.push(entry("tokens", Value::Texts(texts)));
        if let Some(template) = self.chat_template() {
            metadata.push(("tokenizer.chat_template".into(), Value::Text(template.into())));
        }
        Ok(metadata)
    }

    /// Whether whitespace after special tokens is dropped, as Phi-3's tokenizer does it.
    pub fn strips_whitespace_like_phi3(&self) -> bool {
        let added = &self.definition.added_tokens;
        let has_token = |text: &str| added.iter().any(|token| token.content == text);
        // llama.cpp's rule for Phi-3 refers to these four tokens, so all of them must exist.
        let has_phi3_tokens = ["<s>", "</s>", "<unk>", "<|endoftext|>"].into_iter().all(has_token);
        has_phi3_tokens && added.iter().any(|token| token.rstrip)
    }

    /// The id of the token that has a role such as "eos". The tokenizer's files name the token by its
    /// text. Only if they do not, the id in the model's config counts.
    fn special_token_id(&self, role: &str, tokens: &[Token], config: &Config) -> Option<u32> {
        if let Some(text) = self.special_token_text(role)
            && let Some(id) = tokens.iter().position(|token| token.text == text)
        {
            return Some(id as u32);
        }
        // A config may list several ids for one role. The first is the main one.
        let one_or_several = config.get(&format!("{role}_token_id"))?;
        let id = one_or_several.get(0).unwrap_or(one_or_several).as_u64()?;
        if id < tokens.len() as u64 { Some(id as u32) } else { None }
    }

    fn special_token_text(&self, role: &str) -> Option<&str> {
        // The token that really starts each input counts as BOS, whatever the settings say.
        if role == "bos"
            && let Some(text) = self.definition.leading_token()
        {
            return Some(text);
        }
        let text_or_object = &self.settings[format!("{role}_token")];
        text_or_object.as_str().or(text_or_object["content"].as_str())
    }

    /// The settings hold either one template, or a list of named ones.
    fn chat_template(&self) -> Option<&str> {
        match &self.settings["chat_template"] {
            Json::Array(templates) => {
                let default = templates.iter().find(|template| template["name"] == "default")?;
                default["template"].as_str()
            }
            single => single.as_str(),
        }
    }

    /// A token for each row of the embedding table. The table is often padded beyond the tokenizer's
    /// last id, and those rows get placeholders.
    fn tokens(&self, vocab_size: u32) -> Vec<Token> {
        let placeholder = |id| Token { text: format!("[PAD{id}]"), kind: TokenType::Unused };
        let mut tokens = Vec::from_iter((0..vocab_size).map(placeholder));
        for (text, &id) in &self.definition.model.vocab {
            if let Some(token) = tokens.get_mut(id as usize) {
                *token = self.gguf_token(text, TokenType::Normal);
            }
        }
        for added in &self.definition.added_tokens {
            let kind = if added.special { TokenType::Control } else { TokenType::UserDefined };
            if let Some(token) = tokens.get_mut(added.id as usize) {
                *token = self.gguf_token(&added.content, kind);
            }
        }
        tokens
    }

    /// A token as llama.cpp expects it. It gets `usual_kind` unless its text calls for another.
    fn gguf_token(&self, text: &str, usual_kind: TokenType) -> Token {
        let model = &self.definition.model;
        let mut token = Token { text: text.to_owned(), kind: usual_kind };
        let looks_like_a_byte = text.starts_with("<0x") && text.len() == "<0x41>".len();
        if model.unk_token.as_deref() == Some(text) {
            token.kind = TokenType::Unknown;
        } else if model.byte_fallback && looks_like_a_byte {
            token.kind = TokenType::Byte;
        } else if model.byte_fallback && usual_kind == TokenType::UserDefined {
            // SentencePiece writes a space as `▁`, but llama.cpp looks for these tokens in raw text.
            token.text = text.replace('▁', " ");
        }
        token
    }

    /// llama.cpp's SentencePiece tokenizer takes no list of merges. It merges the pair whose result
    /// has the highest score, so a token's score is minus the rank of the first merge that makes it.
    fn sentencepiece_metadata(&self, tokens: &[Token]) -> Vec<(String, Value)> {
        let merges = &self.definition.model.merges;
        let mut ranks = HashMap::new();
        for (rank, merge) in merges.iter().enumerate() {
            let (left, right) = merge.halves();
            ranks.entry(format!("{left}{right}")).or_insert(rank);
        }
        let mut scores = Vec::new();
        for token in tokens {
            let rank = ranks.get(&token.text).copied().unwrap_or(merges.len());
            scores.push(-(rank as f32));
        }
        vec![
            entry("model", Value::Text("llama".into())),
            entry("scores", Value::F32s(scores)),
            entry("add_space_prefix", Value::Bool(self.definition.adds_space_prefix())),
        ]
    }

    /// The keys for a tokenizer that merges bytes, as GPT-2's does.
    fn byte_level_metadata(&self) -> Result<Vec<(String, Value)>> {
        let Some(pre_tokenizer) = self.definition.pre_tokenizer_name() else {
            let problem = "its pre_tokenizer is none that llm-dyno can name to llama.cpp";
            return Err(Error::bad_file(&self.path, problem));
        };
        let mut merges = Vec::new();
        for merge in &self.definition.model.merges {
            let (left, right) = merge.halves();
            merges.push(format!("{left} {right}"));
        }
        Ok(vec![
            entry("model", Value::Text("gpt2".into())),
            entry("pre", Value::Text(pre_tokenizer.into())),
            entry("merges", Value::Texts(merges)),
        ])
    }
}
