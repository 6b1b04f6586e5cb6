//! Fills a llama.cpp cache to any depth from the saved state of a few computed tokens.
//!
//! The time of attention hardly depends on the cached values. So a cache that repeats a few real
//! entries can stand in for one that would take minutes to compute.

use super::state::State;
use crate::error::Result;
use crate::files;
use crate::native::context::{Context, StatePart};
use crate::native::system;
use crate::system::HostMemory;
use crate::units::{Bytes, Tokens};

/// Stretches the `seed` state to `depth` tokens, and loads the result into every sequence.
pub fn fill(context: &mut Context, seed: &State, depth: Tokens) -> Result<()> {
    let mut size = 0;
    seed.write(depth, |bytes| size += bytes.len());

    // The stretched state is as large as a sequence's cache. If that would take half of the free
    // memory, the buffer is backed by a temporary file.
    let fits_in_memory = (size as u64) < HostMemory::read().available.0 / 2;
    let backing_folder = if fits_in_memory { None } else { Some(files::cache_folder()) };
    let mut buffer = system::scratch_memory(Bytes(size as u64), backing_folder.as_deref())?;

    let mut written = 0;
    seed.write(depth, |bytes| {
        buffer[written..written + bytes.len()].copy_from_slice(bytes);
        written += bytes.len();
    });
    for sequence in 0..context.sequences() {
        context.restore(sequence, StatePart::Whole, &buffer)?;
    }
    Ok(())
}
