//! llama.cpp's quantizer, and its choice of a type for each tensor.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_void};
use std::fmt;
use std::path::Path;
use std::ptr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::tensor::{TensorInfo, TensorType};
use super::{backend, c_path, c_string, log, owned, sys};
use crate::error::{Error, Result};

/// An alias, since serde takes a field spelled `&str` for one that borrows from the input.
type Name = &'static str;

/// A recipe for a whole file, such as Q4_K_M.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Quant {
    name: Name,
    file_type: sys::llama_ftype,
}

macro_rules! quants {
    ($($name:literal $file_type:ident),+ $(,)?) => {
        &[$(Quant { name: $name, file_type: sys::$file_type }),+]
    };
}

impl Quant {
    /// Unquantized.
    pub const F32: Self = Self { name: "F32", file_type: sys::LLAMA_FTYPE_ALL_F32 };
    /// Unquantized.
    pub const F16: Self = Self { name: "F16", file_type: sys::LLAMA_FTYPE_MOSTLY_F16 };
    /// Unquantized.
    pub const BF16: Self = Self { name: "BF16", file_type: sys::LLAMA_FTYPE_MOSTLY_BF16 };
    /// The default model's.
    pub const Q4_0: Self = Self { name: "Q4_0", file_type: sys::LLAMA_FTYPE_MOSTLY_Q4_0 };
    /// What a GGUF repository gives unasked.
    pub const Q4_K_M: Self = Self { name: "Q4_K_M", file_type: sys::LLAMA_FTYPE_MOSTLY_Q4_K_M };
    /// llama.cpp's quantizer gives it only to experts.
    pub const MXFP4: Self =
        Self { name: "MXFP4_MOE", file_type: sys::LLAMA_FTYPE_MOSTLY_MXFP4_MOE };
    /// llama.cpp runs it, but its quantizer does not make it.
    pub const NVFP4: Self = Self { name: "NVFP4", file_type: sys::LLAMA_FTYPE_MOSTLY_NVFP4 };

    /// Each parses from its name.
    #[rustfmt::skip]
    pub const ALL: &[Self] = quants![
        "F32" LLAMA_FTYPE_ALL_F32, "F16" LLAMA_FTYPE_MOSTLY_F16, "BF16" LLAMA_FTYPE_MOSTLY_BF16,
        "Q8_0" LLAMA_FTYPE_MOSTLY_Q8_0, "Q6_K" LLAMA_FTYPE_MOSTLY_Q6_K,
        "Q5_K_M" LLAMA_FTYPE_MOSTLY_Q5_K_M, "Q5_K_S" LLAMA_FTYPE_MOSTLY_Q5_K_S,
        "Q5_1" LLAMA_FTYPE_MOSTLY_Q5_1, "Q5_0" LLAMA_FTYPE_MOSTLY_Q5_0,
        "Q4_K_M" LLAMA_FTYPE_MOSTLY_Q4_K_M, "Q4_K_S" LLAMA_FTYPE_MOSTLY_Q4_K_S,
        "Q4_1" LLAMA_FTYPE_MOSTLY_Q4_1, "Q4_0" LLAMA_FTYPE_MOSTLY_Q4_0,
        "Q3_K_L" LLAMA_FTYPE_MOSTLY_Q3_K_L, "Q3_K_M" LLAMA_FTYPE_MOSTLY_Q3_K_M,
        "Q3_K_S" LLAMA_FTYPE_MOSTLY_Q3_K_S, "Q2_K" LLAMA_FTYPE_MOSTLY_Q2_K,
        "Q2_K_S" LLAMA_FTYPE_MOSTLY_Q2_K_S, "Q2_0" LLAMA_FTYPE_MOSTLY_Q2_0, "Q1_0" LLAMA_FTYPE_MOSTLY_Q1_0,
        "IQ4_NL" LLAMA_FTYPE_MOSTLY_IQ4_NL, "IQ4_XS" LLAMA_FTYPE_MOSTLY_IQ4_XS,
        "IQ3_M" LLAMA_FTYPE_MOSTLY_IQ3_M, "IQ3_S" LLAMA_FTYPE_MOSTLY_IQ3_S,
        "IQ3_XS" LLAMA_FTYPE_MOSTLY_IQ3_XS, "IQ3_XXS" LLAMA_FTYPE_MOSTLY_IQ3_XXS,
        "IQ2_M" LLAMA_FTYPE_MOSTLY_IQ2_M, "IQ2_S" LLAMA_FTYPE_MOSTLY_IQ2_S,
        "IQ2_XS" LLAMA_FTYPE_MOSTLY_IQ2_XS, "IQ2_XXS" LLAMA_FTYPE_MOSTLY_IQ2_XXS,
        "IQ1_M" LLAMA_FTYPE_MOSTLY_IQ1_M, "IQ1_S" LLAMA_FTYPE_MOSTLY_IQ1_S,
        "TQ2_0" LLAMA_FTYPE_MOSTLY_TQ2_0, "TQ1_0" LLAMA_FTYPE_MOSTLY_TQ1_0,
        "MXFP4_MOE" LLAMA_FTYPE_MOSTLY_MXFP4_MOE, "NVFP4" LLAMA_FTYPE_MOSTLY_NVFP4,
    ];

    /// The value of `general.file_type`.
    pub(crate) fn file_type(self) -> u32 {
        self.file_type as _
    }

    pub(crate) fn of_file_type(file_type: u64) -> Option<Self> {
        Self::ALL.iter().copied().find(|quant| u64::from(quant.file_type()) == file_type)
    }

    /// The type of every matrix, if this recipe quantizes nothing.
    pub(crate) fn float_type(self) -> Option<TensorType> {
        let floats = [
            (Self::F32, TensorType::F32),
            (Self::F16, TensorType::F16),
            (Self::BF16, TensorType::BF16),
        ];
        floats.into_iter().find_map(|(quant, kind)| (quant == self).then_some(kind))
    }
}

impl fmt::Display for Quant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl FromStr for Quant {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = match text.to_ascii_uppercase() {
            // The short forms of llama-quantize.
            short if ["Q3_K", "Q4_K", "Q5_K"].contains(&short.as_str()) => short + "_M",
            short if short == "MXFP4" => short + "_MOE",
            name => name,
        };
        Self::ALL.iter().copied().find(|quant| quant.name == name).ok_or_else(|| {
            let known: Vec<_> = Self::ALL.iter().map(|quant| quant.name).collect();
            Error::Usage(format!("unknown quant {text}; llama.cpp has {}", known.join(", ")))
        })
    }
}

impl From<Quant> for String {
    fn from(quant: Quant) -> Self {
        quant.to_string()
    }
}

impl TryFrom<String> for Quant {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        name.parse()
    }
}

/// The options of llama-quantize that change the result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QuantizeOptions {
    pub quant: Quant,
    /// Give every matrix the recipe's main type.
    pub pure: bool,
    pub allow_requantize: bool,
    pub output_tensor_type: Option<String>,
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

/// The mean squared activation of each column, by tensor name.
pub type Importance = BTreeMap<String, Vec<f32>>;

pub fn quantize(
    source: &Path,
    output: &Path,
    options: &QuantizeOptions,
    importance: Option<&Importance>,
    threads: u32,
) -> Result<()> {
    backend::init();
    let forced = |name: &Option<String>| match name {
        Some(name) => name.parse().map(TensorType::raw),
        None => Ok(sys::GGML_TYPE_COUNT),
    };
    let columns = || importance.into_iter().flatten();
    let names = columns().map(|(name, _)| c_string(name)).collect::<Result<Vec<_>>>()?;
    let mut entries: Vec<_> = (names.iter().zip(columns()))
        .map(|(name, (_, values))| sys::llama_model_imatrix_data {
            name: name.as_ptr(),
            data: values.as_ptr(),
            size: values.len(),
        })
        .collect();
    entries.push(sys::llama_model_imatrix_data { name: ptr::null(), data: ptr::null(), size: 0 });

    let params = sys::llama_model_quantize_params {
        nthread: threads as i32,
        ftype: options.quant.file_type,
        pure_: options.pure,
        allow_requantize: options.allow_requantize,
        output_tensor_type: forced(&options.output_tensor_type)?,
        token_embedding_type: forced(&options.token_embedding_type)?,
        imatrix: importance.map_or(ptr::null(), |_| entries.as_ptr()),
        // Rows are quantized apart, so this bounds memory without changing the result.
        max_buf_size: 256 << 20,
        // SAFETY: returns plain data.
        ..unsafe { sys::llama_model_quantize_default_params() }
    };
    let (from, to) = (c_path(source)?, c_path(output)?);
    // SAFETY: everything that `params` points to outlives the call.
    match log::capture(|| unsafe { sys::llama_model_quantize(from.as_ptr(), to.as_ptr(), &params) })
    {
        (0, _) => Ok(()),
        (_, log) => Err(Error::Engine(log.reason())),
    }
}

/// The sizes that the choice of types depends on. Head counts are those of the first layer.
#[derive(Clone, Debug)]
pub struct ModelShape {
    pub architecture: String,
    pub layers: u32,
    pub heads: u32,
    pub kv_heads: u32,
    pub experts: u32,
}

/// The type that the quantizer would give each of these tensors, which must be in its order.
pub fn choose_types(
    shape: &ModelShape,
    quant: Quant,
    tensors: &[TensorInfo],
) -> Result<Vec<TensorType>> {
    /// `llama_quant_model_desc`. The sizes left at zero play no part in the choice.
    #[repr(C)]
    struct Description(*const c_char, [u32; 8]);
    unsafe extern "C" {
        fn dyno_quant_types(
            shape: *const Description,
            file_type: sys::llama_ftype,
            tensors: *mut *mut sys::ggml_tensor,
            types: *mut sys::ggml_type,
            count: usize,
            fail: unsafe extern "C" fn(*mut c_void, *const c_char),
            user: *mut c_void,
        );
    }
    unsafe extern "C" fn fail(failure: *mut c_void, message: *const c_char) {
        // SAFETY: `failure` is the variable below, and the message is a C string.
        unsafe { *failure.cast::<Option<String>>() = Some(owned(message)) };
    }

    backend::init();
    // The loader gives an 80-layer Qwen2 the mix of a 70B Llama. This entry point knows only the latter.
    let is_qwen_72b = shape.architecture == "qwen2" && shape.layers == 80;
    let architecture = c_string(if is_qwen_72b { "llama" } else { &shape.architecture })?;
    let sizes = [0, 0, shape.layers, shape.heads, shape.kv_heads, shape.experts, 0, 0];
    let description = Description(architecture.as_ptr(), sizes);
    let mut raw = tensors.iter().map(TensorInfo::to_raw).collect::<Result<Vec<_>>>()?;
    let mut pointers: Vec<_> = raw.iter_mut().map(ptr::from_mut).collect();
    let mut types = vec![sys::GGML_TYPE_F32; tensors.len()];
    let mut failure: Option<String> = None;
    // SAFETY: both arrays have `len` entries, and the shim keeps no pointer.
    unsafe {
        let user = (&raw mut failure).cast();
        dyno_quant_types(
            &description,
            quant.file_type,
            pointers.as_mut_ptr(),
            types.as_mut_ptr(),
            types.len(),
            fail,
            user,
        );
    }
    match failure {
        Some(reason) => Err(Error::Usage(format!("{quant} does not suit this model: {reason}"))),
        None => Ok(types.into_iter().map(TensorType::from_raw).collect()),
    }
}
