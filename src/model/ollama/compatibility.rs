//! Recognizes the GGUF files that only Ollama can load.
//!
//! Ollama published some models in a layout of its own, and patches its copy of llama.cpp to
//! translate them while loading (`llama/compat/llama-ollama-compat.cpp` in its source). Listed here
//! are those differences with which a plain llama.cpp either fails or computes another model.

use std::path::Path;

use crate::error::{Error, Result};
use crate::native::gguf::Header;

/// Something in a GGUF's header that llama.cpp's own converter never writes.
enum Sign {
    /// The architecture's name is one that only Ollama has.
    OwnName,
    /// The vision or audio model lies in the same file. llama.cpp refuses tensors it does not use.
    EmbeddedEncoder,
    TensorStartsWith(&'static str),
    TensorEndsWith(&'static str),
    /// The file lacks this key of its architecture, which llama.cpp needs.
    LacksKey(&'static str),
    /// Ollama stores a value under another key, so llama.cpp would silently do without it.
    RenamedKey {
        ollama: &'static str,
        llama_cpp: &'static str,
    },
    /// The two embedding tables of Gemma 3n have different numbers of rows.
    UnequalEmbeddings,
}

/// The signs to look for in a GGUF of this architecture.
fn signs_for(architecture: &str) -> &'static [Sign] {
    use Sign::*;
    match architecture {
        "deepseekocr" | "glm4moelite" | "glmocr" | "gptoss" | "nemotron_h_omni" | "olmo3"
        | "qwen25vl" => &[OwnName],
        "gemma3" => &[
            EmbeddedEncoder,
            // This tensor marks EmbeddingGemma, which is an architecture of its own in llama.cpp.
            TensorStartsWith("dense.0."),
            LacksKey("attention.layer_norm_rms_epsilon"),
            RenamedKey { ollama: "rope.global.freq_base", llama_cpp: "rope.freq_base" },
        ],
        "gemma3n" => &[UnequalEmbeddings],
        "gemma4" => &[EmbeddedEncoder, TensorEndsWith(".per_expert_scale")],
        "laguna" => &[
            TensorEndsWith(".attn_g.weight"),
            RenamedKey { ollama: "rope.swa.freq_base", llama_cpp: "rope.freq_base_swa" },
        ],
        "lfm2" => &[TensorStartsWith("output_norm.")],
        "llama4" => &[EmbeddedEncoder],
        "mistral3" => &[
            EmbeddedEncoder,
            RenamedKey { ollama: "rope.scaling_beta", llama_cpp: "attention.temperature_scale" },
        ],
        "nemotron_h_moe" => &[TensorEndsWith(".ffn_latent_in.weight"), TensorStartsWith("mtp.")],
        "qwen35" | "qwen35moe" => {
            &[EmbeddedEncoder, TensorEndsWith(".ssm_dt"), TensorStartsWith("mtp.")]
        }
        "qwen3next" => &[TensorEndsWith(".ssm_dt")],
        "qwen3vl" | "qwen3vlmoe" => &[EmbeddedEncoder, LacksKey("rope.dimension_sections")],
        _ => &[],
    }
}

impl Sign {
    /// What the header shows of this sign, in words for the user.
    fn found_in(&self, header: &Header, architecture: &str) -> Option<String> {
        let has_key = |key: &str| header.has(&format!("{architecture}.{key}"));
        let tensors = header.tensors();
        let mut names = tensors.iter().map(|(tensor, _)| tensor.name.as_str());
        let unknown = |name: &str| format!("llama.cpp does not know its tensor {name}");
        match *self {
            Self::OwnName => Some(format!("llama.cpp has no architecture named {architecture}")),
            Self::EmbeddedEncoder => {
                let prefixes = ["v.", "a.", "mm.", "model.vision_tower."];
                let name =
                    names.find(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)))?;
                Some(format!("it holds a vision or audio model ({name}) beside the language model"))
            }
            Self::TensorStartsWith(start) => {
                names.find(|name| name.starts_with(start)).map(unknown)
            }
            Self::TensorEndsWith(end) => names.find(|name| name.ends_with(end)).map(unknown),
            Self::LacksKey(key) => {
                (!has_key(key)).then(|| format!("it lacks the key {architecture}.{key}"))
            }
            Self::RenamedKey { ollama, llama_cpp } => (has_key(ollama) && !has_key(llama_cpp))
                .then(|| format!("llama.cpp would ignore its key {architecture}.{ollama}")),
            Self::UnequalEmbeddings => {
                let rows = |name: &str| {
                    let (tensor, _) = tensors.iter().find(|(tensor, _)| tensor.name == name)?;
                    tensor.shape.get(1).copied()
                };
                let are_unequal =
                    rows("token_embd.weight")? != rows("per_layer_token_embd.weight")?;
                are_unequal.then(|| "its embedding tables differ in their number of rows".into())
            }
        }
    }
}

/// Fails if the GGUF is in Ollama's own layout. Most architectures need no look at the file.
pub fn refuse_ollama_only(path: &Path, architecture: &str) -> Result<()> {
    let signs = signs_for(architecture);
    if signs.is_empty() {
        return Ok(());
    }
    let header = Header::read(path)?;
    match signs.iter().find_map(|sign| sign.found_in(&header, architecture)) {
        None => Ok(()),
        Some(reason) => Err(only_ollama_can_load(path, &reason)),
    }
}

pub(super) fn only_ollama_can_load(path: &Path, reason: &str) -> Error {
    let problem = format!(
        "only Ollama can load this GGUF, which is in Ollama's own layout: {reason}. \
         Get the model as a GGUF for llama.cpp, for example with -hf"
    );
    Error::bad_file(path, problem)
}
