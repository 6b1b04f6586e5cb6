//! The inference engines, behind one narrow trait.

mod backends;
mod candle;
pub mod fake;
mod llama;

use crate::error::{Error, Result};
use crate::model::Model;
use crate::record::{Effective, EngineBuild, EngineKind, LoadSettings, Memory, Settings, Test};
use crate::units::Tokens;

/// A loaded model with a cache, whose sequences all stand at the same position.
pub trait Engine {
    fn effective(&self) -> &Effective;

    fn capabilities(&self) -> Capabilities;

    fn tokenize(&self, text: &str) -> Result<Vec<u32>>;

    /// Queues an equal share of `tokens` for each sequence in turn. A refusal changes nothing.
    fn feed(&mut self, tokens: &[u32]) -> Result<()>;

    /// Waits for the queued work.
    fn synchronize(&mut self) -> Result<()>;

    /// The tokens that the cache holds of each sequence.
    fn position(&self) -> Result<Tokens>;

    /// Those of the last token that was fed.
    fn logits(&mut self) -> Result<&[f32]>;

    /// Empties the cache, and forgets the mark.
    fn clear(&mut self) -> Result<()>;

    /// Makes the current position the one to rewind to.
    fn mark(&mut self) -> Result<()>;

    /// Goes back to the mark, or to zero if this engine cannot.
    fn rewind(&mut self) -> Result<()>;

    /// Replaces the cache with `depth` tokens, of which only `seed` are computed.
    fn fill_fast(&mut self, _seed: &[u32], _depth: Tokens) -> Result<()> {
        Err(Error::Unsupported("this engine has no fast fill; use --fill auto".into()))
    }

    /// What is allocated now, where that can be known. It may rewind to find out.
    fn memory(&mut self) -> Result<Option<Memory>>;
}

#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    pub sequences: u32,
    pub vocabulary: u32,
    /// The token that every sequence starts with, if the model wants one.
    pub first_token: Option<u32>,
    /// Whether a fast fill has been shown to change no rate for this kind of model and device.
    pub fast_fill_is_neutral: bool,
}

/// Opens engines on one model, which share its weights where they can.
pub trait Loader {
    /// Fails if this engine cannot run the model, whatever the settings.
    fn check(&mut self) -> Result<()>;

    /// The placement to load with, which the engine may have been asked to choose.
    fn place(&mut self, settings: &Settings, _capacity: Tokens) -> Result<LoadSettings> {
        Ok(settings.load.clone())
    }

    /// Refuses what cannot run, and gives the test's memory if that is known without allocating it.
    fn forecast(&mut self, settings: &Settings, test: Test) -> Result<Option<Memory>>;

    /// `capacity` is in tokens per sequence.
    fn open(&mut self, settings: &Settings, capacity: Tokens) -> Result<Box<dyn Engine>>;
}

pub fn loader(model: &Model, engine: EngineKind) -> Box<dyn Loader> {
    match engine {
        EngineKind::Llama => Box::new(llama::LlamaLoader::new(model.clone())),
        EngineKind::Candle => Box::new(candle::CandleLoader::new(model.clone())),
    }
}

pub use crate::native::backend::{Device, devices};

/// Serves llama.cpp's RPC until the process ends. Without `devices`: every GPU, or else the CPU.
pub fn serve_rpc(
    address: std::net::SocketAddrV4,
    devices: &[String],
    threads: u32,
) -> Result<std::convert::Infallible> {
    devices.iter().try_for_each(|device| backends::require_feature(device))?;
    crate::native::rpc::serve(address, devices, threads)
}

pub fn build(engine: EngineKind) -> EngineBuild {
    match engine {
        EngineKind::Llama => llama::build(),
        EngineKind::Candle => candle::build(),
    }
}
