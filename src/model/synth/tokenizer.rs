//! The tokenizer of a synthetic model: a byte-level one of any size, with a ChatML template.

use std::collections::VecDeque;

use serde_json::{Map, Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

/// These tokens come first in the vocabulary, so their places here are their ids.
const SPECIAL_TOKENS: [&str; 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];
pub const BOS: u32 = 1;
pub const EOS: u32 = 2;
/// The vocabulary needs the special tokens, a token for each byte, and one merged token, because
/// llama.cpp does not load a byte-level tokenizer that has no merges.
pub const MIN_VOCAB_SIZE: u32 = SPECIAL_TOKENS.len() as u32 + 256 + 1;

/// A byte-level tokenizer writes each byte as a printable character. This one stands for a space.
const SPACE: char = 'Ġ';

const CHAT_TEMPLATE: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// The content of tokenizer.json.
pub fn definition(vocab_size: u32) -> Value {
    let mut added_tokens = Vec::new();
    for (id, text) in SPECIAL_TOKENS.iter().enumerate() {
        added_tokens.push(json!({
            "id": id,
            "content": text,
            "special": true,
            "single_word": false,
            "lstrip": false,
            "rstrip": false,
            "normalized": false,
        }));
    }
    let byte_level = json!({
        "type": "ByteLevel",
        "add_prefix_space": false,
        "trim_offsets": true,
        "use_regex": true,
    });
    json!({
        "version": "1.0",
        "added_tokens": added_tokens,
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": bpe_model(vocab_size as usize),
    })
}

/// The vocabulary and its merges. After the special tokens and the bytes, ever longer runs of letters
/// fill it up, so that every token that the model may generate has a text.
fn bpe_model(vocab_size: usize) -> Value {
    let mut bytes = Vec::from_iter(ByteLevel::alphabet());
    bytes.sort_unstable();
    let mut tokens = Vec::from(SPECIAL_TOKENS.map(String::from));
    tokens.extend(bytes.into_iter().map(String::from));

    // Each token in this queue is extended by every letter, and the results join the queue.
    let mut prefixes = VecDeque::from([SPACE.to_string()]);
    prefixes.extend(('a'..='z').map(String::from));
    let mut merges = Vec::new();
    while let Some(prefix) = prefixes.pop_front() {
        let room_left = vocab_size - tokens.len();
        for letter in ('a'..='z').take(room_left) {
            merges.push(format!("{prefix} {letter}"));
            tokens.push(format!("{prefix}{letter}"));
            prefixes.push_back(format!("{prefix}{letter}"));
        }
    }

    let mut ids = Map::new();
    for (id, token) in tokens.into_iter().enumerate() {
        ids.insert(token, id.into());
    }
    json!({ "type": "BPE", "vocab": ids, "merges": merges })
}

/// The content of tokenizer_config.json.
pub fn settings() -> Value {
    json!({
        "bos_token": SPECIAL_TOKENS[BOS as usize],
        "eos_token": SPECIAL_TOKENS[EOS as usize],
        "chat_template": CHAT_TEMPLATE,
    })
}
