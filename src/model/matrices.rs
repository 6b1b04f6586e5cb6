//! Lists the weight matrices that a model multiplies each token by, so that each matmul can be timed.

use std::collections::BTreeMap;

use super::layout::Layout;
use super::local::ModelFiles;
use crate::error::Result;
use crate::native::tensor::{TensorInfo, TensorType};
use crate::record::{Format, Role};
use crate::units::Bytes;

/// The matrices that a layer may have, in the order in which it uses them.
const LAYER_MATRICES: [&str; 8] =
    ["attn_qkv", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"];

/// One weight matrix of a model, without its values.
#[derive(Clone, Debug, PartialEq)]
pub struct Matrix {
    /// The name is that in a GGUF without the layer and the suffix, such as `attn_q`.
    pub(crate) tensor: TensorInfo,
    /// This is `None` for the output head.
    pub layer: Option<u32>,
}

impl Matrix {
    pub fn name(&self) -> &str {
        &self.tensor.name
    }

    /// The widths of the matmul's input and output. These are a row's length and the number of rows.
    pub fn shape(&self) -> (u64, u64) {
        (self.tensor.shape[0], self.tensor.shape[1])
    }

    pub fn bytes(&self) -> Bytes {
        self.tensor.size()
    }

    pub fn role(&self) -> Role {
        match self.layer {
            None => Role::OutputHead,
            Some(_) if self.name().starts_with("ffn") => Role::FeedForward,
            Some(_) => Role::Attention,
        }
    }

    /// Gives `None` for a tensor that is neither a matrix in a layer nor the one named `output_head`.
    fn from_tensor(tensor: &TensorInfo, output_head: &str) -> Option<Self> {
        let mut name = tensor.name.strip_suffix(".weight")?;
        let mut layer = None;
        if name != output_head {
            let (number, name_in_layer) = name.strip_prefix("blk.")?.split_once('.')?;
            name = name_in_layer;
            layer = Some(number.parse().ok()?);
        }
        // A third dimension counts experts, so dropping it leaves the matrix of one expert.
        let shape = tensor.shape.get(..2)?.to_vec();
        Some(Self { tensor: TensorInfo { name: name.to_owned(), shape, kind: tensor.kind }, layer })
    }

    /// Sorts matrices in the order of their use: by layer, and then by their place in
    /// [`LAYER_MATRICES`]. A matrix that is not in that list has no key.
    fn sort_key(&self) -> Option<(u32, usize)> {
        let Some(layer) = self.layer else {
            // The output head comes after all layers.
            return Some((u32::MAX, 0));
        };
        // The experts' matrices have the usual names, with `_exps` added.
        let name = self.name().trim_end_matches("_exps");
        Some((layer, LAYER_MATRICES.iter().position(|known| *known == name)?))
    }
}

impl ModelFiles {
    /// The matrices of each layer in turn, and then the output head. A mixture of experts is listed
    /// as a single expert. The matrices of safetensors are listed as f32, whatever their stored type.
    #[doc(hidden)]
    pub fn matrices(&self) -> Result<Vec<Matrix>> {
        let mut tensors = Vec::new();
        if self.format == Format::Gguf {
            for header in self.gguf_headers()? {
                tensors.extend(header.tensors().into_iter().map(|(tensor, _)| tensor));
            }
        } else {
            tensors = Layout::of(&self.config()?)?.tensor_infos(TensorType::F32);
        }
        // A model with tied embeddings uses its embedding table as the output head.
        let has_own_head = tensors.iter().any(|tensor| tensor.name == "output.weight");
        let output_head = if has_own_head { "output" } else { "token_embd" };

        let mut sorted = BTreeMap::new();
        for tensor in &tensors {
            if let Some(matrix) = Matrix::from_tensor(tensor, output_head)
                && let Some(key) = matrix.sort_key()
            {
                sorted.insert(key, matrix);
            }
        }
        Ok(sorted.into_values().collect())
    }
}
