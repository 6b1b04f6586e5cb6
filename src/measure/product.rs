//! One matrix product by itself, with weights that come from memory as they do in decoding.

use std::time::{Duration, Instant};

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::engine::CandleProducts;
use crate::error::{Error, Result};
use crate::native::product::Products;
use crate::native::tensor::{TensorInfo, TensorType};
use crate::record::EngineKind;
use crate::system::default_threads;
use crate::units::{Bytes, Tokens};

/// Small products are run several at a time, as in a graph, up to these bytes of weights.
const GROUP: u64 = 4 << 20;
/// Distinct rows of weights, which repeat.
const ROWS: u64 = 64;

/// A matrix of `rows` rows of `columns` weights, times `tokens` vectors.
#[derive(Clone, Debug)]
pub struct Product {
    pub engine: EngineKind,
    /// By ggml's name, such as `q4_0`.
    pub weight_type: String,
    pub columns: u64,
    pub rows: u64,
    pub tokens: Tokens,
    /// The matrix is copied until the copies take this much, and they are used in turn.
    pub rotation: Bytes,
}

enum Backend {
    Ggml(Products),
    Candle(CandleProducts),
}

pub struct ProductRig {
    backend: Backend,
    /// Groups, and products in each.
    copies: (usize, usize),
    next: usize,
}

impl Product {
    fn matrix(&self) -> Result<TensorInfo> {
        let (kind, columns, rows) =
            (self.weight_type.parse::<TensorType>()?, self.columns, self.rows);
        if !columns.is_multiple_of(kind.block_length())
            || [columns, rows, self.tokens.0.into()].contains(&0)
        {
            return Err(Error::Unsupported(format!("{kind} cannot hold {rows} rows of {columns}")));
        }
        Ok(TensorInfo { name: String::new(), shape: vec![columns, rows], kind })
    }

    /// Of one copy.
    pub fn bytes(&self) -> Result<Bytes> {
        Ok(self.matrix()?.size())
    }

    /// Runs every copy once, and checks the result against plain arithmetic.
    pub fn open(&self) -> Result<ProductRig> {
        let (matrix, mut rng) = (self.matrix()?, SmallRng::seed_from_u64(0));
        let mut draw = |rows: u64| {
            Vec::from_iter((0..rows * self.columns).map(|_| rng.random_range(-1.0..1.0)))
        };
        let (values, input): (Vec<f32>, Vec<f32>) = (draw(ROWS), draw(self.tokens.0.into()));
        let size = matrix.size().0;
        let mut weights = matrix.kind.encode(&values).repeat(self.rows.div_ceil(ROWS) as usize);
        weights.truncate(size as usize);

        let each = GROUP.min(self.rotation.0).div_ceil(size).max(1);
        let copies = (self.rotation.0.div_ceil(each * size).max(1) as usize, each as usize);
        let backend = match self.engine {
            EngineKind::Llama => {
                Backend::Ggml(Products::new(&matrix, &weights, &input, copies, default_threads())?)
            }
            EngineKind::Candle => Backend::Candle(CandleProducts::new(
                &matrix,
                &weights,
                &input,
                copies,
                default_threads(),
            )?),
        };
        let mut rig = ProductRig { backend, copies, next: 0 };
        (0..copies.0).try_for_each(|_| rig.time().map(drop))?;

        let found = match &rig.backend {
            Backend::Ggml(products) => products.result(),
            Backend::Candle(products) => products.result()?,
        };
        let dot =
            |row: &[f32]| row.iter().zip(&input).map(|(weight, value)| weight * value).sum::<f32>();
        let pairs =
            values.chunks(self.columns as usize).map(dot).zip(found).take(self.rows as usize);
        let (error, size) = pairs.fold((0.0, 0.0), |(error, size), (exact, found)| {
            (error + (exact - found).powi(2), size + exact * exact)
        });
        // Even two-bit weights stay well within this.
        (error < 0.5 * size)
            .then_some(rig)
            .ok_or_else(|| Error::Check("the product is wrong".into()))
    }
}

impl ProductRig {
    /// The time of one product, as the mean over the next group of copies.
    pub fn time(&mut self) -> Result<Duration> {
        self.next = (self.next + 1) % self.copies.0;
        let clock = Instant::now();
        match &mut self.backend {
            Backend::Ggml(products) => products.compute(self.next),
            Backend::Candle(products) => products.compute(self.next),
        }?;
        Ok(clock.elapsed() / self.copies.1 as u32)
    }
}
