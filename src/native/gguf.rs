//! GGUF files, through ggml's own reader and writer.

use std::ffi::CString;
use std::fs::File;
use std::io::{BufWriter, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;
use std::ptr;

use super::tensor::{TensorInfo, TensorType};
use super::{c_path, c_string, log, owned, sys};
use crate::error::{Error, IoContext, Result};
use crate::units::Bytes;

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
pub struct Header(*mut sys::gguf_context);

impl Header {
    pub fn read(path: &Path) -> Result<Self> {
        let name = c_path(path)?;
        let params = sys::gguf_init_params { no_alloc: true, ctx: ptr::null_mut() };
        // SAFETY: the name outlives the call.
        let (raw, log) =
            log::capture(|| unsafe { sys::gguf_init_from_file(name.as_ptr(), params) });
        if raw.is_null() {
            let problem = format!("the GGUF header is truncated or damaged ({})", log.reason());
            return Err(Error::bad_file(path, problem));
        }
        Ok(Self(raw))
    }

    pub fn new(metadata: &[(String, Value)], tensors: &[TensorInfo]) -> Result<Self> {
        // SAFETY: no preconditions.
        let header = Self(unsafe { sys::gguf_init_empty() });
        for (key, value) in metadata {
            header.set(key, value)?;
        }
        for tensor in tensors {
            // SAFETY: the tensor is copied. A repeated name aborts, and our lists have none.
            unsafe { sys::gguf_add_tensor(header.0, &tensor.to_raw()?) };
        }
        Ok(header)
    }

    fn set(&self, key: &str, value: &Value) -> Result<()> {
        let key = c_string(key)?;
        let (raw, key) = (self.0, key.as_ptr());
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
                    let texts = texts
                        .iter()
                        .map(|text| c_string(text))
                        .collect::<Result<Vec<CString>>>()?;
                    let mut pointers: Vec<_> = texts.iter().map(|text| text.as_ptr()).collect();
                    sys::gguf_set_arr_str(raw, key, pointers.as_mut_ptr(), pointers.len());
                }
            }
        }
        Ok(())
    }

    fn find(&self, key: &str) -> Option<(i64, sys::gguf_type)> {
        // SAFETY: the type is asked only of a key that exists.
        unsafe {
            let index = sys::gguf_find_key(self.0, c_string(key).ok()?.as_ptr());
            (index >= 0).then(|| (index, sys::gguf_get_kv_type(self.0, index)))
        }
    }

    pub fn has(&self, key: &str) -> bool {
        self.find(key).is_some()
    }

    pub fn text(&self, key: &str) -> Option<String> {
        let (index, kind) = self.find(key)?;
        // SAFETY: the type is checked.
        (kind == sys::GGUF_TYPE_STRING)
            .then(|| unsafe { owned(sys::gguf_get_val_str(self.0, index)) })
    }

    /// A whole number or a flag, of whatever width it was written in.
    pub fn number(&self, key: &str) -> Option<u64> {
        let (index, kind) = self.find(key)?;
        // SAFETY: each getter matches the type.
        unsafe {
            match kind {
                sys::GGUF_TYPE_BOOL => Some(sys::gguf_get_val_bool(self.0, index).into()),
                sys::GGUF_TYPE_UINT16 => Some(sys::gguf_get_val_u16(self.0, index).into()),
                sys::GGUF_TYPE_UINT32 => Some(sys::gguf_get_val_u32(self.0, index).into()),
                sys::GGUF_TYPE_UINT64 => Some(sys::gguf_get_val_u64(self.0, index)),
                sys::GGUF_TYPE_INT32 => sys::gguf_get_val_i32(self.0, index).try_into().ok(),
                _ => None,
            }
        }
    }

    /// Each tensor, with the bytes of the file that hold it.
    pub fn tensors(&self) -> Vec<(TensorInfo, Range<u64>)> {
        // SAFETY: the indices are in range, and a shape always has GGML_MAX_DIMS entries.
        unsafe {
            let data = sys::gguf_get_data_offset(self.0) as u64;
            let tensor = |index| {
                let shape = std::slice::from_raw_parts(sys::gguf_get_tensor_ne(self.0, index), 4);
                let info = TensorInfo {
                    name: owned(sys::gguf_get_tensor_name(self.0, index)),
                    shape: shape.iter().map(|&length| length as u64).collect(),
                    kind: TensorType::from_raw(sys::gguf_get_tensor_type(self.0, index)),
                };
                let start = data.saturating_add(sys::gguf_get_tensor_offset(self.0, index) as u64);
                (info, start..start.saturating_add(sys::gguf_get_tensor_size(self.0, index) as u64))
            };
            (0..sys::gguf_get_n_tensors(self.0)).map(tensor).collect()
        }
    }

    fn encode(&self) -> Vec<u8> {
        // SAFETY: the buffer has the size that ggml asks for.
        unsafe {
            let mut bytes = vec![0; sys::gguf_get_meta_size(self.0)];
            sys::gguf_get_meta_data(self.0, bytes.as_mut_ptr().cast());
            bytes
        }
    }

    fn padded(&self, size: u64) -> u64 {
        // SAFETY: the header is alive.
        size.next_multiple_of(unsafe { sys::gguf_get_alignment(self.0) } as u64)
    }

    /// The size of the file that `write` makes.
    pub fn file_size(&self) -> Bytes {
        let data =
            self.tensors().into_iter().map(|(tensor, _)| Bytes(self.padded(tensor.size().0)));
        Bytes(self.encode().len() as u64) + data.sum()
    }

    /// Writes the file, calling `data` for each tensor in turn with its index.
    ///
    /// The header goes last, so that an unfinished file is no GGUF to any reader.
    pub fn write(
        &self,
        path: &Path,
        mut data: impl FnMut(usize, &mut dyn Write) -> std::io::Result<()>,
    ) -> Result<()> {
        let header = self.encode();
        let mut write = || {
            let mut file = BufWriter::with_capacity(1 << 20, File::create(path)?);
            let mut end = file.seek(SeekFrom::Start(header.len() as u64))?;
            for (index, (tensor, _)) in self.tensors().iter().enumerate() {
                let size = tensor.size().0;
                data(index, &mut file)?;
                file.write_all(&vec![0; (self.padded(size) - size) as usize])?;
                end += self.padded(size);
                assert_eq!(file.stream_position()?, end, "{} has the wrong size", tensor.name);
            }
            file.rewind()?;
            file.write_all(&header)?;
            file.flush()
        };
        write().cannot("write", path)
    }
}

impl Drop for Header {
    fn drop(&mut self) {
        // SAFETY: the header is ours alone.
        unsafe { sys::gguf_free(self.0) }
    }
}
