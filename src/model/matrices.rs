//! The matrices that a dense model multiplies by.

use super::ModelFiles;
use super::blueprint::Blueprint;
use crate::error::Result;
use crate::native::gguf::Header;
use crate::native::tensor::{TensorInfo, TensorType};
use crate::record::{Format, Role};
use crate::units::Bytes;

/// A layer's, in the order in which it uses those that it has.
const IN_LAYER: [&str; 8] =
    ["attn_qkv", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"];

#[derive(Clone, Debug, PartialEq)]
pub struct Matrix {
    /// Named as in a GGUF, without the layer.
    pub(crate) tensor: TensorInfo,
    /// Absent for the output head.
    pub layer: Option<u32>,
}

impl Matrix {
    pub fn name(&self) -> &str {
        &self.tensor.name
    }

    /// The length of a row, which is that of the input, and the number of rows.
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
}

impl ModelFiles {
    /// Layer by layer, then the output head. Of experts, it gives one. Safetensors are given as f32.
    #[doc(hidden)]
    pub fn matrices(&self) -> Result<Vec<Matrix>> {
        let mut tensors = Vec::new();
        if self.format == Format::Gguf {
            for shard in &self.weights {
                tensors
                    .extend(Header::read(shard)?.tensors().into_iter().map(|(tensor, _)| tensor));
            }
        } else {
            let parts = Blueprint::of(&self.config()?)?.parts;
            tensors.extend(parts.iter().map(|part| part.stored_as(TensorType::F32)));
        }
        let is_tied = !tensors.iter().any(|tensor| tensor.name == "output.weight");
        let place = |tensor: TensorInfo| {
            let whole = tensor.name.strip_suffix(".weight")?;
            let (layer, name, rank) = match whole.strip_prefix("blk.") {
                None if whole == if is_tied { "token_embd" } else { "output" } => (None, whole, 0),
                rest => {
                    let (layer, name) = rest?.split_once('.')?;
                    let rank =
                        IN_LAYER.iter().position(|it| *it == name.trim_end_matches("_exps"))?;
                    (Some(layer.parse().ok()?), name, rank)
                }
            };
            let shape = tensor.shape.get(..2)?.to_vec();
            let tensor = TensorInfo { name: name.to_owned(), shape, kind: tensor.kind };
            Some(((layer.unwrap_or(u32::MAX), rank), Matrix { tensor, layer }))
        };
        let ordered = std::collections::BTreeMap::from_iter(tensors.into_iter().filter_map(place));
        Ok(ordered.into_values().collect())
    }
}
