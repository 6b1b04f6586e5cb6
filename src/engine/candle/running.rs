//! One of candle's models as an engine.

use std::fs::File;
use std::io::BufReader;

use candle_core::quantized::gguf_file::Content;
use candle_core::quantized::tokenizer::TokenizerFromGguf;
use candle_core::{DType, Device, Tensor};
use tokenizers::Tokenizer;

use super::families::{Chunks, Network};
use super::{Limits, reason};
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
    has_stepped: bool,
    output: Option<Tensor>,
    logits: Vec<f32>,
    /// What loading left allocated.
    weights: Option<Bytes>,
}

pub(super) fn failed(error: candle_core::Error) -> Error {
    Error::Engine(reason(error))
}

/// Whether a prompt that ends at `end` can be fed in pieces.
pub(super) fn can_chunk(limits: Limits, end: Tokens) -> bool {
    match limits.family.chunks {
        Chunks::Always | Chunks::BeforeSteps => true,
        Chunks::InF32 => limits.number_type.0 == DType::F32,
        Chunks::WithinWindow => limits.window.is_none_or(|window| end <= window),
        Chunks::Never => false,
    }
}

/// The most tokens to compute at once when feeding `count` at `position`.
pub(super) fn chunk_size(
    limits: Limits,
    wanted: Tokens,
    position: Tokens,
    count: Tokens,
) -> Result<Tokens> {
    if can_chunk(limits, position + count) {
        Ok(wanted)
    } else if position == Tokens::ZERO || count <= Tokens(1) {
        Ok(count)
    } else {
        Err(no_prompt_at(limits, position))
    }
}

fn no_prompt_at(limits: Limits, position: Tokens) -> Error {
    Error::Unsupported(format!(
        "candle's {} cannot take this prompt on top of {position} cached tokens",
        limits.family.name
    ))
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
            has_stepped: false,
            output: None,
            logits: Vec::new(),
            weights,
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
        Ok(())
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
        let chunk = chunk_size(self.limits, self.chunk, self.position, each)?;
        if self.limits.family.chunks == Chunks::BeforeSteps
            && self.device.is_cpu()
            && self.has_stepped
            && each.min(chunk) > Tokens(1)
        {
            return Err(no_prompt_at(self.limits, self.position));
        }
        self.forward(tokens, chunk.count().max(1)).map_err(failed)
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
        let (rewound, freed) = allocations::watch(|| self.rewind());
        rewound?;
        let copy = self.network.preallocation();
        let ((), ahead) = allocations::watch(|| drop(copy));
        Ok(freed.zip(ahead).zip(self.weights).map(|((freed, ahead), loaded)| {
            let device = DeviceMemory {
                device: CPU.into(),
                weights_bytes: Some(loaded - ahead.freed_floats()),
                kv_bytes: Some(freed.freed_floats() + ahead.freed_floats()),
                recurrent_bytes: Some(Bytes::ZERO),
                ..DeviceMemory::default()
            };
            Memory { n_ctx, devices: vec![device] }
        }))
    }
}
