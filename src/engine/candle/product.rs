//! Matrix products on candle, outside any model.

use candle_core::quantized::{GgmlDType, QMatMul, ggml_file};
use candle_core::{DType, Device, Module, Tensor};

use super::error::failed;
use crate::error::{Error, Result};
use crate::native::tensor::TensorInfo;

pub struct Products {
    /// In groups that are run together.
    copies: Vec<Vec<QMatMul>>,
    input: Tensor,
    result: Tensor,
}

impl Products {
    /// `copies` is the number of groups, and of products in each.
    pub fn new(
        matrix: &TensorInfo,
        weights: &[u8],
        input: &[f32],
        copies: (usize, usize),
        threads: u32,
    ) -> Result<Self> {
        use GgmlDType::*;
        super::use_threads(threads)?;
        let spelled = |name: String| name.to_lowercase().replace('_', "");
        // It would widen 16-bit weights to f32.
        let kinds = [F32, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K];
        let kind = kinds
            .into_iter()
            .find(|kind| spelled(format!("{kind:?}")) == spelled(matrix.kind.to_string()));
        let kind = kind
            .ok_or_else(|| Error::Unsupported(format!("candle has no {} product", matrix.kind)))?;
        let (columns, rows) = (matrix.shape[0] as usize, matrix.shape[1] as usize);
        let make = || {
            let copy = |_| {
                QMatMul::from_qtensor(ggml_file::qtensor_from_ggml(
                    kind,
                    weights,
                    vec![rows, columns],
                    &Device::Cpu,
                )?)
            };
            Ok(Self {
                copies: (0..copies.0)
                    .map(|_| (0..copies.1).map(copy).collect())
                    .collect::<candle_core::Result<_>>()?,
                input: Tensor::from_slice(input, (input.len() / columns, columns), &Device::Cpu)?,
                result: Tensor::zeros(0, DType::F32, &Device::Cpu)?,
            })
        };
        make().map_err(failed)
    }

    pub fn compute(&mut self, group: usize) -> Result<()> {
        for matrix in &self.copies[group] {
            self.result = matrix.forward(&self.input).map_err(failed)?;
        }
        Ok(())
    }

    pub fn result(&self) -> Result<Vec<f32>> {
        self.result.flatten_all().and_then(|values| values.to_vec1()).map_err(failed)
    }
}
