//! ggml's element types, and tensors described without their data.

use std::fmt;
use std::str::FromStr;

use super::c_strings::{c_string, from_c_string};
use super::{backend, sys};
use crate::error::{Error, Result};
use crate::units::Bytes;

/// The type of a tensor's elements, such as f16 or q4_0. It always holds a number that ggml knows.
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

    /// Returns the type that has this number in ggml's `enum ggml_type`.
    pub(super) fn numbered(number: usize) -> Option<Self> {
        let raw = sys::ggml_type::try_from(number).ok()?;
        if raw < sys::GGML_TYPE_COUNT { Some(Self(raw)) } else { None }
    }

    pub(super) fn raw(self) -> sys::ggml_type {
        self.0
    }

    /// The number of elements that are quantized together, such as 32 for q4_0. It is 1 for floats.
    pub fn block_length(self) -> u64 {
        // SAFETY: ggml knows the type.
        unsafe { sys::ggml_blck_size(self.0) as u64 }
    }

    /// The bytes that this many elements take.
    pub fn size_of(self, elements: u64) -> Bytes {
        // SAFETY: ggml knows the type.
        let block_bytes = unsafe { sys::ggml_type_size(self.0) } as u64;
        Bytes((elements / self.block_length()).saturating_mul(block_bytes))
    }

    pub fn is_quantized(self) -> bool {
        // SAFETY: ggml knows the type.
        unsafe { sys::ggml_is_quantized(self.0) }
    }

    /// Converts floats to this type with ggml's own quantizer. They must fill whole blocks.
    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        let length = values.len() as u64;
        assert_eq!(length % self.block_length(), 0, "{self} is stored in whole blocks");
        backend::init();

        // The smallest types cannot be made without an importance matrix. They get one in which
        // all values are equally important.
        // SAFETY: ggml knows the type.
        let needs_importance = unsafe { sys::ggml_quantize_requires_imatrix(self.0) };
        let ones = if needs_importance { vec![1.0f32; values.len()] } else { Vec::new() };
        let importance = if needs_importance { ones.as_ptr() } else { std::ptr::null() };

        let size = self.size_of(length).0 as usize;
        // The buffer is of `u64` so that it is aligned for the fields of any block.
        let mut output = vec![0u64; size.div_ceil(size_of::<u64>())];
        let start = 0;
        let rows = 1;
        // SAFETY: the input is one row of `length` values, and the output has room for that row.
        unsafe {
            sys::ggml_quantize_chunk(
                self.0,
                values.as_ptr(),
                output.as_mut_ptr().cast(),
                start,
                rows,
                length as i64,
                importance,
            );
        }
        bytemuck::cast_slice(&output)[..size].to_vec()
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: ggml returns a static string.
        f.write_str(&unsafe { from_c_string(sys::ggml_type_name(self.0)) })
    }
}

impl FromStr for TensorType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        for kind in (0..sys::GGML_TYPE_COUNT).map(Self) {
            // A type that ggml has removed keeps its number, with a block length of zero.
            let is_removed = kind.block_length() == 0;
            if !is_removed && kind.to_string().eq_ignore_ascii_case(name) {
                return Ok(kind);
            }
        }
        Err(Error::Usage(format!("ggml has no tensor type {name}")))
    }
}

/// A tensor's name, shape and type, without its data.
#[derive(Clone, Debug, PartialEq)]
pub struct TensorInfo {
    pub name: String,
    /// The axes are in ggml's order, which puts the length of a row first.
    pub shape: Vec<u64>,
    pub kind: TensorType,
}

impl TensorInfo {
    pub fn elements(&self) -> u64 {
        self.shape.iter().fold(1, |elements, &length| elements.saturating_mul(length))
    }

    pub fn size(&self) -> Bytes {
        self.kind.size_of(self.elements())
    }

    /// Builds a ggml tensor without data, which is what the GGUF writer and the quantizer take.
    pub(super) fn to_raw(&self) -> Result<sys::ggml_tensor> {
        let name = c_string(&self.name)?;
        if !self.shape[0].is_multiple_of(self.kind.block_length()) {
            return Err(Error::Usage(format!(
                "{} has rows of {}, which {} cannot hold",
                self.name, self.shape[0], self.kind
            )));
        }
        // SAFETY: all zeros is an empty tensor, and `ggml_set_name` cuts the name to fit.
        let mut raw: sys::ggml_tensor = unsafe {
            let mut raw = std::mem::zeroed();
            sys::ggml_set_name(&mut raw, name.as_ptr());
            raw
        };
        raw.type_ = self.kind.0;
        // `ne` is the number of elements along each axis, and `nb` is each axis's stride in bytes.
        // Along a row, the stride is that from one block to the next.
        raw.nb[0] = self.kind.size_of(self.kind.block_length()).0 as usize;
        let mut stride_elements = 1;
        for axis in 0..raw.ne.len() {
            if axis > 0 {
                raw.nb[axis] = self.kind.size_of(stride_elements).0 as usize;
            }
            let length = self.shape.get(axis).copied().unwrap_or(1);
            raw.ne[axis] = length as i64;
            stride_elements *= length;
        }
        Ok(raw)
    }
}
