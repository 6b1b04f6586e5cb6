//! Makes candle's GGUF llama use the RoPE scaling that the GGUF describes.
//!
//! RoPE (rotary position embedding) rotates each pair of values in a head by an angle: the position
//! times that pair's frequency. candle computes tables of those angles' sines and cosines from the
//! frequency base alone. For a model that scales its frequencies, such as Llama 3.1, we overwrite them.

use std::io::{Read, Seek};

use candle_core::quantized::gguf_file::Content;
use candle_core::{Device, Result, Tensor, bail};
use candle_transformers::models::quantized_llama::{MAX_SEQ_LEN, ModelWeights};

use super::gguf::{Keys, ROPE_FREQS};
use crate::native::rope_tables;

/// Loads the model, and corrects its RoPE tables if the GGUF scales the frequencies.
pub fn load_llama(
    content: Content,
    file: &mut (impl Read + Seek),
    device: &Device,
) -> Result<ModelWeights> {
    let keys = Keys { content: &content, architecture: "llama" };
    let layers = keys.size("block_count")? as usize;
    let frequencies = scaled_frequencies(&keys, file)?;
    let model = ModelWeights::from_gguf(content, file, device)?;
    let Some(frequencies) = frequencies else { return Ok(model) };

    let pairs = frequencies.len();
    let Some(tables) = rope_tables::of_llama(&model, layers, 2 * pairs) else {
        bail!("this build cannot apply {ROPE_FREQS} or rope scaling to candle's llama");
    };
    let mut angles = Vec::with_capacity(MAX_SEQ_LEN * pairs);
    for position in 0..MAX_SEQ_LEN {
        angles.extend(frequencies.iter().map(|frequency| position as f32 * frequency));
    }
    let angles = Tensor::from_vec(angles, (MAX_SEQ_LEN, pairs), device)?;
    // All layers share these two tensors, so writing into them in place corrects every layer.
    tables.cos.slice_set(&angles.cos()?, 0, 0)?;
    tables.sin.slice_set(&angles.sin()?, 0, 0)?;
    Ok(model)
}

/// Returns the angle by which each pair of values turns from one position to the next. The result is
/// `None` if the GGUF has no scaling, so that candle's own tables are right.
fn scaled_frequencies(keys: &Keys, file: &mut (impl Read + Seek)) -> Result<Option<Vec<f32>>> {
    let base = keys.rope_base()?;
    let factor = keys.rope_factor()?;
    let pairs = keys.head_width()? as usize / 2;
    // `factor` divides all frequencies alike, and the optional tensor has a divisor for each pair.
    let divisors: Vec<f32> = if keys.content.tensor_infos.contains_key(ROPE_FREQS) {
        keys.content.tensor(file, ROPE_FREQS, &Device::Cpu)?.dequantize(&Device::Cpu)?.to_vec1()?
    } else if factor != 1.0 {
        vec![1.0; pairs]
    } else {
        return Ok(None);
    };
    if divisors.len() != pairs {
        bail!("{ROPE_FREQS} has {} values, but a head has {pairs} pairs", divisors.len());
    }

    let mut frequencies = Vec::with_capacity(pairs);
    for (pair, divisor) in divisors.into_iter().enumerate() {
        let unscaled = base.powf(-(pair as f64) / pairs as f64);
        frequencies.push((unscaled / factor / f64::from(divisor)) as f32);
    }
    Ok(Some(frequencies))
}
