//! Collects one reply token by token, and splits its text into the model's reasoning and the content,
//! which is the answer that a user sees.

use std::ops::Range;

use crate::record::{FinishReason, Stream};
use crate::units::{Nanos, Sha256};

/// The texts between which a model writes its reasoning.
struct ReasoningTags {
    open: &'static str,
    close: &'static str,
}

/// Each family of models has its own tags.
const REASONING_TAGS: [ReasoningTags; 6] = [
    ReasoningTags { open: "<think>", close: "</think>" },
    ReasoningTags { open: "[THINK]", close: "[/THINK]" },
    ReasoningTags { open: "<seed:think>", close: "</seed:think>" },
    ReasoningTags { open: "<|channel>thought", close: "<channel|>" },
    ReasoningTags {
        open: "<|channel|>analysis<|message|>",
        close: "<|end|><|start|>assistant<|channel|>final<|message|>",
    },
    // gpt-oss writes this header before an answer without reasoning. It counts as empty reasoning,
    // which keeps it out of the content.
    ReasoningTags { open: "<|channel|>final", close: "<|message|>" },
];

/// When a token was sampled, and how long the reply's bytes were with that token.
struct Arrival {
    time: Nanos,
    end_offset: usize,
}

pub struct Reply {
    pub tokens: Vec<u32>,
    /// The text of all tokens. It is no `String`, since a token can end in the middle of a character.
    pub bytes: Vec<u8>,
    /// This has an entry for each token.
    arrivals: Vec<Arrival>,
    /// The ranges of `bytes` that spell control tokens. They can be reasoning tags, but are left out
    /// of the content.
    pub hidden: Vec<Range<usize>>,
    /// Some chat templates end the prompt with an opening tag, so that the reply starts inside the
    /// reasoning. This is then the tag that will close the reasoning.
    awaited_close_tag: Option<&'static str>,
    /// Why the reply ended, or `None` while it goes on.
    pub finish: Option<FinishReason>,
}

/// How a reply's bytes divide into reasoning and content.
struct Parts<'a> {
    reasoning: &'a [u8],
    /// The content runs from this offset to the end of the reply.
    content_start: usize,
}

impl Reply {
    /// Returns an empty reply to the text `prompt`.
    pub fn new(prompt: &str) -> Self {
        let opened = REASONING_TAGS.iter().find(|tags| prompt.trim_end().ends_with(tags.open));
        Self {
            tokens: Vec::new(),
            bytes: Vec::new(),
            arrivals: Vec::new(),
            hidden: Vec::new(),
            awaited_close_tag: opened.map(|tags| tags.close),
            finish: None,
        }
    }

    /// Adds a token that was sampled at `time`. The caller has already appended its text to `bytes`.
    pub fn add_token(&mut self, token: u32, time: Nanos) {
        self.tokens.push(token);
        self.arrivals.push(Arrival { time, end_offset: self.bytes.len() });
    }

    /// Whether the prompt opened reasoning that the reply has not yet closed.
    pub fn is_still_reasoning(&self) -> bool {
        self.awaited_close_tag.is_some_and(|tag| find(&self.bytes, tag).is_none())
    }

    /// If the reply starts with reasoning, this returns the bytes after the opening tag, and the tag
    /// that closes the reasoning.
    fn start_of_reasoning(&self) -> Option<(&[u8], &'static str)> {
        let text = self.bytes.trim_ascii_start();
        for tags in &REASONING_TAGS {
            if let Some(after_tag) = text.strip_prefix(tags.open.as_bytes()) {
                return Some((after_tag, tags.close));
            }
        }
        Some((text, self.awaited_close_tag?))
    }

    fn split(&self) -> Parts<'_> {
        let Some((text, close_tag)) = self.start_of_reasoning() else {
            return Parts { reasoning: &[], content_start: 0 };
        };
        let Some(reasoning_end) = find(text, close_tag) else {
            // The reply ended inside its reasoning, and so has no content.
            return Parts { reasoning: text.trim_ascii(), content_start: self.bytes.len() };
        };
        let content = text[reasoning_end + close_tag.len()..].trim_ascii_start();
        Parts {
            reasoning: text[..reasoning_end].trim_ascii(),
            content_start: self.bytes.len() - content.len(),
        }
    }

    /// Returns when the token that holds the byte at `offset` was sampled.
    fn time_of_byte(&self, offset: usize) -> Option<Nanos> {
        let arrival = self.arrivals.iter().find(|arrival| arrival.end_offset > offset)?;
        Some(arrival.time)
    }

    /// Returns the reply in the form in which a record stores it.
    pub fn to_record(&self) -> Stream {
        let Parts { reasoning, content_start } = self.split();
        let mut content = Vec::new();
        let mut first_content_ns = None;
        for (offset, &byte) in self.bytes.iter().enumerate().skip(content_start) {
            if self.hidden.iter().any(|range| range.contains(&offset)) {
                continue;
            }
            if content.is_empty() {
                first_content_ns = self.time_of_byte(offset);
            }
            content.push(byte);
        }
        let text = decode_utf8(&content);
        Stream {
            token_ns: self.arrivals.iter().map(|arrival| arrival.time).collect(),
            first_content_ns,
            finish_reason: self.finish.unwrap_or(FinishReason::Length),
            reasoning: if reasoning.is_empty() { None } else { Some(decode_utf8(reasoning)) },
            text_sha256: Sha256::of(&text),
            text,
        }
    }
}

/// Returns the offset at which `tag` first occurs in `bytes`.
fn find(bytes: &[u8], tag: &str) -> Option<usize> {
    bytes.windows(tag.len()).position(|window| window == tag.as_bytes())
}

/// Works like `String::from_utf8_lossy`, but drops an incomplete character at the end. The token limit
/// can cut a character in two, and that is no fault in the text.
fn decode_utf8(bytes: &[u8]) -> String {
    // The decoder never grows the string. At worst, every byte becomes a three-byte U+FFFD.
    let mut text = String::with_capacity(3 * bytes.len() + 4);
    let mut decoder = encoding_rs::UTF_8.new_decoder_without_bom_handling();
    // If more input may follow, the decoder holds an incomplete character back.
    let is_end_of_input = false;
    let _ = decoder.decode_to_string(bytes, &mut text, is_end_of_input);
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Builds a reply from its tokens' texts. Each token's time is its index.
    fn reply_to(prompt: &str, token_texts: &[&[u8]]) -> Stream {
        let mut reply = Reply::new(prompt);
        for (text, index) in token_texts.iter().zip(0..) {
            reply.bytes.extend(*text);
            reply.add_token(0, Nanos(index));
        }
        reply.to_record()
    }

    #[track_caller]
    fn assert_split(
        stream: Stream,
        reasoning: Option<&str>,
        text: &str,
        first_content: Option<u64>,
    ) {
        assert_eq!(stream.reasoning.as_deref(), reasoning);
        assert_eq!(stream.text, text);
        assert_eq!(stream.first_content_ns, first_content.map(Nanos));
    }

    #[test]
    fn reasoning_is_found_whoever_opens_it() {
        let opened_by_model =
            reply_to("", &[b"<think>", b"\nhm", b"</th", b"ink>", b"\n\n", b"Yes"]);
        assert_split(opened_by_model, Some("hm"), "Yes", Some(5));
        let opened_by_prompt = reply_to("a<think>\n", &[b"hm</think>", b"Yes"]);
        assert_split(opened_by_prompt, Some("hm"), "Yes", Some(1));
        let never_closed = reply_to("<think>", &[b"hm"]);
        assert_split(never_closed, Some("hm"), "", None);
        let closed_by_prompt = reply_to("<think></think>", &[b"a <think>"]);
        assert_split(closed_by_prompt, None, "a <think>", Some(0));
    }

    #[test]
    fn a_character_survives_being_split_and_is_dropped_when_cut() {
        assert_eq!(reply_to("", &[b"a\xE2", b"\x82", b"\xAC", b"\xF0\x9F"]).text, "a€");
        assert_eq!(reply_to("", &[b"\xFFa"]).text, "\u{FFFD}a");
    }
}
