//! What reading a record or preparing a model needs to know of an engine, without running it.

use super::choices::{CacheType, EngineKind, Format};

impl EngineKind {
    /// The engine that runs a model of this format when none is named.
    pub(crate) fn usual_for(format: Format) -> Self {
        match format {
            Format::Gguf => Self::Llama,
            Format::Safetensors => Self::Candle,
        }
    }

    /// Whether it loads weights of this format as they are. Others must be converted first.
    pub(crate) fn reads(self, format: Format) -> bool {
        match self {
            Self::Llama => format == Format::Gguf,
            Self::Candle => true,
        }
    }

    /// Whether it reads all weights into memory, and keeps them when it repacks them for the CPU.
    pub(crate) fn holds_weights_beside_repacked(self) -> bool {
        match self {
            Self::Llama => false,
            Self::Candle => true,
        }
    }

    /// The type of its KV cache when the settings name none.
    pub(crate) fn default_cache_type(self) -> CacheType {
        match self {
            Self::Llama => CacheType::F16,
            Self::Candle => CacheType::F32,
        }
    }
}
