//! ggml's element types, and tensors described without their data.

use std::fmt;
use std::str::FromStr;

use super::{backend, c_string, owned, sys};
use crate::error::{Error, Result};
use crate::units::Bytes;

/// Always one that ggml knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorType(sys::ggml_type);

impl TensorType {
    pub const F32: Self = Self(sys::GGML_TYPE_F32);
    pub const F16: Self = Self(sys::GGML_TYPE_F16);
    pub const BF16: Self = Self(sys::GGML_TYPE_BF16);
    pub const Q8_0: Self = Self(sys::GGML_TYPE_Q8_0);
    pub const MXFP4: Self = Self(sys::GGML_TYPE_MXFP4);
    pub const NVFP4: Self = Self(sys::GGML_TYPE_NVFP4);

    /// `raw` must have come from ggml.
    pub(super) fn from_raw(raw: sys::ggml_type) -> Self {
        Self(raw)
    }

    #[cfg(any(feature = "cupti", test))]
    pub(super) fn numbered(number: usize) -> Option<Self> {
        (0..sys::GGML_TYPE_COUNT).nth(number).map(Self)
    }

    pub(super) fn raw(self) -> sys::ggml_type {
        self.0
    }

    /// The elements that are stored together.
    pub fn block_length(self) -> u64 {
        // SAFETY: the type is in range, as in each call below.
        unsafe { sys::ggml_blck_size(self.0) as u64 }
    }

    pub fn size_of(self, elements: u64) -> Bytes {
        // SAFETY: see `block_length`.
        let block = unsafe { sys::ggml_type_size(self.0) } as u64;
        Bytes((elements / self.block_length()).saturating_mul(block))
    }

    pub fn is_quantized(self) -> bool {
        // SAFETY: see `block_length`.
        unsafe { sys::ggml_is_quantized(self.0) }
    }

    /// Encodes whole blocks with ggml's own quantizer, weighing all values equally.
    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        let length = values.len() as u64;
        assert_eq!(length % self.block_length(), 0, "{self} is stored in whole blocks");
        backend::init();
        // SAFETY: see `block_length`.
        let importance = unsafe { sys::ggml_quantize_requires_imatrix(self.0) }
            .then(|| vec![1.0f32; values.len()]);
        let importance = importance.as_ref().map_or(std::ptr::null(), Vec::as_ptr);
        let size = self.size_of(length).0 as usize;
        let mut aligned = vec![0u64; size.div_ceil(8)];
        // SAFETY: this is one row of `length` values, and the output has room for it.
        unsafe {
            sys::ggml_quantize_chunk(
                self.0,
                values.as_ptr(),
                aligned.as_mut_ptr().cast(),
                0,
                1,
                length as i64,
                importance,
            );
        }
        bytemuck::cast_slice(&aligned)[..size].to_vec()
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: returns a static string.
        f.write_str(&unsafe { owned(sys::ggml_type_name(self.0)) })
    }
}

impl FromStr for TensorType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        // Retired types keep their numbers, with a block length of zero.
        let mut types = (0..sys::GGML_TYPE_COUNT).map(Self).filter(|kind| kind.block_length() > 0);
        let found = types.find(|kind| kind.to_string().eq_ignore_ascii_case(name));
        found.ok_or_else(|| Error::Usage(format!("ggml has no tensor type {name}")))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct TensorInfo {
    pub name: String,
    /// In ggml's order: the row length first.
    pub shape: Vec<u64>,
    pub kind: TensorType,
}

impl TensorInfo {
    pub fn elements(&self) -> u64 {
        self.shape.iter().fold(1, |product, &length| product.saturating_mul(length))
    }

    pub fn size(&self) -> Bytes {
        self.kind.size_of(self.elements())
    }

    /// A tensor without data, as the GGUF writer and the quantizer take it.
    pub(super) fn to_raw(&self) -> Result<sys::ggml_tensor> {
        let name = c_string(&self.name)?;
        if !self.shape[0].is_multiple_of(self.kind.block_length()) {
            let (name, length, kind) = (&self.name, self.shape[0], self.kind);
            return Err(Error::Usage(format!(
                "{name} has rows of {length}, which {kind} cannot hold"
            )));
        }
        // SAFETY: all zeros is an empty tensor, and `ggml_set_name` cuts the name to fit.
        let mut raw: sys::ggml_tensor = unsafe {
            let mut raw = std::mem::zeroed();
            sys::ggml_set_name(&mut raw, name.as_ptr());
            raw
        };
        raw.type_ = self.kind.0;
        raw.nb[0] = self.kind.size_of(self.kind.block_length()).0 as usize;
        let mut elements = 1;
        for axis in 0..raw.ne.len() {
            if axis > 0 {
                raw.nb[axis] = self.kind.size_of(elements).0 as usize;
            }
            let length = self.shape.get(axis).copied().unwrap_or(1);
            raw.ne[axis] = length as i64;
            elements *= length;
        }
        Ok(raw)
    }
}
