//! A batch of tokens, and the call that has llama.cpp compute it.

use std::ptr;

use super::api::{BatchArgument, Extended, api};
use super::sys;
use crate::units::Tokens;

/// One token of a batch.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub token: u32,
    pub sequence: u32,
    pub position: Tokens,
    pub wants_logits: bool,
}

/// The arrays that a `llama_batch` points to. They are allocated once, so that a timed step
/// allocates nothing. All but `sequence_ids` have one element for each token.
pub(super) struct Batch {
    tokens: Vec<i32>,
    positions: Vec<i32>,
    /// The number of sequences that each token belongs to, which is always 1.
    sequence_counts: Vec<i32>,
    /// Each token's sequence, as a pointer into `sequence_ids`.
    sequences: Vec<*mut i32>,
    /// 1 for a token whose logits or embedding are wanted, and otherwise 0.
    outputs: Vec<i8>,
    /// The ids of the context's sequences: 0, 1, 2 and so on.
    sequence_ids: Vec<i32>,
    context: *mut sys::llama_context,
    /// llama.cpp's own batch, in a build that has `llama_process`.
    extended: Option<(&'static Extended, *mut sys::llama_batch_ext)>,
}

impl Batch {
    /// # Safety
    /// `context` is alive now, and whenever `compute` is called.
    pub unsafe fn new(context: *mut sys::llama_context, sequences: u32) -> Self {
        // SAFETY: the context is alive.
        let capacity = unsafe { (api().llama_n_batch)(context) } as usize;
        let functions = api().extended.as_ref();
        Self {
            context,
            // SAFETY: the context is alive.
            extended: functions.map(|it| (it, unsafe { (it.llama_batch_ext_init)(context) })),
            tokens: vec![0; capacity],
            positions: vec![0; capacity],
            sequence_counts: vec![1; capacity],
            sequences: vec![ptr::null_mut(); capacity],
            outputs: vec![0; capacity],
            sequence_ids: (0..sequences as i32).collect(),
        }
    }

    /// The most tokens that the batch holds.
    pub fn capacity(&self) -> usize {
        self.tokens.len()
    }

    pub fn sequence_ids(&self) -> &[i32] {
        &self.sequence_ids
    }

    pub fn first_position(&self) -> Tokens {
        Tokens(self.positions[0] as u32)
    }

    pub fn set(&mut self, index: usize, entry: Entry) {
        self.tokens[index] = entry.token as i32;
        self.positions[index] = entry.position.0 as i32;
        // The pointer's type is mutable, but llama.cpp only reads through it.
        let sequence_id = &self.sequence_ids[entry.sequence as usize];
        self.sequences[index] = ptr::from_ref(sequence_id).cast_mut();
        self.outputs[index] = i8::from(entry.wants_logits);
    }

    /// Returns a `llama_batch` that points to the first `count` entries.
    pub fn as_raw(&mut self, count: usize) -> sys::llama_batch {
        sys::llama_batch {
            n_tokens: count as i32,
            token: self.tokens.as_mut_ptr(),
            embd: ptr::null_mut(),
            pos: self.positions.as_mut_ptr(),
            n_seq_id: self.sequence_counts.as_mut_ptr(),
            seq_id: self.sequences.as_mut_ptr(),
            logits: self.outputs.as_mut_ptr(),
        }
    }

    /// Computes the first `count` entries with the function that the build's own programs use, and
    /// returns llama.cpp's status.
    pub fn compute(&mut self, count: usize) -> i32 {
        const INVALID_BATCH: i32 = -1;
        let Some((functions, batch)) = self.extended else {
            let decode = api().llama_decode.expect("a build has one of the two functions");
            let argument = BatchArgument { batch: self.as_raw(count), unused: [0; 4] };
            // SAFETY: the context is alive, and each array holds `count` entries.
            return unsafe { decode(self.context, argument) };
        };
        // SAFETY: the context and the batch are alive, and llama.cpp checks each entry.
        unsafe {
            (functions.llama_batch_ext_clear)(batch);
            for index in 0..count {
                let (sequence, token) = (*self.sequences[index], self.tokens[index]);
                let added = (functions.llama_batch_ext_add_token)(batch, sequence, token);
                if added < 0 {
                    return INVALID_BATCH;
                }
                (functions.llama_batch_ext_set_pos)(batch, added, &self.positions[index]);
                (functions.llama_batch_ext_set_output_logits)(
                    batch,
                    added,
                    self.outputs[index] == 1,
                );
            }
            (functions.llama_process)(self.context, sys::LLAMA_PROCESS_TYPE_DECODE, batch)
        }
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        if let Some((functions, batch)) = self.extended {
            // SAFETY: nothing else holds the pointer, and freeing a batch does not use its context.
            unsafe { (functions.llama_batch_ext_free)(batch) };
        }
    }
}
