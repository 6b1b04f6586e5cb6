//! The quants that a whole GGUF file can have, such as Q4_K_M.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::sys;
use super::tensor::TensorType;
use crate::error::{Error, Result};

/// This alias hides the reference from serde, which would take it for a borrow of the input.
type Name = &'static str;

/// The quant of a whole file, such as Q4_K_M. It decides which type each tensor gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Quant {
    name: Name,
    file_type: sys::llama_ftype,
}

/// Builds a list of quants from pairs of a name and llama.cpp's constant for it.
macro_rules! quants {
    ($($name:literal $file_type:ident),+ $(,)?) => {
        &[$(Quant { name: $name, file_type: sys::$file_type }),+]
    };
}

impl Quant {
    /// The weights are unquantized 32-bit floats.
    pub const F32: Self = Self { name: "F32", file_type: sys::LLAMA_FTYPE_ALL_F32 };
    /// The weights are unquantized 16-bit floats.
    pub const F16: Self = Self { name: "F16", file_type: sys::LLAMA_FTYPE_MOSTLY_F16 };
    /// The weights are unquantized bfloat16 values.
    pub const BF16: Self = Self { name: "BF16", file_type: sys::LLAMA_FTYPE_MOSTLY_BF16 };
    /// The default model has this quant.
    pub const Q4_0: Self = Self { name: "Q4_0", file_type: sys::LLAMA_FTYPE_MOSTLY_Q4_0 };
    /// This quant is taken from a GGUF repository when no other is named.
    pub const Q4_K_M: Self = Self { name: "Q4_K_M", file_type: sys::LLAMA_FTYPE_MOSTLY_Q4_K_M };
    /// llama.cpp's quantizer gives this 4-bit float type only to the tensors of experts.
    pub const MXFP4: Self =
        Self { name: "MXFP4_MOE", file_type: sys::LLAMA_FTYPE_MOSTLY_MXFP4_MOE };
    /// llama.cpp can run this 4-bit float type, but its quantizer cannot produce it.
    pub const NVFP4: Self = Self { name: "NVFP4", file_type: sys::LLAMA_FTYPE_MOSTLY_NVFP4 };

    /// Every quant that can be parsed from its name.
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

    /// The number that stands for this quant in a GGUF's `general.file_type`.
    pub(crate) fn file_type(self) -> u32 {
        self.file_type as _
    }

    pub(super) fn raw(self) -> sys::llama_ftype {
        self.file_type
    }

    pub(crate) fn of_file_type(file_type: u64) -> Option<Self> {
        Self::ALL.iter().copied().find(|quant| u64::from(quant.file_type()) == file_type)
    }

    /// The type of every matrix in an unquantized file. It is `None` for a quantized one.
    pub(crate) fn float_type(self) -> Option<TensorType> {
        match self.file_type {
            sys::LLAMA_FTYPE_ALL_F32 => Some(TensorType::F32),
            sys::LLAMA_FTYPE_MOSTLY_F16 => Some(TensorType::F16),
            sys::LLAMA_FTYPE_MOSTLY_BF16 => Some(TensorType::BF16),
            _ => None,
        }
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
        let upper_case = text.to_ascii_uppercase();
        // Short forms are accepted, as in llama-quantize.
        let name = match upper_case.as_str() {
            "Q3_K" => "Q3_K_M",
            "Q4_K" => "Q4_K_M",
            "Q5_K" => "Q5_K_M",
            "MXFP4" => "MXFP4_MOE",
            full_name => full_name,
        };
        if let Some(quant) = Self::ALL.iter().find(|quant| quant.name == name) {
            return Ok(*quant);
        }
        let known: Vec<_> = Self::ALL.iter().map(|quant| quant.name).collect();
        Err(Error::Usage(format!("unknown quant {text}; llama.cpp has {}", known.join(", "))))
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
