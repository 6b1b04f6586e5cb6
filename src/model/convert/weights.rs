//! Writes the converted GGUF. The weights are copied in small chunks, so this needs little memory.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use half::{bf16, f16};

use super::metadata::gguf_metadata;
use super::{support, tensors};
use crate::error::Result;
use crate::files;
use crate::model::layout::{Layout, Role, TensorSpec};
use crate::model::local::{LocatedTensor, ModelFiles};
use crate::native::gguf::Header;
use crate::native::quantizer::Quant;
use crate::native::tensor::TensorType;
use crate::progress::Progress;

/// How many values are converted at once.
const CHUNK_VALUES: u64 = 1 << 20;

/// Converts a checkpoint. `quant` must be F32, F16 or BF16.
pub fn to_gguf(
    checkpoint: &ModelFiles,
    quant: Quant,
    output: &Path,
    progress: Progress,
) -> Result<()> {
    let config = checkpoint.config()?;
    support::check(&config)?;
    let layout = Layout::of(&config)?;
    let sources = tensors::read_checked(checkpoint, &layout)?;
    let metadata = gguf_metadata(checkpoint, &config, &layout, quant)?;
    let infos = layout.tensor_infos(quant.float_type().expect("conversion keeps floats"));
    let header = Header::new(&metadata, &infos)?;
    files::require_space(files::folder_of(output), header.file_size())?;

    let bar = progress.step("converting to GGUF".into(), Some(header.file_size()));
    header.write(output, |index, sink| {
        let tensor = &layout.tensors[index];
        let target_type = infos[index].kind;
        let mut sink = bar.wrap_write(sink);
        match (&tensor.checkpoint_name, &tensor.role) {
            (Some(name), _) => copy_tensor(&sources[name], tensor, target_type, &mut sink),
            (None, Role::Constant(values)) => sink.write_all(&target_type.encode(values)),
            (None, _) => unreachable!("{} belongs to a family that we do not convert", tensor.name),
        }
    })
}

fn copy_tensor(
    source: &LocatedTensor,
    target: &TensorSpec,
    target_type: TensorType,
    sink: &mut impl Write,
) -> io::Result<()> {
    let stored = &source.stored;
    let total_values = target.elements();
    let bytes_per_value = (stored.bytes.end - stored.bytes.start) / total_values;
    // Rows are reordered within a head, so a tensor that needs this is read one head at a time.
    let chunk_values = match target.interleave_heads {
        Some(heads) => total_values / u64::from(heads),
        None => CHUNK_VALUES,
    };
    let mut file = File::open(&source.file)?;
    file.seek(SeekFrom::Start(stored.bytes.start))?;
    let mut bytes = Vec::new();
    for done in (0..total_values).step_by(chunk_values as usize) {
        bytes.resize((chunk_values.min(total_values - done) * bytes_per_value) as usize, 0);
        file.read_exact(&mut bytes)?;
        let mut values = decode_floats(&bytes, &stored.kind);
        if target.interleave_heads.is_some() {
            // A bias has one value for each row of its matrix.
            let is_bias = target.shape.len() == 1;
            let row_length = if is_bias { 1 } else { target.shape[0] as usize };
            values = interleave_halves(&values, row_length);
        }
        if target.offset != 0.0 {
            for value in &mut values {
                *value += target.offset;
            }
        }
        sink.write_all(&target_type.encode(&values))?;
    }
    Ok(())
}

fn decode_floats(bytes: &[u8], stored_type: &str) -> Vec<f32> {
    let (as_16_bit, _remainder) = bytes.as_chunks::<2>();
    let (as_32_bit, _remainder) = bytes.as_chunks::<4>();
    match stored_type {
        "f16" => as_16_bit.iter().map(|&value| f16::from_le_bytes(value).to_f32()).collect(),
        "bf16" => as_16_bit.iter().map(|&value| bf16::from_le_bytes(value).to_f32()).collect(),
        _ => as_32_bit.iter().map(|&value| f32::from_le_bytes(value)).collect(),
    }
}

/// Reorders one head's rows from `a1 a2 a3 b1 b2 b3` to `a1 b1 a2 b2 a3 b3`.
fn interleave_halves(head: &[f32], row_length: usize) -> Vec<f32> {
    let (first_half, second_half) = head.split_at(head.len() / 2);
    let mut interleaved = Vec::with_capacity(head.len());
    for (a, b) in first_half.chunks(row_length).zip(second_half.chunks(row_length)) {
        interleaved.extend_from_slice(a);
        interleaved.extend_from_slice(b);
    }
    interleaved
}
