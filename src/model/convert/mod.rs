//! Converts a safetensors checkpoint to a GGUF, as llama.cpp's `convert_hf_to_gguf.py` does.

mod metadata;
pub(super) mod support;
pub(super) mod tensors;
pub(super) mod tokenizer_json;
pub(super) mod vocabulary;
mod weights;

pub(super) use weights::to_gguf;
