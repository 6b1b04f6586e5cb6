//! Where the fields of llama.cpp's two parameter structs lie in one build.
//!
//! The structs change between versions. A wrong offset does not crash: it silently sets another
//! field. So fields are found by name, and a layout is used only after `Layout::mismatch` has
//! checked it against the bytes that the library itself writes.

use std::collections::BTreeMap;

/// How the bytes of a field are to be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Bool,
    Signed,
    Unsigned,
    Float,
    Pointer,
}

/// The type of a field. Its alignment equals its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scalar {
    pub class: Class,
    pub size: usize,
}

impl Scalar {
    pub const BOOL: Self = Self { class: Class::Bool, size: 1 };
    /// C's `int`, and every enum.
    pub const I32: Self = Self { class: Class::Signed, size: 4 };
    pub const U32: Self = Self { class: Class::Unsigned, size: 4 };
    pub const F32: Self = Self { class: Class::Float, size: 4 };
    pub const SIZE: Self = Self { class: Class::Unsigned, size: size_of::<usize>() };
    pub const POINTER: Self = Self { class: Class::Pointer, size: size_of::<usize>() };
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    pub name: String,
    pub scalar: Scalar,
    pub offset: usize,
}

impl Field {
    pub fn bytes(&self) -> std::ops::Range<usize> {
        self.offset..self.offset + self.scalar.size
    }

    /// Reads this field's bytes as a signed number. llama.cpp's parameters are little-endian on
    /// every system that we support.
    pub fn read(&self, whole_struct: &[u8]) -> i64 {
        let mut bytes = [0; 8];
        bytes[..self.scalar.size].copy_from_slice(&whole_struct[self.bytes()]);
        let unused_bits = 64 - 8 * self.scalar.size;
        i64::from_le_bytes(bytes) << unused_bits >> unused_bits
    }
}

/// The fields of one struct, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    pub fields: Vec<Field>,
}

/// What a `llama_*_default_params` function wrote. A byte that it left alone is `None`.
pub type WrittenBytes = Vec<Option<u8>>;

impl Layout {
    /// Appends a field at the offset that a C compiler would give it.
    pub fn push(&mut self, name: &str, scalar: Scalar) {
        let end = self.fields.last().map_or(0, |last| last.bytes().end);
        let offset = end.next_multiple_of(scalar.size);
        self.fields.push(Field { name: name.to_owned(), scalar, offset });
    }

    pub fn field(&self, name: &str) -> Option<&Field> {
        self.fields.iter().find(|field| field.name == name)
    }

    /// The struct's size, with the padding at its end.
    pub fn size(&self) -> usize {
        let end = self.fields.last().map_or(0, |last| last.bytes().end);
        let alignment = self.fields.iter().map(|field| field.scalar.size).max().unwrap_or(1);
        end.next_multiple_of(alignment)
    }

    /// Says why a library's default parameters cannot have this layout, if they cannot.
    /// `usual_default` gives the value that a field has by default in llama.cpp, where that is known.
    pub fn mismatch(
        &self,
        written: &WrittenBytes,
        usual_default: impl Fn(&str) -> Option<i64>,
    ) -> Option<String> {
        let size = self.size();
        let written_size = written.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        if written_size > size || size > written.len() {
            return Some(format!("should have {size} bytes, and has {written_size}"));
        }
        let mut bytes = Vec::from_iter(written.iter().map(|byte| byte.unwrap_or(0)));
        for field in &self.fields {
            let name = &field.name;
            if written[field.bytes()].contains(&None) {
                return Some(format!("has nothing where `{name}` should be"));
            }
            let value = field.read(&bytes);
            let is_valid = field.scalar.class != Class::Bool || value == 0 || value == 1;
            if !is_valid || usual_default(name).is_some_and(|usual| usual != value) {
                return Some(format!("has {value} where the default of `{name}` should be"));
            }
            bytes[field.bytes()].fill(0);
        }
        // Only the padding is left. A compiler may write zeros there, but nothing else.
        let stray = bytes.iter().position(|&byte| byte != 0)?;
        Some(format!("has a value at byte {stray}, where no field should be"))
    }
}

/// What must be known of a build to pass it parameters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layouts {
    /// `llama_model_params`.
    pub model: Layout,
    /// `llama_context_params`.
    pub context: Layout,
    /// The values of enum constants, such as `LLAMA_SPLIT_MODE_ROW`.
    pub constants: BTreeMap<String, i64>,
}

impl Layouts {
    /// Keeps only the fields and constants on which `other` agrees.
    pub fn keep_common(&mut self, other: &Self) {
        self.model.fields.retain(|field| other.model.fields.contains(field));
        self.context.fields.retain(|field| other.context.fields.contains(field));
        self.constants.retain(|name, value| other.constants.get(name) == Some(value));
    }
}
