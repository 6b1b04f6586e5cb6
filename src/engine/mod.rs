//! The inference engines, behind one narrow trait.

mod backends;
mod candle;
pub mod fake;
mod llama;
mod spec;
#[cfg(feature = "cupti")]
mod timestamps;

use std::ops::Range;
use std::time::Instant;

pub use crate::native::backend::{Device, devices, has_gpu};
pub use crate::native::vocabulary::Vocabulary;
pub(crate) use candle::product::Products as CandleProducts;
pub use spec::{EngineSpec, Features};

use crate::error::{Error, Result};
use crate::model::Model;
use crate::record::{
    Drafting, Effective, EngineBuild, EngineKind, Listing, LoadSettings, Memory, Settings,
    Speculation, Test,
};
use crate::units::{Bytes, Tokens};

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

    /// Queues the same tokens for every sequence, and keeps the logits of each.
    fn feed_prompt(&mut self, tokens: &[u32]) -> Result<()> {
        self.feed(&tokens.repeat(self.capabilities().sequences as usize))
    }

    /// Queues a token for each sequence that has not ended. An engine that cannot drop one pads it.
    fn step(&mut self, tokens: &[Option<u32>]) -> Result<()> {
        self.feed(&Vec::from_iter(tokens.iter().map(|token| token.unwrap_or_default())))
    }

    /// Those of a sequence after `feed_prompt` or `step`, or of a token after `feed_draft`.
    fn logits_at(&mut self, _index: usize) -> Result<&[f32]> {
        Err(lacks("logits for each sequence"))
    }

    /// Feeds one sequence, and hands over the logits of each token from the `first` on.
    fn score(
        &mut self,
        tokens: &[u32],
        first: usize,
        each: &mut dyn FnMut(&[f32]) -> Result<()>,
    ) -> Result<()> {
        let (head, rest) = tokens.split_at(first + 1);
        [head].into_iter().chain(rest.chunks(1)).try_for_each(|part| {
            self.feed(part)?;
            each(self.logits()?)
        })
    }

    fn speculative(&mut self) -> Option<&mut dyn Speculative> {
        None
    }
}

/// An engine with one sequence that can take its last tokens back.
pub trait Speculative: Engine {
    /// Says that the next `cut` goes no further back than here.
    fn checkpoint(&mut self) -> Result<()>;

    /// Queues the last token and a draft, and keeps the logits of each.
    fn feed_draft(&mut self, tokens: &[u32]) -> Result<()>;

    fn cut(&mut self, length: Tokens) -> Result<()>;

    /// What the model's MTP heads expect after `last`, which has not been fed.
    fn draft_by_heads(&mut self, last: u32) -> Result<Vec<u32>>;
}

/// Watches an engine's steps: from a call that starts, to the call after the step.
pub trait Observer {
    fn start_listing(&mut self) -> Result<()>;

    /// `step` is the positions that were fed.
    fn listing(&mut self, step: Range<Tokens>) -> Result<Listing>;

    /// `expected` is the length of the listing.
    fn start_timing(&mut self, expected: usize) -> Result<()>;

    /// Before a step that is not watched.
    fn stand_aside(&mut self) {}

    /// When each of the listed kernels but the last ended.
    fn boundaries(&mut self) -> Result<Vec<Instant>>;
}

pub type Observed = (Box<dyn Engine>, Box<dyn Observer>);

/// A CUDA device's own clock, where it does all the work and the build has it, or else `own`.
fn observed(engine: impl Engine + 'static, own: impl Observer + 'static) -> Observed {
    #[cfg(feature = "cupti")]
    if let [only] = Vec::from_iter(engine.effective().working())[..]
        && only.device.starts_with("CUDA")
    {
        return (Box::new(engine), Box::new(timestamps::DeviceObserver::new(Box::new(own))));
    }
    (Box::new(engine), Box::new(own))
}

fn lacks(feature: &str) -> Error {
    Error::Unsupported(format!("this engine has no {feature}"))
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

    /// Fails if the model's files are no longer those that were hashed.
    fn check_unchanged(&self) -> Result<()> {
        Ok(())
    }

    /// The placement to load with, which the engine may have been asked to choose.
    fn place(&mut self, settings: &Settings, _capacity: Tokens) -> Result<LoadSettings> {
        Ok(settings.load.clone())
    }

    /// Refuses what cannot run, and gives the test's memory if that is known without allocating it.
    fn forecast(&mut self, settings: &Settings, test: Test) -> Result<Option<Memory>>;

    /// Where there is no forecast, the main memory that the test is known to need at the least.
    fn least_memory(&mut self, _settings: &Settings, _test: Test) -> Result<Bytes> {
        Ok(Bytes::ZERO)
    }

    /// `capacity` is in tokens per sequence.
    fn open(&mut self, settings: &Settings, capacity: Tokens) -> Result<Box<dyn Engine>>;

    fn open_observed(&mut self, _settings: &Settings, _capacity: Tokens) -> Result<Observed> {
        Err(lacks("kernels to observe"))
    }

    fn vocabulary(&mut self) -> Result<Vocabulary> {
        Err(lacks("vocabulary"))
    }

    fn check_speculation(&mut self, mode: Speculation) -> Result<()> {
        match mode {
            Speculation::None => Ok(()),
            _ => Err(Error::Unsupported(format!("--speculate {mode} needs -e llama"))),
        }
    }

    fn open_speculative(
        &mut self,
        _settings: &Settings,
        _capacity: Tokens,
        _drafting: Drafting,
    ) -> Result<Box<dyn Speculative>> {
        Err(lacks("speculation"))
    }
}

/// What is known of an engine before it has a model.
struct Maker {
    loader: fn(Model) -> Box<dyn Loader>,
    build: fn() -> EngineBuild,
}

fn maker(engine: EngineKind) -> Maker {
    match engine {
        EngineKind::Llama => llama::MAKER,
        EngineKind::Candle => candle::MAKER,
    }
}

pub fn loader(model: &Model, engine: EngineKind) -> Box<dyn Loader> {
    (maker(engine).loader)(model.clone())
}

pub fn build(engine: EngineKind) -> EngineBuild {
    (maker(engine).build)()
}

/// Serves llama.cpp's RPC until the process ends. Without `devices`: every GPU, or else the CPU.
pub fn serve_rpc(
    address: std::net::SocketAddrV4,
    devices: &[String],
    threads: u32,
) -> Result<std::convert::Infallible> {
    devices.iter().try_for_each(|device| backends::require_feature(device))?;
    crate::native::rpc::serve(address, devices, threads)
}
