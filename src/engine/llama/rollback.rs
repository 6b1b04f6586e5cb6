//! What must be saved so that a llama.cpp context can go back to an earlier position.
//!
//! A plain KV cache goes back by removing the later tokens. A recurrent state or a sliding window
//! is overwritten by later tokens, and so must be restored from a copy.

use super::cache_layout::CacheLayout;
use crate::error::Result;
use crate::native::context::{Context, StatePart};
use crate::units::Tokens;

/// A position that the cache can be taken back to. The default is the empty cache.
#[derive(Default)]
pub struct Mark {
    pub position: Tokens,
    /// This has a copy for each sequence, or is empty if removing tokens is enough.
    copies: Vec<SequenceCopy>,
}

/// The saved state of one sequence, in llama.cpp's format.
struct SequenceCopy {
    part: StatePart,
    bytes: Vec<u8>,
}

impl Mark {
    /// `position` is the number of tokens that the context now holds for each sequence.
    pub fn save(context: &mut Context, layout: &CacheLayout, position: Tokens) -> Result<Self> {
        let mut copies = Vec::new();
        if context.has_cache() && layout.overwrites_itself() && position > Tokens::ZERO {
            for sequence in 0..context.sequences() {
                copies.push(copy_sequence(context, layout, sequence, position)?);
            }
        }
        Ok(Self { position, copies })
    }

    /// Takes every sequence of the context back to this mark.
    pub fn restore(&self, context: &mut Context) -> Result<()> {
        if self.position == Tokens::ZERO {
            context.clear();
            return Ok(());
        }
        for sequence in 0..context.sequences() {
            if let Some(copy) = self.copies.get(sequence as usize) {
                context.restore(sequence, copy.part, &copy.bytes)?;
            }
            context.truncate(sequence, self.position)?;
        }
        Ok(())
    }
}

/// Copies the part of a sequence that later tokens overwrite, or the whole sequence if the build
/// cannot save that part or we cannot parse it.
fn copy_sequence(
    context: &mut Context,
    layout: &CacheLayout,
    sequence: u32,
    position: Tokens,
) -> Result<SequenceCopy> {
    let mut saved = Vec::new();
    for part in [StatePart::Overwritten, StatePart::Whole] {
        if matches!(part, StatePart::Overwritten) && !context.can_save_less_than_whole(sequence) {
            continue;
        }
        saved = context.save(sequence, part)?;
        if let Some(bytes) = padded_copy(layout, &saved, part, position) {
            return Ok(SequenceCopy { part, bytes });
        }
    }
    Ok(SequenceCopy { part: StatePart::Whole, bytes: saved })
}

/// llama.cpp saves only the cells that are still inside a sliding window. In a real run, the older
/// cells stay in the ring buffer and cost attention time, so this pads the state to include them.
/// Returns `None` if the state cannot be parsed.
pub fn padded_copy(
    layout: &CacheLayout,
    saved: &[u8],
    part: StatePart,
    position: Tokens,
) -> Option<Vec<u8>> {
    let mut padded = Vec::new();
    layout.parse(saved, part)?.write(position, |bytes| padded.extend_from_slice(bytes));
    Some(padded)
}

/// The position before a draft, to which speculative decoding can roll back.
#[derive(Default)]
pub struct Checkpoint {
    pub position: Tokens,
    /// This is `Some` only for a recurrent state from which tokens cannot be removed.
    pub replay: Option<Replay>,
}

/// Rolls a recurrent state back by restoring `mark`, and then feeding the accepted tokens again.
pub struct Replay {
    pub mark: Mark,
    /// The tokens that have been fed since `mark`.
    pub fed: Vec<u32>,
}

impl Checkpoint {
    /// Remembers tokens that were just fed, if a rollback may have to feed them again.
    pub fn remember(&mut self, tokens: &[u32]) {
        if let Some(replay) = &mut self.replay {
            replay.fed.extend(tokens);
        }
    }
}
