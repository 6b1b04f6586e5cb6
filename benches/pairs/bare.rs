//! Each engine in a loop of its own, with nothing of llm-dyno in between.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use candle_core::quantized::gguf_file::Content;
use candle_core::{Device, Tensor};
use candle_transformers::models::quantized_llama::ModelWeights;
use llama_cpp_2::context::params::LlamaContextParams;
use llama_cpp_2::llama_backend::LlamaBackend;
use llama_cpp_2::llama_batch::LlamaBatch;
use llama_cpp_2::model::LlamaModel;
use llama_cpp_2::token::LlamaToken;
use llm_dyno::{Settings, Test};

use super::Timer;

/// The position and length of each call.
fn calls(test: Test) -> impl Iterator<Item = (u32, u32)> {
    let prompt = Some((0, test.n_prompt.0)).filter(|(_, length)| *length > 0);
    prompt.into_iter().chain((test.n_prompt.0..test.length().0).map(|position| (position, 1)))
}

fn token() -> u32 {
    rand::random_range(0..256)
}

pub fn candle(path: &Path) -> Result<Timer> {
    let mut file = std::io::BufReader::new(std::fs::File::open(path)?);
    let mut model = ModelWeights::from_gguf(Content::read(&mut file)?, &mut file, &Device::Cpu)?;
    Ok(Box::new(move |test| {
        model.clear_kv_cache();
        let clock = Instant::now();
        for (position, length) in calls(test) {
            let tokens = Tensor::from_iter((0..length).map(|_| token()), &Device::Cpu)?;
            model.forward(&tokens.unsqueeze(0)?, position as usize)?;
        }
        Ok(clock.elapsed())
    }))
}

/// Each batch has an entry for every sequence.
pub fn llama(backend: &LlamaBackend, path: &Path, settings: &Settings) -> Result<Timer> {
    // Leaked, since the context borrows it.
    let model =
        Box::leak(Box::new(LlamaModel::load_from_file(backend, path, &Default::default())?));
    let (sequences, threads) = (settings.n_parallel, settings.n_threads as i32);
    let params = LlamaContextParams::default()
        .with_n_ctx((256 * sequences).try_into().ok())
        .with_n_seq_max(sequences);
    let mut context =
        model.new_context(backend, params.with_n_threads(threads).with_n_threads_batch(threads))?;
    let mut batch = LlamaBatch::new(2048, 1);
    Ok(Box::new(move |test| {
        context.clear_kv_cache();
        let clock = Instant::now();
        for (start, length) in calls(test) {
            batch.clear();
            for (sequence, offset) in (0..sequences as i32)
                .flat_map(|sequence| (0..length).map(move |offset| (sequence, offset)))
            {
                batch.add(
                    LlamaToken(token() as i32),
                    (start + offset) as i32,
                    &[sequence],
                    offset + 1 == length,
                )?;
            }
            context.decode(&mut batch)?;
            context.synchronize();
        }
        Ok(clock.elapsed())
    }))
}
