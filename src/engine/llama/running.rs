//! A llama.cpp context as an engine.

use super::memory;
use super::speculation::Checkpoint;
use super::state::{Shape, State};
use crate::engine::{Capabilities, Engine, Speculative};
use crate::error::{Error, Result};
use crate::files;
use crate::native::context::{Context, Entry, StatePart};
use crate::native::{system, threads};
use crate::record::{Effective, Memory, Settings, Switch};
use crate::system::HostMemory;
use crate::units::{Bytes, Tokens};

pub struct Llama {
    pub(super) context: Context,
    settings: Settings,
    effective: Effective,
    stored_weights: Bytes,
    /// The cells of each KV cache; `None` for kinds of cache whose saved form we do not know.
    caches: Option<Vec<Tokens>>,
    pub(super) position: Tokens,
    mark: Mark,
    pub(super) checkpoint: Checkpoint,
    /// The sequences that stand at `position`. The others have ended.
    live: Vec<u32>,
    /// What each output of the last batch belongs to, by the numbers of `logits_at`.
    pub(super) outputs: Vec<u32>,
    /// The saved state from which fast fills are laid out.
    seed: Option<Vec<u8>>,
    /// Until a fast fill finds otherwise, as it does for latent attention.
    seed_is_readable: bool,
}

#[derive(Default)]
pub(super) struct Mark {
    position: Tokens,
    /// For each sequence, what removing tokens would not bring back.
    states: Vec<(StatePart, Vec<u8>)>,
}

/// Only the log tells which caches were made.
fn cache_sizes(log: &str) -> Option<Vec<Tokens>> {
    let lines = log.lines().filter(|line| line.starts_with("llama_kv_cache: size = "));
    let cells = lines.map(|line| {
        line.split_once(" cells")?.0.rsplit_once('(')?.1.trim().parse().ok().map(Tokens)
    });
    cells.collect::<Option<Vec<_>>>().filter(|caches| caches.len() <= 2 && !log.contains("indexer"))
}

fn uses_flash_attention(asked: Switch, log: &str) -> bool {
    let turned_off = log.contains("forcing off") || log.contains("Flash Attention not supported");
    asked != Switch::Off && !turned_off
}

/// Refuses `count` tokens for each sequence at `position` where llama.cpp would abort on them.
pub(super) fn check_room(context: &Context, position: Tokens, count: Tokens) -> Result<()> {
    if context.has_cache() {
        return context.model().check_context(position + count);
    }
    let batch = context.batch_size().min(count.count() * context.sequences() as usize);
    if batch > context.ubatch().count() {
        return Err(Error::Unsupported(format!(
            "an encoder or a diffusion model computes a batch at once, so {batch} tokens need \
             -ub {batch}, or -b {}",
            context.ubatch()
        )));
    }
    context.model().check_context(count.min(Tokens(batch as u32)))
}

impl Llama {
    pub fn new(context: Context, settings: Settings, stored_weights: Bytes) -> Self {
        let (model, log) = (context.model(), context.creation_log());
        let (load_mode, unapplied_load_mode) = model.fallback().cloned().unzip();
        let mut unapplied = threads::unapplied(&settings);
        unapplied.extend(unapplied_load_mode);
        let effective = Effective {
            description: Some(model.description()),
            n_ctx: Some(context.capacity()),
            n_ubatch: Some(context.ubatch()),
            n_threads: threads::granted(context.threads()),
            flash_attn: uses_flash_attention(settings.flash_attn, log),
            type_k: settings.cache_types().0,
            type_v: settings.cache_types().1,
            compute_type: "f32".into(),
            placement: memory::placement(&context, stored_weights),
            graph_parts: Some(context.graph_parts()),
            ignored_window: None,
            scratch_offset_bytes: context.scratch_offset(),
            keeps_no_cache: !context.has_cache() || model.traits().encoder_only,
            load_mode,
            unapplied,
        };
        let caches = cache_sizes(log);
        Self {
            live: Vec::from_iter(0..context.sequences()),
            outputs: Vec::new(),
            checkpoint: Checkpoint::default(),
            context,
            settings,
            effective,
            stored_weights,
            caches,
            position: Tokens::ZERO,
            mark: Mark::default(),
            seed: None,
            seed_is_readable: true,
        }
    }

    /// Feeds the first `sequences` sequences.
    fn decode(&mut self, tokens: &[u32], sequences: u32) -> Result<Tokens> {
        let (start, each) = (self.position.0, tokens.len() as u32 / sequences);
        let (has_cache, batch_size) = (self.context.has_cache(), self.context.batch_size() as u32);
        let mut entries = tokens.iter().zip(0..).map(|(&token, index): (_, u32)| {
            let in_sequence = index % each;
            // Without a cache, each batch is a text of its own, and starts at position 0.
            let position =
                if has_cache { start + in_sequence } else { in_sequence.min(index % batch_size) };
            Entry {
                token,
                sequence: index / each,
                position: Tokens(position),
                wants_logits: in_sequence == each - 1,
            }
        });
        while self.context.decode(&mut entries)? > 0 {}
        Ok(Tokens(each))
    }

    fn parse<'a>(&self, saved: &'a [u8], part: StatePart) -> Option<State<'a>> {
        let (traits, all) = (self.context.model().traits(), self.caches.as_ref()?);
        let caches = match part {
            StatePart::Whole => all,
            StatePart::Overwritten if traits.windowed => std::slice::from_ref(all.last()?),
            StatePart::Overwritten => &[],
        };
        State::parse(
            saved,
            Shape { caches, recurrent: traits.recurrent, spatial: traits.spatial_positions },
        )
    }

    fn snapshot(&mut self, sequence: u32) -> Result<(StatePart, Vec<u8>)> {
        let saved = self.context.save(sequence, StatePart::Overwritten)?;
        let Some(state) = self.parse(&saved, StatePart::Overwritten) else {
            return Ok((StatePart::Whole, self.context.save(sequence, StatePart::Whole)?));
        };
        // A saved window lacks the stale cells of its ring, which a real run still reads past.
        let mut padded = Vec::new();
        state.write(self.position, |bytes| padded.extend_from_slice(bytes));
        Ok((StatePart::Overwritten, padded))
    }

    pub(super) fn take_mark(&mut self) -> Result<Mark> {
        let traits = self.context.model().traits();
        let overwrites = self.context.has_cache()
            && (traits.recurrent || traits.windowed || self.caches.is_none());
        let sequences =
            if overwrites && self.position > Tokens::ZERO { self.context.sequences() } else { 0 };
        let states =
            (0..sequences).map(|sequence| self.snapshot(sequence)).collect::<Result<_>>()?;
        Ok(Mark { position: self.position, states })
    }

    pub(super) fn go_back(&mut self, mark: &Mark) -> Result<()> {
        self.position = mark.position;
        self.live = Vec::from_iter(0..self.context.sequences());
        if self.position == Tokens::ZERO {
            self.context.clear();
            return Ok(());
        }
        for sequence in 0..self.context.sequences() {
            if let Some((part, state)) = mark.states.get(sequence as usize) {
                self.context.restore(sequence, *part, state)?;
            }
            self.context.truncate(sequence, self.position)?;
        }
        Ok(())
    }

    fn require_cache(&self) -> Result<()> {
        if !self.effective.keeps_no_cache && !self.settings.embeddings {
            return Ok(());
        }
        Err(Error::Unsupported(
            "an encoder, a diffusion model or a model in embeddings mode predicts no next token"
                .into(),
        ))
    }
}

impl Engine for Llama {
    fn effective(&self) -> &Effective {
        &self.effective
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            sequences: self.context.sequences(),
            vocabulary: self.context.model().vocabulary_size(),
            first_token: self.context.model().first_token(),
            fast_fill_is_neutral: !self.context.has_cache()
                || self.caches.is_some() && self.seed_is_readable && self.effective.is_cpu_only(),
        }
    }

    fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        self.context.model().tokenize(text)
    }

    fn feed(&mut self, tokens: &[u32]) -> Result<()> {
        let sequences = self.context.sequences();
        check_room(&self.context, self.position, Tokens(tokens.len() as u32 / sequences))?;
        let fed = self.decode(tokens, sequences)?;
        self.position += fed;
        self.checkpoint.note(tokens);
        Ok(())
    }

    fn synchronize(&mut self) -> Result<()> {
        self.context.synchronize();
        Ok(())
    }

    fn position(&self) -> Result<Tokens> {
        if !self.context.has_cache() {
            return Ok(self.position);
        }
        let first = self.context.cached(self.live[0]);
        let are_level = self.live.iter().all(|&sequence| self.context.cached(sequence) == first);
        are_level
            .then_some(first)
            .ok_or_else(|| Error::Check("the sequences are at different positions".into()))
    }

    fn logits(&mut self) -> Result<&[f32]> {
        self.context.last_output().ok_or_else(|| Error::Check("llama.cpp gave no logits".into()))
    }

    fn clear(&mut self) -> Result<()> {
        self.mark = Mark::default();
        self.rewind()
    }

    fn mark(&mut self) -> Result<()> {
        self.mark = self.take_mark()?;
        Ok(())
    }

    fn rewind(&mut self) -> Result<()> {
        self.checkpoint = Checkpoint::default();
        let mark = std::mem::take(&mut self.mark);
        let rewound = self.go_back(&mark);
        self.mark = mark;
        rewound
    }

    fn fill_fast(&mut self, seed: &[u32], depth: Tokens) -> Result<()> {
        self.clear()?;
        if !self.context.has_cache() {
            self.position = depth;
            return Ok(());
        }
        if self.seed.is_none() {
            self.decode(seed, 1)?;
            self.seed = Some(self.context.save(0, StatePart::Whole)?);
            self.clear()?;
        }
        let state = self.seed.as_ref().and_then(|saved| self.parse(saved, StatePart::Whole));
        self.seed_is_readable = state.is_some();
        let state = state.ok_or_else(|| {
            Error::Unsupported(
                "this model's kind of cache has no fast fill; use --fill auto".into(),
            )
        })?;

        let mut size = 0;
        state.write(depth, |bytes| size += bytes.len());
        let fits_in_memory = (size as u64) < HostMemory::read().available.0 / 2;
        let spill = (!fits_in_memory).then(files::cache_folder);
        let mut buffer = system::scratch_memory(Bytes(size as u64), spill.as_deref())?;
        let mut written = 0;
        state.write(depth, |bytes| {
            buffer[written..][..bytes.len()].copy_from_slice(bytes);
            written += bytes.len();
        });
        (0..self.context.sequences())
            .try_for_each(|sequence| self.context.restore(sequence, StatePart::Whole, &buffer))?;
        self.position = depth;
        Ok(())
    }

    fn memory(&mut self) -> Result<Option<Memory>> {
        memory::account(&self.context, &self.settings, self.stored_weights).map(Some)
    }

    /// Position by position, so that one batch holds the last token of every sequence.
    fn feed_prompt(&mut self, tokens: &[u32]) -> Result<()> {
        self.require_cache()?;
        let (sequences, end) =
            (self.context.sequences(), self.position + Tokens(tokens.len() as u32));
        for chunk in tokens.chunks(self.context.batch_size() / sequences as usize) {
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
        self.outputs.clone_from(&self.live);
        Ok(())
    }

    fn step(&mut self, tokens: &[Option<u32>]) -> Result<()> {
        let position = self.position;
        let entries = tokens.iter().zip(0..).filter_map(|(token, sequence)| {
            Some(Entry { token: (*token)?, sequence, position, wants_logits: true })
        });
        if self.context.decode(&mut entries.clone())? > 0 {
            self.position += Tokens(1);
            self.live = entries.map(|entry| entry.sequence).collect();
            self.outputs.clone_from(&self.live);
        }
        Ok(())
    }

    fn logits_at(&mut self, index: usize) -> Result<&[f32]> {
        let row = self.outputs.iter().position(|&output| output as usize == index);
        row.and_then(|row| self.context.logits_from_end(self.outputs.len() - row))
            .ok_or_else(|| Error::Check("llama.cpp gave no logits".into()))
    }

    fn score(
        &mut self,
        tokens: &[u32],
        first: usize,
        each: &mut dyn FnMut(&[f32]) -> Result<()>,
    ) -> Result<()> {
        self.require_cache()?;
        let first = self.position + Tokens(first as u32);
        // llama.cpp keeps the logits of a whole batch.
        for batch in tokens.chunks(self.context.batch_size().min(self.context.ubatch().count())) {
            let mut entries = batch.iter().zip(self.position.0..).map(|(&token, position)| Entry {
                token,
                sequence: 0,
                position: Tokens(position),
                wants_logits: position >= first.0,
            });
            self.context.decode(&mut entries)?;
            self.position += Tokens(batch.len() as u32);
            self.outputs = Vec::from_iter(0..(self.position - first).0.min(batch.len() as u32));
            (0..self.outputs.len()).try_for_each(|output| each(self.logits_at(output)?))?;
        }
        Ok(())
    }

    fn speculative(&mut self) -> Option<&mut dyn Speculative> {
        Some(self)
    }
}
