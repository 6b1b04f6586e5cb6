//! Implements [`Engine`] for one of candle's models.

use std::fs::File;
use std::io::BufReader;

use candle_core::quantized::gguf_file::Content;
use candle_core::quantized::tokenizer::TokenizerFromGguf;
use candle_core::{DType, Device, Tensor};
use tokenizers::Tokenizer;

use super::error::{engine_error, reason};
use super::limits::Limits;
use super::network::Network;
use crate::engine::traits::{Capabilities, Engine, FastFill};
use crate::error::{Error, IoContext, Result};
use crate::files;
use crate::model::ModelFiles;
use crate::native::allocations;
use crate::record::{CPU, DeviceMemory, Effective, Format, Memory, Settings};
use crate::units::{Bytes, Tokens};

/// A model whose weights have just been loaded.
pub struct LoadedModel {
    pub network: Box<dyn Network>,
    pub device: Device,
    /// The main memory that loading left allocated, or `None` if that could not be counted.
    pub allocated: Option<Bytes>,
}

/// A copy of the model whose cache holds `position` tokens.
struct Snapshot {
    network: Box<dyn Network>,
    position: Tokens,
}

impl Snapshot {
    /// Returns `None` for a model that has no snapshots.
    fn of(network: &dyn Network, position: Tokens) -> Option<Self> {
        Some(Self { network: network.snapshot()?, position })
    }
}

/// The size of a cache that the model allocates ahead of its use. See `Family::step_cache`.
#[derive(Default)]
struct StepCacheSize {
    after_loading: Bytes,
    /// The size to which the cache must grow to hold the context that is being measured.
    for_context: Bytes,
}

pub struct Candle {
    network: Box<dyn Network>,
    /// The model before its first token. This is `None` if the model has no snapshots.
    empty: Option<Snapshot>,
    /// Where `rewind` goes back to. Without a mark, it empties the cache.
    mark: Option<Snapshot>,
    device: Device,
    files: ModelFiles,
    limits: Limits,
    effective: Effective,
    sequences: u32,
    /// The most tokens of each sequence in one forward call.
    ubatch: Tokens,
    position: Tokens,
    /// The largest value that `position` has had since loading.
    deepest_position: Tokens,
    /// Whether a forward call since the last rewind took just one token of each sequence.
    has_fed_single_token: bool,
    /// The logits from the last forward call, until `logits_at` copies them into `logits`. The copy
    /// is put off so that it does not count as part of a timed `feed`.
    output: Option<Tensor>,
    /// The logits of each sequence in turn.
    logits: Vec<f32>,
    /// The main memory that loading left allocated, or `None` if that could not be counted.
    allocated_by_loading: Option<Bytes>,
    /// The tensor data that all calls of `feed` left allocated, apart from the logits. This becomes
    /// `None` once a call has run while allocations were not being counted.
    allocated_by_feeding: Option<Bytes>,
}

impl Candle {
    pub fn new(model: LoadedModel, files: ModelFiles, limits: Limits, settings: &Settings) -> Self {
        let ubatch = settings.n_ubatch.min(settings.n_batch);
        let number_type = limits.number_type().cache_type();
        let effective = Effective {
            description: None,
            n_ctx: None,
            n_ubatch: Some(ubatch),
            n_threads: settings.n_threads,
            flash_attn: limits.has_flash_attention(),
            type_k: number_type,
            type_v: number_type,
            compute_type: number_type.to_string(),
            placement: vec![limits.target.placed(limits.layers)],
            graph_parts: None,
            ignored_window: limits.ignored_window,
            scratch_offset_bytes: None,
            keeps_no_cache: false,
            load_mode: None,
            unapplied: Vec::new(),
        };
        Self {
            empty: Snapshot::of(model.network.as_ref(), Tokens::ZERO),
            mark: None,
            network: model.network,
            device: model.device,
            files,
            limits,
            effective,
            sequences: settings.n_parallel,
            ubatch,
            position: Tokens::ZERO,
            deepest_position: Tokens::ZERO,
            has_fed_single_token: false,
            output: None,
            logits: Vec::new(),
            allocated_by_loading: model.allocated,
            allocated_by_feeding: Some(Bytes::ZERO),
        }
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Runs the model on `tokens`, with at most `ubatch` tokens of each sequence in a forward call.
    fn forward(&mut self, tokens: &[u32], ubatch: usize) -> candle_core::Result<()> {
        let sequences = self.sequences as usize;
        let per_sequence = tokens.len() / sequences;
        // The tensor has a row for each sequence, and each call takes a range of its columns.
        let all_tokens = Tensor::from_slice(tokens, (sequences, per_sequence), &self.device)?;
        for start in (0..per_sequence).step_by(ubatch) {
            let length = ubatch.min(per_sequence - start);
            let batch = all_tokens.narrow(1, start, length)?.contiguous()?;
            self.output = Some(self.network.forward(&batch, self.position.count())?);
            self.position += Tokens(length as u32);
            self.has_fed_single_token |= length == 1;
        }
        self.deepest_position = self.deepest_position.max(self.position);
        Ok(())
    }

    fn output_size(&self) -> Bytes {
        match &self.output {
            Some(output) => Bytes((output.elem_count() * output.dtype().size_in_bytes()) as u64),
            None => Bytes::ZERO,
        }
    }

    fn read_tokenizer(&self) -> Result<Tokenizer> {
        match self.files.format {
            Format::Safetensors => {
                let json = files::read_text(&self.files.tokenizer())?;
                json.parse::<Tokenizer>().map_err(unusable_tokenizer)
            }
            Format::Gguf => {
                let path = self.files.path();
                let mut file = BufReader::new(File::open(path).cannot("read", path)?);
                Content::read(&mut file)
                    .and_then(|content| Tokenizer::from_gguf(&content))
                    .map_err(|error| unusable_tokenizer(reason(error)))
            }
        }
    }

    /// Runs `action`, and returns the bytes of tensor data that it freed. The result is `None` if the
    /// program does not count allocations.
    fn freed_by(&mut self, action: fn(&mut Self) -> Result<()>) -> Result<Option<Bytes>> {
        let (result, usage) = allocations::watch(|| action(self));
        result?;
        Ok(usage.map(|usage| usage.freed_floats()))
    }

    /// Both sizes are zero for a model that allocates no cache ahead.
    fn step_cache_size(&self, context: Tokens) -> StepCacheSize {
        let Some(initial_positions) = self.limits.family.step_cache else {
            return StepCacheSize::default();
        };
        let copy = self.network.copy_for_measuring();
        let ((), usage) = allocations::watch(|| drop(copy));
        let size_now = usage.unwrap_or_default().freed_floats();

        // The cache doubles whenever it is full, and a deeper row than this one may have made it grow.
        let growth_to_hold =
            |tokens: Tokens| u64::from(tokens.0.div_ceil(initial_positions.0)).next_power_of_two();
        let initial_size = size_now.0 / growth_to_hold(self.deepest_position);
        StepCacheSize {
            after_loading: Bytes(initial_size),
            for_context: Bytes(initial_size * growth_to_hold(context)),
        }
    }
}

fn unusable_tokenizer(cause: impl std::fmt::Display) -> Error {
    Error::Unsupported(format!("candle cannot use this model's tokenizer: {cause}"))
}

fn to_floats(tensor: &Tensor) -> candle_core::Result<Vec<f32>> {
    tensor.flatten_all()?.to_dtype(DType::F32)?.to_vec1()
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
            fast_fill: FastFill::Absent,
        }
    }

    fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        let add_special_tokens = false;
        let tokenizer = self.read_tokenizer()?;
        let encoded = tokenizer.encode(text, add_special_tokens).map_err(unusable_tokenizer)?;
        Ok(encoded.get_ids().to_vec())
    }

    fn feed(&mut self, tokens: &[u32]) -> Result<()> {
        let per_sequence = Tokens(tokens.len() as u32 / self.sequences);
        let ubatch = self.ubatch.min(per_sequence);
        self.limits.refuse_past_window(self.position + per_sequence, ubatch)?;
        // A prompt would not see the tokens that went into the separate cache for single tokens.
        let has_step_cache = self.limits.family.step_cache.is_some() && self.device.is_cpu();
        if has_step_cache && self.has_fed_single_token && ubatch > Tokens(1) {
            return Err(Error::Unsupported(format!(
                "candle's {} cannot take this prompt on top of {} cached tokens",
                self.limits.family.name, self.position
            )));
        }

        let (result, allocated) =
            allocations::floats_kept_by(|| self.forward(tokens, ubatch.count().max(1)));
        self.allocated_by_feeding = match (self.allocated_by_feeding, allocated) {
            (Some(earlier), Some(now)) => Some(earlier + now - self.output_size()),
            _ => None,
        };
        result.map_err(engine_error)
    }

    fn synchronize(&mut self) -> Result<()> {
        self.device.synchronize().map_err(engine_error)
    }

    /// This is our own count, since candle keeps its caches private.
    fn position(&self) -> Result<Tokens> {
        Ok(self.position)
    }

    fn logits(&mut self) -> Result<&[f32]> {
        self.logits_at(self.sequences as usize - 1)
    }

    fn logits_at(&mut self, sequence: usize) -> Result<&[f32]> {
        if let Some(output) = self.output.take() {
            self.logits = to_floats(&output).map_err(engine_error)?;
        }
        let length = self.logits.len() / self.sequences as usize;
        let start = sequence * length;
        Ok(&self.logits[start..start + length])
    }

    fn clear(&mut self) -> Result<()> {
        self.mark = None;
        self.rewind()
    }

    fn mark(&mut self) -> Result<()> {
        self.mark = Snapshot::of(self.network.as_ref(), self.position);
        Ok(())
    }

    fn rewind(&mut self) -> Result<()> {
        // The engine goes on from a copy, so that the snapshot itself can be used again.
        if let Some(snapshot) = self.mark.as_ref().or(self.empty.as_ref())
            && let Some(copy) = snapshot.network.snapshot()
        {
            self.network = copy;
            self.position = snapshot.position;
        } else {
            self.network.reset();
            self.position = Tokens::ZERO;
        }
        self.has_fed_single_token = false;
        Ok(())
    }

    /// candle reports no sizes, so they come from counting allocations. The KV cache is the memory
    /// that rewinding frees, plus any cache that the model keeps allocated ahead.
    fn memory(&mut self) -> Result<Option<Memory>> {
        let n_ctx = self.position;
        let mut freed = self.freed_by(Self::rewind)?;
        // The mark shares the current cache if no token came after the mark, or if the model writes
        // into its cache in place, as the GGUF phi3 does. Then only clearing frees that cache.
        if freed == Some(Bytes::ZERO) && self.allocated_by_loading.is_some() {
            freed = self.freed_by(Self::clear)?;
        }
        let Some(freed) = freed else { return Ok(None) };
        let Some(allocated_by_loading) = self.allocated_by_loading else { return Ok(None) };

        let step_cache = self.step_cache_size(n_ctx);
        // candle makes a repacked copy of a weight when it first uses that weight. So whatever
        // feeding allocated beyond the growth of the cache is those copies.
        let cache_growth = freed + (step_cache.for_context - step_cache.after_loading);
        let repacked = self.allocated_by_feeding.take().map(|allocated| allocated - cache_growth);
        let device = DeviceMemory {
            device: CPU.into(),
            weights_bytes: Some(allocated_by_loading - step_cache.after_loading),
            repacked_bytes: repacked,
            kv_bytes: Some(freed + step_cache.for_context),
            recurrent_bytes: Some(Bytes::ZERO),
            ..DeviceMemory::default()
        };
        Ok(Some(Memory { n_ctx, devices: vec![device] }))
    }
}
