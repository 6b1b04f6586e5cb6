//! Random weights, scaled so that activations stay finite and tokens spread evenly over the experts.

use std::collections::HashMap;
use std::io::{self, Write};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

use crate::model::layout::{Role, TensorSpec};
use crate::native::tensor::TensorType;

/// Quantizing billions of values would take long. So only a pool of this many is drawn and quantized,
/// and any larger tensor is put together from random pieces of that pool.
const POOL_VALUES: u64 = 1 << 17;
/// A piece of a pool is one quantized block, but at least this many values.
const MIN_PIECE_VALUES: u64 = 32;
/// Pieces are collected into a buffer of about this size before they are written.
const BUFFER_BYTES: usize = 1 << 20;

/// Embeddings have a standard deviation of 1, and all layers together add only about this much to the
/// residual stream. A router of experts then sees mostly the token itself. With more, it would see
/// what all tokens have in common, and send them all to the same experts.
const ADDED_BY_ALL_LAYERS: f32 = 0.2;

/// A normal distribution.
#[derive(Clone, Copy)]
struct Normal {
    mean: f32,
    deviation: f32,
}

impl Normal {
    /// Draws `count` values, and encodes them as the bytes of a tensor of type `kind`.
    fn draw(self, count: u64, kind: TensorType, rng: &mut ChaCha8Rng) -> Vec<u8> {
        let draw_one = |_| self.mean + self.deviation * rng.sample::<f32, _>(StandardNormal);
        kind.encode(&Vec::from_iter((0..count).map(draw_one)))
    }
}

/// All tensors with the same type and standard deviation share one pool.
#[derive(PartialEq, Eq, Hash)]
struct PoolKey {
    kind: TensorType,
    deviation_bits: u32,
}

pub struct RandomWeights {
    rng: ChaCha8Rng,
    layers: u32,
    pools: HashMap<PoolKey, Vec<u8>>,
}

impl RandomWeights {
    pub fn new(seed: u64, layers: u32) -> Self {
        Self { rng: ChaCha8Rng::seed_from_u64(seed), layers, pools: HashMap::new() }
    }

    pub fn write_for_gguf(
        &mut self,
        tensor: &TensorSpec,
        kind: TensorType,
        sink: &mut impl Write,
    ) -> io::Result<()> {
        if let Role::Constant(values) = &tensor.role {
            return sink.write_all(&kind.encode(values));
        }
        self.write_random(self.distribution(tensor), tensor.elements(), kind, sink)
    }

    /// A checkpoint's values lack the offset that conversion to a GGUF adds.
    pub fn write_for_checkpoint(
        &mut self,
        tensor: &TensorSpec,
        kind: TensorType,
        sink: &mut impl Write,
    ) -> io::Result<()> {
        let mut distribution = self.distribution(tensor);
        distribution.mean -= tensor.offset;
        self.write_random(distribution, tensor.elements(), kind, sink)
    }

    fn distribution(&self, tensor: &TensorSpec) -> Normal {
        // With this deviation, a matrix's outputs are about as large as its inputs.
        let unit_gain = (tensor.shape[0] as f32).sqrt().recip();
        // The layers' results are independent, so their sum grows as the root of their number.
        let added_by_layer = ADDED_BY_ALL_LAYERS / (self.layers as f32).sqrt();
        let (mean, deviation) = match tensor.role {
            Role::Embedding => (0.0, 1.0),
            Role::Matrix | Role::F32Matrix => (0.0, unit_gain),
            Role::OutputMatrix => (0.0, unit_gain * added_by_layer),
            Role::Norm => (1.0, 0.1),
            Role::OutputNorm => (added_by_layer, 0.1 * added_by_layer),
            // Without random signs here, a model with tied embeddings would only repeat its input.
            Role::FinalNorm => (0.0, unit_gain),
            Role::Bias => (0.0, 0.1 * added_by_layer),
            Role::Constant(_) => unreachable!("{} is not random", tensor.name),
        };
        Normal { mean, deviation }
    }

    fn write_random(
        &mut self,
        distribution: Normal,
        count: u64,
        kind: TensorType,
        sink: &mut impl Write,
    ) -> io::Result<()> {
        let rng = &mut self.rng;
        // All pools have a mean of zero.
        if count <= POOL_VALUES || distribution.mean != 0.0 {
            return sink.write_all(&distribution.draw(count, kind, rng));
        }
        let key = PoolKey { kind, deviation_bits: distribution.deviation.to_bits() };
        let pool =
            self.pools.entry(key).or_insert_with(|| distribution.draw(POOL_VALUES, kind, rng));
        let piece_bytes = kind.size_of(kind.block_length().max(MIN_PIECE_VALUES)).0 as usize;
        let pieces_in_pool = (pool.len() / piece_bytes) as u32;

        let mut bytes_left = kind.size_of(count).0 as usize;
        let mut buffer = Vec::new();
        while bytes_left > 0 {
            buffer.clear();
            while buffer.len() < bytes_left.min(BUFFER_BYTES) {
                let start = (rng.random::<u32>() % pieces_in_pool) as usize * piece_bytes;
                buffer.extend_from_slice(&pool[start..start + piece_bytes]);
            }
            buffer.truncate(bytes_left);
            sink.write_all(&buffer)?;
            bytes_left -= buffer.len();
        }
        Ok(())
    }
}
