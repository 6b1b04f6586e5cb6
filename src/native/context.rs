//! A llama.cpp context: a cache, compute buffers and threads on top of a model.

use std::ptr;
use std::rc::Rc;

use super::graph::{self, Tap};
use super::heads::Heads;
use super::log::{self, Log};
use super::model::Model;
use super::tensor::TensorType;
use super::threads::Pool;
use super::{scratch, sys};
use crate::error::{Error, Result};
use crate::record::{CacheType, Drafting, Settings, Speculation, Switch};
use crate::units::{Bytes, Tokens};

/// llama.cpp rounds each sequence's cache, and the span that attention reads, up to this.
pub const CACHE_STEP: u32 = 256;

unsafe extern "C" {
    fn dyno_scheduler(context: *const sys::llama_context) -> sys::ggml_backend_sched_t;
    fn dyno_output_without_logits(context: *mut sys::llama_context) -> *const sys::ggml_tensor;
}

/// Which part of a sequence's cache a saved state holds.
#[derive(Clone, Copy, Debug)]
pub enum StatePart {
    Whole,
    /// Recurrent state and sliding windows: what removing tokens cannot bring back.
    Overwritten,
}

impl StatePart {
    fn flags(self) -> u32 {
        match self {
            Self::Whole => 0,
            Self::Overwritten => 1, // LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        }
    }
}

pub struct Context {
    raw: *mut sys::llama_context,
    /// A dry run has no threads.
    pool: Option<Pool>,
    model: Rc<Model>,
    batch: Batch,
    every_token_is_output: bool,
    /// The last row of a graph that gives no logits, copied for `last_output`.
    embedding: Vec<f32>,
    scratch_offset: Option<Bytes>,
    creation_log: Log,
    heads: Option<Box<Heads>>,
    /// llama.cpp keeps a pointer to it.
    tap: Option<Rc<Tap>>,
}

/// The arrays of a `llama_batch`, allocated once.
struct Batch {
    tokens: Vec<i32>,
    positions: Vec<i32>,
    sequence_counts: Vec<i32>,
    sequences: Vec<*mut i32>,
    outputs: Vec<i8>,
    sequence_ids: Vec<i32>,
}

/// One token of a batch.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub token: u32,
    pub sequence: u32,
    pub position: Tokens,
    pub wants_logits: bool,
}

pub(super) fn params(settings: &Settings, capacity: Tokens) -> Result<sys::llama_context_params> {
    let cache_type = |kind: CacheType| kind.to_string().parse::<TensorType>();
    // llama.cpp divides n_ctx among the sequences, rounding down, before it pads their shares.
    let n_ctx = capacity.0.checked_mul(settings.n_parallel).filter(|&total| total < 1 << 30);
    Ok(sys::llama_context_params {
        n_ctx: n_ctx.ok_or_else(|| {
            Error::Unsupported("a context must be under 2^30 tokens in all".into())
        })?,
        n_batch: settings.n_batch.0,
        n_ubatch: settings.n_ubatch.0,
        n_seq_max: settings.n_parallel,
        n_threads: settings.n_threads as i32,
        n_threads_batch: settings.n_threads as i32,
        type_k: cache_type(settings.cache_types().0)?.raw(),
        type_v: cache_type(settings.cache_types().1)?.raw(),
        flash_attn_type: match settings.flash_attn {
            Switch::On => sys::LLAMA_FLASH_ATTN_TYPE_ENABLED,
            Switch::Off => sys::LLAMA_FLASH_ATTN_TYPE_DISABLED,
            Switch::Auto => sys::LLAMA_FLASH_ATTN_TYPE_AUTO,
        },
        embeddings: settings.embeddings,
        offload_kqv: !settings.no_kv_offload,
        op_offload: !settings.no_op_offload,
        // The library's default is a full-size window cache, which none of llama.cpp's tools use.
        swa_full: false,
        kv_unified: false,
        // SAFETY: returns plain data.
        ..unsafe { sys::llama_context_default_params() }
    })
}

impl Context {
    /// `capacity` is in tokens per sequence.
    pub fn new(model: Rc<Model>, settings: &Settings, capacity: Tokens) -> Result<Self> {
        Self::adjusted(model, settings, capacity, |_| {})
    }

    /// One that can take a rejected draft back, and has the MTP heads if they are to draft.
    pub fn speculative(
        model: Rc<Model>,
        settings: &Settings,
        capacity: Tokens,
        drafting: Drafting,
    ) -> Result<Self> {
        let mut context =
            Self::adjusted(model, settings, capacity, |params| params.n_rs_seq = drafting.most.0)?;
        if drafting.mode == Speculation::Mtp {
            context.heads = Some(Box::new(Heads::new(&context, settings, drafting.most)?));
        }
        Ok(context)
    }

    /// One whose graphs `tap` sees.
    pub fn tapped(
        model: Rc<Model>,
        settings: &Settings,
        capacity: Tokens,
        tap: Rc<Tap>,
    ) -> Result<Self> {
        let mut context = Self::adjusted(model, settings, capacity, |params| {
            params.cb_eval = Some(graph::on_node);
            params.cb_eval_user_data = Rc::as_ptr(&tap).cast_mut().cast();
        })?;
        tap.context.set(Some(context.raw));
        context.tap = Some(tap);
        Ok(context)
    }

    pub(super) fn adjusted(
        model: Rc<Model>,
        settings: &Settings,
        capacity: Tokens,
        adjust: impl FnOnce(&mut sys::llama_context_params),
    ) -> Result<Self> {
        let mut params = params(settings, capacity)?;
        adjust(&mut params);
        // SAFETY: the context keeps the model alive.
        let (raw, creation_log) =
            log::capture(|| unsafe { sys::llama_init_from_model(model.raw(), params) });
        if raw.is_null() {
            return Err(Error::Engine(creation_log.reason()));
        }
        // SAFETY: the context is alive.
        let size = unsafe { sys::llama_n_batch(raw) } as usize;
        let batch = Batch {
            tokens: vec![0; size],
            positions: vec![0; size],
            sequence_counts: vec![1; size],
            sequences: vec![ptr::null_mut(); size],
            outputs: vec![0; size],
            sequence_ids: (0..settings.n_parallel as i32).collect(),
        };
        let mut context = Self {
            raw,
            pool: None,
            model,
            batch,
            every_token_is_output: settings.embeddings,
            embedding: Vec::new(),
            scratch_offset: None,
            creation_log,
            heads: None,
            tap: None,
        };
        context.every_token_is_output |= !context.has_cache();
        if context.model.allocation().has_weights() {
            let pool = context.pool.insert(Pool::new(settings)?);
            // SAFETY: the pool is freed after the context, which owns the back ends and is idle.
            unsafe {
                sys::llama_attach_threadpool(raw, pool.raw(), ptr::null_mut());
                let scheduler = dyno_scheduler(raw);
                // llama.cpp always puts the CPU's back end last.
                let last = sys::ggml_backend_sched_get_n_backends(scheduler) - 1;
                context.scratch_offset =
                    scratch::fix(sys::ggml_backend_sched_get_backend(scheduler, last));
            }
        }
        Ok(context)
    }

    /// How far past the start of a cache line the CPU's scratch buffer starts, where that is fixed.
    pub fn scratch_offset(&self) -> Option<Bytes> {
        self.scratch_offset
    }

    pub(super) fn raw(&self) -> *mut sys::llama_context {
        self.raw
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    pub fn shared_model(&self) -> Rc<Model> {
        self.model.clone()
    }

    pub fn creation_log(&self) -> &str {
        &self.creation_log.text
    }

    /// Tokens per sequence.
    pub fn capacity(&self) -> Tokens {
        // SAFETY: the context is alive, as in each getter below.
        Tokens(unsafe { sys::llama_n_ctx_seq(self.raw) })
    }

    pub fn ubatch(&self) -> Tokens {
        // SAFETY: see `capacity`.
        Tokens(unsafe { sys::llama_n_ubatch(self.raw) })
    }

    /// The most entries in one call of `decode`.
    pub fn batch_size(&self) -> usize {
        self.batch.tokens.len()
    }

    /// Whether a recurrent state keeps a copy for each of a batch's last tokens.
    pub fn keeps_recent_states(&self) -> bool {
        // SAFETY: see `capacity`.
        unsafe { sys::llama_n_rs_seq(self.raw) > 0 }
    }

    /// The stretches, each on one device, of the last graph that was planned: at first, a prompt's.
    pub fn graph_parts(&self) -> usize {
        // SAFETY: see `capacity`.
        unsafe { sys::ggml_backend_sched_get_n_splits(dyno_scheduler(self.raw)) as usize }
    }

    pub fn threads(&self) -> u32 {
        // SAFETY: see `capacity`.
        unsafe { sys::llama_n_threads(self.raw) as u32 }
    }

    pub fn sequences(&self) -> u32 {
        self.batch.sequence_ids.len() as u32
    }

    /// Null for an encoder or a diffusion model, which the `llama_memory_*` functions accept.
    fn memory(&self) -> sys::llama_memory_t {
        // SAFETY: see `capacity`.
        unsafe { sys::llama_get_memory(self.raw) }
    }

    pub fn has_cache(&self) -> bool {
        !self.memory().is_null()
    }

    /// Panics on an id for which llama.cpp would abort.
    fn sequence_id(&self, sequence: u32) -> i32 {
        self.batch.sequence_ids[sequence as usize]
    }

    /// Queues as many entries as one batch holds, and returns how many that were.
    pub fn decode(&mut self, entries: &mut impl Iterator<Item = Entry>) -> Result<usize> {
        self.pool.as_ref().expect("a dry run has no weights").enter()?;
        let batch = &mut self.batch;
        let mut count = 0;
        for entry in entries.take(batch.tokens.len()) {
            self.model.check_context(entry.position + Tokens(1))?;
            batch.tokens[count] = entry.token as i32;
            batch.positions[count] = entry.position.0 as i32;
            // llama.cpp only reads through this pointer.
            batch.sequences[count] =
                ptr::from_ref(&batch.sequence_ids[entry.sequence as usize]).cast_mut();
            batch.outputs[count] = i8::from(entry.wants_logits || self.every_token_is_output);
            count += 1;
        }
        if count == 0 {
            return Ok(0);
        }
        let raw_batch = sys::llama_batch {
            n_tokens: count as i32,
            token: batch.tokens.as_mut_ptr(),
            embd: ptr::null_mut(),
            pos: batch.positions.as_mut_ptr(),
            n_seq_id: batch.sequence_counts.as_mut_ptr(),
            seq_id: batch.sequences.as_mut_ptr(),
            logits: batch.outputs.as_mut_ptr(),
        };
        // SAFETY: each array holds `count` entries, which is within n_batch.
        match log::capture(|| unsafe { sys::llama_decode(self.raw, raw_batch) }) {
            (0, _) => {}
            (1, _) => return Err(Error::Engine("the cache is full".into())),
            (_, log) => return Err(Error::Engine(log.reason())),
        }
        if let Some(heads) = &mut self.heads {
            // SAFETY: that is the batch, and its arrays are unchanged.
            unsafe { heads.follow(&raw_batch, Tokens(batch.positions[0] as u32)) }?;
        }
        Ok(count)
    }

    /// As `decode`, for tokens that the MTP heads have seen before.
    pub fn decode_again(&mut self, entries: &mut impl Iterator<Item = Entry>) -> Result<usize> {
        let heads = self.heads.take();
        let decoded = self.decode(entries);
        self.heads = heads;
        decoded
    }

    /// The MTP heads' guesses at what follows `last`, which will stand at `position`.
    pub fn draft(&mut self, last: u32, position: Tokens) -> Result<Vec<u32>> {
        let heads = self.heads.as_mut();
        heads
            .ok_or_else(|| Error::Engine("the MTP heads are not loaded".into()))?
            .draft(last, position)
    }

    /// Tells the MTP heads, if they have drafted, how many of their tokens were kept.
    pub fn accept(&mut self, count: usize) -> Result<()> {
        self.heads.iter_mut().try_for_each(|heads| heads.accept(count))
    }

    /// The logits of the last batch's outputs, counted back from its last, which is 1.
    pub fn logits_from_end(&mut self, back: usize) -> Option<&[f32]> {
        // SAFETY: a non-null row has the length that llama.h gives, and lasts until the next
        // decode, which the borrow rules out.
        unsafe {
            let row = sys::llama_get_logits_ith(self.raw, -(back as i32));
            let length = self.model.vocabulary_size() as usize;
            (!row.is_null()).then(|| std::slice::from_raw_parts(row, length))
        }
    }

    pub fn synchronize(&mut self) {
        // SAFETY: see `capacity`.
        unsafe { sys::llama_synchronize(self.raw) }
    }

    /// The logits of the last token or, from a model that computes none, its embedding.
    ///
    /// llama.h hands out an embedding only with `-embd 1`, which adds work to the graph. So it is
    /// read from the graph itself.
    pub fn last_output(&mut self) -> Option<&[f32]> {
        self.synchronize();
        // SAFETY: the last graph's tensors last until the next decode, and its result is kept in
        // rows of `ne[0]` values, of which the last one is read.
        unsafe {
            let output = dyno_output_without_logits(self.raw);
            if output.is_null() {
                return self.logits_from_end(1);
            }
            if (*output).type_ != sys::GGML_TYPE_F32 || (*output).data.is_null() {
                return None;
            }
            self.embedding.resize((*output).ne[0] as usize, 0.0);
            let size = size_of_val(&self.embedding[..]);
            let start = sys::ggml_nbytes(output).checked_sub(size)?;
            sys::ggml_backend_tensor_get(output, self.embedding.as_mut_ptr().cast(), start, size);
        }
        Some(&self.embedding)
    }

    /// The position after the last one that the cache holds.
    pub fn cached(&self, sequence: u32) -> Tokens {
        // SAFETY: the id is checked.
        let last =
            unsafe { sys::llama_memory_seq_pos_max(self.memory(), self.sequence_id(sequence)) };
        Tokens((last + 1) as u32)
    }

    /// Forgets every token, without touching the buffers.
    pub fn clear(&mut self) {
        // SAFETY: see `memory`.
        unsafe { sys::llama_memory_clear(self.memory(), false) }
    }

    pub fn truncate(&mut self, sequence: u32, length: Tokens) -> Result<()> {
        // SAFETY: the id is checked.
        let removed = unsafe {
            sys::llama_memory_seq_rm(self.memory(), self.sequence_id(sequence), length.0 as i32, -1)
        };
        removed.then_some(()).ok_or_else(|| {
            Error::Engine(format!("the cache cannot be cut back to {length} tokens"))
        })
    }

    pub fn save(&mut self, sequence: u32, part: StatePart) -> Result<Vec<u8>> {
        let (id, flags) = (self.sequence_id(sequence), part.flags());
        // SAFETY: the id is checked, and it writes at most `len` bytes.
        let (state, log) = log::capture(|| unsafe {
            let mut state = vec![0; sys::llama_state_seq_get_size_ext(self.raw, id, flags)];
            let written = sys::llama_state_seq_get_data_ext(
                self.raw,
                state.as_mut_ptr(),
                state.len(),
                id,
                flags,
            );
            (written == state.len() && written > 0).then_some(state)
        });
        state.ok_or_else(|| Error::Engine(log.reason()))
    }

    pub fn restore(&mut self, sequence: u32, part: StatePart, state: &[u8]) -> Result<()> {
        let id = self.sequence_id(sequence);
        // SAFETY: the id is checked, and it reads at most `len` bytes.
        let (read, log) = log::capture(|| unsafe {
            sys::llama_state_seq_set_data_ext(
                self.raw,
                state.as_ptr(),
                state.len(),
                id,
                part.flags(),
            )
        });
        (read == state.len()).then_some(()).ok_or_else(|| Error::Engine(log.reason()))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.heads = None;
        self.tap.iter().for_each(|tap| tap.context.set(None));
        // SAFETY: it is ours alone. The pool is a field, and so is dropped after this.
        unsafe { sys::llama_free(self.raw) };
    }
}
