//! Has every variant predict one text, a chunk at a time.

use super::lanes::{Lane, Loading};
use super::race::{Heat, Track};
use super::survey::Surveyor;
use crate::error::{Error, IoContext, Result};
use crate::measure::quality::Chunk;
use crate::record::{Activity, Quality, Settings};
use crate::units::{Sha256, Tokens};
use crate::worker::Request;

/// Text is tokenized in blocks of about this many bytes.
const BLOCK: usize = 1 << 16;
/// Variants that do not fit in memory together score this many chunks for each load.
const CHUNKS_PER_LOAD: usize = 8;

/// The text that the variants of a comparison predict.
#[derive(Clone, Debug)]
pub struct QualityText {
    pub text: String,
    /// The tokens of a chunk.
    pub context: Tokens,
    /// The most chunks to score.
    pub chunks: Option<usize>,
}

impl Default for QualityText {
    /// Prose, dialogue, code and arithmetic of our own: enough to rank quants, not to quote.
    fn default() -> Self {
        Self { text: crate::measure::TEXT.into(), context: Tokens(512), chunks: None }
    }
}

/// Cuts before a space between two letters, where every tokenizer starts a new token.
fn blocks(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let is_gap =
            |it: &[u8]| it[0].is_ascii_alphabetic() && it[1] == b' ' && it[2].is_ascii_alphabetic();
        let gap = text.as_bytes().windows(3).skip(BLOCK).take(BLOCK).position(is_gap);
        let block;
        (block, text) = text.split_at(
            gap.map_or_else(|| text.ceil_char_boundary(2 * BLOCK), |gap| BLOCK + gap + 1),
        );
        (!block.is_empty()).then_some(block)
    })
}

impl QualityText {
    pub(crate) fn sha256(&self) -> Sha256 {
        Sha256::of(&self.text)
    }

    /// Gives the baseline's surveyor, which can tokenize for all.
    fn check_vocabularies<'a>(track: &Track<'a>, lanes: &[Lane]) -> Result<Surveyor<'a>> {
        let survey = |lane: &Lane| {
            let mut surveyor =
                Surveyor::new(track.runner, &track.models[lane.model], lane.settings.engine)?;
            surveyor.ask::<Sha256>(Request::Fingerprint).map(|print| (surveyor, print))
        };
        let (surveyor, expected) = survey(&lanes[0])?;
        for lane in lanes.iter().filter(|lane| lane.model != lanes[0].model) {
            if survey(lane)?.1 != expected {
                let problem = "its vocabulary is not the baseline's, so --quality cannot compare their predictions";
                return Err(Error::bad_file(track.models[lane.model].files.path(), problem));
            }
        }
        Ok(surveyor)
    }

    /// For each lane, of which the first is the baseline. A lane that fails has none.
    pub(super) fn score(
        &self,
        track: &mut Track,
        lanes: &[Lane],
        fit_together: bool,
    ) -> Result<Vec<Option<Quality>>> {
        let length = self.context.count();
        if !(4..=1 << 16).contains(&length) || self.chunks == Some(0) {
            return Err(Error::Usage(
                "a chunk takes 4 to 65536 tokens, and --chunks at least 1".into(),
            ));
        }
        let mut tokenizer = Self::check_vocabularies(track, lanes)?;
        let (mut blocks, mut tokens) = (blocks(&self.text).enumerate(), Vec::<u32>::new());
        let mut next_chunk = || -> Result<Option<Vec<u32>>> {
            while tokens.len() < length {
                let Some((number, text)) = blocks.next() else { return Ok(None) };
                tokens.extend(tokenizer.ask::<Vec<u32>>(Request::Tokenize {
                    text: text.into(),
                    is_start: number == 0,
                })?);
            }
            Ok(Some(tokens.drain(..length).collect()))
        };

        let single = |lane: &Lane| Lane {
            settings: Settings { n_parallel: 1, ..lane.settings.clone() },
            ..lane.clone()
        };
        let mut heats = Vec::from_iter(lanes.iter().map(|_| None));
        let mut totals = vec![Quality::default(); lanes.len()];
        let folder = tempfile::tempdir().cannot("write to the folder", &std::env::temp_dir())?;
        let mut chunks =
            std::iter::from_fn(|| next_chunk().transpose()).take(self.chunks.unwrap_or(usize::MAX));
        let per_load = if fit_together { 1 } else { CHUNKS_PER_LOAD };
        let mut has_chunks = false;
        while let batch = chunks.by_ref().take(per_load).collect::<Result<Vec<_>>>()?
            && !batch.is_empty()
        {
            has_chunks = true;
            for (variant, lane) in lanes.iter().enumerate() {
                let heat: &mut Heat = heats[variant]
                    .get_or_insert_with(|| track.heat(vec![single(lane)], Loading::Paired));
                for (number, tokens) in batch.iter().cloned().enumerate() {
                    if track.is_racing(lane) && track.is_racing(&lanes[0]) {
                        let chunk = Chunk {
                            tokens,
                            reference: folder.path().join(number.to_string()),
                            is_baseline: variant == 0,
                        };
                        let score = track.ask(
                            heat,
                            0,
                            self.context,
                            Some((Activity::Fill, Request::Score { rig: 0, chunk })),
                        )?;
                        totals[variant] += score.unwrap_or_default();
                    }
                }
                track.watch.rest();
                heats[variant].take_if(|_| !fit_together);
            }
        }
        if !has_chunks {
            return Err(Error::Usage(format!(
                "the text has fewer than the {length} tokens of one chunk; lower -c"
            )));
        }
        let is_whole = |lane| track.is_racing(lane) && track.is_racing(&lanes[0]);
        Ok(totals
            .into_iter()
            .zip(lanes)
            .map(|(total, lane)| is_whole(lane).then_some(total))
            .collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_bounded_and_lose_nothing() {
        for text in ["one two, ".repeat(30_000), "語".repeat(100_000)] {
            let cut = Vec::from_iter(blocks(&text));
            assert!(cut.len() > 2 && cut.iter().all(|block| block.len() < 2 * BLOCK + 4));
            assert!(cut.concat() == text && (!text.is_ascii() || cut[1].starts_with(" two")));
        }
    }
}
