//! Drives each engine directly, without llm-dyno's code, as a baseline that shows our overhead.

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

use crate::pairing::Timer;

/// The tokens that one call of an engine processes in each sequence.
struct Call {
    position: u32,
    length: u32,
}

/// Lists the calls of a test: one for the whole prompt, and then one for each generated token.
fn calls(test: Test) -> Vec<Call> {
    let mut calls = Vec::new();
    if test.n_prompt.0 > 0 {
        calls.push(Call { position: 0, length: test.n_prompt.0 });
    }
    for position in test.n_prompt.0..test.length().0 {
        calls.push(Call { position, length: 1 });
    }
    calls
}

/// Picks a token that every vocabulary has.
fn random_token() -> u32 {
    rand::random_range(0..256)
}

/// Loads a llama GGUF with candle.
pub fn candle(path: &Path) -> Result<Timer> {
    let mut file = std::io::BufReader::new(std::fs::File::open(path)?);
    let mut model = ModelWeights::from_gguf(Content::read(&mut file)?, &mut file, &Device::Cpu)?;
    Ok(Box::new(move |test| {
        model.clear_kv_cache();
        let calls = calls(test);
        let clock = Instant::now();
        for Call { position, length } in calls {
            let tokens = Tensor::from_iter((0..length).map(|_| random_token()), &Device::Cpu)?;
            model.forward(&tokens.unsqueeze(0)?, position as usize)?;
        }
        Ok(clock.elapsed())
    }))
}

/// Loads a model with llama.cpp. Every batch holds tokens of all `settings.n_parallel` sequences.
pub fn llama(backend: &LlamaBackend, path: &Path, settings: &Settings) -> Result<Timer> {
    // The model is leaked, because the context borrows it and outlives this function.
    let model =
        Box::leak(Box::new(LlamaModel::load_from_file(backend, path, &Default::default())?));
    let sequences = settings.n_parallel;
    let threads = settings.n_threads as i32;
    let params = LlamaContextParams::default()
        .with_n_ctx((256 * sequences).try_into().ok())
        .with_n_seq_max(sequences);
    let mut context =
        model.new_context(backend, params.with_n_threads(threads).with_n_threads_batch(threads))?;
    let mut batch = LlamaBatch::new(2048, 1);
    Ok(Box::new(move |test| {
        context.clear_kv_cache();
        let calls = calls(test);
        let clock = Instant::now();
        for Call { position, length } in calls {
            batch.clear();
            for sequence in 0..sequences as i32 {
                for offset in 0..length {
                    let token = LlamaToken(random_token() as i32);
                    let needs_logits = offset + 1 == length;
                    batch.add(token, (position + offset) as i32, &[sequence], needs_logits)?;
                }
            }
            context.decode(&mut batch)?;
            context.synchronize();
        }
        Ok(clock.elapsed())
    }))
}
