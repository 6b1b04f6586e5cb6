//! Which model was measured, and what its files say about it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::choices::Format;
use crate::units::{Bytes, Sha256, Tokens};

/// The identity of a model that was measured.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct ModelInfo {
    /// The path or the hub name that the user gave.
    pub name: String,
    /// The hash of the weights file. For a model in several shards, it is the hash of a text that
    /// has each shard's hex digest in order, each followed by a newline.
    pub sha256: Sha256,
    pub origin: Option<Origin>,
    /// The total size of its weights files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file_bytes: Option<Bytes>,
    #[serde(flatten)]
    pub facts: ModelFacts,
}

impl ModelInfo {
    /// Returns the part of the name after the last slash, which for a path is the file's name.
    pub fn short_name(&self) -> &str {
        self.name.rsplit(['/', '\\']).find(|part| !part.is_empty()).unwrap_or(&self.name)
    }
}

/// The commit of a Hugging Face repository that a model came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Origin {
    pub repository: String,
    pub revision: String,
}

/// What the headers of a model's files say.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct ModelFacts {
    pub format: Format,
    pub architecture: String,
    /// The quantization that the file declares. `tensor_types` tells what the file really holds.
    pub quant: String,
    pub n_params: u64,
    /// For each tensor type, such as `q4_0`, the bytes of weights that have that type.
    pub tensor_types: BTreeMap<String, Bytes>,
    /// The context length that the model was trained for.
    pub trained_context: Option<Tokens>,
    /// Whether it is a mixture of experts.
    pub has_experts: bool,
    /// Whether its weights are random. Such a model's rates and memory are meaningful, but its
    /// output is not.
    pub synthetic: bool,
    /// This is set if a synthetic model has only some of the real model's layers. Its rates and its
    /// memory are then not those of the real model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cut: Option<LayerCut>,
}

impl ModelFacts {
    /// Returns `name` as outputs show it: with the mark `(synthetic)` if the weights are random.
    pub(crate) fn marked(&self, name: &str) -> String {
        if self.synthetic { marked_synthetic(name, self.cut) } else { name.to_owned() }
    }

    /// Returns a text such as `2 of 80 layers`, if layers were left out.
    pub(crate) fn cut_text(&self) -> Option<String> {
        self.cut.map(|cut| cut.to_string())
    }

    /// Returns the size of all tensors, which is the size of the files without their headers.
    pub fn weight_bytes(&self) -> Bytes {
        self.tensor_types.values().copied().sum()
    }

    /// Names the tensor types that hold at least 1% of the bytes, largest first: `q4_0+q8_0`.
    pub fn types(&self) -> String {
        let one_percent = Bytes(self.weight_bytes().0 / 100);
        let mut names = Vec::new();
        for (name, &bytes) in &self.tensor_types {
            if bytes >= one_percent {
                names.push(name.as_str());
            }
        }
        names.sort_by_key(|&name| Reverse(self.tensor_types[name]));
        names.join("+")
    }

    /// Returns the mean size of a weight in bits, over all tensors.
    pub fn bits_per_weight(&self) -> f64 {
        self.weight_bytes().0 as f64 * 8.0 / self.n_params as f64
    }
}

/// How many of a model's layers `synth --layers` kept. It prints as `2 of 80 layers`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct LayerCut {
    pub layers: u32,
    /// The number of layers in the real model. It is absent if the cut is known only from a
    /// manifest that does not give this number.
    pub source_layers: Option<u32>,
}

impl std::fmt::Display for LayerCut {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.source_layers {
            Some(all) => write!(f, "{} of {all} layers", self.layers),
            None => write!(f, "{} of an unknown number of layers", self.layers),
        }
    }
}

/// Marks a synthetic model's name as every output does: `m.gguf (synthetic, 2 of 80 layers)`.
pub(crate) fn marked_synthetic(name: &str, cut: Option<LayerCut>) -> String {
    match cut {
        Some(cut) => format!("{name} (synthetic, {cut})"),
        None => format!("{name} (synthetic)"),
    }
}
