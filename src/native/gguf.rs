//! GGUF files, through ggml's own reader and writer.

use std::fs::File;
use std::io::{BufWriter, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;
use std::ptr;

use super::c_strings::{c_path, c_string, from_c_string};
use super::tensor::{TensorInfo, TensorType};
use super::{log, sys};
use crate::error::{Error, IoContext, Result};
use crate::units::Bytes;

/// ggml's `GGML_MAX_DIMS`. Every tensor has this many axes, of which the unused have length 1.
const AXES: usize = 4;
const WRITE_BUFFER_BYTES: usize = 1 << 20;

/// The value of a metadata key, in one of the types that we write.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Bool(bool),
    U32(u32),
    F32(f32),
    Text(String),
    I32s(Vec<i32>),
    F32s(Vec<f32>),
    Texts(Vec<String>),
}

/// The metadata and tensor list of one file.
pub struct Header {
    raw: *mut sys::gguf_context,
}

impl Header {
    pub fn read(path: &Path) -> Result<Self> {
        let name = c_path(path)?;
        let params = sys::gguf_init_params { no_alloc: true, ctx: ptr::null_mut() };
        // SAFETY: the name outlives the call.
        let (raw, log) =
            log::capture(|| unsafe { sys::gguf_init_from_file(name.as_ptr(), params) });
        if raw.is_null() && log.text.contains("invalid ggml type") {
            let problem = format!(
                "it has a type of tensor that llm-dyno does not know, as ik_llama.cpp's own quants do, or it is damaged ({})",
                log.reason()
            );
            return Err(Error::bad_file(path, problem));
        }
        if raw.is_null() {
            let problem = format!("the GGUF header is truncated or damaged ({})", log.reason());
            return Err(Error::bad_file(path, problem));
        }
        Ok(Self { raw })
    }

    /// Builds the header of a new file. The tensors must have different names.
    pub fn new(metadata: &[(String, Value)], tensors: &[TensorInfo]) -> Result<Self> {
        // SAFETY: the function takes no arguments, and `Drop` frees its result.
        let header = Self { raw: unsafe { sys::gguf_init_empty() } };
        for (key, value) in metadata {
            header.set(key, value)?;
        }
        for tensor in tensors {
            // SAFETY: ggml copies the tensor. It would abort on a repeated name, and none repeats.
            unsafe { sys::gguf_add_tensor(header.raw, &tensor.to_raw()?) };
        }
        Ok(header)
    }

    fn set(&self, key: &str, value: &Value) -> Result<()> {
        let c_key = c_string(key)?;
        let key = c_key.as_ptr();
        let raw = self.raw;
        // SAFETY: ggml copies the key and the value, whose length and type are as we tell it.
        unsafe {
            match value {
                Value::Bool(value) => sys::gguf_set_val_bool(raw, key, *value),
                Value::U32(value) => sys::gguf_set_val_u32(raw, key, *value),
                Value::F32(value) => sys::gguf_set_val_f32(raw, key, *value),
                Value::Text(text) => sys::gguf_set_val_str(raw, key, c_string(text)?.as_ptr()),
                Value::I32s(list) => sys::gguf_set_arr_data(
                    raw,
                    key,
                    sys::GGUF_TYPE_INT32,
                    list.as_ptr().cast(),
                    list.len(),
                ),
                Value::F32s(list) => sys::gguf_set_arr_data(
                    raw,
                    key,
                    sys::GGUF_TYPE_FLOAT32,
                    list.as_ptr().cast(),
                    list.len(),
                ),
                Value::Texts(texts) => {
                    let texts =
                        texts.iter().map(|text| c_string(text)).collect::<Result<Vec<_>>>()?;
                    let mut pointers: Vec<_> = texts.iter().map(|text| text.as_ptr()).collect();
                    sys::gguf_set_arr_str(raw, key, pointers.as_mut_ptr(), pointers.len());
                }
            }
        }
        Ok(())
    }

    /// Returns the index of a metadata key, and the type of its value.
    fn find(&self, key: &str) -> Option<(i64, sys::gguf_type)> {
        let key = c_string(key).ok()?;
        // SAFETY: the key outlives the call.
        let index = unsafe { sys::gguf_find_key(self.raw, key.as_ptr()) };
        if index < 0 {
            return None;
        }
        // SAFETY: the index is that of an existing key.
        Some((index, unsafe { sys::gguf_get_kv_type(self.raw, index) }))
    }

    pub fn has(&self, key: &str) -> bool {
        self.find(key).is_some()
    }

    pub fn text(&self, key: &str) -> Option<String> {
        let (index, kind) = self.find(key)?;
        if kind != sys::GGUF_TYPE_STRING {
            return None;
        }
        // SAFETY: the key exists, and its value is a string.
        Some(unsafe { from_c_string(sys::gguf_get_val_str(self.raw, index)) })
    }

    /// Reads a whole number, in whichever width the file stores it. A flag reads as 0 or 1.
    pub fn number(&self, key: &str) -> Option<u64> {
        let (index, kind) = self.find(key)?;
        // SAFETY: each getter matches the type.
        unsafe {
            match kind {
                sys::GGUF_TYPE_BOOL => Some(sys::gguf_get_val_bool(self.raw, index).into()),
                sys::GGUF_TYPE_UINT16 => Some(sys::gguf_get_val_u16(self.raw, index).into()),
                sys::GGUF_TYPE_UINT32 => Some(sys::gguf_get_val_u32(self.raw, index).into()),
                sys::GGUF_TYPE_UINT64 => Some(sys::gguf_get_val_u64(self.raw, index)),
                sys::GGUF_TYPE_INT32 => sys::gguf_get_val_i32(self.raw, index).try_into().ok(),
                _ => None,
            }
        }
    }

    /// Lists each tensor, with the range of the file's bytes that holds its data.
    pub fn tensors(&self) -> Vec<(TensorInfo, Range<u64>)> {
        let mut tensors = Vec::new();
        // SAFETY: the indices are in range, and a shape always has `AXES` entries.
        unsafe {
            let data_start = sys::gguf_get_data_offset(self.raw) as u64;
            for index in 0..sys::gguf_get_n_tensors(self.raw) {
                let shape =
                    std::slice::from_raw_parts(sys::gguf_get_tensor_ne(self.raw, index), AXES);
                let info = TensorInfo {
                    name: from_c_string(sys::gguf_get_tensor_name(self.raw, index)),
                    shape: shape.iter().map(|&length| length as u64).collect(),
                    kind: TensorType::from_raw(sys::gguf_get_tensor_type(self.raw, index)),
                };
                let offset = sys::gguf_get_tensor_offset(self.raw, index) as u64;
                let size = sys::gguf_get_tensor_size(self.raw, index) as u64;
                // A corrupt file can hold any numbers, so the sums must not overflow.
                let start = data_start.saturating_add(offset);
                tensors.push((info, start..start.saturating_add(size)));
            }
        }
        tensors
    }

    /// Returns the header as it is stored at the start of the file.
    fn encode(&self) -> Vec<u8> {
        // SAFETY: the buffer has the size that ggml asks for.
        unsafe {
            let mut bytes = vec![0; sys::gguf_get_meta_size(self.raw)];
            sys::gguf_get_meta_data(self.raw, bytes.as_mut_ptr().cast());
            bytes
        }
    }

    /// Rounds the size of a tensor up to the file's alignment.
    fn padded(&self, size: u64) -> u64 {
        // SAFETY: the header is alive.
        let alignment = unsafe { sys::gguf_get_alignment(self.raw) };
        size.next_multiple_of(alignment as u64)
    }

    /// The size of the file that `write` makes.
    pub fn file_size(&self) -> Bytes {
        let mut size = Bytes(self.encode().len() as u64);
        for (tensor, _) in self.tensors() {
            size += Bytes(self.padded(tensor.size().0));
        }
        size
    }

    /// Writes the file. `write_tensor` is called with each tensor's index in turn, and must write
    /// exactly that tensor's data.
    pub fn write(
        &self,
        path: &Path,
        write_tensor: impl FnMut(usize, &mut dyn Write) -> std::io::Result<()>,
    ) -> Result<()> {
        let file = File::create(path).cannot("write", path)?;
        self.write_to(file, write_tensor).cannot("write", path)
    }

    fn write_to(
        &self,
        file: File,
        mut write_tensor: impl FnMut(usize, &mut dyn Write) -> std::io::Result<()>,
    ) -> std::io::Result<()> {
        let header = self.encode();
        let mut file = BufWriter::with_capacity(WRITE_BUFFER_BYTES, file);
        // The header is written last, so that no reader takes an unfinished file for a GGUF.
        let mut expected_end = file.seek(SeekFrom::Start(header.len() as u64))?;
        for (index, (tensor, _)) in self.tensors().iter().enumerate() {
            let size = tensor.size().0;
            let padding = self.padded(size) - size;
            write_tensor(index, &mut file)?;
            file.write_all(&vec![0; padding as usize])?;
            expected_end += size + padding;
            assert_eq!(file.stream_position()?, expected_end, "{} has the wrong size", tensor.name);
        }
        file.rewind()?;
        file.write_all(&header)?;
        file.flush()
    }
}

impl Drop for Header {
    fn drop(&mut self) {
        // SAFETY: nothing else holds the pointer.
        unsafe { sys::gguf_free(self.raw) }
    }
}
