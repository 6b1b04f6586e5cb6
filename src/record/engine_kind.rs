//! The facts about each engine that are needed without running it, to read a record or to prepare
//! a model.

use super::choices::{CacheType, EngineKind, Format};

impl EngineKind {
    /// Returns the engine that runs a model of this format if the user names none.
    pub(crate) fn usual_for(format: Format) -> Self {
        match format {
            Format::Gguf => Self::Llama,
            Format::Safetensors => Self::Candle,
        }
    }

    /// Whether the engine loads weights of this format. If not, they must be converted first.
    pub(crate) fn reads(self, format: Format) -> bool {
        match self {
            Self::Llama => format == Format::Gguf,
            Self::Candle => true,
        }
    }

    /// Whether the engine reads all weights into memory, and keeps the originals after it has made
    /// repacked copies of them for the CPU's kernels.
    pub(crate) fn holds_weights_beside_repacked(self) -> bool {
        match self {
            Self::Llama => false,
            Self::Candle => true,
        }
    }

    /// Returns the type of the engine's KV cache if the settings name none.
    pub(crate) fn default_cache_type(self) -> CacheType {
        match self {
            Self::Llama => CacheType::F16,
            Self::Candle => CacheType::F32,
        }
    }
}
