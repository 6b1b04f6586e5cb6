//! A byte-level tokenizer of any size, with a chat template.

use serde_json::{Map, Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

const SPECIAL: [&str; 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];
pub const BOS: u32 = 1;
pub const EOS: u32 = 2;
/// The special tokens, every byte, and one merge, without which llama.cpp loads no BPE.
pub const SMALLEST: u32 = SPECIAL.len() as u32 + 256 + 1;

const TEMPLATE: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// tokenizer.json. Ever longer runs of letters fill it up, so that any token that is drawn has a text.
pub fn definition(size: u32) -> Value {
    let mut bytes = Vec::from_iter(ByteLevel::alphabet());
    bytes.sort_unstable();
    let mut tokens: Vec<String> =
        SPECIAL.map(String::from).into_iter().chain(bytes.into_iter().map(String::from)).collect();
    // `Ġ` is a space.
    let mut stems: std::collections::VecDeque<String> =
        std::iter::once('Ġ').chain('a'..='z').map(String::from).collect();
    let mut merges = Vec::new();
    while let Some(stem) = stems.pop_front() {
        for letter in ('a'..='z').take(size as usize - tokens.len()) {
            merges.push(format!("{stem} {letter}"));
            tokens.push(format!("{stem}{letter}"));
            stems.push_back(format!("{stem}{letter}"));
        }
    }
    let added = SPECIAL.iter().zip(0..).map(|(text, id): (_, u32)| {
        json!({ "id": id, "content": text, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false })
    });
    let byte_level = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true });
    let vocabulary: Map<_, _> = tokens.into_iter().zip((0..size).map(Value::from)).collect();
    json!({
        "version": "1.0",
        "added_tokens": Vec::from_iter(added),
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": { "type": "BPE", "vocab": vocabulary, "merges": merges },
    })
}

/// tokenizer_config.json.
pub fn settings() -> Value {
    json!({ "bos_token": SPECIAL[BOS as usize], "eos_token": SPECIAL[EOS as usize], "chat_template": TEMPLATE })
}
