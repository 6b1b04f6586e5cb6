//! Translates our load settings into llama.cpp's parameters for a model.

use std::ffi::{CString, c_char};
use std::ptr;

use super::c_strings::c_string;
use super::{backend, rpc, sys};
use crate::error::Result;
use crate::record::{LoadMode, LoadSettings, SplitMode, Switch};

/// Matches the tensors that `--n-cpu-moe` keeps on the CPU. It is llama.cpp's `LLM_FFN_EXPS_REGEX`.
const EXPERT_TENSORS: &str = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps";

/// One rule of `-ot`: a pattern of tensor names, and the buffer type ("buft") for those tensors.
type TensorOverride = sys::llama_model_tensor_buft_override;

/// The entry that ends a list of tensor overrides.
pub const END_OF_OVERRIDES: TensorOverride =
    TensorOverride { pattern: ptr::null(), buft: ptr::null_mut() };

/// `llama_model_params`, together with the arrays that it points to, so that they stay alive.
pub struct ModelParams {
    pub raw: sys::llama_model_params,
    _devices: Vec<sys::ggml_backend_dev_t>,
    _tensor_split: Vec<f32>,
    _override_patterns: Vec<CString>,
    _tensor_overrides: Vec<TensorOverride>,
    metadata_overrides: Vec<sys::llama_model_kv_override>,
}

impl ModelParams {
    /// Also initializes llama.cpp and connects to RPC servers, since their devices may be named.
    pub fn new(load: &LoadSettings) -> Result<Self> {
        backend::init();
        if let Some(numa) = load.numa {
            backend::init_numa(numa);
        }
        rpc::connect(load)?;

        let mut devices = Vec::new();
        for name in load.devices.iter().flatten() {
            devices.push(backend::device_named(name)?);
        }
        // A null pointer ends the list.
        devices.push(ptr::null_mut());

        // llama.cpp reads a share for every device that it could have.
        let mut tensor_split = load.tensor_split.clone();
        if tensor_split.len() < llama_cpp_2::max_devices() {
            tensor_split.resize(llama_cpp_2::max_devices(), 0.0);
        }

        let mut rules = load.tensor_overrides.clone();
        for layer in 0..load.n_cpu_moe {
            rules.push((format!(r"blk\.{layer}{EXPERT_TENSORS}"), "CPU".into()));
        }
        let mut override_patterns = Vec::new();
        let mut tensor_overrides = Vec::new();
        for (pattern, buffer_type) in rules {
            let pattern = c_string(&pattern)?;
            let buft = backend::buffer_type_named(&buffer_type)?;
            tensor_overrides.push(TensorOverride { pattern: pattern.as_ptr(), buft });
            override_patterns.push(pattern);
        }
        tensor_overrides.push(END_OF_OVERRIDES);

        let raw = sys::llama_model_params {
            // Without a list, llama.cpp chooses the devices.
            devices: if load.devices.is_some() { devices.as_mut_ptr() } else { ptr::null_mut() },
            tensor_split: tensor_split.as_ptr(),
            tensor_buft_overrides: tensor_overrides.as_ptr(),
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
            // SAFETY: the function only returns plain data.
            ..unsafe { sys::llama_model_default_params() }
        };
        Ok(Self {
            raw,
            _devices: devices,
            _tensor_split: tensor_split,
            _override_patterns: override_patterns,
            _tensor_overrides: tensor_overrides,
            metadata_overrides: Vec::new(),
        })
    }

    /// Overrides the GGUF's metadata to say that the model has no tokenizer, so that llama.cpp
    /// does not build one. llama.cpp then needs to be told the size of the vocabulary.
    pub fn skip_tokenizer(&mut self, architecture: &str, vocabulary_size: u32) {
        // SAFETY: all zeros is a valid entry. Its key is empty, which marks the end of the list.
        let empty: sys::llama_model_kv_override = unsafe { std::mem::zeroed() };

        // `__bindgen_anon_1` is the C union that holds an entry's value.
        let mut tokenizer = empty;
        tokenizer.tag = sys::LLAMA_KV_OVERRIDE_TYPE_STR;
        tokenizer.key = char_array("tokenizer.ggml.model");
        tokenizer.__bindgen_anon_1.val_str = char_array("none");

        let mut size = empty;
        size.tag = sys::LLAMA_KV_OVERRIDE_TYPE_INT;
        size.key = char_array(&format!("{architecture}.vocab_size"));
        size.__bindgen_anon_1.val_i64 = vocabulary_size.into();

        self.metadata_overrides = vec![tokenizer, size, empty];
        self.raw.kv_overrides = self.metadata_overrides.as_ptr();
    }
}

/// Copies text into the `char[128]` of a metadata override. The last byte always stays NUL.
fn char_array(text: &str) -> [c_char; 128] {
    let mut array = [0; 128];
    for (index, byte) in text.bytes().take(127).enumerate() {
        array[index] = byte as c_char;
    }
    array
}
