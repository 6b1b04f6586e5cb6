//! The parts of a Hugging Face tokenizer.json that conversion reads.
//!
//! Text goes through four stages there. A normalizer rewrites it, a pre-tokenizer splits it into
//! words, the model splits each word into tokens, and a post-processor adds tokens such as BOS.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::Value as Json;

/// llama.cpp has its pre-tokenizers built in, and a GGUF picks one by name. These are their names,
/// each with the regular expression by which we recognize it in a tokenizer.json.
#[rustfmt::skip]
const SPLIT_PATTERNS: [(&str, &str); 3] = [
    ("llama-bpe", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"),
    ("qwen2", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"),
    ("tekken", r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"),
];

#[derive(Deserialize)]
pub struct TokenizerJson {
    pub model: Bpe,
    #[serde(default)]
    pub added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Json,
    #[serde(default)]
    pre_tokenizer: Json,
    #[serde(default)]
    post_processor: Json,
}

/// A model for byte-pair encoding, which makes tokens by repeatedly merging two neighbouring ones.
#[derive(Deserialize)]
pub struct Bpe {
    /// The id of each token's text.
    pub vocab: HashMap<String, u32>,
    /// The pairs that can be merged, with the most preferred first.
    pub merges: Vec<Merge>,
    /// Whether unknown characters are spelled with tokens such as `<0x41>`, as in SentencePiece.
    #[serde(default)]
    pub byte_fallback: bool,
    pub unk_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Merge {
    /// Older files have both tokens in one string, with a space between them.
    Joined(String),
    Pair(String, String),
}

impl Merge {
    pub fn halves(&self) -> (&str, &str) {
        match self {
            Self::Joined(both) => both.split_once(' ').unwrap_or((both, "")),
            Self::Pair(left, right) => (left, right),
        }
    }
}

/// A token that is matched in the text as a whole, and does not come from merges.
#[derive(Deserialize)]
pub struct AddedToken {
    pub id: u32,
    pub content: String,
    pub special: bool,
    /// Whether whitespace that follows the token is dropped.
    #[serde(default)]
    pub rstrip: bool,
}

/// The steps of one stage. In the file, a stage is null, a single step, or a sequence of stages.
fn steps_of(stage: &Json) -> Vec<&Json> {
    for sequence_key in ["pretokenizers", "normalizers", "processors"] {
        if let Some(sequence) = stage[sequence_key].as_array() {
            return sequence.iter().flat_map(steps_of).collect();
        }
    }
    if stage.is_object() { vec![stage] } else { Vec::new() }
}

/// A `ByteLevel` step splits by GPT-2's regular expression, unless that is turned off.
fn splits_like_gpt2(step: &Json) -> bool {
    step["type"] == "ByteLevel" && step["use_regex"] != false
}

impl TokenizerJson {
    /// The text of the token that the post-processor puts before every input, if it puts one there.
    pub fn leading_token(&self) -> Option<&str> {
        // `single` is the template for one input, as opposed to a pair of inputs.
        let steps = steps_of(&self.post_processor);
        steps.into_iter().find_map(|step| step["single"][0]["SpecialToken"]["id"].as_str())
    }

    /// Whether a space is put before the text, so that its first word is tokenized like any other.
    pub fn adds_space_prefix(&self) -> bool {
        let mut steps = steps_of(&self.normalizer);
        steps.extend(steps_of(&self.pre_tokenizer));
        steps.iter().any(|step| {
            step["type"] == "Prepend"
                || (step["type"] == "Metaspace" && step["prepend_scheme"] != "never")
        })
    }

    /// llama.cpp's name for the pre-tokenizer, if it is one that we know.
    pub fn pre_tokenizer_name(&self) -> Option<&'static str> {
        match steps_of(&self.pre_tokenizer).as_slice() {
            [only] if splits_like_gpt2(only) => Some("gpt-2"),
            [first, second] if first["individual_digits"] == true && splits_like_gpt2(second) => {
                Some("smollm")
            }
            // The first step splits by a pattern of its own, and the second only maps bytes.
            [first, second] if second["type"] == "ByteLevel" && !splits_like_gpt2(second) => {
                let pattern = first["pattern"]["Regex"].as_str()?;
                let (name, _) = SPLIT_PATTERNS.into_iter().find(|(_, known)| *known == pattern)?;
                Some(name)
            }
            _ => None,
        }
    }
}
