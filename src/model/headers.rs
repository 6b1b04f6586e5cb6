//! Reads the start of one weights file: which format it has, and which tensors it lists.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use safetensors::SafeTensors;

use crate::error::{Error, IoContext, Result};
use crate::native::gguf::Header;
use crate::native::system;
use crate::record::Format;

/// The start of the small text file that Git checks out in place of a model if Git LFS is missing.
pub const LFS_POINTER: &str = "version https://git-lfs.github.com/spec/";
/// This many bytes are enough to tell what kind of file it is.
const BYTES_TO_DETECT: u64 = 256;

/// One tensor in a GGUF or safetensors file.
#[derive(Clone, Debug)]
pub struct StoredTensor {
    pub name: String,
    /// The type of its values, such as `f16` or `q4_0`.
    pub kind: String,
    /// The dimensions in ggml's order, which starts with the length of a row.
    pub shape: Vec<u64>,
    /// Where its data lies, counted from the start of the file.
    pub bytes: Range<u64>,
}

/// Tells a file's format from its first bytes. If it is no model, the error says what it is instead.
pub fn detect_format(path: &Path) -> Result<Format> {
    if !path.metadata().cannot("read", path)?.is_file() {
        return Err(Error::bad_file(path, "not a regular file"));
    }
    let file = File::open(path).cannot("read", path)?;
    let mut start = Vec::new();
    file.take(BYTES_TO_DETECT).read_to_end(&mut start).cannot("read", path)?;
    let (text, _encoding, _had_errors) = encoding_rs::UTF_8.decode(&start);
    let problem = match start.as_slice() {
        [b'G', b'G', b'U', b'F', ..] => return Ok(Format::Gguf),
        // Safetensors start with their JSON header's length as a little-endian u64, and that header.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => return Ok(Format::Safetensors),
        [] => "the file is empty",
        _ if text.starts_with(LFS_POINTER) => {
            "this is a Git LFS pointer, not the model; run `git lfs pull`"
        }
        _ if text.trim_start().starts_with('<') => {
            "this is an HTML page, not a model; download the file itself"
        }
        _ => "neither a GGUF nor a safetensors file",
    };
    Err(Error::bad_file(path, problem))
}

/// The tensors that a file's header lists, in the order in which their data is stored.
pub fn tensors_in(path: &Path) -> Result<Vec<StoredTensor>> {
    match detect_format(path)? {
        Format::Gguf => Ok(tensors_in_gguf(&Header::read(path)?)),
        Format::Safetensors => tensors_in_safetensors(path),
    }
}

pub fn tensors_in_gguf(header: &Header) -> Vec<StoredTensor> {
    let mut tensors = Vec::new();
    for (tensor, bytes) in header.tensors() {
        let kind = tensor.kind.to_string();
        tensors.push(StoredTensor { name: tensor.name, kind, shape: tensor.shape, bytes });
    }
    tensors
}

fn tensors_in_safetensors(path: &Path) -> Result<Vec<StoredTensor>> {
    let (header_length, header) =
        SafeTensors::read_metadata(&system::map(path)?).map_err(|cause| {
            Error::bad_file(path, format!("the file is truncated or damaged ({cause})"))
        })?;
    // The header's offsets count from its own end.
    let data_start = size_of::<u64>() + header_length;
    let mut tensors = Vec::new();
    for (name, tensor) in header.tensors() {
        let (start, end) = tensor.data_offsets;
        tensors.push(StoredTensor {
            name,
            kind: tensor.dtype.to_string().to_lowercase(),
            // Safetensors list the length of a row last.
            shape: tensor.shape.iter().rev().map(|&length| length as u64).collect(),
            bytes: (data_start + start) as u64..(data_start + end) as u64,
        });
    }
    tensors.sort_by_key(|tensor| tensor.bytes.start);
    Ok(tensors)
}
