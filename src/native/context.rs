//! A llama.cpp context: a KV cache, compute buffers and threads on top of a model.

use std::rc::Rc;

use super::api::{Params, api, lacks};
use super::batch::Batch;
pub use super::batch::Entry;
use super::context_params::context_params;
use super::graph::{self, GraphHooks};
use super::log::{self, Log};
use super::model::Model;
use super::mtp::MtpDrafter;
use super::threads::ThreadPool;
use super::{read_back, scratch, sys};
use crate::error::{Error, Result};
use crate::record::{Drafting, Settings, Speculation};
use crate::units::{Bytes, Tokens};

/// llama.cpp rounds the size of each sequence's cache up to a multiple of this many tokens. It does
/// the same with the part of the cache that attention reads.
pub const CACHE_STEP: u32 = 256;

// This is defined in shim.cpp.
unsafe extern "C" {
    fn dyno_output_without_logits(context: *mut sys::llama_context) -> *const sys::ggml_tensor;
}

/// Which part of a sequence's cache a saved state holds.
#[derive(Clone, Copy, Debug)]
pub enum StatePart {
    Whole,
    /// Only what later tokens overwrite: recurrent state, and the caches of sliding windows.
    /// Removing the later tokens does not bring these back, so they have to be saved.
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
    /// There is none in a dry run, which cannot compute, and in a build without thread pools.
    pool: Option<ThreadPool>,
    model: Rc<Model>,
    batch: Batch,
    /// llama.cpp needs every token marked as an output in embeddings mode, and without a cache.
    every_token_is_output: bool,
    /// The buffer into which `last_output` copies an embedding.
    embedding: Vec<f32>,
    /// Whether nothing has been put into the cache since it was created or cleared.
    is_cleared: bool,
    scratch_offset: Option<Bytes>,
    creation_log: Log,
    mtp_heads: Option<Box<MtpHeads>>,
    /// The context keeps the hooks alive, because llama.cpp holds a pointer to them.
    hooks: Option<Rc<GraphHooks>>,
}

/// A model's heads for multi-token prediction (MTP), which draft tokens for speculative decoding.
struct MtpHeads {
    /// The drafter points to `context`. It is declared first so that it is dropped first.
    drafter: MtpDrafter,
    context: Context,
}

impl Context {
    /// `capacity` is the number of tokens that each sequence must be able to hold.
    pub fn new(model: Rc<Model>, settings: &Settings, capacity: Tokens) -> Result<Self> {
        Self::with_params(model, settings, context_params(settings, capacity)?)
    }

    /// Creates a context for speculative decoding, which can undo the rejected part of a draft.
    pub fn speculative(
        model: Rc<Model>,
        settings: &Settings,
        capacity: Tokens,
        drafting: Drafting,
    ) -> Result<Self> {
        let mut params = context_params(settings, capacity)?;
        // A recurrent model keeps this many earlier states to go back to.
        params.set_if_present("n_rs_seq", drafting.most.0);
        let mut context = Self::with_params(model, settings, params)?;
        if drafting.mode == Speculation::Mtp {
            context.add_mtp_heads(settings, drafting.most)?;
        }
        Ok(context)
    }

    /// Creates a context for profiling, which calls `hooks` while it computes.
    pub fn with_hooks(
        model: Rc<Model>,
        settings: &Settings,
        capacity: Tokens,
        hooks: Rc<GraphHooks>,
    ) -> Result<Self> {
        let mut params = context_params(settings, capacity)?;
        if api().graph.is_none() {
            return Err(lacks("profile", "the layout of tensors that llm-dyno knows"));
        }
        params.set_pointer("profile", "cb_eval", graph::on_node as *const ())?;
        params.set_pointer("profile", "cb_eval_user_data", Rc::as_ptr(&hooks))?;
        let mut context = Self::with_params(model, settings, params)?;
        hooks.context.set(Some(context.raw));
        context.hooks = Some(hooks);
        Ok(context)
    }

    fn with_params(model: Rc<Model>, settings: &Settings, params: Params) -> Result<Self> {
        // SAFETY: the context keeps the model alive.
        let (raw, creation_log) =
            log::capture(|| unsafe { (api().llama_init_from_model)(model.raw(), params.raw) });
        if raw.is_null() {
            return Err(Error::Engine(creation_log.reason()));
        }
        let mut context = Self {
            raw,
            pool: None,
            model,
            // SAFETY: the context is alive, and holds the batch.
            batch: unsafe { Batch::new(raw, settings.n_parallel) },
            every_token_is_output: settings.embeddings,
            embedding: Vec::new(),
            is_cleared: true,
            scratch_offset: None,
            creation_log,
            mtp_heads: None,
            hooks: None,
        };
        // SAFETY: the context is alive.
        unsafe { read_back::check(raw, &params, settings, &context.creation_log.text) }?;
        context.every_token_is_output |= !context.has_cache();
        if context.model.allocation().has_weights() {
            context.prepare_cpu_backend(settings)?;
        }
        Ok(context)
    }

    /// Gives the CPU back end its threads, and fixes the alignment of its scratch buffer.
    fn prepare_cpu_backend(&mut self, settings: &Settings) -> Result<()> {
        self.pool = ThreadPool::new(settings)?;
        // SAFETY: the context is new and idle, and the pool is freed after it.
        unsafe {
            if let Some(pool) = &self.pool {
                pool.attach_to(self.raw);
            }
            self.scratch_offset = scratch::fix_in_context(self.raw);
        }
        Ok(())
    }

    fn add_mtp_heads(&mut self, settings: &Settings, longest_draft: Tokens) -> Result<()> {
        // As in llama.cpp's server, the heads' cache is f16 whatever type the model's cache has.
        let settings = Settings { type_k: None, type_v: None, ..settings.clone() };
        let mut params = context_params(&settings, self.capacity())?;
        params.set_constant("--speculate mtp", "ctx_type", "LLAMA_CONTEXT_TYPE_MTP")?;
        params.set_pointer("--speculate mtp", "ctx_other", self.raw)?;
        let context = Self::with_params(self.shared_model(), &settings, params)?;
        // SAFETY: `Drop` frees the heads before this context, and the drafter before their context.
        let drafter = unsafe { MtpDrafter::new(self.raw, context.raw, longest_draft) }?;
        self.mtp_heads = Some(Box::new(MtpHeads { drafter, context }));
        Ok(())
    }

    /// The offset of the CPU's scratch buffer within a cache line, where scratch.rs has fixed it.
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

    /// What llama.cpp logged while it created this context.
    pub fn creation_log(&self) -> &str {
        &self.creation_log.text
    }

    /// The number of tokens that each sequence can hold.
    pub fn capacity(&self) -> Tokens {
        // SAFETY: the context is alive.
        unsafe {
            match api().llama_n_ctx_seq {
                Some(n_ctx_seq) => Tokens(n_ctx_seq(self.raw)),
                None => Tokens((api().llama_n_ctx)(self.raw) / self.sequences()),
            }
        }
    }

    pub fn ubatch(&self) -> Tokens {
        // SAFETY: the context is alive.
        Tokens(unsafe { (api().llama_n_ubatch)(self.raw) })
    }

    /// The most entries that one call of `decode` takes.
    pub fn batch_size(&self) -> usize {
        self.batch.capacity()
    }

    /// Whether a recurrent model keeps its state after each of the last few tokens, so that
    /// `truncate` can remove those tokens.
    pub fn keeps_recent_states(&self) -> bool {
        // SAFETY: the context is alive.
        api().llama_n_rs_seq.is_some_and(|n_rs_seq| unsafe { n_rs_seq(self.raw) } > 0)
    }

    /// The number of splits in the graph that llama.cpp planned last. A split is a run of nodes on
    /// one device. In a new context, the last graph is that of a prompt.
    pub fn graph_parts(&self) -> Option<usize> {
        let count_splits = api().registry.as_ref()?.ggml_backend_sched_get_n_splits;
        // SAFETY: the context is alive.
        Some(unsafe { count_splits(api().scheduler_of?(self.raw)) } as usize)
    }

    pub fn uses_flash_attention(&self) -> bool {
        read_back::uses_flash_attention(self.creation_log())
    }

    pub fn threads(&self) -> u32 {
        // SAFETY: the context is alive.
        unsafe { (api().llama_n_threads)(self.raw) as u32 }
    }

    pub fn sequences(&self) -> u32 {
        self.batch.sequence_ids().len() as u32
    }

    /// The cache, which llama.cpp calls memory. It is null for an encoder or a diffusion model.
    /// The `llama_memory_*` functions accept null.
    fn memory(&self) -> sys::llama_memory_t {
        match api().llama_get_memory {
            // SAFETY: the context is alive.
            Some(get_memory) => unsafe { get_memory(self.raw) },
            // ik_llama.cpp's functions for the cache take the context itself.
            None => self.raw.cast(),
        }
    }

    pub fn has_cache(&self) -> bool {
        !self.memory().is_null()
    }

    /// Panics if the context has no such sequence. llama.cpp would abort the process instead.
    fn checked_id(&self, sequence: u32) -> i32 {
        self.batch.sequence_ids()[sequence as usize]
    }

    /// Takes as many entries as one batch holds, decodes them, and returns their number.
    /// A GPU may still be computing when this returns; `synchronize` waits for it.
    pub fn decode(&mut self, entries: &mut impl Iterator<Item = Entry>) -> Result<usize> {
        assert!(self.model.allocation().has_weights(), "a dry run cannot compute");
        if let Some(pool) = &self.pool {
            pool.apply_cpu_mask()?;
        }
        let mut count = 0;
        for mut entry in entries.take(self.batch.capacity()) {
            self.model.check_context(entry.position + Tokens(1))?;
            entry.wants_logits |= self.every_token_is_output;
            self.batch.set(count, entry);
            count += 1;
        }
        if count == 0 {
            return Ok(0);
        }
        self.is_cleared = false;
        let (status, log) = log::capture(|| self.batch.compute(count));
        match status {
            0 => {}
            1 => return Err(Error::Engine("the cache is full".into())),
            _ => return Err(Error::Engine(log.reason())),
        }
        if let Some(heads) = &mut self.mtp_heads {
            // The heads' cache may still hold drafted or rejected tokens at these positions.
            heads.context.truncate(0, self.batch.first_position())?;
            // SAFETY: this is the batch that was just decoded, and its arrays are unchanged.
            unsafe { heads.drafter.follow(&self.batch.as_raw(count)) }?;
        }
        Ok(count)
    }

    /// Works like `decode`, but leaves out the MTP heads, which have already seen these tokens.
    pub fn decode_again(&mut self, entries: &mut impl Iterator<Item = Entry>) -> Result<usize> {
        let heads = self.mtp_heads.take();
        let decoded = self.decode(entries);
        self.mtp_heads = heads;
        decoded
    }

    /// Has the MTP heads guess the tokens after `last_token`, which will stand at `position`.
    pub fn draft(&mut self, last_token: u32, position: Tokens) -> Result<Vec<u32>> {
        let Some(heads) = &mut self.mtp_heads else {
            return Err(Error::Engine("the MTP heads are not loaded".into()));
        };
        heads.context.truncate(0, position)?;
        heads.drafter.draft(last_token, position)
    }

    /// Tells the MTP heads, if they have drafted, how many of their tokens were kept.
    pub fn accept(&mut self, count: usize) -> Result<()> {
        match &mut self.mtp_heads {
            Some(heads) => heads.drafter.accept(count),
            None => Ok(()),
        }
    }

    /// Returns the logits of one output of the last batch. `back` is 1 for the last output, 2 for
    /// the one before, and so on.
    pub fn logits_from_end(&mut self, back: usize) -> Option<&[f32]> {
        // SAFETY: the context is alive, and llama.cpp returns null for an index out of range.
        let logits = unsafe { (api().llama_get_logits_ith)(self.raw, -(back as i32)) };
        if logits.is_null() {
            return None;
        }
        // SAFETY: there is one logit for each token of the vocabulary. They last until the next
        // decode, which cannot happen while the result borrows `self`.
        Some(unsafe { std::slice::from_raw_parts(logits, self.model.vocabulary_size() as usize) })
    }

    /// Waits until all devices have finished computing.
    pub fn synchronize(&mut self) {
        // SAFETY: the context is alive.
        unsafe { (api().llama_synchronize)(self.raw) }
    }

    /// Returns the last token's logits, or its embedding if the model computes no logits.
    ///
    /// llama.h hands out an embedding only with `-embd 1`, which adds work to the graph. So the
    /// embedding is read from the graph's own output tensor.
    pub fn last_output(&mut self) -> Option<&[f32]> {
        self.synchronize();
        if !api().is_bundled() {
            return self.last_output_of_other_build();
        }
        // SAFETY: the last graph's tensors stay valid until the next decode. The output has a row
        // of `ne[0]` floats for each token, and only the last row is read.
        unsafe {
            let output = dyno_output_without_logits(self.raw);
            if output.is_null() {
                return self.logits_from_end(1);
            }
            if (*output).type_ != sys::GGML_TYPE_F32 || (*output).data.is_null() {
                return None;
            }
            self.embedding.resize((*output).ne[0] as usize, 0.0);
            let row_bytes = size_of_val(self.embedding.as_slice());
            let last_row_start = sys::ggml_nbytes(output).checked_sub(row_bytes)?;
            let destination = self.embedding.as_mut_ptr().cast();
            sys::ggml_backend_tensor_get(output, destination, last_row_start, row_bytes);
        }
        Some(&self.embedding)
    }

    /// Another build's graph is out of reach, so an embedding can be read only with `-embd 1`.
    fn last_output_of_other_build(&mut self) -> Option<&[f32]> {
        if self.logits_from_end(1).is_some() {
            return self.logits_from_end(1);
        }
        // SAFETY: the context is alive, and the result is null or points to at least one float.
        unsafe { api().llama_get_embeddings_ith?(self.raw, -1).as_ref().map(std::slice::from_ref) }
    }

    /// Returns the length of a sequence, which is the highest position in its cache plus one.
    pub fn cached(&self, sequence: u32) -> Tokens {
        let id = self.checked_id(sequence);
        // SAFETY: the context is alive, and the id is checked.
        let last_position = unsafe { (api().llama_memory_seq_pos_max)(self.memory(), id) };
        // For an empty sequence, ik_llama.cpp gives 0 in place of -1.
        if last_position == 0 && self.is_cleared {
            return Tokens::ZERO;
        }
        Tokens((last_position + 1) as u32)
    }

    /// Forgets every token, without spending the time to zero the buffers.
    pub fn clear(&mut self) {
        self.is_cleared = true;
        // SAFETY: the context is alive, and the function accepts a null cache.
        unsafe { (api().llama_memory_clear)(self.memory(), false) }
    }

    /// Removes all but the first `length` tokens of a sequence from the cache.
    pub fn truncate(&mut self, sequence: u32, length: Tokens) -> Result<()> {
        const TO_THE_END: i32 = -1;
        let id = self.checked_id(sequence);
        // SAFETY: the context is alive, and the id is checked.
        let is_removed =
            unsafe { (api().llama_memory_seq_rm)(self.memory(), id, length.0 as i32, TO_THE_END) };
        if !is_removed {
            return Err(Error::Engine(format!("the cache cannot be cut back to {length} tokens")));
        }
        Ok(())
    }

    /// Whether `save` can leave out what later tokens do not overwrite. Older builds lack the flag
    /// for that, or ignore it for some kinds of cache.
    pub fn can_save_less_than_whole(&mut self, sequence: u32) -> bool {
        let id = self.checked_id(sequence);
        let Some(get_size) = api().llama_state_seq_get_size_ext else { return false };
        // SAFETY: the context is alive, and the id is checked.
        let size_of = |part: StatePart| unsafe { get_size(self.raw, id, part.flags()) };
        size_of(StatePart::Overwritten) < size_of(StatePart::Whole)
    }

    /// Copies a sequence's cache into bytes that `restore` takes.
    pub fn save(&mut self, sequence: u32, part: StatePart) -> Result<Vec<u8>> {
        let id = self.checked_id(sequence);
        let api = api();
        let get_size = api.llama_state_seq_get_size_ext.unwrap_or(api.llama_state_seq_get_size);
        let get_data = api.llama_state_seq_get_data_ext.unwrap_or(api.llama_state_seq_get_data);
        let mut state = Vec::new();
        // SAFETY: the id is checked, and llama.cpp writes at most `size` bytes.
        let (written, log) = log::capture(|| unsafe {
            let size = get_size(self.raw, id, part.flags());
            state = vec![0; size];
            get_data(self.raw, state.as_mut_ptr(), size, id, part.flags())
        });
        if written == 0 || written != state.len() {
            return Err(Error::Engine(log.reason()));
        }
        Ok(state)
    }

    pub fn restore(&mut self, sequence: u32, part: StatePart, state: &[u8]) -> Result<()> {
        let id = self.checked_id(sequence);
        let size = state.len();
        self.is_cleared = false;
        let set_data = api().llama_state_seq_set_data_ext.unwrap_or(api().llama_state_seq_set_data);
        // SAFETY: the id is checked, and llama.cpp reads at most `size` bytes.
        let (read, log) =
            log::capture(|| unsafe { set_data(self.raw, state.as_ptr(), size, id, part.flags()) });
        if read != size {
            return Err(Error::Engine(log.reason()));
        }
        Ok(())
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // The heads and the hooks point to this context, and must let go before it is freed.
        self.mtp_heads = None;
        if let Some(hooks) = &self.hooks {
            hooks.context.set(None);
        }
        // SAFETY: nothing else holds the pointer. The pool is a field, and so is dropped after this.
        unsafe { (api().llama_free)(self.raw) };
    }
}
