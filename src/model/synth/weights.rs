//! Random weights that keep activations finite and routing even.

use std::collections::HashMap;
use std::io::{self, Write};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

use crate::model::blueprint::{Part, Role};
use crate::native::tensor::TensorType;

/// Values that are really quantized for each type and spread. Larger tensors reuse their blocks.
const POOL: u64 = 1 << 17;

/// All layers together add about this much to an embedding of size 1. So a router sees mostly
/// the token, and no direction that all tokens share.
const BRANCH: f32 = 0.2;

pub struct RandomWeights {
    rng: ChaCha8Rng,
    layers: u32,
    pools: HashMap<(TensorType, u32), Vec<u8>>,
}

impl RandomWeights {
    pub fn new(seed: u64, layers: u32) -> Self {
        Self { rng: ChaCha8Rng::seed_from_u64(seed), layers, pools: HashMap::new() }
    }

    /// Writes the part's values, less `offset`.
    pub fn write(
        &mut self,
        part: &Part,
        kind: TensorType,
        offset: f32,
        sink: &mut impl Write,
    ) -> io::Result<()> {
        let preserving = (part.shape[0] as f32).sqrt().recip();
        let branch = BRANCH / (self.layers as f32).sqrt();
        let (mean, spread) = match &part.role {
            Role::Constant(values) => return sink.write_all(&kind.encode(values)),
            Role::Embedding => (0.0, 1.0),
            // The final norm has random signs, or a tied head would always repeat its input.
            Role::Matrix | Role::Exact | Role::FinalNorm => (0.0, preserving),
            Role::Output => (0.0, preserving * branch),
            Role::Norm => (1.0, 0.1),
            Role::OutputNorm => (branch, 0.1 * branch),
            Role::Bias => (0.0, 0.1 * branch),
        };
        let Self { rng, pools, .. } = self;
        let mut draw = |count: u64| {
            let values =
                (0..count).map(|_| mean - offset + spread * rng.sample::<f32, _>(StandardNormal));
            kind.encode(&values.collect::<Vec<_>>())
        };
        let count: u64 = part.shape.iter().product();
        if count <= POOL || mean != offset {
            return sink.write_all(&draw(count));
        }
        let pool = pools.entry((kind, spread.to_bits())).or_insert_with(|| draw(POOL));
        let run = kind.size_of(kind.block_length().max(32)).0 as usize;
        let runs = (pool.len() / run) as u32;
        let mut left = kind.size_of(count).0 as usize;
        let mut chunk = Vec::new();
        while left > 0 {
            chunk.clear();
            while chunk.len() < left.min(1 << 20) {
                chunk
                    .extend_from_slice(&pool[(rng.random::<u32>() % runs) as usize * run..][..run]);
            }
            chunk.truncate(left);
            sink.write_all(&chunk)?;
            left -= chunk.len();
        }
        Ok(())
    }
}
