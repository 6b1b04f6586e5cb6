//! A model loaded by llama.cpp.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::api::api;
use super::c_strings::{c_path, from_c_string};
use super::model_params::{ModelParams, set_load_mode};
pub use super::placement::fit;
use super::{backend, log, sys};
use crate::error::{Error, Result};
use crate::record::{CPU, LoadMode, LoadSettings, Unapplied};
use crate::units::Tokens;

/// Whether this process's build can do [`Allocation::DryRun`] and [`Allocation::SizesOnly`].
pub fn has_dry_runs() -> bool {
    api().has_dry_runs()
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
    load_log: String,
    allocation: Allocation,
    layers_by_device: BTreeMap<String, u32>,
    /// The number of learned position embeddings, in a model such as GPT-2 that has them.
    learned_positions: Option<Tokens>,
    fallback: Option<(LoadMode, Unapplied)>,
    /// The parameters must stay alive, because llama.cpp keeps the pointers in them.
    params: ModelParams,
}

impl Model {
    pub fn load(shards: &[PathBuf], load: &LoadSettings, allocation: Allocation) -> Result<Self> {
        Self::with_params(shards, ModelParams::new(load)?, load.load_mode, allocation)
    }

    /// Loads a model as [`Allocation::SizesOnly`].
    pub fn sizes_only(
        shards: &[PathBuf],
        load: &LoadSettings,
        architecture: &str,
        vocabulary_size: u32,
    ) -> Result<Self> {
        let mut params = ModelParams::new(load)?;
        params.skip_tokenizer(architecture, vocabulary_size)?;
        Self::with_params(shards, params, load.load_mode, Allocation::SizesOnly)
    }

    fn with_params(
        shards: &[PathBuf],
        mut kept: ModelParams,
        mut load_mode: LoadMode,
        allocation: Allocation,
    ) -> Result<Self> {
        let api = api();
        let params = &mut kept.params;
        match allocation {
            Allocation::Real => {}
            Allocation::DryRun | Allocation::SizesOnly => {
                params.set("dry run", "no_alloc", true)?;
                load_mode = LoadMode::None;
                set_load_mode(params, load_mode)?;
            }
            Allocation::WithHeads => params.set("--speculate mtp", "load_mtp", true)?,
            Allocation::VocabularyOnly => params.set("tokenizer", "vocab_only", true)?,
        }

        let paths = shards.iter().map(|shard| c_path(shard)).collect::<Result<Vec<_>>>()?;
        let mut pointers: Vec<_> = paths.iter().map(|path| path.as_ptr()).collect();
        // SAFETY: the paths outlive the call, and the parameters are kept with the model.
        let (raw, log) = log::capture(|| unsafe {
            match api.llama_model_load_from_splits {
                Some(load) => load(pointers.as_mut_ptr(), pointers.len(), params.raw),
                // This function finds the later shards by their names.
                None => (api.llama_model_load_from_file)(pointers[0], params.raw),
            }
        });
        if raw.is_null() {
            return Err(Error::Engine(log.reason()));
        }
        // SAFETY: the model is alive, and owns the tensor.
        let (position_table, layers) = unsafe {
            let find = |tensor_of: unsafe extern "C" fn(_, _) -> *const sys::ggml_tensor| {
                tensor_of(raw.cast_const(), c"position_embd.weight".as_ptr()).as_ref()
            };
            (api.tensor_of.and_then(find), (api.llama_model_n_layer)(raw) as u32)
        };
        Ok(Self {
            raw,
            allocation,
            layers_by_device: count_layers_by_device(&log.text, layers),
            // `ne[1]` is a tensor's number of rows.
            learned_positions: position_table.map(|table| Tokens(table.ne[1] as u32)),
            fallback: find_fallback(load_mode, &log.text),
            load_log: log.text,
            params: kept,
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

    pub(super) fn raw_vocabulary(&self) -> *const sys::llama_vocab {
        // SAFETY: the model is alive, and owns the vocabulary.
        unsafe { (api().llama_model_get_vocab)(self.raw) }
    }

    /// What llama.cpp logged while it loaded this model.
    pub(super) fn load_log(&self) -> &str {
        &self.load_log
    }

    pub fn allocation(&self) -> Allocation {
        self.allocation
    }

    /// Whether `-ot` or `-ncmoe` has put any tensor into main memory. The log then has a line such as
    /// "tensor blk.0.ffn_up_exps.weight (9 MiB q4_0) buffer type overridden to CUDA_Host".
    pub fn has_overrides_to_cpu(&self) -> bool {
        let mut overrides =
            self.load_log.lines().filter_map(|it| it.split_once("buffer type overridden to "));
        overrides.any(|(_, to)| to.starts_with(CPU) || to.ends_with("_Host") || to == "AMX")
    }

    /// The shares that `-ts` gives to the first `count` devices. Without that flag, they are equal.
    pub fn shares(&self, count: usize) -> Vec<f64> {
        let given =
            Vec::from_iter(self.params.tensor_split.iter().take(count).map(|&it| f64::from(it)));
        if given.iter().all(|&share| share == 0.0) { vec![1.0; count] } else { given }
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
            (api().llama_model_desc)(self.raw, buffer.as_mut_ptr(), buffer.len());
            from_c_string(buffer.as_ptr())
        }
    }

    pub fn vocabulary_size(&self) -> u32 {
        // SAFETY: the vocabulary is alive.
        unsafe { (api().llama_vocab_n_tokens)(self.raw_vocabulary()) as u32 }
    }

    /// The BOS token, if the model wants every sequence to start with one.
    pub fn first_token(&self) -> Option<u32> {
        let vocabulary = self.raw_vocabulary();
        // SAFETY: the vocabulary is alive.
        unsafe {
            if !(api().llama_vocab_get_add_bos)(vocabulary) {
                return None;
            }
            // llama.cpp gives -1 for a token that the model does not have.
            u32::try_from((api().llama_vocab_bos)(vocabulary)).ok()
        }
    }

    pub(super) fn has_tokenizer(&self) -> bool {
        // SAFETY: the model is alive.
        let kind = unsafe { (api().llama_vocab_type)(self.raw_vocabulary()) };
        kind != sys::LLAMA_VOCAB_TYPE_NONE
    }

    /// Text such as `<|im_start|>` becomes its special token. No BOS token is added.
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        if !self.has_tokenizer() {
            return Err(Error::Unsupported(
                "this model has no tokenizer; use --input random".into(),
            ));
        }
        Ok(self.run_tokenizer(text, true))
    }

    /// The model must have a tokenizer. With `parse_special`, text can stand for special tokens.
    pub(super) fn run_tokenizer(&self, text: &str, parse_special: bool) -> Vec<u32> {
        let add_special = false;
        let mut tokens = vec![0u32; text.len() + 2];
        loop {
            // SAFETY: llama.cpp reads the text's bytes, and writes at most `tokens.len()` tokens.
            let count = unsafe {
                (api().llama_tokenize)(
                    self.raw_vocabulary(),
                    text.as_ptr().cast(),
                    text.len() as i32,
                    tokens.as_mut_ptr().cast(),
                    tokens.len() as i32,
                    add_special,
                    parse_special,
                )
            };
            // A negative count is the room that the tokens need.
            tokens.resize(count.unsigned_abs() as usize, 0);
            if count >= 0 {
                return tokens;
            }
        }
    }

    pub fn traits(&self) -> Traits {
        let api = api();
        // SAFETY: the model is alive.
        unsafe {
            let has_decoder = (api.llama_model_has_decoder)(self.raw);
            let is_hybrid = match api.llama_model_is_hybrid {
                Some(is_hybrid) => is_hybrid(self.raw),
                // Older builds have hybrid models but not the function. They log the state's size.
                None => self.logs_above_zero("ssm_d_state"),
            };
            Traits {
                recurrent: (api.llama_model_is_recurrent)(self.raw) || is_hybrid,
                windowed: match api.llama_model_n_swa {
                    Some(window) => window(self.raw) > 0,
                    None => self.logs_above_zero("n_swa"),
                },
                spatial_positions: matches!(
                    (api.llama_model_rope_type)(self.raw),
                    sys::LLAMA_ROPE_TYPE_MROPE | sys::LLAMA_ROPE_TYPE_IMROPE
                ),
                encoder_only: !has_decoder,
                encoder_decoder: (api.llama_model_has_encoder)(self.raw) && has_decoder,
                has_heads: api.llama_model_n_layer_nextn.is_some_and(|heads| heads(self.raw) > 0),
            }
        }
    }

    /// Whether the log has a line such as `print_info: NAME      = 16`, with a value other than 0.
    fn logs_above_zero(&self, name: &str) -> bool {
        log::value_of(name, &self.load_log).is_some_and(|value| value != "0")
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        // SAFETY: nothing else holds the pointer, since each context keeps its model alive.
        unsafe { (api().llama_model_free)(self.raw) }
    }
}

/// Counts the log's lines such as "layer 3 assigned to device CUDA0, is_swa = 0". `model_layers` is
/// the number of layers without the output head.
fn count_layers_by_device(log: &str, model_layers: u32) -> BTreeMap<String, u32> {
    let mut layers = BTreeMap::new();
    for line in log.lines() {
        if let Some((_, rest)) = line.split_once(" assigned to device ") {
            let device = rest.split(", is_swa").next().unwrap_or(rest);
            // A layer that is split over several GPUs counts for the first, so that it counts once.
            *layers.entry(backend::members(device, log).remove(0)).or_default() += 1;
        }
    }
    if !layers.is_empty() {
        return layers;
    }
    // ik_llama.cpp only logs "offloaded 20/31 layers to GPU", so all count for the first GPU.
    let first_gpu = regex::regex!(r"tensors: +([A-Za-z]+0) buffer size").captures(log);
    let offloaded = regex::regex!(r"offloaded ([0-9]+)/").captures(log);
    let mut on_cpu = model_layers + 1;
    if let (Some(gpu), Some(offloaded)) = (first_gpu, offloaded) {
        let count = offloaded[1].parse().unwrap_or(0).min(on_cpu);
        layers.insert(gpu[1].to_owned(), count);
        on_cpu -= count;
    }
    if on_cpu > 0 {
        layers.insert(CPU.to_owned(), on_cpu);
    }
    layers
}

/// When llama.cpp cannot lock the weights or read them with direct I/O, it logs that and goes on.
/// Returns the load mode that it then used, and the reason.
fn find_fallback(asked: LoadMode, log: &str) -> Option<(LoadMode, Unapplied)> {
    const NO_LOCK: &str = "the system refused to lock the weights in memory; see `ulimit -l`";
    const NO_DIRECT_IO: &str = "the model's file cannot be read with direct I/O";

    let lock_failed = log.contains("failed to mlock") || log.contains("failed to VirtualLock");
    let direct_io_failed = log.contains("Falling back to buffered") || !cfg!(target_os = "linux");
    let (mode, reason) = match asked {
        LoadMode::Mlock if lock_failed => (LoadMode::None, NO_LOCK),
        LoadMode::MmapMlock if lock_failed => (LoadMode::Mmap, NO_LOCK),
        LoadMode::DirectIo if direct_io_failed => (LoadMode::None, NO_DIRECT_IO),
        _ => return None,
    };
    Some((mode, Unapplied::new("-lm", reason)))
}
