//! One of candle's models as an engine.

use std::fs::File;
use std::io::BufReader;

use candle_core::quantized::gguf_file::Content;
use candle_core::quantized::tokenizer::TokenizerFromGguf;
use candle_core::{DType, Device, Tensor};
use tokenizers::Tokenizer;

use super::error::{failed, reason};
use super::families::Network;
use super::limits::Limits;
use crate::engine::{Capabilities, Engine};
use crate::error::{Error, IoContext, Result};
use crate::files;
use crate::model::ModelFiles;
use crate::native::allocations;
use crate::record::{CPU, DeviceMemory, Effective, Format, Memory, Settings};
use crate::units::{Bytes, Tokens};

pub struct Candle {
    network: Box<dyn Network>,
    /// Snapshots, for a model that has them.
    empty: Option<Box<dyn Network>>,
    mark: Option<(Box<dyn Network>, Tokens)>,
    pub(super) device: Device,
    files: ModelFiles,
    limits: Limits,
    effective: Effective,
    sequences: u32,
    chunk: Tokens,
    position: Tokens,
    /// The furthest position since loading.
    deepest: Tokens,
    has_stepped: bool,
    output: Option<Tensor>,
    logits: Vec<f32>,
    /// What loading left allocated.
    weights: Option<Bytes>,
    /// What all prompts and steps left allocated. Absent once one of them ran uncounted.
    kept_by_feeding: Option<Bytes>,
}

impl Candle {
    pub(super) fn new(
        network: Box<dyn Network>,
        device: Device,
        files: ModelFiles,
        limits: Limits,
        settings: &Settings,
        effective: Effective,
        weights: Option<Bytes>,
    ) -> Self {
        Self {
            empty: network.snapshot(),
            mark: None,
            network,
            device,
            files,
            limits,
            effective,
            sequences: settings.n_parallel,
            chunk: settings.n_ubatch.min(settings.n_batch),
            position: Tokens::ZERO,
            deepest: Tokens::ZERO,
            has_stepped: false,
            output: None,
            logits: Vec::new(),
            weights,
            kept_by_feeding: Some(Bytes::ZERO),
        }
    }

    fn forward(&mut self, tokens: &[u32], chunk: usize) -> candle_core::Result<()> {
        let each = tokens.len() / self.sequences as usize;
        let all = Tensor::from_slice(tokens, (self.sequences as usize, each), &self.device)?;
        for start in (0..each).step_by(chunk) {
            let length = chunk.min(each - start);
            self.output = Some(
                self.network
                    .forward(&all.narrow(1, start, length)?.contiguous()?, self.position.count())?,
            );
            self.position += Tokens(length as u32);
            self.has_stepped |= length == 1;
        }
        self.deepest = self.deepest.max(self.position);
        Ok(())
    }

    /// The bytes of cache that `action` frees. `None` if allocations are not counted.
    fn freed_by(&mut self, action: fn(&mut Self) -> Result<()>) -> Result<Option<Bytes>> {
        let (result, usage) = allocations::watch(|| action(self));
        result?;
        Ok(usage.map(|usage| usage.freed_floats()))
    }

    /// The size of the cache that is allocated ahead: at loading, and once `context` has run.
    fn preallocated(&self, context: Tokens) -> (Bytes, Bytes) {
        let Some(initial) = self.limits.family.step_cache else {
            return (Bytes::ZERO, Bytes::ZERO);
        };
        let copy = self.network.preallocation();
        let ((), usage) = allocations::watch(|| drop(copy));
        let now = usage.unwrap_or_default().freed_floats();
        // A deeper row may have made it grow.
        let growth = |end: Tokens| u64::from(end.0.div_ceil(initial.0)).next_power_of_two();
        let at_loading = now.0 / growth(self.deepest);
        (Bytes(at_loading), Bytes(at_loading * growth(context)))
    }
}

impl Engine for Candle {
    fn effective(&self) -> &Effective {
        &self.effective
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            sequences: self.sequences,
            vocabulary: self.limits.vocabulary,
            first_token: None,
            fast_fill_is_neutral: false,
        }
    }

    fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        let path = self.files.path();
        let tokenizer = match self.files.format {
            Format::Safetensors => files::read_text(&self.files.tokenizer())?
                .parse::<Tokenizer>()
                .map_err(|cause| cause.to_string()),
            Format::Gguf => {
                let mut file = BufReader::new(File::open(path).cannot("read", path)?);
                Content::read(&mut file)
                    .and_then(|content| Tokenizer::from_gguf(&content))
                    .map_err(reason)
            }
        };
        let encoded = tokenizer
            .and_then(|tokenizer| tokenizer.encode(text, false).map_err(|cause| cause.to_string()));
        let encoded = encoded.map_err(|cause| {
            Error::Unsupported(format!("candle cannot use this model's tokenizer: {cause}"))
        })?;
        Ok(encoded.get_ids().to_vec())
    }

    fn feed(&mut self, tokens: &[u32]) -> Result<()> {
        let each = Tokens(tokens.len() as u32 / self.sequences);
        let chunk = self.chunk.min(each);
        self.limits.refuse_past_window(self.position + each, chunk)?;
        let has_step_cache = self.limits.family.step_cache.is_some() && self.device.is_cpu();
        if has_step_cache && self.has_stepped && chunk > Tokens(1) {
            return Err(Error::Unsupported(format!(
                "candle's {} cannot take this prompt on top of {} cached tokens",
                self.limits.family.name, self.position
            )));
        }
        let (result, kept) =
            allocations::floats_kept_by(|| self.forward(tokens, chunk.count().max(1)));
        let logits =
            self.output.as_ref().map_or(0, |it| it.elem_count() * it.dtype().size_in_bytes());
        self.kept_by_feeding = self
            .kept_by_feeding
            .zip(kept)
            .map(|(earlier, kept)| earlier + kept - Bytes(logits as u64));
        result.map_err(failed)
    }

    fn synchronize(&mut self) -> Result<()> {
        self.device.synchronize().map_err(failed)
    }

    /// By our own count, since candle keeps its caches private.
    fn position(&self) -> Result<Tokens> {
        Ok(self.position)
    }

    fn logits(&mut self) -> Result<&[f32]> {
        self.logits_at(self.sequences as usize - 1)
    }

    fn logits_at(&mut self, sequence: usize) -> Result<&[f32]> {
        if let Some(output) = self.output.take() {
            let all = || output.flatten_all()?.to_dtype(DType::F32)?.to_vec1();
            self.logits = all().map_err(failed)?;
        }
        let length = self.logits.len() / self.sequences as usize;
        Ok(&self.logits[sequence * length..][..length])
    }

    fn clear(&mut self) -> Result<()> {
        self.mark = None;
        self.rewind()
    }

    fn mark(&mut self) -> Result<()> {
        self.mark = self.network.snapshot().map(|snapshot| (snapshot, self.position));
        Ok(())
    }

    fn rewind(&mut self) -> Result<()> {
        let (target, position) = match &self.mark {
            Some((snapshot, position)) => (Some(snapshot), *position),
            None => (self.empty.as_ref(), Tokens::ZERO),
        };
        match target.and_then(|target| target.snapshot()) {
            Some(network) => self.network = network,
            None => self.network.reset(),
        }
        (self.position, self.has_stepped) = (position, false);
        Ok(())
    }

    /// The cache is what rewinding frees, and what stays allocated ahead.
    fn memory(&mut self) -> Result<Option<Memory>> {
        let n_ctx = self.position;
        let mut freed = self.freed_by(Self::rewind)?;
        // The mark holds the same memory if no token came after it, or if the model writes into its
        // cache in place, as the quantized phi3 does. Then only clearing frees it.
        if freed == Some(Bytes::ZERO) && self.weights.is_some() {
            freed = self.freed_by(Self::clear)?;
        }
        let (Some(freed), Some(loaded)) = (freed, self.weights) else { return Ok(None) };
        let (at_loading, for_context) = self.preallocated(n_ctx);
        // candle repacks a weight when it first uses it, so the copies are what stays beside the cache.
        let grown_cache = freed + (for_context - at_loading);
        let device = DeviceMemory {
            repacked_bytes: self.kept_by_feeding.take().map(|kept| kept - grown_cache),
            device: CPU.into(),
            weights_bytes: Some(loaded - at_loading),
            kv_bytes: Some(freed + for_context),
            recurrent_bytes: Some(Bytes::ZERO),
            ..DeviceMemory::default()
        };
        Ok(Some(Memory { n_ctx, devices: vec![device] }))
    }
}
