//! Times a single matmul, outside any model.
//!
//! In decode, every matmul reads its weights from main memory. One matrix that is multiplied again and
//! again would stay in the CPU's caches and seem too fast, so many copies of it are used in turn.

use std::time::{Duration, Instant};

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::engine::{self, MatmulSetup, Matmuls};
use crate::error::{Error, Result};
use crate::native::tensor::{TensorInfo, TensorType};
use crate::record::EngineKind;
use crate::system::default_threads;
use crate::units::{Bytes, Tokens};

/// Small matmuls run in groups with about this many bytes of weights. As in a model's graph, they
/// then share the cost of starting the threads.
const GROUP_BYTES: u64 = 4 << 20;
/// Quantizing is slow, so only this many rows are random. The rest of the matrix repeats them.
const DISTINCT_ROWS: u64 = 64;
/// The squared error of a result must be below this share of the exact result's squared length. Even
/// two-bit weights stay well below it.
const MAX_SQUARED_ERROR: f32 = 0.5;

/// The multiplication of a matrix of `rows` by `columns` weights with one vector for each token.
#[derive(Clone, Debug)]
pub struct Matmul {
    pub engine: EngineKind,
    /// ggml's name for the type of the weights, such as `q4_0`.
    pub weight_type: String,
    pub columns: u64,
    pub rows: u64,
    pub tokens: Tokens,
    /// The matrix is copied until all copies together take at least this much memory.
    pub working_set: Bytes,
}

/// The copies of a [`Matmul`]'s matrix, allocated and ready to be timed.
pub struct MatmulRig {
    matmuls: Box<dyn Matmuls>,
    groups: usize,
    copies_per_group: usize,
    /// The index of the group that ran last.
    current_group: usize,
}

impl Matmul {
    fn matrix(&self) -> Result<TensorInfo> {
        let &Self { columns, rows, tokens, .. } = self;
        let kind: TensorType = self.weight_type.parse()?;
        let is_empty = columns == 0 || rows == 0 || tokens == Tokens::ZERO;
        // A quantized row consists of whole blocks.
        if is_empty || !columns.is_multiple_of(kind.block_length()) {
            return Err(Error::Unsupported(format!("{kind} cannot hold {rows} rows of {columns}")));
        }
        Ok(TensorInfo { name: String::new(), shape: vec![columns, rows], kind })
    }

    /// Returns the size of one copy of the matrix, or fails if the weight type cannot have this shape.
    pub fn bytes(&self) -> Result<Bytes> {
        Ok(self.matrix()?.size())
    }

    /// Allocates the copies, runs each of them once, and checks the result against plain arithmetic.
    pub fn open(&self) -> Result<MatmulRig> {
        let matrix = self.matrix()?;
        let matrix_bytes = matrix.size().0;
        let mut rng = SmallRng::seed_from_u64(0);
        let distinct_rows = random_values(&mut rng, DISTINCT_ROWS * self.columns);
        let input = random_values(&mut rng, u64::from(self.tokens.0) * self.columns);
        let repeats = self.rows.div_ceil(DISTINCT_ROWS) as usize;
        let mut weights = matrix.kind.encode(&distinct_rows).repeat(repeats);
        weights.truncate(matrix_bytes as usize);

        let copies_per_group = GROUP_BYTES.min(self.working_set.0).div_ceil(matrix_bytes).max(1);
        let groups = self.working_set.0.div_ceil(copies_per_group * matrix_bytes).max(1);
        let setup = MatmulSetup {
            matrix: &matrix,
            weights: &weights,
            input: &input,
            groups: groups as usize,
            copies_per_group: copies_per_group as usize,
            threads: default_threads(),
        };
        let mut rig = MatmulRig {
            matmuls: engine::matmuls(self.engine, &setup)?,
            groups: setup.groups,
            copies_per_group: setup.copies_per_group,
            current_group: 0,
        };
        for _ in 0..groups {
            rig.time()?;
        }
        self.check_result(&distinct_rows, &input, &rig.matmuls.result()?)?;
        Ok(rig)
    }

    /// Compares the first token's outputs with dot products of the rows before they were quantized.
    fn check_result(&self, distinct_rows: &[f32], input: &[f32], result: &[f32]) -> Result<()> {
        let rows = distinct_rows.chunks(self.columns as usize).take(self.rows as usize);
        let mut squared_error = 0.0;
        let mut squared_length = 0.0;
        for (row, found) in rows.zip(result) {
            let exact: f32 = row.iter().zip(input).map(|(weight, value)| weight * value).sum();
            squared_error += (exact - found).powi(2);
            squared_length += exact * exact;
        }
        if squared_error < MAX_SQUARED_ERROR * squared_length {
            Ok(())
        } else {
            Err(Error::Check("the matmul is wrong".into()))
        }
    }
}

fn random_values(rng: &mut SmallRng, count: u64) -> Vec<f32> {
    (0..count).map(|_| rng.random_range(-1.0..1.0)).collect()
}

impl MatmulRig {
    /// Runs the next group of copies, and returns the mean time of one matmul in that group.
    pub fn time(&mut self) -> Result<Duration> {
        self.current_group = (self.current_group + 1) % self.groups;
        let clock = Instant::now();
        self.matmuls.compute(self.current_group)?;
        Ok(clock.elapsed() / self.copies_per_group as u32)
    }
}
