//! Runs candle's CPU matmul kernels outside any model, for a benchmark of single matmuls.

use candle_core::quantized::{GgmlDType, QMatMul, ggml_file};
use candle_core::{DType, Device, Module, Tensor};

use super::error::engine_error;
use super::threads::use_threads;
use crate::engine::matmul::{MatmulSetup, Matmuls};
use crate::error::{Error, Result};
use crate::native::tensor::TensorType;

pub struct CandleMatmuls {
    groups: Vec<Group>,
    input: Tensor,
    /// The output of the latest matmul.
    output: Tensor,
}

/// The copies of the weight matrix that one call of `compute` multiplies by.
struct Group {
    matrices: Vec<QMatMul>,
}

impl CandleMatmuls {
    pub fn new(setup: &MatmulSetup) -> Result<Self> {
        use_threads(setup.threads)?;
        let weight_type = candle_type(setup.matrix.kind)?;
        Self::allocate(setup, weight_type).map_err(engine_error)
    }

    fn allocate(setup: &MatmulSetup, weight_type: GgmlDType) -> candle_core::Result<Self> {
        let columns = setup.matrix.shape[0] as usize;
        let rows = setup.matrix.shape[1] as usize;
        let mut groups = Vec::new();
        for _ in 0..setup.groups {
            let mut matrices = Vec::new();
            for _ in 0..setup.copies_per_group {
                let shape = vec![rows, columns];
                let copy =
                    ggml_file::qtensor_from_ggml(weight_type, setup.weights, shape, &Device::Cpu)?;
                matrices.push(QMatMul::from_qtensor(copy)?);
            }
            groups.push(Group { matrices });
        }
        let tokens = setup.input.len() / columns;
        Ok(Self {
            groups,
            input: Tensor::from_slice(setup.input, (tokens, columns), &Device::Cpu)?,
            output: Tensor::zeros(0, DType::F32, &Device::Cpu)?,
        })
    }
}

/// Finds candle's name for one of ggml's weight types. The 16-bit types are left out, because candle
/// would widen such weights to f32 and so time another kernel than the one asked for.
fn candle_type(ggml_type: TensorType) -> Result<GgmlDType> {
    match ggml_type.to_string().to_lowercase().as_str() {
        "f32" => Ok(GgmlDType::F32),
        "q4_0" => Ok(GgmlDType::Q4_0),
        "q4_1" => Ok(GgmlDType::Q4_1),
        "q5_0" => Ok(GgmlDType::Q5_0),
        "q5_1" => Ok(GgmlDType::Q5_1),
        "q8_0" => Ok(GgmlDType::Q8_0),
        "q2_k" => Ok(GgmlDType::Q2K),
        "q3_k" => Ok(GgmlDType::Q3K),
        "q4_k" => Ok(GgmlDType::Q4K),
        "q5_k" => Ok(GgmlDType::Q5K),
        "q6_k" => Ok(GgmlDType::Q6K),
        _ => Err(Error::Unsupported(format!("candle has no {ggml_type} matmul"))),
    }
}

impl Matmuls for CandleMatmuls {
    fn compute(&mut self, group: usize) -> Result<()> {
        for matrix in &self.groups[group].matrices {
            self.output = matrix.forward(&self.input).map_err(engine_error)?;
        }
        Ok(())
    }

    fn result(&self) -> Result<Vec<f32>> {
        let values = self.output.flatten_all().map_err(engine_error)?;
        values.to_vec1().map_err(engine_error)
    }
}
