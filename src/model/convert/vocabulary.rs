//! A Hugging Face tokenizer as GGUF metadata.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value as Json;

use crate::error::{Error, Result};
use crate::files;
use crate::model::local::{CHAT_TEMPLATE, CHAT_TEMPLATE_JSON, TOKENIZER, TOKENIZER_CONFIG};
use crate::model::{Config, ModelFiles};
use crate::native::gguf::Value;

// llama.cpp's `llama_token_type`.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;

/// llama.cpp has the splitting rules built in, by name. These are the patterns behind the names.
#[rustfmt::skip]
const SPLIT_PATTERNS: [(&str, &str); 3] = [
    ("llama-bpe", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"),
    ("qwen2", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"),
    ("tekken", r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"),
];

pub struct Tokenizer {
    pub path: PathBuf,
    pub definition: Definition,
    /// tokenizer_config.json.
    pub settings: Json,
}

/// tokenizer.json.
#[derive(Deserialize)]
pub struct Definition {
    model: Bpe,
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Json,
    #[serde(default)]
    pre_tokenizer: Json,
    #[serde(default)]
    post_processor: Json,
}

#[derive(Deserialize)]
struct Bpe {
    vocab: HashMap<String, u32>,
    merges: Vec<Merge>,
    #[serde(default)]
    byte_fallback: bool,
    unk_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair(String, String),
}

impl Merge {
    fn halves(&self) -> (&str, &str) {
        match self {
            Self::Joined(both) => both.split_once(' ').unwrap_or((both, "")),
            Self::Pair(left, right) => (left, right),
        }
    }
}

#[derive(Deserialize)]
struct AddedToken {
    id: u32,
    content: String,
    special: bool,
    #[serde(default)]
    rstrip: bool,
}

/// The steps of a stage, which is absent, one step, or a sequence.
fn steps(stage: &Json) -> Vec<&Json> {
    match ["pretokenizers", "normalizers", "processors"]
        .iter()
        .find_map(|key| stage[key].as_array())
    {
        Some(sequence) => sequence.iter().flat_map(steps).collect(),
        None => Vec::from_iter(stage.is_object().then_some(stage)),
    }
}

fn read_if_present(path: &Path) -> Result<serde_json::Map<String, Json>> {
    if path.exists() { files::read_json(path) } else { Ok(serde_json::Map::new()) }
}

impl Tokenizer {
    pub fn read(model: &ModelFiles) -> Result<Self> {
        let path = model.beside(TOKENIZER);
        let mut settings = read_if_present(&model.beside(TOKENIZER_CONFIG))?;
        // `transformers` prefers the Jinja file to the tokenizer's config. chat_template.json is
        // written for prompts with images, so it comes last, as in llama.cpp's converter.
        let jinja = model.beside(CHAT_TEMPLATE);
        if jinja.exists() {
            settings.insert("chat_template".into(), files::read_text(&jinja)?.into());
        } else if settings.get("chat_template").is_none_or(Json::is_null) {
            let mut older = read_if_present(&model.beside(CHAT_TEMPLATE_JSON))?;
            settings.extend(older.remove_entry("chat_template"));
        }
        Ok(Self { definition: files::read_json(&path)?, settings: settings.into(), path })
    }

    /// `size` is the number of rows in the embedding table.
    pub fn metadata(&self, config: &Config, size: u32) -> Result<Vec<(String, Value)>> {
        let Definition { model, post_processor, .. } = &self.definition;
        let (tokens, kinds) = self.tokens(size);
        let mut metadata =
            if model.byte_fallback { self.sentencepiece(&tokens) } else { self.byte_level()? };

        // The token that the tokenizer itself puts first, if it puts any.
        let leading = steps(post_processor)
            .into_iter()
            .find_map(|step| step["single"][0]["SpecialToken"]["id"].as_str());
        let id_of = |role: &str| {
            let named = &self.settings[format!("{role}_token")];
            let text =
                leading.filter(|_| role == "bos").or(named.as_str()).or(named["content"].as_str());
            let by_text = text.and_then(|text| tokens.iter().position(|token| token == text));
            let configured = config
                .get(&format!("{role}_token_id"))
                .and_then(|id| id.get(0).unwrap_or(id).as_u64());
            by_text
                .map(|id| id as u64)
                .or(configured)
                .filter(|&id| id < size.into())
                .map(|id| id as u32)
        };
        for (role, key) in [
            ("bos", "bos_token_id"),
            ("eos", "eos_token_id"),
            ("unk", "unknown_token_id"),
            ("pad", "padding_token_id"),
        ] {
            metadata.extend(id_of(role).map(|id| (key, Value::U32(id))));
        }
        let adds_bos =
            id_of("bos").is_some() && (leading.is_some() || self.settings["add_bos_token"] == true);
        metadata.extend([
            ("add_bos_token", Value::Bool(adds_bos)),
            ("token_type", Value::I32s(kinds)),
            ("tokens", Value::Texts(tokens)),
        ]);

        let template = self
            .chat_template()
            .map(|template| ("tokenizer.chat_template".to_owned(), Value::Text(template.into())));
        Ok(metadata
            .into_iter()
            .map(|(key, value)| (format!("tokenizer.ggml.{key}"), value))
            .chain(template)
            .collect())
    }

    /// Whether whitespace after special tokens is dropped, as Phi-3's tokenizer does it.
    pub fn strips_like_phi3(&self) -> bool {
        let added = &self.definition.added_tokens;
        let has = |text: &&str| added.iter().any(|token| token.content == *text);
        added.iter().any(|token| token.rstrip)
            && ["<s>", "</s>", "<unk>", "<|endoftext|>"].iter().all(has)
    }

    fn chat_template(&self) -> Option<&str> {
        match &self.settings["chat_template"] {
            Json::Array(named) => {
                named.iter().find(|entry| entry["name"] == "default")?["template"].as_str()
            }
            single => single.as_str(),
        }
    }

    /// The text and type of each row. Tables are often padded beyond the tokenizer's last id.
    fn tokens(&self, size: u32) -> (Vec<String>, Vec<i32>) {
        let Definition { model, added_tokens, .. } = &self.definition;
        let mut rows: Vec<_> = (0..size).map(|id| (format!("[PAD{id}]"), UNUSED)).collect();
        let added = added_tokens.iter().map(|token| {
            (&token.content, token.id, if token.special { CONTROL } else { USER_DEFINED })
        });
        for (text, id, kind) in
            model.vocab.iter().map(|(text, &id)| (text, id, NORMAL)).chain(added)
        {
            let Some(row) = rows.get_mut(id as usize) else { continue };
            *row = match kind {
                _ if model.unk_token.as_ref() == Some(text) => (text.clone(), UNKNOWN),
                _ if model.byte_fallback && text.len() == 6 && text.starts_with("<0x") => {
                    (text.clone(), BYTE)
                }
                // llama.cpp matches these against the raw text, before spaces are replaced.
                USER_DEFINED if model.byte_fallback => (text.replace('▁', " "), kind),
                _ => (text.clone(), kind),
            };
        }
        rows.into_iter().unzip()
    }

    /// llama.cpp merges by the score of the result, so an earlier merge gets a higher score.
    fn sentencepiece(&self, tokens: &[String]) -> Vec<(&'static str, Value)> {
        let Definition { model, normalizer, pre_tokenizer, .. } = &self.definition;
        let mut ranks = HashMap::new();
        for (rank, merge) in model.merges.iter().enumerate() {
            let (left, right) = merge.halves();
            ranks.entry(format!("{left}{right}")).or_insert(rank);
        }
        let scores =
            tokens.iter().map(|token| -(*ranks.get(token).unwrap_or(&model.merges.len()) as f32));
        let prefixes = |step: &Json| {
            step["type"] == "Prepend"
                || (step["type"] == "Metaspace" && step["prepend_scheme"] != "never")
        };
        let adds_space = steps(normalizer).into_iter().chain(steps(pre_tokenizer)).any(prefixes);
        vec![
            ("model", Value::Text("llama".into())),
            ("scores", Value::F32s(scores.collect())),
            ("add_space_prefix", Value::Bool(adds_space)),
        ]
    }

    fn byte_level(&self) -> Result<Vec<(&'static str, Value)>> {
        let splits_like_gpt2 =
            |step: &Json| step["type"] == "ByteLevel" && step["use_regex"] != false;
        let rule = match steps(&self.definition.pre_tokenizer).as_slice() {
            [only] if splits_like_gpt2(only) => Some("gpt-2"),
            [digits, rest] if digits["individual_digits"] == true && splits_like_gpt2(rest) => {
                Some("smollm")
            }
            [split, rest] if rest["type"] == "ByteLevel" && !splits_like_gpt2(rest) => {
                let pattern = split["pattern"]["Regex"].as_str();
                SPLIT_PATTERNS
                    .iter()
                    .find(|(_, known)| pattern == Some(known))
                    .map(|(name, _)| *name)
            }
            _ => None,
        };
        let rule = rule.ok_or_else(|| {
            Error::bad_file(
                &self.path,
                "its pre_tokenizer is none that llm-dyno can name to llama.cpp",
            )
        })?;
        let merges = self.definition.model.merges.iter().map(Merge::halves);
        Ok(vec![
            ("model", Value::Text("gpt2".into())),
            ("pre", Value::Text(rule.into())),
            (
                "merges",
                Value::Texts(merges.map(|(left, right)| format!("{left} {right}")).collect()),
            ),
        ])
    }
}
