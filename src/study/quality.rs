//! Measures quality for `compare --quality`. Every variant predicts the same text, a chunk at a
//! time, and its predictions are compared with the baseline's.

use std::path::Path;

use crate::error::{Error, IoContext, Result};
use crate::measure::quality::Chunk;
use crate::record::{Activity, Quality, Settings};
use crate::scheduler::{Group, Reload, RigKind, RigPlan, Scheduler, Sharing};
use crate::units::{Sha256, Tokens};
use crate::worker::RigId;
use crate::worker::calls::{self, Call};

/// Text is tokenized in blocks of about this many bytes.
const BLOCK: usize = 1 << 16;
/// Variants that do not fit into memory together score this many chunks each time they are loaded.
const CHUNKS_PER_LOAD: usize = 8;

/// The text that the variants of a comparison predict.
#[derive(Clone, Debug)]
pub struct QualityText {
    pub text: String,
    /// The number of tokens in a chunk.
    pub context: Tokens,
    /// The most chunks to score.
    pub chunks: Option<usize>,
}

impl Default for QualityText {
    /// Prose, dialogue, code and arithmetic of our own. It is enough to rank quants, but too short
    /// for a perplexity that is worth quoting.
    fn default() -> Self {
        Self { text: crate::measure::TEXT.into(), context: Tokens(512), chunks: None }
    }
}

impl QualityText {
    pub(crate) fn sha256(&self) -> Sha256 {
        Sha256::of(&self.text)
    }
}

/// Splits off the text's first block. It ends before a space between two letters if there is one,
/// since every tokenizer starts a new token there.
fn split_block(text: &str) -> (&str, &str) {
    let is_gap = |bytes: &[u8]| {
        bytes[0].is_ascii_alphabetic() && bytes[1] == b' ' && bytes[2].is_ascii_alphabetic()
    };
    match text.as_bytes().windows(3).skip(BLOCK).take(BLOCK).position(is_gap) {
        Some(gap) => text.split_at(BLOCK + gap + 1),
        None => text.split_at(text.ceil_char_boundary(2 * BLOCK)),
    }
}

/// Asks the engine of a row about that row's vocabulary.
fn ask_vocabulary<C: Call>(scheduler: &mut Scheduler, row: usize, call: C) -> Result<C::Reply> {
    let plan = scheduler.rig(scheduler.rig_of(row));
    let Settings { engine, llama_cpp, .. } = plan.settings.clone();
    scheduler.planner(plan.model, &Settings { llama_cpp, ..Settings::new(engine) })?.call(call)
}

/// Tokenizes the text as it is needed, so that a long one is never held as tokens.
struct Chunks<'a> {
    text: &'a QualityText,
    /// The row whose tokenizer is used.
    baseline: usize,
    unread: &'a str,
    /// Tokens that are in no chunk yet.
    tokens: Vec<u32>,
    chunks_left: usize,
}

impl Chunks<'_> {
    /// Tokenizes until there is a whole chunk, and returns whether there is.
    fn has_next(&mut self, scheduler: &mut Scheduler) -> Result<bool> {
        if self.chunks_left == 0 {
            return Ok(false);
        }
        while self.tokens.len() < self.text.context.count() {
            if self.unread.is_empty() {
                return Ok(false);
            }
            let is_start = self.unread.len() == self.text.text.len();
            let (block, rest) = split_block(self.unread);
            self.unread = rest;
            let call = calls::Tokenize { text: block.into(), is_start };
            self.tokens.extend(ask_vocabulary(scheduler, self.baseline, call)?);
        }
        Ok(true)
    }

    /// The next `count` chunks, or as many as are left.
    fn take(&mut self, scheduler: &mut Scheduler, count: usize) -> Result<Vec<Vec<u32>>> {
        let mut chunks = Vec::new();
        while chunks.len() < count && self.has_next(scheduler)? {
            chunks.push(self.tokens.drain(..self.text.context.count()).collect());
            self.chunks_left -= 1;
        }
        Ok(chunks)
    }
}

/// One variant while it is scored.
struct ScoredVariant {
    /// Its row of the first test, which fails if the scoring does.
    row: usize,
    /// Scoring needs another context size than the tests, and one sequence.
    rig: RigId,
    /// The token that its model wants at the start of each chunk.
    bos_token: Option<u32>,
    total: Quality,
}

/// The scoring of a comparison's variants, of which the first is the baseline.
pub(super) struct Scoring<'a> {
    variants: Vec<ScoredVariant>,
    chunks: Chunks<'a>,
    /// Holds the baseline's predictions for the chunks that are being scored.
    folder: tempfile::TempDir,
}

impl<'a> Scoring<'a> {
    /// Checks the text and the vocabularies, without loading weights. `rows` has one for each variant.
    pub fn prepare(
        scheduler: &mut Scheduler,
        text: &'a QualityText,
        rows: Vec<usize>,
    ) -> Result<Self> {
        if !(4..=1 << 16).contains(&text.context.0) || text.chunks == Some(0) {
            return Err(Error::Usage(
                "a chunk takes 4 to 65536 tokens, and --chunks at least 1".into(),
            ));
        }
        let baseline = rows[0];
        let baseline_vocabulary = ask_vocabulary(scheduler, baseline, calls::Fingerprint)?;
        let mut variants = Vec::new();
        for row in rows {
            let model = scheduler.row(row).model;
            if model != scheduler.row(baseline).model
                && ask_vocabulary(scheduler, row, calls::Fingerprint)? != baseline_vocabulary
            {
                let problem = "its vocabulary is not the baseline's, so --quality cannot compare their predictions";
                return Err(Error::bad_file(scheduler.model(model).files.path(), problem));
            }
            // The start of an empty text is the BOS token alone, if the model wants one.
            let start = calls::Tokenize { text: String::new(), is_start: true };
            let bos_token = ask_vocabulary(scheduler, row, start)?.first().copied();

            let timed = scheduler.rig(scheduler.rig_of(row)).clone();
            let settings = Settings { n_parallel: 1, ..timed.settings };
            let rig = scheduler.add_rig(RigPlan {
                settings,
                kind: RigKind::Sized(text.context),
                ..timed
            });
            variants.push(ScoredVariant { row, rig, bos_token, total: Quality::default() });
        }

        let chunks_left = text.chunks.unwrap_or(usize::MAX);
        let mut chunks =
            Chunks { text, baseline, unread: &text.text, tokens: Vec::new(), chunks_left };
        if !chunks.has_next(scheduler)? {
            return Err(Error::Usage(format!(
                "the text has fewer than the {} tokens of one chunk; lower -c",
                text.context
            )));
        }
        let folder = tempfile::tempdir().cannot("write to the folder", &std::env::temp_dir())?;
        Ok(Self { variants, chunks, folder })
    }

    /// Returns each variant's quality. A variant has none if it or the baseline failed.
    pub fn run(
        mut self,
        scheduler: &mut Scheduler,
        fit_together: bool,
    ) -> Result<Vec<Option<Quality>>> {
        let sharing = Sharing::WeightsAndThreads;
        if fit_together {
            let rigs = self.variants.iter().map(|variant| variant.rig).collect();
            scheduler.load(&Group { rigs, sharing }, Reload::Workers);
        }
        let baseline = self.variants[0].row;
        let can_score = |scheduler: &Scheduler, row| {
            scheduler.is_pending(row) && scheduler.is_pending(baseline)
        };

        let at_once = if fit_together { 1 } else { CHUNKS_PER_LOAD };
        while scheduler.is_pending(baseline) {
            let chunks = match self.chunks.take(scheduler, at_once) {
                Ok(chunks) if chunks.is_empty() => break,
                Ok(chunks) => chunks,
                Err(error) => {
                    scheduler.fail(baseline, &error)?;
                    break;
                }
            };
            for variant in &mut self.variants {
                if !fit_together {
                    scheduler.load(&Group { rigs: vec![variant.rig], sharing }, Reload::Workers);
                }
                for (number, tokens) in chunks.iter().enumerate() {
                    if can_score(scheduler, variant.row) {
                        let reference = self.folder.path().join(number.to_string());
                        variant.score(scheduler, tokens, &reference, variant.row == baseline)?;
                    }
                }
            }
        }
        scheduler.unload();
        let quality =
            |variant: &ScoredVariant| can_score(scheduler, variant.row).then_some(variant.total);
        Ok(self.variants.iter().map(quality).collect())
    }
}

impl ScoredVariant {
    fn score(
        &mut self,
        scheduler: &mut Scheduler,
        tokens: &[u32],
        reference: &Path,
        is_baseline: bool,
    ) -> Result<()> {
        // As in llama-perplexity, BOS replaces the first token of each chunk. That is done here,
        // so that every engine and every binary is fed the same tokens.
        let mut tokens = tokens.to_vec();
        if let Some(bos_token) = self.bos_token {
            tokens[0] = bos_token;
        }
        let chunk = Chunk { tokens, reference: reference.to_owned(), is_baseline };
        match scheduler.measure(self.row, Activity::Fill, calls::Score { rig: self.rig, chunk }) {
            Ok(quality) => self.total += quality,
            Err(error) => scheduler.fail(self.row, &error)?,
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_bounded_and_lose_nothing() {
        for text in ["one two, ".repeat(30_000), "語".repeat(100_000)] {
            let (mut blocks, mut unread) = (Vec::new(), text.as_str());
            while !unread.is_empty() {
                let (block, rest) = split_block(unread);
                blocks.push(block);
                unread = rest;
            }
            assert!(blocks.len() > 2 && blocks.iter().all(|block| block.len() < 2 * BLOCK + 4));
            assert_eq!(blocks.concat(), text);
            assert!(!text.is_ascii() || blocks[1].starts_with(" two"));
        }
    }
}
