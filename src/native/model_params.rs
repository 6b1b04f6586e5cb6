//! Translates our load settings into llama.cpp's parameters for a model.

use std::ffi::{CString, c_char};
use std::ptr;

use super::api::{Params, api, lacks};
use super::c_strings::c_string;
use super::{backend, rpc, sys};
use crate::error::{Error, Result};
use crate::record::{LoadMode, LoadSettings, Switch};

/// Matches the tensors that `--n-cpu-moe` keeps on the CPU. It is llama.cpp's `LLM_FFN_EXPS_REGEX`.
const EXPERT_TENSORS: &str = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps";

/// One rule of `-ot`: a pattern of tensor names, and the buffer type ("buft") for those tensors.
type TensorOverride = sys::llama_model_tensor_buft_override;

/// The entry that ends a list of tensor overrides.
pub const END_OF_OVERRIDES: TensorOverride =
    TensorOverride { pattern: ptr::null(), buft: ptr::null_mut() };

/// `llama_model_params`, together with the arrays that it points to, so that they stay alive.
pub struct ModelParams {
    pub params: Params,
    _devices: Vec<sys::ggml_backend_dev_t>,
    pub tensor_split: Vec<f32>,
    _override_patterns: Vec<CString>,
    _tensor_overrides: Vec<TensorOverride>,
    metadata_overrides: Vec<sys::llama_model_kv_override>,
}

impl ModelParams {
    /// Also initializes llama.cpp and connects to RPC servers, since their devices may be named.
    pub fn new(load: &LoadSettings) -> Result<Self> {
        if let Some(numa) = load.numa {
            backend::init_numa(numa);
        }
        rpc::connect(load)?;

        let mut devices = Vec::new();
        for name in load.devices.iter().flatten() {
            devices.push(backend::device_named(name)?.raw);
        }
        // A null pointer ends the list.
        devices.push(ptr::null_mut());

        // llama.cpp reads a share for every device that it could have.
        let mut tensor_split = load.tensor_split.clone();
        // SAFETY: the function only returns a constant.
        let max_devices = unsafe { (api().llama_max_devices)() };
        tensor_split.resize(tensor_split.len().max(max_devices), 0.0);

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

        let mut params = api().model_params();
        // Without a list, llama.cpp chooses the devices. A build with only a CPU needs no list, and
        // ik_llama.cpp would take this one for text.
        if load.devices.is_some() && (api().registry.is_some() || backend::has_gpu()) {
            backend::registry("-dev")?;
            params.set_pointer("-dev", "devices", devices.as_ptr())?;
        }
        params.set_pointer("-ts", "tensor_split", tensor_split.as_ptr())?;
        params.set_pointer("-ot", "tensor_buft_overrides", tensor_overrides.as_ptr())?;
        set_numbers(&mut params, load)?;
        set_load_mode(&mut params, load.load_mode)?;
        set_fields(&mut params, load)?;
        Ok(Self {
            params,
            _devices: devices,
            tensor_split,
            _override_patterns: override_patterns,
            _tensor_overrides: tensor_overrides,
            metadata_overrides: Vec::new(),
        })
    }

    /// Overrides the GGUF's metadata to say that the model has no tokenizer, so that llama.cpp
    /// does not build one. llama.cpp then needs to be told the size of the vocabulary.
    pub fn skip_tokenizer(&mut self, architecture: &str, vocabulary_size: u32) -> Result<()> {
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
        self.params.set_pointer("dry run", "kv_overrides", self.metadata_overrides.as_ptr())
    }
}

fn set_numbers(params: &mut Params, load: &LoadSettings) -> Result<()> {
    // In older builds a negative number means no layers, and the default is never negative.
    const MORE_THAN_ALL_LAYERS: i32 = 999;
    let understands_negative = params.get("n_gpu_layers").is_some_and(|default| default < 0);
    if load.n_gpu_layers < 0 && !understands_negative {
        params.set("-ngl", "n_gpu_layers", MORE_THAN_ALL_LAYERS)?;
    } else {
        params.set("-ngl", "n_gpu_layers", load.n_gpu_layers)?;
    }
    params.set("-mg", "main_gpu", load.main_gpu)?;
    let split_mode = load.split_mode.to_string();
    let constant = format!("LLAMA_SPLIT_MODE_{}", split_mode.to_uppercase());
    params.set_constant(&format!("-sm {split_mode}"), "split_mode", &constant)?;
    // A build that lacks one of these fields behaves as if it had the default.
    if load.no_host {
        params.set("--no-host", "no_host", true)?;
    }
    if !load.repack {
        params.set("--repack 0", "use_extra_bufts", false)?;
    }
    match load.lazy_mode {
        Switch::Auto => Ok(()),
        Switch::On => params.set_constant("-lzm", "lazy_mode", "LLAMA_LAZY_MODE_ON"),
        Switch::Off => params.set_constant("-lzm", "lazy_mode", "LLAMA_LAZY_MODE_OFF"),
    }
}

/// Newer builds have one field for the mode, and older ones a switch for each part of it.
pub fn set_load_mode(params: &mut Params, mode: LoadMode) -> Result<()> {
    let constant = match mode {
        LoadMode::Auto => return Ok(()),
        LoadMode::None => "LLAMA_LOAD_MODE_NONE",
        LoadMode::Mmap => "LLAMA_LOAD_MODE_MMAP",
        LoadMode::Mlock => "LLAMA_LOAD_MODE_MLOCK",
        LoadMode::MmapMlock => "LLAMA_LOAD_MODE_MMAP_MLOCK",
        LoadMode::DirectIo => "LLAMA_LOAD_MODE_DIRECT_IO",
    };
    let flag = format!("-lm {mode}");
    if params.has("load_mode") {
        return params.set_constant(&flag, "load_mode", constant);
    }
    params.set(&flag, "use_mmap", matches!(mode, LoadMode::Mmap | LoadMode::MmapMlock))?;
    params.set(&flag, "use_mlock", matches!(mode, LoadMode::Mlock | LoadMode::MmapMlock))?;
    let is_direct = mode == LoadMode::DirectIo;
    if !params.set_if_present("use_direct_io", is_direct) && is_direct {
        return Err(lacks(&flag, "use_direct_io"));
    }
    Ok(())
}

/// The fields that llm-dyno sets itself. If `--set` changed one, rows would show a wrong setting.
#[rustfmt::skip]
const OWN_FIELDS: [&str; 26] = [
    "n_gpu_layers", "split_mode", "main_gpu", "load_mode", "use_mmap", "use_mlock", "use_direct_io",
    "lazy_mode", "no_host", "use_extra_bufts", "no_alloc", "dry_run", "vocab_only", "n_ctx", "n_batch",
    "n_ubatch", "n_seq_max", "n_threads", "n_threads_batch", "type_k", "type_v", "flash_attn",
    "flash_attn_type", "embeddings", "offload_kqv", "op_offload",
];

/// Applies the values of `--set` that belong to the model, and refuses those that belong nowhere.
fn set_fields(params: &mut Params, load: &LoadSettings) -> Result<()> {
    for (field, value) in &load.fields {
        if OWN_FIELDS.contains(&field.as_str()) {
            return Err(Error::Unsupported(format!(
                "--set {field}: llm-dyno sets that field itself, so use its flag (see --help)"
            )));
        }
        if !params.has(field) && !api().context_params().has(field) {
            return Err(lacks(&format!("--set {field}"), "that field"));
        }
        params.set_from_text(field, value)?;
    }
    Ok(())
}

/// Copies text into the `char[128]` of a metadata override. The last byte always stays NUL.
fn char_array(text: &str) -> [c_char; 128] {
    let mut array = [0; 128];
    for (index, byte) in text.bytes().take(127).enumerate() {
        array[index] = byte as c_char;
    }
    array
}
