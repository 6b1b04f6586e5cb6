//! llama.cpp's quantizer, and its choice of a type for each tensor.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_void};
use std::path::Path;
use std::ptr;

use serde::{Deserialize, Serialize};

use super::c_strings::{c_path, c_string, from_c_string};
pub use super::quant::Quant;
use super::tensor::{TensorInfo, TensorType};
use super::{backend, log, sys};
use crate::error::{Error, Result};

/// The quantizer works on this many bytes of a tensor at a time. Each row is quantized by itself,
/// so the limit bounds memory without changing the result.
const QUANTIZER_BUFFER_BYTES: usize = 256 << 20;

/// The options of llama-quantize that change the result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QuantizeOptions {
    pub quant: Quant,
    /// Whether every matrix gets the quant's main type. Otherwise the sensitive ones get more bits.
    pub pure: bool,
    /// Whether the source may be quantized already.
    pub allow_requantize: bool,
    /// The type for the output tensor, such as `q8_0`, in place of the quant's choice.
    pub output_tensor_type: Option<String>,
    /// The type for the token embeddings, in place of the quant's choice.
    pub token_embedding_type: Option<String>,
}

impl From<Quant> for QuantizeOptions {
    fn from(quant: Quant) -> Self {
        Self {
            quant,
            pure: false,
            allow_requantize: false,
            output_tensor_type: None,
            token_embedding_type: None,
        }
    }
}

/// An importance matrix (imatrix). For each tensor's name, it holds the mean squared activation of
/// each of the tensor's columns.
pub type Importance = BTreeMap<String, Vec<f32>>;

/// Quantizes the GGUF at `source` into a new file, as llama-quantize does.
pub fn quantize(
    source: &Path,
    output: &Path,
    options: &QuantizeOptions,
    importance: Option<&Importance>,
    threads: u32,
) -> Result<()> {
    backend::init();
    // `entries` points into `names`, which keeps the strings alive.
    let mut names = Vec::new();
    let mut entries = Vec::new();
    for (name, values) in importance.into_iter().flatten() {
        let name = c_string(name)?;
        entries.push(sys::llama_model_imatrix_data {
            name: name.as_ptr(),
            data: values.as_ptr(),
            size: values.len(),
        });
        names.push(name);
    }
    // An entry without a name ends the list.
    entries.push(sys::llama_model_imatrix_data { name: ptr::null(), data: ptr::null(), size: 0 });

    let params = sys::llama_model_quantize_params {
        nthread: threads as i32,
        ftype: options.quant.raw(),
        pure_: options.pure,
        allow_requantize: options.allow_requantize,
        output_tensor_type: type_override(options.output_tensor_type.as_deref())?,
        token_embedding_type: type_override(options.token_embedding_type.as_deref())?,
        imatrix: if importance.is_some() { entries.as_ptr() } else { ptr::null() },
        max_buf_size: QUANTIZER_BUFFER_BYTES,
        // SAFETY: the function only returns plain data.
        ..unsafe { sys::llama_model_quantize_default_params() }
    };
    let source = c_path(source)?;
    let output = c_path(output)?;
    // SAFETY: both paths, and everything that `params` points to, outlive the call.
    let (status, log) = log::capture(|| unsafe {
        sys::llama_model_quantize(source.as_ptr(), output.as_ptr(), &params)
    });
    if status != 0 {
        return Err(Error::Engine(log.reason()));
    }
    Ok(())
}

fn type_override(name: Option<&str>) -> Result<sys::ggml_type> {
    match name {
        Some(name) => Ok(name.parse::<TensorType>()?.raw()),
        // llama.cpp takes this number, which is no type, to mean that it should choose.
        None => Ok(sys::GGML_TYPE_COUNT),
    }
}

/// The facts about a model that the quantizer's choice of types depends on.
#[derive(Clone, Debug)]
pub struct ModelShape {
    pub architecture: String,
    pub layers: u32,
    /// The number of attention heads in the first layer.
    pub heads: u32,
    /// The number of key and value heads in the first layer.
    pub kv_heads: u32,
    pub experts: u32,
}

/// Mirrors `llama_quant_model_desc` in shim.cpp.
#[repr(C)]
struct RawModelShape {
    architecture: *const c_char,
    n_embd: u32,
    n_ff: u32,
    n_layer: u32,
    n_head: u32,
    n_head_kv: u32,
    n_expert: u32,
    n_embd_head_k: u32,
    n_embd_head_v: u32,
}

// This is defined in shim.cpp.
unsafe extern "C" {
    fn dyno_quant_types(
        shape: *const RawModelShape,
        file_type: sys::llama_ftype,
        tensors: *mut *mut sys::ggml_tensor,
        types: *mut sys::ggml_type,
        count: usize,
        on_failure: unsafe extern "C" fn(user_data: *mut c_void, message: *const c_char),
        user_data: *mut c_void,
    );
}

/// # Safety
/// `failure` points to an `Option<String>`, and `message` is a C string.
unsafe extern "C" fn store_failure(failure: *mut c_void, message: *const c_char) {
    // SAFETY: the caller guarantees both pointers.
    unsafe { *failure.cast::<Option<String>>() = Some(from_c_string(message)) };
}

/// Returns the type that the quantizer would give each tensor, without quantizing anything.
/// The tensors must be in the order in which the quantizer visits them, since it counts layers
/// as it goes.
pub fn choose_types(
    shape: &ModelShape,
    quant: Quant,
    tensors: &[TensorInfo],
) -> Result<Vec<TensorType>> {
    backend::init();
    // llama-quantize gives Qwen2 72B the same types as Llama 70B. The function that we call knows
    // that rule only for Llama, so the model is passed as one.
    let is_qwen_72b = shape.architecture == "qwen2" && shape.layers == 80;
    let architecture = c_string(if is_qwen_72b { "llama" } else { &shape.architecture })?;
    let raw_shape = RawModelShape {
        architecture: architecture.as_ptr(),
        n_layer: shape.layers,
        n_head: shape.heads,
        n_head_kv: shape.kv_heads,
        n_expert: shape.experts,
        // The remaining sizes play no part in the choice.
        n_embd: 0,
        n_ff: 0,
        n_embd_head_k: 0,
        n_embd_head_v: 0,
    };
    let mut raw_tensors = tensors.iter().map(TensorInfo::to_raw).collect::<Result<Vec<_>>>()?;
    let mut pointers: Vec<_> = raw_tensors.iter_mut().map(ptr::from_mut).collect();
    let mut types = vec![sys::GGML_TYPE_F32; tensors.len()];
    let mut failure: Option<String> = None;
    // SAFETY: both arrays have an entry for each tensor, and the shim keeps no pointer.
    unsafe {
        dyno_quant_types(
            &raw_shape,
            quant.raw(),
            pointers.as_mut_ptr(),
            types.as_mut_ptr(),
            types.len(),
            store_failure,
            (&raw mut failure).cast(),
        );
    }
    match failure {
        Some(reason) => Err(Error::Usage(format!("{quant} does not suit this model: {reason}"))),
        None => Ok(types.into_iter().map(TensorType::from_raw).collect()),
    }
}
