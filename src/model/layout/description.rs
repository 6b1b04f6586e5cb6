//! The types that describe a model's layout: its GGUF metadata, and its tensors without their values.

use crate::native::gguf::Value;
use crate::native::quantizer::{ModelShape, Quant};
use crate::native::tensor::{TensorInfo, TensorType};

/// ggml's `GGML_QNT_VERSION`, the version of its quantized block formats.
const QUANTIZATION_VERSION: u32 = 2;

/// What a tensor does. This decides whether it can be quantized, and how large its random values are.
#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    /// A matrix with a row for each token: the embedding table or the output head.
    Embedding,
    Matrix,
    /// The last matrix of a block, whose result is added to the residual stream.
    OutputMatrix,
    /// A matrix that is never quantized: a router of experts, or a convolution's kernel.
    F32Matrix,
    Norm,
    /// A norm at the end of a block, whose result is added to the residual stream.
    OutputNorm,
    /// The norm before the output head.
    FinalNorm,
    Bias,
    /// The tensor has these values, which are not learned but follow from the config.
    Constant(Vec<f32>),
}

/// One tensor of a model, without its values.
#[derive(Clone, Debug)]
pub struct TensorSpec {
    /// The name in a GGUF, such as `blk.0.attn_q.weight`.
    pub name: String,
    /// The layer that the tensor belongs to, if any.
    pub layer: Option<u32>,
    /// The dimensions in ggml's order, which starts with the length of a row.
    pub shape: Vec<u64>,
    pub role: Role,
    /// The name in a safetensors checkpoint. Constants have none, nor has any tensor of a family
    /// that we do not convert.
    pub checkpoint_name: Option<String>,
    /// The tensor's number of heads, if conversion must reorder the rows within each of them.
    /// RoPE rotates a head's values in pairs. `transformers` pairs the first half with the second,
    /// whereas llama.cpp's llama pairs neighbours.
    pub interleave_heads: Option<u32>,
    /// A GGUF holds the checkpoint's values plus this.
    pub offset: f32,
}

impl TensorSpec {
    pub fn is_quantizable(&self) -> bool {
        matches!(self.role, Role::Embedding | Role::Matrix | Role::OutputMatrix)
    }

    /// The number of values. It saturates, since a config may imply absurd shapes.
    pub fn elements(&self) -> u64 {
        self.shape.iter().fold(1, |count, &length| length.saturating_mul(count))
    }
}

/// The metadata and the tensors of a model's GGUF, apart from its tokenizer.
pub struct Layout {
    /// The sizes by which llama.cpp's quantizer chooses each tensor's type.
    pub shape: ModelShape,
    pub vocab_size: u32,
    /// The tensors, in the order in which llama.cpp's quantizer visits them.
    pub tensors: Vec<TensorSpec>,
    /// The keys that start with the architecture's name, such as `llama.block_count`.
    pub(super) architecture_metadata: Vec<(String, Value)>,
}

impl Layout {
    pub fn metadata(&self, quant: Quant) -> Vec<(String, Value)> {
        let mut metadata = vec![
            ("general.architecture".to_owned(), Value::Text(self.shape.architecture.clone())),
            ("general.file_type".to_owned(), Value::U32(quant.file_type())),
            ("general.quantization_version".to_owned(), Value::U32(QUANTIZATION_VERSION)),
        ];
        metadata.extend_from_slice(&self.architecture_metadata);
        metadata
    }

    /// The tensors as a GGUF lists them. The quantizable ones get `matrix_type`, and the rest f32.
    pub fn tensor_infos(&self, matrix_type: TensorType) -> Vec<TensorInfo> {
        let mut infos = Vec::new();
        for tensor in &self.tensors {
            let kind = if tensor.is_quantizable() { matrix_type } else { TensorType::F32 };
            infos.push(TensorInfo { name: tensor.name.clone(), shape: tensor.shape.clone(), kind });
        }
        infos
    }
}
