//! The input of `llama_decode`.

use std::ptr;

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
}

impl Batch {
    pub fn new(capacity: usize, sequences: u32) -> Self {
        Self {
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
}
