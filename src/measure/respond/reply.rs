//! A stream's bytes as they arrive, told apart into reasoning and content.

use crate::record::{FinishReason, Stream};
use crate::units::{Nanos, Sha256};

/// What opens and closes reasoning. gpt-oss's answer without reasoning has a header too.
const MARKERS: [(&str, &str); 6] = [
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ("<|channel|>final", "<|message|>"),
];

pub struct Reply {
    pub tokens: Vec<u32>,
    pub bytes: Vec<u8>,
    /// For each token, when it was chosen and where its bytes end.
    arrivals: Vec<(Nanos, usize)>,
    /// The bytes of control tokens, which can mark reasoning and are no part of the content.
    pub hidden: Vec<std::ops::Range<usize>>,
    /// What closes the reasoning that the prompt has opened.
    opened: Option<&'static str>,
    pub finish: Option<FinishReason>,
}

impl Reply {
    pub fn to(prompt: &str) -> Self {
        let opened = MARKERS.iter().find(|(open, _)| prompt.trim_end().ends_with(open));
        Self {
            tokens: Vec::new(),
            bytes: Vec::new(),
            arrivals: Vec::new(),
            hidden: Vec::new(),
            opened: opened.map(|(_, close)| *close),
            finish: None,
        }
    }

    /// Notes a token whose bytes have been appended.
    pub fn arrived(&mut self, token: u32, time: Nanos) {
        self.tokens.push(token);
        self.arrivals.push((time, self.bytes.len()));
    }

    /// Whether the prompt opened reasoning that has not been closed.
    pub fn is_still_reasoning(&self) -> bool {
        self.opened.is_some_and(|close| find(&self.bytes, close).is_none())
    }

    /// The bytes of reasoning, and where the content starts.
    fn split(&self) -> (&[u8], usize) {
        let start = self.bytes.trim_ascii_start();
        let by_model = MARKERS
            .iter()
            .find_map(|(open, close)| Some((start.strip_prefix(open.as_bytes())?, *close)));
        let Some((rest, close)) = by_model.or(self.opened.map(|close| (start, close))) else {
            return (&[], 0);
        };
        let Some(end) = find(rest, close) else { return (rest.trim_ascii(), self.bytes.len()) };
        let content = rest[end + close.len()..].trim_ascii_start();
        (rest[..end].trim_ascii(), self.bytes.len() - content.len())
    }

    pub fn into_stream(self) -> (Stream, Vec<u32>) {
        let (reasoning, content) = self.split();
        let mut shown =
            (content..self.bytes.len()).filter(|at| !self.hidden.iter().any(|it| it.contains(at)));
        let text = whole_characters(&Vec::from_iter(shown.clone().map(|at| self.bytes[at])));
        let first_content =
            shown.next().and_then(|at| self.arrivals.iter().find(|(_, end)| *end > at));
        let stream = Stream {
            token_ns: self.arrivals.iter().map(|(time, _)| *time).collect(),
            first_content_ns: first_content.map(|(time, _)| *time),
            finish_reason: self.finish.unwrap_or(FinishReason::Length),
            reasoning: (!reasoning.is_empty()).then(|| whole_characters(reasoning)),
            text_sha256: Sha256::of(&text),
            text,
        };
        (stream, self.tokens)
    }
}

fn find(bytes: &[u8], marker: &str) -> Option<usize> {
    bytes.windows(marker.len()).position(|window| window == marker.as_bytes())
}

/// A character that the token limit cut in two is left out.
fn whole_characters(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(3 * bytes.len() + 4);
    let mut decoder = encoding_rs::UTF_8.new_decoder_without_bom_handling();
    let _ = decoder.decode_to_string(bytes, &mut text, false);
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The reasoning, the content, and the number of the first content token.
    fn read(prompt: &str, pieces: &[&[u8]]) -> (Option<String>, String, Option<u64>) {
        let mut reply = Reply::to(prompt);
        for (piece, number) in pieces.iter().zip(0..) {
            reply.bytes.extend(*piece);
            reply.arrived(0, Nanos(number));
        }
        let (stream, _) = reply.into_stream();
        (stream.reasoning, stream.text, stream.first_content_ns.map(|time| time.0))
    }

    #[test]
    fn reasoning_is_found_whoever_opens_it() {
        let expected = |first| (Some("hm".into()), "Yes".into(), Some(first));
        assert_eq!(
            read("", &[b"<think>", b"\nhm", b"</th", b"ink>", b"\n\n", b"Yes"]),
            expected(5)
        );
        assert_eq!(read("a<think>\n", &[b"hm</think>", b"Yes"]), expected(1));
        assert_eq!(read("<think>", &[b"hm"]), (Some("hm".into()), String::new(), None));
        assert_eq!(read("<think></think>", &[b"a <think>"]), (None, "a <think>".into(), Some(0)));
    }

    #[test]
    fn a_character_survives_being_split_and_is_dropped_when_cut() {
        assert_eq!(read("", &[b"a\xE2", b"\x82", b"\xAC", b"\xF0\x9F"]).1, "a€");
        assert_eq!(read("", &[b"\xFFa"]).1, "\u{FFFD}a");
    }
}
