//! Implements [`Engine`] for a llama.cpp context.

use super::cache_layout::CacheLayout;
use super::effective::effective_settings;
use super::rollback::{Checkpoint, Mark, padded_copy};
use super::{fast_fill, inspection, limits, memory};
use crate::engine::traits::{CacheCopy, Capabilities, Engine, FastFill, Speculative};
use crate::error::{Error, Result};
use crate::native::context::{Context, Entry, StatePart};
use crate::record::{Effective, Memory, ModelInfo, Settings};
use crate::units::{Bytes, Sha256, Tokens};

/// The fields marked `pub(super)` are also used by `speculation.rs`, which implements [`Speculative`].
pub struct Llama {
    pub(super) context: Context,
    settings: Settings,
    effective: Effective,
    /// The size of the weights in the GGUF.
    weights_in_file: Bytes,
    model_sha256: Sha256,
    layout: CacheLayout,
    /// How many tokens each sequence has been fed, by our own count.
    pub(super) position: Tokens,
    /// Where `rewind` goes back to.
    mark: Mark,
    pub(super) checkpoint: Checkpoint,
    /// The sequences that are still generating. The others ended before `position`.
    active_sequences: Vec<u32>,
    /// For each row of logits from the last batch, the index by which `logits_at` asks for that row.
    pub(super) logit_rows: Vec<u32>,
    /// The saved state of the few computed tokens that a fast fill repeats.
    seed_state: Option<Vec<u8>>,
    /// This turns false if `seed_state` cannot be parsed.
    can_parse_seed: bool,
}

impl Llama {
    pub fn new(context: Context, settings: Settings, model: &ModelInfo) -> Self {
        let weights_in_file = model.facts.weight_bytes();
        Self {
            effective: effective_settings(&context, &settings, weights_in_file),
            layout: CacheLayout::of(&context),
            active_sequences: (0..context.sequences()).collect(),
            context,
            settings,
            weights_in_file,
            model_sha256: model.sha256,
            position: Tokens::ZERO,
            mark: Mark::default(),
            checkpoint: Checkpoint::default(),
            logit_rows: Vec::new(),
            seed_state: None,
            can_parse_seed: true,
        }
    }

    /// Splits `tokens` into equal parts for the first `sequences` sequences, and runs them through
    /// `llama_decode` in as many batches as they need. Returns the length of one part.
    fn decode(&mut self, tokens: &[u32], sequences: u32) -> Result<Tokens> {
        let start = self.position.0;
        let per_sequence = tokens.len() as u32 / sequences;
        let has_cache = self.context.has_cache();
        let batch_size = self.context.batch_size() as u32;
        let mut entries = tokens.iter().zip(0u32..).map(|(&token, index)| {
            let index_in_sequence = index % per_sequence;
            let position = if has_cache {
                start + index_in_sequence
            } else {
                // Without a cache, positions start at 0 again with each sequence and each batch.
                index_in_sequence.min(index % batch_size)
            };
            Entry {
                token,
                sequence: index / per_sequence,
                position: Tokens(position),
                wants_logits: index_in_sequence == per_sequence - 1,
            }
        });
        // Each call takes one batch from `entries`, and returns 0 once none are left.
        while self.context.decode(&mut entries)? > 0 {}
        Ok(Tokens(per_sequence))
    }

    pub(super) fn save_mark(&mut self) -> Result<Mark> {
        Mark::save(&mut self.context, &self.layout, self.position)
    }

    pub(super) fn restore_mark(&mut self, mark: &Mark) -> Result<()> {
        self.position = mark.position;
        self.active_sequences = (0..self.context.sequences()).collect();
        mark.restore(&mut self.context)
    }

    fn require_next_token_prediction(&self) -> Result<()> {
        if self.effective.keeps_no_cache || self.settings.embeddings {
            return Err(Error::Unsupported(
                "an encoder, a diffusion model or a model in embeddings mode predicts no next token"
                    .into(),
            ));
        }
        Ok(())
    }
}

fn no_logits() -> Error {
    Error::Check("llama.cpp gave no logits".into())
}

impl Engine for Llama {
    fn effective(&self) -> &Effective {
        &self.effective
    }

    fn capabilities(&self) -> Capabilities {
        let fast_fill = if !self.context.has_cache() {
            FastFill::Sound
        } else if !self.layout.is_known() || !self.can_parse_seed {
            FastFill::Absent
        } else if self.effective.is_cpu_only() {
            FastFill::Sound
        } else {
            FastFill::ToBeChecked
        };
        Capabilities {
            sequences: self.context.sequences(),
            vocabulary: self.context.model().vocabulary_size(),
            first_token: self.context.model().first_token(),
            fast_fill,
        }
    }

    fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        self.context.model().tokenize(text)
    }

    fn feed(&mut self, tokens: &[u32]) -> Result<()> {
        let sequences = self.context.sequences();
        limits::check_room(&self.context, self.position, Tokens(tokens.len() as u32 / sequences))?;
        let fed = self.decode(tokens, sequences)?;
        self.position += fed;
        self.checkpoint.remember(tokens);
        Ok(())
    }

    fn synchronize(&mut self) -> Result<()> {
        self.context.synchronize();
        Ok(())
    }

    /// This asks llama.cpp where possible, so that callers can check that the work was really done.
    fn position(&self) -> Result<Tokens> {
        if !self.context.has_cache() {
            return Ok(self.position);
        }
        let position = self.context.cached(self.active_sequences[0]);
        for &sequence in &self.active_sequences {
            if self.context.cached(sequence) != position {
                return Err(Error::Check("the sequences are at different positions".into()));
            }
        }
        Ok(position)
    }

    fn logits(&mut self) -> Result<&[f32]> {
        self.context.last_output().ok_or_else(no_logits)
    }

    fn clear(&mut self) -> Result<()> {
        self.mark = Mark::default();
        self.rewind()
    }

    fn mark(&mut self) -> Result<()> {
        self.mark = self.save_mark()?;
        Ok(())
    }

    fn rewind(&mut self) -> Result<()> {
        self.checkpoint = Checkpoint::default();
        // The mark is moved out and back, because `restore_mark` borrows all of `self`.
        let mark = std::mem::take(&mut self.mark);
        let result = self.restore_mark(&mark);
        self.mark = mark;
        result
    }

    fn fill_fast(&mut self, seed: &[u32], depth: Tokens) -> Result<()> {
        self.clear()?;
        if !self.context.has_cache() {
            self.position = depth;
            return Ok(());
        }
        // Only the first fast fill computes its seed, in sequence 0. Later ones reuse that state.
        if self.seed_state.is_none() {
            self.decode(seed, 1)?;
            self.seed_state = Some(self.context.save(0, StatePart::Whole)?);
            self.clear()?;
        }
        let saved = self.seed_state.as_deref().expect("the seed's state was saved above");
        let Some(state) = self.layout.parse(saved, StatePart::Whole) else {
            self.can_parse_seed = false;
            return Err(Error::Unsupported(
                "this model's kind of cache has no fast fill; use --fill auto".into(),
            ));
        };
        fast_fill::fill(&mut self.context, &state, depth)?;
        self.position = depth;
        Ok(())
    }

    fn copy_cache(&mut self) -> Result<CacheCopy> {
        let saved = self.context.save(0, StatePart::Whole)?;
        let padded = padded_copy(&self.layout, &saved, StatePart::Whole, self.position);
        Ok(CacheCopy { position: self.position, bytes: padded.unwrap_or(saved) })
    }

    fn restore_cache(&mut self, copy: &CacheCopy) -> Result<()> {
        self.clear()?;
        for sequence in 0..self.context.sequences() {
            self.context.restore(sequence, StatePart::Whole, &copy.bytes)?;
        }
        self.position = copy.position;
        Ok(())
    }

    fn identity(&self) -> Sha256 {
        let Effective { placement, type_k, type_v, flash_attn, .. } = &self.effective;
        let devices = placement.iter().map(|it| (&it.description, &it.pci_id, it.layers));
        let Settings { load, n_parallel, no_kv_offload, llama_cpp, .. } = &self.settings;
        let build = llama_cpp.as_ref().map(|name| name.sha256);
        let cache = (type_k, type_v, flash_attn, n_parallel, no_kv_offload);
        let software = (build, inspection::loaded_software());
        Sha256::of(format!(
            "{:?}",
            (self.model_sha256, Vec::from_iter(devices), load, cache, software)
        ))
    }

    fn memory(&mut self) -> Result<Option<Memory>> {
        Ok(Some(memory::by_device(&self.context, &self.settings, self.weights_in_file)?))
    }

    /// llama.cpp keeps only the last batch's logits. So the tokens are ordered by position and not
    /// by sequence, which puts the last token of every sequence in that batch.
    fn feed_prompt(&mut self, tokens: &[u32]) -> Result<()> {
        self.require_next_token_prediction()?;
        let sequences = self.context.sequences();
        let end = self.position + Tokens(tokens.len() as u32);
        let positions_per_batch = self.context.batch_size() / sequences as usize;
        for chunk in tokens.chunks(positions_per_batch) {
            let mut entries = chunk.iter().zip(self.position.0..).flat_map(|(&token, position)| {
                (0..sequences).map(move |sequence| Entry {
                    token,
                    sequence,
                    position: Tokens(position),
                    wants_logits: position + 1 == end.0,
                })
            });
            self.context.decode(&mut entries)?;
            self.position += Tokens(chunk.len() as u32);
        }
        self.logit_rows.clone_from(&self.active_sequences);
        Ok(())
    }

    fn step(&mut self, tokens: &[Option<u32>]) -> Result<()> {
        let position = self.position;
        // A sequence that has ended has no token, and is left out of the batch.
        let entries = tokens.iter().zip(0..).filter_map(|(&token, sequence)| {
            token.map(|token| Entry { token, sequence, position, wants_logits: true })
        });
        let fed = self.context.decode(&mut entries.clone())?;
        if fed > 0 {
            self.position += Tokens(1);
            self.active_sequences = entries.map(|entry| entry.sequence).collect();
            self.logit_rows.clone_from(&self.active_sequences);
        }
        Ok(())
    }

    fn logits_at(&mut self, index: usize) -> Result<&[f32]> {
        let Some(row) = self.logit_rows.iter().position(|&owner| owner as usize == index) else {
            return Err(no_logits());
        };
        self.context.logits_from_end(self.logit_rows.len() - row).ok_or_else(no_logits)
    }

    /// Unlike the default, this scores a whole batch of tokens with each call into llama.cpp.
    fn score(
        &mut self,
        tokens: &[u32],
        first_scored: usize,
        on_logits: &mut dyn FnMut(&[f32]) -> Result<()>,
    ) -> Result<()> {
        self.require_next_token_prediction()?;
        let first_scored_position = self.position + Tokens(first_scored as u32);
        // llama.cpp holds the logits of a whole batch at once, so a small batch saves much memory.
        let batch_size = self.context.batch_size().min(self.context.ubatch().count());
        for batch in tokens.chunks(batch_size) {
            let mut entries = batch.iter().zip(self.position.0..).map(|(&token, position)| Entry {
                token,
                sequence: 0,
                position: Tokens(position),
                wants_logits: position >= first_scored_position.0,
            });
            self.context.decode(&mut entries)?;
            self.position += Tokens(batch.len() as u32);

            // Subtracting `Tokens` stops at zero, so a batch before the first scored token has none.
            let scored_so_far = self.position - first_scored_position;
            let scored_in_batch = scored_so_far.count().min(batch.len());
            self.logit_rows = (0..scored_in_batch as u32).collect();
            for index in 0..scored_in_batch {
                on_logits(self.logits_at(index)?)?;
            }
        }
        Ok(())
    }

    fn speculative(&mut self) -> Option<&mut dyn Speculative> {
        Some(self)
    }
}
