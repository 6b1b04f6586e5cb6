//! An engine as a value: which one it is, where its code is, and what it can do.

use std::path::PathBuf;

use crate::record::EngineKind;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EngineSpec {
    /// An engine that is compiled into this program.
    Bundled(EngineKind),
    /// An engine that is compiled into the llm-dyno at this path.
    Binary(PathBuf, EngineKind),
}

/// What an engine can do. Code outside `engine/` asks for one of these, and not for the engine's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features {
    /// It knows a context's memory without allocating it.
    pub forecasts_memory: bool,
    /// Contexts in one process can have different thread counts.
    pub threads_per_context: bool,
    /// It lists its devices with their free memory.
    pub lists_devices: bool,
    /// Flash attention is a setting, and not fixed by the model.
    pub switches_flash_attention: bool,
    /// It can choose by itself which layers go to a GPU (`-fitt`).
    pub fits_placement: bool,
    /// It can reach a depth without computing every token.
    pub fills_fast: bool,
    /// Its CPU kernels are chosen when it is compiled, so a build can be too old for the CPU.
    pub fixes_instructions_at_build: bool,
    /// Its settings can be written as flags for llama.cpp's programs and as options for Ollama.
    pub has_llama_cpp_flags: bool,
    /// The names of the GPUs that it runs on begin with one of these. `None` is any GPU.
    gpu_prefixes: Option<&'static [&'static str]>,
}

impl Features {
    pub fn of(kind: EngineKind) -> Self {
        match kind {
            EngineKind::Llama => Self {
                forecasts_memory: true,
                threads_per_context: true,
                lists_devices: true,
                switches_flash_attention: true,
                fits_placement: true,
                fills_fast: true,
                fixes_instructions_at_build: true,
                has_llama_cpp_flags: true,
                gpu_prefixes: None,
            },
            EngineKind::Candle => Self {
                forecasts_memory: false,
                threads_per_context: false,
                lists_devices: false,
                switches_flash_attention: false,
                fits_placement: false,
                fills_fast: false,
                fixes_instructions_at_build: false,
                has_llama_cpp_flags: false,
                gpu_prefixes: Some(&["CUDA", "MTL"]),
            },
        }
    }

    /// `device` is a name that `llm-dyno devices` lists.
    pub fn runs_on_gpu(&self, device: &str) -> bool {
        match self.gpu_prefixes {
            Some(prefixes) => prefixes.iter().any(|prefix| device.starts_with(prefix)),
            None => true,
        }
    }
}

impl EngineSpec {
    pub fn kind(&self) -> EngineKind {
        match self {
            Self::Bundled(kind) | Self::Binary(_, kind) => *kind,
        }
    }

    pub fn features(&self) -> Features {
        Features::of(self.kind())
    }
}
