//! Lays out a sequence's saved state again, for another depth.
//!
//! The format is that of `llama_kv_cache::state_write` in the pinned version: a section for each
//! KV cache, then the recurrent state if there is one.

use std::collections::HashMap;
use std::ops::Range;

use crate::units::Tokens;

/// What a saved state holds, which its bytes do not say.
#[derive(Clone, Copy)]
pub struct Shape<'a> {
    /// The cells of each cache: the whole context, or the ring of a sliding window.
    pub caches: &'a [Tokens],
    pub recurrent: bool,
    /// Cells carry x, y and a token beside their position.
    pub spatial: bool,
}

pub struct State<'a> {
    pieces: Vec<Piece<'a>>,
    spatial: bool,
}

enum Piece<'a> {
    Unchanged(&'a [u8]),
    /// Starts a cache: the position of each saved cell, and the most cells that it holds.
    Cells {
        positions: Vec<u32>,
        capacity: Tokens,
    },
    /// Tables that each have an entry of `width` bytes for every cell.
    Tables {
        data: &'a [u8],
        width: usize,
    },
    LastPosition,
}

struct Parser<'a> {
    rest: &'a [u8],
    pieces: Vec<Piece<'a>>,
}

impl<'a> Parser<'a> {
    fn skip(&mut self, length: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..length)
    }

    fn number(&mut self) -> Option<u32> {
        Some(u32::from_ne_bytes(self.skip(4)?.try_into().ok()?))
    }

    fn keep<const N: usize>(&mut self) -> Option<[u8; N]> {
        let bytes = self.skip(N)?;
        self.pieces.push(Piece::Unchanged(bytes));
        bytes.try_into().ok()
    }

    fn keep_number(&mut self) -> Option<usize> {
        self.keep().map(|bytes| u32::from_ne_bytes(bytes) as usize)
    }

    fn cache(&mut self, capacity: Tokens, spatial: bool) -> Option<()> {
        // Each sequence has a stream of its own, and the others are saved as empty.
        for _ in 0..self.keep_number()? {
            if self.rest.starts_with(&[0; 4]) {
                self.keep_number()?;
            } else {
                self.stream(capacity, spatial)?;
            }
        }
        Some(())
    }

    fn stream(&mut self, capacity: Tokens, spatial: bool) -> Option<()> {
        let cells = self.number()? as usize;
        let mut cell = |_| {
            let (position, owners) = (self.number()?, self.number()?);
            self.skip(if spatial { 16 } else { 4 })?;
            (owners == 1).then_some(position)
        };
        let positions = (0..cells).map(&mut cell).collect::<Option<_>>()?;
        self.pieces.push(Piece::Cells { positions, capacity });

        let (values_are_transposed, layers) = (self.keep_number()? == 1, self.keep_number()?);
        let _rotations: [u8; 8] = self.keep()?;
        for is_transposed in [false, values_are_transposed] {
            for _ in 0..layers {
                let _type = self.keep_number()?;
                let (width, tables) = match is_transposed {
                    true => (self.keep_number()?, self.keep_number()?),
                    false => (u64::from_ne_bytes(self.keep()?) as usize, 1),
                };
                let data = self
                    .skip(width.checked_mul(tables)?.checked_mul(cells)?)
                    .filter(|data| !data.is_empty())?;
                self.pieces.push(Piece::Tables { data, width });
            }
        }
        Some(())
    }
}

impl<'a> State<'a> {
    /// `None` if the bytes are not exactly of this shape.
    pub fn parse(bytes: &'a [u8], shape: Shape) -> Option<Self> {
        let mut parser = Parser { rest: bytes, pieces: Vec::new() };
        let _magic_and_sequence: [u8; 8] = parser.keep()?;
        for &capacity in shape.caches {
            parser.cache(capacity, shape.spatial)?;
        }
        if shape.recurrent {
            parser.keep_number().filter(|&cells| cells == 1)?;
            parser.number()?;
            parser
                .pieces
                .extend([Piece::LastPosition, Piece::Unchanged(std::mem::take(&mut parser.rest))]);
        }
        parser.rest.is_empty().then_some(Self { pieces: parser.pieces, spatial: shape.spatial })
    }

    /// Emits the state with every cell in use that feeding `depth` tokens would leave in use.
    /// A position keeps its own row if it was saved, and otherwise borrows another's.
    pub fn write(&self, depth: Tokens, mut emit: impl FnMut(&[u8])) {
        let (mut runs, mut saved): (Vec<Range<usize>>, _) = (Vec::new(), 0);
        for piece in &self.pieces {
            match piece {
                Piece::Unchanged(bytes) => emit(bytes),
                Piece::LastPosition => emit(&(depth.0 - 1).to_ne_bytes()),
                Piece::Cells { positions, capacity } => {
                    let rows: HashMap<u32, usize> = positions.iter().copied().zip(0..).collect();
                    let wanted = (depth - *capacity).0..depth.0;
                    (runs, saved) = (Vec::new(), positions.len());
                    emit(&(wanted.len() as u32).to_ne_bytes());
                    for position in wanted {
                        // The position, one owner, perhaps x, y and no token, and the owner.
                        let (plain, spatial) =
                            ([position, 1, 0], [position, 1, position, position, u32::MAX, 0]);
                        emit(bytemuck::cast_slice(if self.spatial {
                            &spatial[..]
                        } else {
                            &plain[..]
                        }));
                        let row = rows.get(&position).copied().unwrap_or(position as usize % saved);
                        match runs.last_mut() {
                            Some(run) if run.end == row => run.end += 1,
                            _ => runs.push(row..row + 1),
                        }
                    }
                }
                Piece::Tables { data, width } => {
                    for table in data.chunks(saved * width) {
                        runs.iter()
                            .for_each(|run| emit(&table[run.start * width..run.end * width]));
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod damage {
    use super::*;

    #[test]
    fn saved_states() {
        // Two cells in one layer, with V transposed, and then a recurrent state.
        let cache =
            [0u32, 0, 1, 2, 0, 1, 0, 1, 1, 0, 1, 1, 0, 0, 0, 4, 0, 7, 7, 0, 4, 1, 7, 7, 1, 1, 7];
        let (seed, file) =
            (cache.map(u32::to_ne_bytes).concat(), tempfile::NamedTempFile::new().unwrap());
        crate::fuzzer::survives(file.path(), &[seed], || {
            let (bytes, shape) = (
                std::fs::read(file.path()).unwrap(),
                Shape { caches: &[Tokens(8)], recurrent: true, spatial: false },
            );
            State::parse(&bytes, shape).map(|state| state.write(Tokens(12), |_| {})).is_some()
        });
    }
}
