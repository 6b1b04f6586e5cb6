//! A model loaded by llama.cpp.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::path::PathBuf;

use llama_cpp_2::model::LlamaModel;

use super::c_strings::{c_path, from_c_string};
use super::model_params::ModelParams;
pub use super::placement::fit;
use super::{log, sys};
use crate::error::{Error, Result};
use crate::record::{LoadMode, LoadSettings, Unapplied};
use crate::units::Tokens;

// This is defined in shim.cpp.
unsafe extern "C" {
    fn dyno_model_tensor(
        model: *const sys::llama_model,
        name: *const c_char,
    ) -> *const sys::ggml_tensor;
}

/// How much of a model is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocation {
    /// The weights are loaded as usual.
    Real,
    /// No weights are loaded. The model and its contexts report the memory that they would use,
    /// and cannot compute.
    DryRun,
    /// A dry run that also skips the tokenizer, whose loading takes most of a dry run's time.
    SizesOnly,
    /// The weights are loaded with the multi-token prediction (MTP) heads, which `Real` skips.
    WithHeads,
    /// Only the tokenizer is loaded.
    VocabularyOnly,
}

impl Allocation {
    pub fn has_weights(self) -> bool {
        matches!(self, Self::Real | Self::WithHeads)
    }
}

/// The properties of a model's architecture that decide how its cache can be handled.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    /// Some or all layers keep a recurrent state in place of a KV cache.
    pub recurrent: bool,
    /// Some layers attend only to a sliding window.
    pub windowed: bool,
    /// Each token in the cache has an x and a y beside its position, as in vision models (M-RoPE).
    pub spatial_positions: bool,
    /// The model is T5's encoder without a decoder. llama.cpp gives it a cache that is never read.
    pub encoder_only: bool,
    pub encoder_decoder: bool,
    /// The model has heads for multi-token prediction (MTP).
    pub has_heads: bool,
}

pub struct Model {
    raw: *mut sys::llama_model,
    /// llama-cpp-2's safe wrapper around `raw`. It frees the model when it is dropped.
    wrapper: LlamaModel,
    allocation: Allocation,
    layers_by_device: BTreeMap<String, u32>,
    /// The number of learned position embeddings, in a model such as GPT-2 that has them.
    learned_positions: Option<Tokens>,
    fallback: Option<(LoadMode, Unapplied)>,
    /// The parameters must stay alive, because llama.cpp keeps the pointers in them.
    _params: ModelParams,
}

impl Model {
    pub fn load(shards: &[PathBuf], load: &LoadSettings, allocation: Allocation) -> Result<Self> {
        Self::with_params(shards, ModelParams::new(load)?, allocation)
    }

    /// Loads a model as [`Allocation::SizesOnly`].
    pub fn sizes_only(
        shards: &[PathBuf],
        load: &LoadSettings,
        architecture: &str,
        vocabulary_size: u32,
    ) -> Result<Self> {
        let mut params = ModelParams::new(load)?;
        params.skip_tokenizer(architecture, vocabulary_size);
        Self::with_params(shards, params, Allocation::SizesOnly)
    }

    fn with_params(
        shards: &[PathBuf],
        mut params: ModelParams,
        allocation: Allocation,
    ) -> Result<Self> {
        if matches!(allocation, Allocation::DryRun | Allocation::SizesOnly) {
            params.raw.no_alloc = true;
            params.raw.load_mode = sys::LLAMA_LOAD_MODE_NONE;
        }
        params.raw.load_mtp = allocation == Allocation::WithHeads;
        params.raw.vocab_only = allocation == Allocation::VocabularyOnly;

        let paths = shards.iter().map(|shard| c_path(shard)).collect::<Result<Vec<_>>>()?;
        let mut pointers: Vec<_> = paths.iter().map(|path| path.as_ptr()).collect();
        // SAFETY: the paths outlive the call, and `params` is kept with the model.
        let (raw, log) = log::capture(|| unsafe {
            sys::llama_model_load_from_splits(pointers.as_mut_ptr(), pointers.len(), params.raw)
        });
        if raw.is_null() {
            return Err(Error::Engine(log.reason()));
        }
        // SAFETY: in the pinned version, `LlamaModel` is only an owning, non-null pointer.
        let wrapper = unsafe { std::mem::transmute::<*mut sys::llama_model, LlamaModel>(raw) };
        // SAFETY: the model is alive, and owns the tensor.
        let position_table =
            unsafe { dyno_model_tensor(raw, c"position_embd.weight".as_ptr()).as_ref() };
        Ok(Self {
            raw,
            wrapper,
            allocation,
            layers_by_device: count_layers_by_device(&log.text),
            // `ne[1]` is a tensor's number of rows.
            learned_positions: position_table.map(|table| Tokens(table.ne[1] as u32)),
            fallback: find_fallback(params.raw.load_mode, &log.text),
            _params: params,
        })
    }

    /// Refuses more tokens than the model has position embeddings for. llama.cpp would abort.
    pub fn check_context(&self, context: Tokens) -> Result<()> {
        match self.learned_positions {
            Some(positions) if context > positions => Err(Error::Unsupported(format!(
                "this model has learned position embeddings for {positions} tokens, \
                 and cannot run a longer context"
            ))),
            _ => Ok(()),
        }
    }

    /// If llama.cpp could not use the load mode that was asked for, returns the mode that it used
    /// instead, and the reason.
    pub fn fallback(&self) -> Option<&(LoadMode, Unapplied)> {
        self.fallback.as_ref()
    }

    pub(super) fn raw(&self) -> *mut sys::llama_model {
        self.raw
    }

    pub(super) fn wrapper(&self) -> &LlamaModel {
        &self.wrapper
    }

    pub fn allocation(&self) -> Allocation {
        self.allocation
    }

    /// The number of layers on each device.
    pub fn layers(&self) -> &BTreeMap<String, u32> {
        &self.layers_by_device
    }

    /// llama.cpp's short description, such as "llama 8B Q4_0".
    pub fn description(&self) -> String {
        let mut buffer = [0; 128];
        // SAFETY: llama.cpp writes at most `buffer.len()` bytes, and ends them with a NUL.
        unsafe {
            sys::llama_model_desc(self.raw, buffer.as_mut_ptr(), buffer.len());
            from_c_string(buffer.as_ptr())
        }
    }

    pub fn vocabulary_size(&self) -> u32 {
        self.wrapper.vocab().n_tokens() as u32
    }

    /// The BOS token, if the model wants every sequence to start with one.
    pub fn first_token(&self) -> Option<u32> {
        let vocabulary = self.wrapper.vocab();
        if !vocabulary.should_add_bos() {
            return None;
        }
        // llama.cpp gives -1 for a token that the model does not have.
        u32::try_from(vocabulary.bos().0).ok()
    }

    pub(super) fn has_tokenizer(&self) -> bool {
        // SAFETY: the model is alive.
        let kind = unsafe { sys::llama_vocab_type(sys::llama_model_get_vocab(self.raw)) };
        kind != sys::LLAMA_VOCAB_TYPE_NONE
    }

    /// Text such as `<|im_start|>` becomes its special token. No BOS token is added.
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        if !self.has_tokenizer() {
            return Err(Error::Unsupported(
                "this model has no tokenizer; use --input random".into(),
            ));
        }
        let add_special = false;
        let parse_special = true;
        let tokens = self.wrapper.vocab().tokenize(text.as_bytes(), add_special, parse_special);
        Ok(tokens.into_iter().map(|token| token.0 as u32).collect())
    }

    pub fn traits(&self) -> Traits {
        // SAFETY: the model is alive.
        unsafe {
            let has_decoder = sys::llama_model_has_decoder(self.raw);
            Traits {
                recurrent: sys::llama_model_is_recurrent(self.raw)
                    || sys::llama_model_is_hybrid(self.raw),
                windowed: sys::llama_model_n_swa(self.raw) > 0,
                spatial_positions: matches!(
                    sys::llama_model_rope_type(self.raw),
                    sys::LLAMA_ROPE_TYPE_MROPE | sys::LLAMA_ROPE_TYPE_IMROPE
                ),
                encoder_only: !has_decoder,
                encoder_decoder: sys::llama_model_has_encoder(self.raw) && has_decoder,
                has_heads: sys::llama_model_n_layer_nextn(self.raw) > 0,
            }
        }
    }
}

/// Counts the log's lines such as "layer 3 assigned to device CUDA0, is_swa = 0".
fn count_layers_by_device(log: &str) -> BTreeMap<String, u32> {
    let mut layers = BTreeMap::new();
    for line in log.lines() {
        if let Some((_, rest)) = line.split_once(" assigned to device ") {
            let device = rest.split(", is_swa").next().unwrap_or(rest);
            *layers.entry(device.to_owned()).or_default() += 1;
        }
    }
    layers
}

/// When llama.cpp cannot lock the weights or read them with direct I/O, it logs that and goes on.
/// Returns the load mode that it then used, and the reason.
fn find_fallback(asked: sys::llama_load_mode, log: &str) -> Option<(LoadMode, Unapplied)> {
    const NO_LOCK: &str = "the system refused to lock the weights in memory; see `ulimit -l`";
    const NO_DIRECT_IO: &str = "the model's file cannot be read with direct I/O";

    let lock_failed = log.contains("failed to mlock") || log.contains("failed to VirtualLock");
    let direct_io_failed = log.contains("Falling back to buffered") || !cfg!(target_os = "linux");
    let (mode, reason) = match asked {
        sys::LLAMA_LOAD_MODE_MLOCK if lock_failed => (LoadMode::None, NO_LOCK),
        sys::LLAMA_LOAD_MODE_MMAP_MLOCK if lock_failed => (LoadMode::Mmap, NO_LOCK),
        sys::LLAMA_LOAD_MODE_DIRECT_IO if direct_io_failed => (LoadMode::None, NO_DIRECT_IO),
        _ => return None,
    };
    Some((mode, Unapplied::new("-lm", reason)))
}
