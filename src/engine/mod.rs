//! The inference engines. The rest of the program runs a model through the traits here, and this
//! file chooses the engine behind those traits. It also exports a few things that are specific to
//! one engine, such as llama.cpp's devices, tokenizer and RPC server.

mod backends;
mod candle;
pub mod fake;
mod llama;
mod matmul;
mod observer;
mod observer_choice;
mod spec;
#[cfg(feature = "cupti")]
mod timestamps;
mod traits;

pub use crate::native::api::{Header, Libraries, load as load_llama_cpp};
pub use crate::native::backend::{Device, devices, has_gpu};
pub use crate::native::vocabulary::Vocabulary;
pub use backends::HAS_METAL;
pub use candle::{THREAD_VARIABLES, set_thread_variables};
pub use llama::Inspection;
pub use matmul::{MatmulSetup, Matmuls};
pub use observer::Observer;
pub use spec::{EngineSpec, Features};
pub use traits::{Engine, FastFill, Loader, Speculative};

use crate::error::Result;
use crate::model::Model;
use crate::record::{EngineBuild, EngineKind};

/// Returns a loader for `model` on `engine`. No file is read until the loader is used.
pub fn loader(model: &Model, engine: EngineKind) -> Box<dyn Loader> {
    match engine {
        EngineKind::Llama => Box::new(llama::LlamaLoader::new(model.clone())),
        EngineKind::Candle => Box::new(candle::CandleLoader::new(model.clone())),
    }
}

/// Returns a loader for the draft model of speculative decoding, which only llama.cpp supports.
pub fn draft_loader(model: &Model) -> Box<dyn Loader> {
    loader(model, EngineKind::Llama)
}

/// Returns the engine's version, and the vector instructions that it was compiled with.
pub fn build(engine: EngineKind) -> EngineBuild {
    match engine {
        EngineKind::Llama => llama::build(),
        EngineKind::Candle => candle::build(),
    }
}

/// Prepares matmuls that run on the engine's CPU kernels, outside any model.
pub fn matmuls(engine: EngineKind, setup: &MatmulSetup) -> Result<Box<dyn Matmuls>> {
    match engine {
        EngineKind::Llama => Ok(Box::new(llama::GgmlMatmuls::new(setup)?)),
        EngineKind::Candle => Ok(Box::new(candle::CandleMatmuls::new(setup)?)),
    }
}

/// Runs llama.cpp's RPC server until the process ends. If `devices` is empty, the server offers
/// every GPU, or the CPU on a machine that has no GPU.
pub fn serve_rpc(
    address: std::net::SocketAddrV4,
    devices: &[String],
    threads: u32,
) -> Result<std::convert::Infallible> {
    for device in devices {
        backends::require_feature(device)?;
    }
    crate::native::rpc::serve(address, devices, threads)
}
