//! Describes an engine without running it: which one it is, where its code is, and what it can do.

use std::path::PathBuf;

use crate::record::{BuildName, EngineKind, Settings};

/// Which engine a worker runs, and which program holds that engine's code.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EngineSpec {
    /// An engine that is compiled into this program.
    Bundled(EngineKind),
    /// An engine that is compiled into another llm-dyno binary, at this path (`--with-binary`).
    Binary(PathBuf, EngineKind),
    /// A user's own build of llama.cpp, which a worker loads from its shared libraries.
    External(BuildName),
}

/// What an engine can do. Code outside `engine/` tests these fields, and never the engine's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features {
    /// The engine can tell how much memory a context needs without allocating that memory.
    pub forecasts_memory: bool,
    /// Contexts in one process can have different thread counts.
    pub threads_per_context: bool,
    /// Flash attention is a setting, and not fixed by the model.
    pub switches_flash_attention: bool,
    /// The engine can choose by itself which layers go to a GPU (`-fitt`).
    pub can_choose_placement: bool,
    /// The engine has a fast fill: it can fill the KV cache without computing every token.
    pub fills_fast: bool,
    /// The engine's CPU kernels are chosen at compile time, so a build can lack vector instructions
    /// that the CPU has.
    pub fixes_instructions_at_build: bool,
    /// The engine's settings can be written as flags for llama.cpp's programs and as options for Ollama.
    pub has_llama_cpp_flags: bool,
    /// Another build of the engine can take the bundled one's place (`--llama-cpp`).
    pub has_external_builds: bool,
    /// The engine runs on the GPUs whose names begin with one of these. `None` stands for any GPU.
    gpu_prefixes: Option<&'static [&'static str]>,
}

impl Features {
    pub fn of(kind: EngineKind) -> Self {
        match kind {
            EngineKind::Llama => Self {
                forecasts_memory: true,
                threads_per_context: true,
                switches_flash_attention: true,
                can_choose_placement: true,
                fills_fast: true,
                fixes_instructions_at_build: true,
                has_llama_cpp_flags: true,
                has_external_builds: true,
                gpu_prefixes: None,
            },
            EngineKind::Candle => Self {
                forecasts_memory: false,
                threads_per_context: false,
                switches_flash_attention: false,
                can_choose_placement: false,
                fills_fast: false,
                fixes_instructions_at_build: false,
                has_llama_cpp_flags: false,
                has_external_builds: false,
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
    /// The engine that these settings ask for.
    pub fn of(settings: &Settings) -> Self {
        match &settings.llama_cpp {
            Some(name) => Self::External(name.clone()),
            None => Self::Bundled(settings.engine),
        }
    }

    pub fn kind(&self) -> EngineKind {
        match self {
            Self::Bundled(kind) | Self::Binary(_, kind) => *kind,
            Self::External(_) => EngineKind::Llama,
        }
    }

    pub fn features(&self) -> Features {
        let of_kind = Features::of(self.kind());
        match self {
            Self::External(_) => Features { can_choose_placement: false, ..of_kind },
            Self::Bundled(_) | Self::Binary(..) => of_kind,
        }
    }
}
