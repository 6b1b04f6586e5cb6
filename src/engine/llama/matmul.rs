//! Offers the matmuls of ggml, llama.cpp's tensor library, through the trait that all engines share.

use crate::engine::matmul::Matmuls;
use crate::error::Result;
use crate::native::matmul::GgmlMatmuls;

impl Matmuls for GgmlMatmuls {
    fn compute(&mut self, group: usize) -> Result<()> {
        self.compute_graph(group)
    }

    fn result(&self) -> Result<Vec<f32>> {
        Ok(self.read_output())
    }
}
