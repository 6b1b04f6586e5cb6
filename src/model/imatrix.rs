//! Reads importance matrices as llama-imatrix writes them: as a GGUF, or in the older `.dat` format.
//!
//! For each weight matrix, such a file sums the squares of the activations that each column was
//! multiplied by. The quantizer needs their means.

use std::collections::HashMap;
use std::path::Path;

use super::headers::{self, StoredTensor};
use crate::error::{Error, Result};
use crate::native::quantizer::Importance;
use crate::native::system;

pub fn read(path: &Path) -> Result<Importance> {
    let file = system::map(path)?;
    let importance = if file.starts_with(b"GGUF") {
        from_gguf(&headers::tensors_in(path)?, &file)
    } else {
        from_dat(&file)
    };
    match importance {
        Some(importance) if !importance.is_empty() => Ok(importance),
        _ => Err(Error::bad_file(path, "not an importance matrix, or a truncated one")),
    }
}

fn decode_floats(bytes: &[u8]) -> Vec<f32> {
    let (values, _remainder) = bytes.as_chunks();
    values.iter().map(|&value| f32::from_le_bytes(value)).collect()
}

/// Gives `None` unless the tensor is of type f32, is not empty, and lies within the file.
fn values_of(tensor: &StoredTensor, file: &[u8]) -> Option<Vec<f32>> {
    let data = file.get(tensor.bytes.start as usize..tensor.bytes.end as usize)?;
    if tensor.kind != "f32" || data.is_empty() {
        return None;
    }
    Some(decode_floats(data))
}

/// Each weight matrix has two tensors. `NAME.in_sum2` holds a row of sums for each expert (or a single
/// row), and `NAME.counts` holds the number of tokens that went into each row.
fn from_gguf(tensors: &[StoredTensor], file: &[u8]) -> Option<Importance> {
    let by_name: HashMap<_, _> = tensors.iter().map(|tensor| (&tensor.name, tensor)).collect();
    let mut importance = Importance::new();
    for tensor in tensors {
        let Some(name) = tensor.name.strip_suffix(".in_sum2") else { continue };
        let sums = values_of(tensor, file)?;
        let counts = values_of(by_name.get(&format!("{name}.counts"))?, file)?;
        let mut means = Vec::new();
        for (row, count) in sums.chunks(tensor.shape[0] as usize).zip(counts) {
            for sum in row {
                // If no token reached an expert, all of its columns count as equally important.
                means.push(if count > 0.0 { sum / count } else { 1.0 });
            }
        }
        importance.insert(name.to_owned(), means);
    }
    Some(importance)
}

/// Removes a little-endian u32 from the front of `unread`.
fn take_number(unread: &mut &[u8]) -> Option<usize> {
    let bytes = unread.split_off(..size_of::<u32>())?;
    Some(u32::from_le_bytes(bytes.try_into().ok()?) as usize)
}

/// A `.dat` file starts with its number of entries. Each entry is the length of a weight matrix's
/// name, that name, the number of calls that were summed, the number of sums, and those sums.
fn from_dat(mut unread: &[u8]) -> Option<Importance> {
    let mut importance = Importance::new();
    let entries = take_number(&mut unread)?;
    for _ in 0..entries {
        let name_length = take_number(&mut unread)?;
        let name = str::from_utf8(unread.split_off(..name_length)?).ok()?;
        let calls = take_number(&mut unread)?.max(1) as f32;
        let sum_count = take_number(&mut unread)?;
        if sum_count == 0 {
            return None;
        }
        let sums = decode_floats(unread.split_off(..sum_count.checked_mul(size_of::<f32>())?)?);
        importance.insert(name.to_owned(), sums.iter().map(|sum| sum / calls).collect());
    }
    Some(importance)
}

#[cfg(test)]
mod fuzz {
    use crate::model::imatrix::read;
    use crate::native::gguf::Header;
    use crate::native::tensor::{TensorInfo, TensorType};

    #[test]
    fn importance_matrices() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let tensors = [("w.in_sum2", 4), ("w.counts", 1)].map(|(name, length)| TensorInfo {
            name: name.into(),
            shape: vec![length, 2],
            kind: TensorType::F32,
        });
        let header = Header::new(&[], &tensors).unwrap();
        header
            .write(file.path(), |index, sink| {
                sink.write_all(&vec![63; tensors[index].size().0 as usize])
            })
            .unwrap();
        // This is one entry with a name of 4 bytes, 1 call, and 2 sums of zero.
        let dat = [1, 4, u32::from_le_bytes(*b"name"), 1, 2, 0, 0].map(u32::to_le_bytes).concat();
        let seeds = [std::fs::read(file.path()).unwrap(), dat];
        crate::fuzzer::survives(file.path(), &seeds, || read(file.path()).is_ok());
    }
}
