//! llama.cpp's parameters for a model or a context, with their fields set by name.

use std::collections::BTreeMap;

use super::layout::{Class, Field, Layout, WrittenBytes};
use crate::error::{Error, Result};

/// Holds either parameter struct of any build.
///
/// llama.cpp returns and takes those structs by value. They are too large for registers, so they
/// travel in memory, and a function reads or writes only the start of a larger one like this.
#[repr(C, align(8))]
#[derive(Clone, Copy)]
pub struct RawParams([u8; 1024]);

/// `llama_model_default_params` or `llama_context_default_params`.
pub type DefaultParams = unsafe extern "C" fn() -> RawParams;

// This is defined in shim.cpp.
unsafe extern "C" {
    fn dyno_write_params(function: DefaultParams, destination: *mut RawParams);
}

/// Returns the default parameters, in a buffer whose other bytes are `filler`.
fn defaults_over(filler: u8, function: DefaultParams) -> RawParams {
    let mut raw = RawParams([filler; 1024]);
    // SAFETY: the function only writes its result, for which the buffer is large enough.
    unsafe { dyno_write_params(function, &mut raw) };
    raw
}

/// Finds out which bytes a function writes. Those are the same whatever was there before.
pub fn written_by(function: DefaultParams) -> WrittenBytes {
    let over_zeros = defaults_over(0, function).0;
    let over_ones = defaults_over(0xff, function).0;
    over_zeros.iter().zip(over_ones).map(|(&a, b)| (a == b).then_some(a)).collect()
}

#[derive(Clone, Copy)]
pub struct Params {
    pub raw: RawParams,
    layout: &'static Layout,
    constants: &'static BTreeMap<String, i64>,
}

impl Params {
    pub(super) fn defaults(
        function: DefaultParams,
        layout: &'static Layout,
        constants: &'static BTreeMap<String, i64>,
    ) -> Self {
        Self { raw: defaults_over(0, function), layout, constants }
    }

    pub fn has(&self, name: &str) -> bool {
        self.layout.field(name).is_some()
    }

    pub fn get(&self, name: &str) -> Option<i64> {
        Some(self.layout.field(name)?.read(&self.raw.0))
    }

    fn write(&mut self, field: &Field, bits: i64) {
        self.raw.0[field.bytes()].copy_from_slice(&bits.to_le_bytes()[..field.scalar.size]);
    }

    /// Sets a field if the build has it, and returns whether it has.
    pub fn set_if_present(&mut self, name: &str, value: impl Into<i64>) -> bool {
        let Some(field) = self.layout.field(name) else { return false };
        self.write(field, value.into());
        true
    }

    /// Sets a field. If the build lacks it, the error names `flag`, which is how the user asked for it.
    pub fn set(&mut self, flag: &str, name: &str, value: impl Into<i64>) -> Result<()> {
        if self.set_if_present(name, value) { Ok(()) } else { Err(lacks(flag, name)) }
    }

    /// Sets a field to an enum's constant, such as `LLAMA_SPLIT_MODE_ROW`.
    pub fn set_constant(&mut self, flag: &str, name: &str, constant: &str) -> Result<()> {
        match self.constants.get(constant) {
            Some(&value) => self.set(flag, name, value),
            None => Err(lacks(flag, constant)),
        }
    }

    /// The caller keeps what the pointer points to alive for as long as llama.cpp uses it.
    pub fn set_pointer<T>(&mut self, flag: &str, name: &str, pointer: *const T) -> Result<()> {
        self.set(flag, name, pointer.expose_provenance() as i64)
    }

    /// Applies `--set NAME=TEXT`, if this struct has that field.
    pub fn set_from_text(&mut self, name: &str, text: &str) -> Result<()> {
        let Some(field) = self.layout.field(name) else { return Ok(()) };
        let size = field.scalar.size;
        let whole_within = |least: i128, most: i128| {
            let number = text.parse().ok().or(self.constants.get(text).copied())?;
            (least..=most).contains(&i128::from(number)).then_some(number)
        };
        let (bits, expected) = match field.scalar.class {
            Class::Bool => match text {
                "true" => (Some(1), ""),
                "false" => (Some(0), ""),
                _ => (whole_within(0, 1), "0 or 1"),
            },
            Class::Signed => {
                let half = 1 << (8 * size - 1);
                (whole_within(-half, half - 1), "a whole number")
            }
            Class::Unsigned => (whole_within(0, (1 << (8 * size)) - 1), "a whole number from 0"),
            Class::Float if size == 4 => {
                (text.parse().ok().map(|number: f32| number.to_bits().into()), "a number")
            }
            Class::Float => (text.parse().ok().map(|it: f64| it.to_bits() as i64), "a number"),
            Class::Pointer => (None, "a pointer, which cannot be given as text"),
        };
        let Some(bits) = bits else {
            return Err(Error::Unsupported(format!(
                "--set {name}={text}: that field is {expected}"
            )));
        };
        self.write(field, bits);
        Ok(())
    }
}

/// The error for a setting that a build has no way to follow. `missing` is the field or function.
pub fn lacks(flag: &str, missing: &str) -> Error {
    Error::Unsupported(format!("this llama.cpp build has no {flag}: it lacks {missing}"))
}
