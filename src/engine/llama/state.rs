//! Parses a sequence's state as llama.cpp saves it, and writes that state again for another depth.
//!
//! The format is that of `llama_kv_cache::state_write`. Older builds leave out some of its parts, as
//! `Format` describes. A cell is the place of one token in a KV cache. Numbers are u32 in the
//! machine's byte order, unless stated.
//!
//! ```text
//! magic number, sequence id
//! for each KV cache:
//!     number of streams (llama.cpp keeps one stream of cells for each sequence)
//!     for each stream:
//!         number of cells; if that is 0, the stream ends here
//!         for each cell: position, number of sequences, [x, y, token], sequence id
//!         whether V is transposed, number of layers, two sizes of rotations
//!         K of each layer: type, bytes per row (u64), a row for each cell
//!         V of each layer, except with latent attention: the same as K or, if V is transposed:
//!             type, bytes per value, values per cell, and that many tables with a value for each cell
//! if the model is recurrent: number of cells (1), last position, the state itself
//! ```

use std::collections::HashMap;
use std::ops::Range;

use crate::units::Tokens;

/// What the parser must be told about a saved state, because the bytes do not say it.
#[derive(Clone, Copy)]
pub struct Shape<'a> {
    /// The number of cells in each KV cache: the context size, or the size of a sliding window's
    /// ring buffer.
    pub caches: &'a [Tokens],
    /// Whether a recurrent state follows the KV caches.
    pub recurrent: bool,
    /// Whether each cell has x, y and a token beside its position, as in vision models (M-RoPE).
    pub spatial: bool,
}

/// The parts of the format that llama.cpp has added over time.
#[derive(Clone, Copy)]
struct Format {
    has_magic: bool,
    has_streams: bool,
    has_rotation_sizes: bool,
    /// How many of x, y and the token each cell of a vision model has.
    spatial_numbers: usize,
}

/// With multi-head latent attention (MLA), as in DeepSeek, the keys hold the values too.
#[derive(Clone, Copy, PartialEq)]
enum Values {
    Separate,
    InKeys,
}

/// The formats, from the newest to the oldest. A state does not say which it has, but it parses to
/// its very end in only one of them.
const FORMATS: [Format; 6] = [
    Format { has_magic: true, has_streams: true, has_rotation_sizes: true, spatial_numbers: 3 },
    Format { has_magic: true, has_streams: true, has_rotation_sizes: false, spatial_numbers: 3 },
    Format { has_magic: true, has_streams: true, has_rotation_sizes: false, spatial_numbers: 2 },
    Format { has_magic: false, has_streams: true, has_rotation_sizes: false, spatial_numbers: 2 },
    Format { has_magic: false, has_streams: true, has_rotation_sizes: false, spatial_numbers: 0 },
    Format { has_magic: false, has_streams: false, has_rotation_sizes: false, spatial_numbers: 0 },
];

/// A saved state, cut into the pieces that depend on the depth and those that do not.
pub struct State<'a> {
    pieces: Vec<Piece<'a>>,
    format: Format,
}

enum Piece<'a> {
    /// These bytes are the same at every depth.
    Unchanged(&'a [u8]),
    /// The list of a stream's cells, with the position of each. `capacity` is the cache's size.
    Cells { positions: Vec<u32>, capacity: Tokens },
    /// The keys or the values of one layer, as one or more tables. Each table has an entry of
    /// `entry_size` bytes for every cell of the latest `Cells`.
    Tables { data: &'a [u8], entry_size: usize },
    /// The position of the last token that a recurrent state has seen.
    LastPosition,
}

/// Each method returns `None` if the bytes end early or do not match the format.
struct Parser<'a> {
    format: Format,
    values: Values,
    rest: &'a [u8],
    pieces: Vec<Piece<'a>>,
}

impl<'a> Parser<'a> {
    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..length)
    }

    fn take_u32(&mut self) -> Option<u32> {
        Some(u32::from_ne_bytes(self.take(4)?.try_into().ok()?))
    }

    /// Takes `N` bytes, and also keeps them as a piece that `write` will copy unchanged.
    fn keep<const N: usize>(&mut self) -> Option<[u8; N]> {
        let bytes = self.take(N)?;
        self.pieces.push(Piece::Unchanged(bytes));
        bytes.try_into().ok()
    }

    fn keep_u32(&mut self) -> Option<u32> {
        self.keep().map(u32::from_ne_bytes)
    }

    fn kv_cache(&mut self, capacity: Tokens) -> Option<()> {
        let streams = if self.format.has_streams { self.keep_u32()? } else { 1 };
        for _ in 0..streams {
            // The streams of the other sequences are saved with 0 cells.
            if self.rest.starts_with(&0u32.to_ne_bytes()) {
                self.keep_u32()?;
            } else {
                self.stream(capacity)?;
            }
        }
        Some(())
    }

    fn stream(&mut self, capacity: Tokens) -> Option<()> {
        let cells = self.take_u32()? as usize;
        let mut positions = Vec::new();
        for _ in 0..cells {
            positions.push(self.cell()?);
        }
        self.pieces.push(Piece::Cells { positions, capacity });

        let values_are_transposed = self.keep_u32()? == 1;
        let layers = self.keep_u32()?;
        if self.format.has_rotation_sizes {
            let _rotation_sizes: [u8; 8] = self.keep()?;
        }
        // The keys of all layers come first, and are never transposed. The values follow.
        for _ in 0..layers {
            self.layer_tensor(cells, false)?;
        }
        if self.values == Values::Separate {
            for _ in 0..layers {
                self.layer_tensor(cells, values_are_transposed)?;
            }
        }
        Some(())
    }

    /// Returns the cell's position.
    fn cell(&mut self) -> Option<u32> {
        let position = self.take_u32()?;
        let sequence_count = self.take_u32()?;
        if sequence_count != 1 {
            return None;
        }
        let _x_y_and_token = self.take(4 * self.format.spatial_numbers)?;
        let _sequence_id = self.take_u32()?;
        Some(position)
    }

    /// Parses the keys or the values of one layer.
    fn layer_tensor(&mut self, cells: usize, is_transposed: bool) -> Option<()> {
        let _ggml_type = self.keep_u32()?;
        let entry_size;
        let tables;
        if is_transposed {
            entry_size = self.keep_u32()? as usize;
            tables = self.keep_u32()? as usize;
        } else {
            entry_size = u64::from_ne_bytes(self.keep()?) as usize;
            tables = 1;
        }
        let data = self.take(entry_size.checked_mul(tables)?.checked_mul(cells)?)?;
        if data.is_empty() {
            return None;
        }
        self.pieces.push(Piece::Tables { data, entry_size });
        Some(())
    }

    fn recurrent_state(&mut self) -> Option<()> {
        let cells = self.keep_u32()?;
        if cells != 1 {
            return None;
        }
        let _last_position = self.take_u32()?;
        self.pieces.push(Piece::LastPosition);
        // A recurrent state has the same size at every depth.
        let state = std::mem::take(&mut self.rest);
        self.pieces.push(Piece::Unchanged(state));
        Some(())
    }
}

impl<'a> State<'a> {
    /// Returns `None` unless the bytes are exactly a state of this shape.
    pub fn parse(bytes: &'a [u8], shape: Shape) -> Option<Self> {
        [Values::Separate, Values::InKeys].into_iter().find_map(|values| {
            FORMATS.into_iter().find_map(|format| Self::parse_as(format, values, bytes, shape))
        })
    }

    fn parse_as(mut format: Format, values: Values, bytes: &'a [u8], shape: Shape) -> Option<Self> {
        const MAGIC: u32 = 0xaf14_3cd8;
        if !shape.spatial {
            format.spatial_numbers = 0;
        }
        let mut parser = Parser { format, values, rest: bytes, pieces: Vec::new() };
        if format.has_magic != bytes.starts_with(&MAGIC.to_ne_bytes()) {
            return None;
        }
        if format.has_magic {
            let _magic_and_sequence_id: [u8; 8] = parser.keep()?;
        }
        for &capacity in shape.caches {
            parser.kv_cache(capacity)?;
        }
        if shape.recurrent {
            parser.recurrent_state()?;
        }
        if !parser.rest.is_empty() {
            return None;
        }
        Some(Self { pieces: parser.pieces, format })
    }

    /// Passes a new state to `emit`, a few bytes at a time. The new state has every cell that
    /// feeding `depth` tokens would leave in use. A position that was saved keeps its own keys and
    /// values, and any other position gets a copy of a saved one's.
    pub fn write(&self, depth: Tokens, mut emit: impl FnMut(&[u8])) {
        // Each `Cells` piece sets these two for the `Tables` pieces that follow it.
        let mut saved_cells = 0;
        let mut cells_to_copy = Vec::new();
        for piece in &self.pieces {
            match piece {
                Piece::Unchanged(bytes) => emit(bytes),
                Piece::LastPosition => emit(&(depth.0 - 1).to_ne_bytes()),
                Piece::Cells { positions, capacity } => {
                    // A sliding window holds only the latest positions. The subtraction stops at 0.
                    let new_positions = (depth - *capacity).0..depth.0;
                    self.write_cells(new_positions.clone(), &mut emit);
                    saved_cells = positions.len();
                    cells_to_copy = choose_saved_cells(positions, new_positions);
                }
                Piece::Tables { data, entry_size } => {
                    for table in data.chunks(saved_cells * entry_size) {
                        for cells in &cells_to_copy {
                            emit(&table[cells.start * entry_size..cells.end * entry_size]);
                        }
                    }
                }
            }
        }
    }

    /// Writes a list of cells with these positions.
    fn write_cells(&self, positions: Range<u32>, emit: &mut impl FnMut(&[u8])) {
        const SEQUENCE_COUNT: u32 = 1;
        const SEQUENCE_ID: u32 = 0;
        const NO_TOKEN: u32 = u32::MAX;

        emit(&(positions.len() as u32).to_ne_bytes());
        for position in positions {
            emit(bytemuck::cast_slice(&[position, SEQUENCE_COUNT]));
            // In text, x and y are both equal to the position.
            let x_y_and_token = [position, position, NO_TOKEN];
            emit(bytemuck::cast_slice(&x_y_and_token[..self.format.spatial_numbers]));
            emit(&SEQUENCE_ID.to_ne_bytes());
        }
    }
}

/// Chooses, for each new position in order, the index of the saved cell whose keys and values it
/// gets. Consecutive indices are joined into ranges, so that they can be copied in one piece.
fn choose_saved_cells(saved_positions: &[u32], new_positions: Range<u32>) -> Vec<Range<usize>> {
    let cell_at: HashMap<u32, usize> = saved_positions.iter().copied().zip(0..).collect();
    let mut ranges: Vec<Range<usize>> = Vec::new();
    for position in new_positions {
        let cell = match cell_at.get(&position) {
            Some(&own_cell) => own_cell,
            None => position as usize % saved_positions.len(),
        };
        match ranges.last_mut() {
            Some(range) if range.end == cell => range.end += 1,
            _ => ranges.push(cell..cell + 1),
        }
    }
    ranges
}

#[cfg(test)]
mod tests {
    /// `scripts/fuzz` finds its tests by this module's name.
    mod fuzz {
        use super::super::*;

        #[test]
        fn saved_states() {
            // This state has two cells in one layer, with V transposed. Every 7 is arbitrary data.
            let numbers: [&[u32]; 8] = [
                &[0xaf14_3cd8, 0], // magic number, sequence id
                &[1, 2],           // streams, cells
                &[0, 1, 0],        // the cell at position 0
                &[1, 1, 0],        // the cell at position 1
                &[1, 1, 0, 0],     // V is transposed, layers, sizes of rotations
                &[0, 4, 0, 7, 7],  // K
                &[0, 4, 1, 7, 7],  // V
                &[1, 1, 7],        // the recurrent state
            ];
            let seed: Vec<u8> = bytemuck::cast_slice(&numbers.concat()).to_vec();
            let shape = Shape { caches: &[Tokens(8)], recurrent: true, spatial: false };
            let file = tempfile::NamedTempFile::new().unwrap();
            crate::fuzzer::survives(file.path(), &[seed], || {
                let bytes = std::fs::read(file.path()).unwrap();
                let Some(state) = State::parse(&bytes, shape) else { return false };
                state.write(Tokens(12), |_| {});
                true
            });
        }
    }
}
