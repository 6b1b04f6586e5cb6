//! A model loaded by llama.cpp.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char};
use std::path::PathBuf;
use std::ptr;

use llama_cpp_2::model::LlamaModel;

use super::{backend, c_path, c_string, context, log, owned, sys};
use crate::error::{Error, Result};
use crate::record::{LoadMode, LoadSettings, Settings, SplitMode, Switch, Unapplied};
use crate::units::Tokens;

/// llama.cpp's `LLM_FFN_EXPS_REGEX`: the tensors that `--n-cpu-moe` keeps on the CPU.
const EXPERT_TENSORS: &str = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocation {
    Real,
    /// Sizes only: such a model and its contexts account for memory, and cannot compute.
    DryRun,
    /// As a dry run, with blank tokens in place of the vocabulary, which is most of a dry run's time.
    SizesOnly,
    /// With the MTP heads, which are otherwise left in the file.
    WithHeads,
    VocabularyOnly,
}

impl Allocation {
    pub fn has_weights(self) -> bool {
        matches!(self, Self::Real | Self::WithHeads)
    }
}

pub struct Model {
    raw: *mut sys::llama_model,
    /// Owns `raw`.
    safe: LlamaModel,
    allocation: Allocation,
    layers: BTreeMap<String, u32>,
    /// The size of its table of learned position embeddings, if it has one.
    positions: Option<Tokens>,
    /// Where llama.cpp could not load it as asked: the mode that it turned to, and why.
    fallback: Option<(LoadMode, Unapplied)>,
    /// llama.cpp keeps the pointers that it was given.
    _params: Params,
}

/// `llama_model_params` with the arrays that it points into.
struct Params {
    raw: sys::llama_model_params,
    _devices: Vec<sys::ggml_backend_dev_t>,
    _split: Vec<f32>,
    _patterns: Vec<CString>,
    _overrides: Vec<sys::llama_model_tensor_buft_override>,
    metadata: Vec<sys::llama_model_kv_override>,
}

const END_OF_OVERRIDES: sys::llama_model_tensor_buft_override =
    sys::llama_model_tensor_buft_override { pattern: ptr::null(), buft: ptr::null_mut() };

impl Params {
    fn new(load: &LoadSettings) -> Result<Self> {
        backend::init();
        if let Some(numa) = load.numa {
            backend::init_numa(numa);
        }
        super::rpc::connect(load)?;

        let names = load.devices.iter().flatten();
        let mut devices =
            names.map(|name| backend::device_named(name)).collect::<Result<Vec<_>>>()?;
        devices.push(ptr::null_mut());
        let mut split = load.tensor_split.clone();
        split.resize(llama_cpp_2::max_devices().max(split.len()), 0.0);

        let experts = (0..load.n_cpu_moe)
            .map(|layer| (format!(r"blk\.{layer}{EXPERT_TENSORS}"), "CPU".into()));
        let (mut patterns, mut overrides) = (Vec::new(), Vec::new());
        for (pattern, buffer_type) in load.tensor_overrides.iter().cloned().chain(experts) {
            let pattern = c_string(&pattern)?;
            let buft = backend::buffer_type_named(&buffer_type)?;
            overrides
                .push(sys::llama_model_tensor_buft_override { pattern: pattern.as_ptr(), buft });
            patterns.push(pattern);
        }
        overrides.push(END_OF_OVERRIDES);

        let raw = sys::llama_model_params {
            devices: if load.devices.is_some() { devices.as_mut_ptr() } else { ptr::null_mut() },
            tensor_split: split.as_ptr(),
            tensor_buft_overrides: overrides.as_ptr(),
            n_gpu_layers: load.n_gpu_layers,
            main_gpu: load.main_gpu as i32,
            no_host: load.no_host,
            use_extra_bufts: load.repack,
            split_mode: match load.split_mode {
                SplitMode::None => sys::LLAMA_SPLIT_MODE_NONE,
                SplitMode::Layer => sys::LLAMA_SPLIT_MODE_LAYER,
                SplitMode::Row => sys::LLAMA_SPLIT_MODE_ROW,
                SplitMode::Tensor => sys::LLAMA_SPLIT_MODE_TENSOR,
            },
            load_mode: match load.load_mode {
                LoadMode::Auto => sys::LLAMA_LOAD_MODE_AUTO,
                LoadMode::None => sys::LLAMA_LOAD_MODE_NONE,
                LoadMode::Mmap => sys::LLAMA_LOAD_MODE_MMAP,
                LoadMode::Mlock => sys::LLAMA_LOAD_MODE_MLOCK,
                LoadMode::MmapMlock => sys::LLAMA_LOAD_MODE_MMAP_MLOCK,
                LoadMode::DirectIo => sys::LLAMA_LOAD_MODE_DIRECT_IO,
            },
            lazy_mode: match load.lazy_mode {
                Switch::On => sys::LLAMA_LAZY_MODE_ON,
                Switch::Off => sys::LLAMA_LAZY_MODE_OFF,
                Switch::Auto => sys::LLAMA_LAZY_MODE_AUTO,
            },
            // SAFETY: returns plain data.
            ..unsafe { sys::llama_model_default_params() }
        };
        Ok(Self {
            raw,
            _devices: devices,
            _split: split,
            _patterns: patterns,
            _overrides: overrides,
            metadata: Vec::new(),
        })
    }

    /// Has the model read as one without a tokenizer, whose size a key then gives.
    fn blank_vocabulary(&mut self, architecture: &str, tokens: u32) {
        fn padded(text: &str) -> [c_char; 128] {
            std::array::from_fn(|at| text.bytes().take(127).nth(at).unwrap_or(0) as c_char)
        }
        // SAFETY: all zeros is a valid entry, whose empty key ends the list.
        let [mut kind, mut size, end]: [sys::llama_model_kv_override; 3] =
            unsafe { std::mem::zeroed() };
        (kind.tag, kind.key) = (sys::LLAMA_KV_OVERRIDE_TYPE_STR, padded("tokenizer.ggml.model"));
        kind.__bindgen_anon_1.val_str = padded("none");
        (size.tag, size.key) =
            (sys::LLAMA_KV_OVERRIDE_TYPE_INT, padded(&format!("{architecture}.vocab_size")));
        size.__bindgen_anon_1.val_i64 = tokens.into();
        self.metadata = vec![kind, size, end];
        self.raw.kv_overrides = self.metadata.as_ptr();
    }
}

/// Lets llama.cpp choose the placement that leaves `fit_target` free on each device.
pub fn fit(shards: &[PathBuf], settings: &Settings, capacity: Tokens) -> Result<LoadSettings> {
    let load = &settings.load;
    let open = LoadSettings {
        n_gpu_layers: -1,
        n_cpu_moe: 0,
        tensor_split: Vec::new(),
        tensor_overrides: Vec::new(),
        ..load.clone()
    };
    let mut params = Params::new(&open)?;
    let mut context = context::params(settings, capacity.max(load.fit_min_ctx))?;
    let path = c_path(&shards[0])?;
    let mut split = vec![0.0; llama_cpp_2::max_devices()];
    let mut margins = vec![(load.fit_target as usize) << 20; split.len()];
    // SAFETY: the arrays have the lengths that common/fit.h asks for, and outlive the call. The
    // patterns that it returns are static.
    unsafe {
        let mut overrides = vec![END_OF_OVERRIDES; sys::llama_max_tensor_buft_overrides() + 1];
        let (status, log) = log::capture(|| {
            sys::llama_rs_fit_params(
                path.as_ptr(),
                &mut params.raw,
                &mut context,
                split.as_mut_ptr(),
                overrides.as_mut_ptr(),
                margins.as_mut_ptr(),
                load.fit_min_ctx.0,
                ptr::null(),
                sys::GGML_LOG_LEVEL_ERROR,
            )
        });
        if status != 0 {
            return Err(Error::Engine(format!("no placement fits: {}", log.reason())));
        }
        let chosen = overrides.iter().take_while(|entry| !entry.pattern.is_null());
        let named = chosen
            .map(|entry| (owned(entry.pattern), owned(sys::ggml_backend_buft_name(entry.buft))));
        Ok(LoadSettings {
            n_gpu_layers: params.raw.n_gpu_layers,
            tensor_split: split,
            tensor_overrides: named.collect(),
            ..open
        })
    }
}

unsafe extern "C" {
    fn dyno_model_tensor(
        model: *const sys::llama_model,
        name: *const c_char,
    ) -> *const sys::ggml_tensor;
}

/// llama.cpp goes on when it cannot lock the weights or read them directly, and only logs that.
fn load_fallback(asked: sys::llama_load_mode, log: &str) -> Option<(LoadMode, Unapplied)> {
    let is_unlocked = log.contains("failed to mlock") || log.contains("failed to VirtualLock");
    let is_buffered = log.contains("Falling back to buffered") || !cfg!(target_os = "linux");
    let unlocked = "the system refused to lock the weights in memory; see `ulimit -l`";
    let (mode, reason) = match asked {
        sys::LLAMA_LOAD_MODE_MLOCK if is_unlocked => (LoadMode::None, unlocked),
        sys::LLAMA_LOAD_MODE_MMAP_MLOCK if is_unlocked => (LoadMode::Mmap, unlocked),
        sys::LLAMA_LOAD_MODE_DIRECT_IO if is_buffered => {
            (LoadMode::None, "the model's file cannot be read with direct I/O")
        }
        _ => return None,
    };
    Some((mode, Unapplied::new("-lm", reason)))
}

impl Model {
    pub fn load(shards: &[PathBuf], load: &LoadSettings, allocation: Allocation) -> Result<Self> {
        Self::with_params(shards, Params::new(load)?, allocation)
    }

    /// `tokens` is the size of its vocabulary.
    pub fn sizes_only(
        shards: &[PathBuf],
        load: &LoadSettings,
        architecture: &str,
        tokens: u32,
    ) -> Result<Self> {
        let mut params = Params::new(load)?;
        params.blank_vocabulary(architecture, tokens);
        Self::with_params(shards, params, Allocation::SizesOnly)
    }

    fn with_params(shards: &[PathBuf], mut params: Params, allocation: Allocation) -> Result<Self> {
        if matches!(allocation, Allocation::DryRun | Allocation::SizesOnly) {
            params.raw.no_alloc = true;
            params.raw.load_mode = sys::LLAMA_LOAD_MODE_NONE;
        }
        params.raw.load_mtp = allocation == Allocation::WithHeads;
        params.raw.vocab_only = allocation == Allocation::VocabularyOnly;
        let paths = shards.iter().map(|shard| c_path(shard)).collect::<Result<Vec<_>>>()?;
        let mut paths: Vec<_> = paths.iter().map(|path| path.as_ptr()).collect();
        // SAFETY: the paths outlive the call, and `params` is kept with the model.
        let (raw, log) = log::capture(|| unsafe {
            sys::llama_model_load_from_splits(paths.as_mut_ptr(), paths.len(), params.raw)
        });
        if raw.is_null() {
            return Err(Error::Engine(log.reason()));
        }
        let mut layers = BTreeMap::new();
        for line in log.text.lines() {
            if let Some((_, rest)) = line.split_once(" assigned to device ") {
                let device = rest.split(", is_swa").next().unwrap_or(rest);
                *layers.entry(device.to_owned()).or_default() += 1;
            }
        }
        // SAFETY: in the pinned version `LlamaModel` is a transparent, owning, non-null pointer.
        let safe = unsafe { std::mem::transmute::<*mut sys::llama_model, LlamaModel>(raw) };
        // SAFETY: the model is alive, and owns the tensor.
        let table = unsafe { dyno_model_tensor(raw, c"position_embd.weight".as_ptr()).as_ref() };
        let positions = table.map(|table| Tokens(table.ne[1] as u32));
        let fallback = load_fallback(params.raw.load_mode, &log.text);
        Ok(Self { raw, safe, allocation, layers, positions, fallback, _params: params })
    }

    /// Refuses more tokens than the model has position embeddings for, on which llama.cpp aborts.
    pub fn check_context(&self, context: Tokens) -> Result<()> {
        match self.positions {
            Some(positions) if context > positions => Err(Error::Unsupported(format!(
                "this model has learned position embeddings for {positions} tokens, \
                 and cannot run a longer context"
            ))),
            _ => Ok(()),
        }
    }

    pub fn fallback(&self) -> Option<&(LoadMode, Unapplied)> {
        self.fallback.as_ref()
    }

    pub(super) fn raw(&self) -> *mut sys::llama_model {
        self.raw
    }

    pub(super) fn safe(&self) -> &LlamaModel {
        &self.safe
    }

    pub fn allocation(&self) -> Allocation {
        self.allocation
    }

    /// The number of layers on each device.
    pub fn layers(&self) -> &BTreeMap<String, u32> {
        &self.layers
    }

    pub fn description(&self) -> String {
        let mut buffer = [0; 128];
        // SAFETY: it writes at most `len` bytes, the last a NUL.
        unsafe {
            sys::llama_model_desc(self.raw, buffer.as_mut_ptr(), buffer.len());
            owned(buffer.as_ptr())
        }
    }

    pub fn vocabulary_size(&self) -> u32 {
        self.safe.vocab().n_tokens() as u32
    }

    /// The token that every sequence starts with, if the model wants one.
    pub fn first_token(&self) -> Option<u32> {
        let vocabulary = self.safe.vocab();
        let first = vocabulary.should_add_bos().then(|| vocabulary.bos().0)?;
        u32::try_from(first).ok()
    }

    pub(super) fn has_tokenizer(&self) -> bool {
        // SAFETY: the model is alive.
        let kind = unsafe { sys::llama_vocab_type(sys::llama_model_get_vocab(self.raw)) };
        kind != sys::LLAMA_VOCAB_TYPE_NONE
    }

    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        if !self.has_tokenizer() {
            return Err(Error::Unsupported(
                "this model has no tokenizer; use --input random".into(),
            ));
        }
        let tokens = self.safe.vocab().tokenize(text.as_bytes(), false, true);
        Ok(tokens.into_iter().map(|token| token.0 as u32).collect())
    }

    pub fn traits(&self) -> Traits {
        // SAFETY: the model is alive.
        unsafe {
            let rope = sys::llama_model_rope_type(self.raw);
            Traits {
                recurrent: sys::llama_model_is_recurrent(self.raw)
                    || sys::llama_model_is_hybrid(self.raw),
                windowed: sys::llama_model_n_swa(self.raw) > 0,
                has_heads: sys::llama_model_n_layer_nextn(self.raw) > 0,
                spatial_positions: [sys::LLAMA_ROPE_TYPE_MROPE, sys::LLAMA_ROPE_TYPE_IMROPE]
                    .contains(&rope),
                encoder_only: !sys::llama_model_has_decoder(self.raw),
                encoder_decoder: sys::llama_model_has_encoder(self.raw)
                    && sys::llama_model_has_decoder(self.raw),
            }
        }
    }
}

/// What decides how a model's cache can be handled.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    /// Some or all layers keep a state in place of a KV cache.
    pub recurrent: bool,
    /// Some layers attend to a sliding window only.
    pub windowed: bool,
    /// Cache cells carry x and y beside their position (M-RoPE).
    pub spatial_positions: bool,
    /// T5's encoder by itself, which llama.cpp gives a cache that it never reads.
    pub encoder_only: bool,
    pub encoder_decoder: bool,
    /// For multi-token prediction.
    pub has_heads: bool,
}
