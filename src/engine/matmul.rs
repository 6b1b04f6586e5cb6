//! The trait through which a benchmark runs an engine's matmul kernels, outside any model.

pub use crate::native::matmul::MatmulSetup;

use crate::error::Result;

/// Several groups of copies of one weight matrix, each ready to be multiplied by the same input.
pub trait Matmuls {
    /// Multiplies the input by every copy in the group with this index.
    fn compute(&mut self, group: usize) -> Result<()>;

    /// Returns the output of the latest matmul. For each token, it has one value per matrix row.
    fn result(&self) -> Result<Vec<f32>>;
}
