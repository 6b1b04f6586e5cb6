//! Importance matrices, as llama-imatrix writes them: GGUF, or the older `.dat`.

use std::collections::HashMap;
use std::path::Path;

use super::local;
use crate::error::{Error, Result};
use crate::native::quantizer::Importance;
use crate::native::system;

pub fn read(path: &Path) -> Result<Importance> {
    let bytes = system::map(path)?;
    let importance = if bytes.starts_with(b"GGUF") {
        from_gguf(&local::tensors_in(path)?, &bytes)
    } else {
        from_dat(&bytes)
    };
    let importance = importance.filter(|importance| !importance.is_empty());
    importance.ok_or_else(|| Error::bad_file(path, "not an importance matrix, or a truncated one"))
}

fn floats(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value))
}

/// For each weight, `NAME.in_sum2` has a row of sums for each expert, and `NAME.counts` their counts.
fn from_gguf(tensors: &[local::StoredTensor], bytes: &[u8]) -> Option<Importance> {
    let by_name: HashMap<_, _> =
        tensors.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect();
    let values = |tensor: &local::StoredTensor| {
        let data = bytes.get(tensor.bytes.start as usize..tensor.bytes.end as usize)?;
        (tensor.kind == "f32" && !data.is_empty()).then(|| floats(data).collect::<Vec<_>>())
    };
    let mut importance = Importance::new();
    for tensor in tensors {
        let Some(name) = tensor.name.strip_suffix(".in_sum2") else { continue };
        let (sums, counts) =
            (values(tensor)?, values(by_name.get(format!("{name}.counts").as_str())?)?);
        // An expert that no token reached weighs all its columns alike.
        let rows = sums.chunks(tensor.shape[0] as usize).zip(counts);
        let means = rows.flat_map(|(row, count)| {
            row.iter().map(move |sum| if count > 0.0 { sum / count } else { 1.0 })
        });
        importance.insert(name.to_owned(), means.collect());
    }
    Some(importance)
}

/// A count, then for each weight its name, its number of calls and its sums, each after its length.
fn from_dat(mut bytes: &[u8]) -> Option<Importance> {
    fn number(bytes: &mut &[u8]) -> Option<usize> {
        Some(u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?) as usize)
    }
    let mut importance = Importance::new();
    for _ in 0..number(&mut bytes)? {
        let length = number(&mut bytes)?;
        let name = str::from_utf8(bytes.split_off(..length)?).ok()?;
        let calls = number(&mut bytes)?.max(1) as f32;
        let count = number(&mut bytes).filter(|&count| count > 0)?;
        importance.insert(
            name.to_owned(),
            floats(bytes.split_off(..count.checked_mul(4)?)?).map(|sum| sum / calls).collect(),
        );
    }
    Some(importance)
}

#[cfg(test)]
mod damage {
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
        let dat = [1, 4, u32::from_le_bytes(*b"name"), 1, 2, 0, 0].map(u32::to_le_bytes).concat();
        let seeds = [std::fs::read(file.path()).unwrap(), dat];
        crate::fuzzer::survives(file.path(), &seeds, || super::read(file.path()).is_ok());
    }
}
