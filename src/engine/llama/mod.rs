//! The llama.cpp engine. `loader.rs` loads the weights, and `running.rs` computes tokens with them.

mod cache_layout;
mod effective;
mod fast_fill;
mod inspection;
mod kernel_work;
mod kernels;
mod limits;
mod loader;
mod matmul;
mod memory;
mod observer;
mod rollback;
mod running;
mod speculation;
mod state;
mod stored_tensor;

pub use crate::native::matmul::GgmlMatmuls;
pub use inspection::Inspection;
pub use loader::LlamaLoader;

use crate::native::backend;
use crate::record::{EngineBuild, EngineKind};

/// Returns llama.cpp's version, and the vector instructions that it was compiled with.
pub fn build() -> EngineBuild {
    EngineBuild {
        engine: EngineKind::Llama,
        version: backend::version(),
        instructions: backend::instructions(),
        external: None,
    }
}
