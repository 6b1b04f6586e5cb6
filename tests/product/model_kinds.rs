//! Tests of models that are not plain decoders: encoders, diffusion models, and models with learned
//! position embeddings or latent attention.

use candle_core::quantized::gguf_file::{self, Value};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Device, Tensor};
use llm_dyno::units::Tokens;
use llm_dyno::{EngineKind, Rig, Test};

use crate::support::{Sandbox, distance, logits, settings};

const WIDTH: usize = 32;
const VOCABULARY: usize = 64;
/// The number of T5's buckets for relative positions.
const BUCKETS: usize = 32;
const POSITIONS: usize = 128;
/// With latent attention, so many of a head's values carry its position.
const ROTATED: usize = 16;

/// Lists the tensors of a model with one layer: the name and row count of each matrix, and the name
/// of each norm.
fn tensors(architecture: &str) -> (Vec<(&'static str, usize)>, Vec<&'static str>) {
    let square = |names: &'static str| names.split(' ').map(|name| (name, WIDTH));
    let mut matrices = vec![("token_embd", VOCABULARY)];
    let norms = match architecture {
        "bert" | "gpt2" => {
            matrices.extend([("position_embd", POSITIONS), ("blk.0.attn_qkv", 3 * WIDTH)]);
            matrices.extend(square("blk.0.attn_output blk.0.ffn_up blk.0.ffn_down"));
            if architecture == "bert" {
                "token_embd_norm blk.0.attn_output_norm blk.0.layer_output_norm"
            } else {
                "output_norm blk.0.attn_norm blk.0.ffn_norm"
            }
        }
        "dream" => {
            matrices.extend(square("blk.0.attn_q blk.0.attn_k blk.0.attn_v blk.0.attn_output"));
            matrices.extend(square("blk.0.ffn_gate blk.0.ffn_up blk.0.ffn_down"));
            "output_norm blk.0.attn_norm blk.0.ffn_norm"
        }
        "t5encoder" => {
            matrices.extend(square("enc.blk.0.attn_q enc.blk.0.attn_k enc.blk.0.attn_v"));
            matrices.extend(square("enc.blk.0.attn_o enc.blk.0.ffn_up enc.blk.0.ffn_down"));
            "enc.output_norm enc.blk.0.attn_norm enc.blk.0.ffn_norm"
        }
        "deepseek2" => {
            matrices.extend(square("blk.0.attn_q_a blk.0.attn_q_b blk.0.attn_output"));
            matrices.extend(square("blk.0.ffn_gate blk.0.ffn_up blk.0.ffn_down"));
            matrices.push(("blk.0.attn_kv_a_mqa", WIDTH + ROTATED));
            "output_norm blk.0.attn_norm blk.0.attn_q_a_norm blk.0.attn_kv_a_norm blk.0.ffn_norm"
        }
        other => panic!("no layout for {other}"),
    };
    (matrices, norms.split(' ').collect())
}

/// Writes `ARCHITECTURE.gguf`, with one layer and no tokenizer. Its weights are random, with the
/// standard deviation `scale`.
fn write_model(sandbox: &Sandbox, architecture: &str, scale: f64) {
    let mut metadata = vec![
        ("general.architecture".to_owned(), Value::String(architecture.into())),
        ("tokenizer.ggml.model".to_owned(), Value::String("no_vocab".into())),
        ("tokenizer.ggml.token_type_count".to_owned(), Value::U32(1)),
        (format!("{architecture}.attention.layer_norm_epsilon"), Value::F32(1e-5)),
        (format!("{architecture}.attention.layer_norm_rms_epsilon"), Value::F32(1e-5)),
    ];
    for (key, count) in [
        ("vocab_size", VOCABULARY),
        ("context_length", POSITIONS),
        ("embedding_length", WIDTH),
        ("feed_forward_length", WIDTH),
        ("block_count", 1),
        ("attention.head_count", 1),
        ("attention.relative_buckets_count", BUCKETS),
    ] {
        metadata.push((format!("{architecture}.{key}"), Value::U32(count as u32)));
    }

    if architecture == "deepseek2" {
        for (key, count) in [
            ("leading_dense_block_count", 1),
            ("attention.q_lora_rank", WIDTH),
            ("attention.kv_lora_rank", WIDTH),
            ("attention.key_length", WIDTH + ROTATED),
            ("attention.key_length_mla", WIDTH),
            ("attention.value_length_mla", WIDTH),
            ("rope.dimension_count", ROTATED),
            ("expert_feed_forward_length", WIDTH),
            ("expert_shared_count", 0),
        ] {
            metadata.push((format!("deepseek2.{key}"), Value::U32(count as u32)));
        }
    }

    let (matrices, norms) = tensors(architecture);
    let norms = norms.iter().map(|&name| (name, vec![WIDTH]));
    let matrices = matrices.iter().map(|&(name, rows)| (name, vec![rows, WIDTH]));
    let mut shapes = Vec::new();
    for (name, shape) in norms.chain(matrices) {
        let rows = shape[0];
        shapes.push((format!("{name}.weight"), shape));
        if ["bert", "gpt2"].contains(&architecture) && !name.ends_with("_embd") {
            shapes.push((format!("{name}.bias"), vec![rows]));
        }
    }
    if architecture == "t5encoder" {
        shapes.push(("enc.blk.0.attn_rel_b.weight".to_owned(), vec![BUCKETS, 1]));
    }
    if architecture == "deepseek2" {
        shapes.push(("blk.0.attn_k_b.weight".to_owned(), vec![1, WIDTH, WIDTH - ROTATED]));
        shapes.push(("blk.0.attn_v_b.weight".to_owned(), vec![1, WIDTH, WIDTH]));
    }
    let weights = Vec::from_iter(shapes.iter().map(|(_, shape)| {
        let values = (Tensor::randn(0f32, 1.0, &shape[..], &Device::Cpu).unwrap() * scale).unwrap();
        QTensor::quantize(&values, GgmlDType::F32).unwrap()
    }));

    let metadata = Vec::from_iter(metadata.iter().map(|(key, value)| (key.as_str(), value)));
    let named = Vec::from_iter(shapes.iter().map(|(name, _)| name.as_str()).zip(&weights));
    let mut file = std::fs::File::create(sandbox.path(&format!("{architecture}.gguf"))).unwrap();
    gguf_file::write(&mut file, &metadata, &named).unwrap();
}

#[test]
fn encoders_and_diffusion_models_run_the_lines_that_llama_bench_runs() {
    let sandbox = Sandbox::new();
    for architecture in ["bert", "dream"] {
        write_model(&sandbox, architecture, 0.1);
        for flags in
            ["-p 128 -n 8", "-p 16 -n 8 -embd 1", "-p 200 -n 200 -b 64 -ub 64", "-p 8 -n 4 -np 2"]
        {
            let line = format!("bench -m {architecture}.gguf {flags} -d 0,96 -r 2 -t 1 -o json");
            let ran = sandbox.run(&line).exits(0);
            assert_eq!(ran.column("status"), ["ok"; 4], "{line}");
            // These models have no cache, so the rows with a depth warn that it was not applied.
            let warnings = ran.column("concerns");
            let ignores_depth =
                warnings.iter().map(|kinds| kinds.as_str().unwrap().contains("not-applied"));
            assert_eq!(Vec::from_iter(ignores_depth), [false, false, true, true], "{line}");
        }
        sandbox
            .run(&format!("bench -m {architecture}.gguf -p 128 -n 0 -ub 64"))
            .refuses(&["at once", "-ub 128"]);
    }
}

#[test]
fn latent_attention_has_a_fast_fill_that_keeps_its_computed_tokens() {
    let sandbox = Sandbox::new();
    write_model(&sandbox, "deepseek2", 0.5);
    let ran = sandbox.run("bench -m deepseek2.gguf -p 0 -n 2 -d 1000 -r 1 -t 1 -fa 0,1 -o json");
    assert_eq!(ran.exits(0).column("fill"), ["fast", "fast"]);

    let prompt = Vec::from_iter(0..VOCABULARY as u32);
    let mut engine = sandbox.engine("deepseek2.gguf", &settings(EngineKind::Llama), 128);
    let without_prompt = logits(engine.as_mut(), &[11]);
    engine.clear().unwrap();
    engine.feed(&prompt).unwrap();
    let computed = logits(engine.as_mut(), &[11]);
    engine.fill_fast(&prompt, Tokens(64)).unwrap();
    assert_eq!(logits(engine.as_mut(), &[11]), computed);
    assert!(distance(&without_prompt, &computed) > 0.0);
}

#[test]
fn the_work_of_a_model_without_a_cache_is_checked() {
    let sandbox = Sandbox::new();
    for architecture in ["bert", "dream", "t5encoder"] {
        write_model(&sandbox, architecture, f64::NAN);
        let ran = sandbox.run(&format!("bench -m {architecture}.gguf -p 8 -n 4 -r 1 -t 1 -o json"));
        for error in ran.exits(1).column("error") {
            assert!(error.as_str().unwrap().contains("not finite"), "{architecture}: {error}");
        }
    }
}

#[test]
fn a_context_beyond_learned_positions_is_refused_by_name() {
    let sandbox = Sandbox::new();
    write_model(&sandbox, "gpt2", 0.1);
    write_model(&sandbox, "bert", 0.1);
    let reason = "position embeddings for 128 tokens";
    let ran = sandbox.run("bench -m gpt2.gguf -p 0 -n 8 -d 120,121 -r 1 -t 1 -o json").exits(1);
    assert_eq!(ran.column("status"), ["ok", "failed"]);
    assert!(ran.column("error")[1].as_str().unwrap().contains(reason), "{ran:?}");
    sandbox.run("bench -m bert.gguf -p 129 -n 0").refuses(&[reason]);

    let model = sandbox.model("gpt2.gguf");
    let mut rig = Rig::open(&model, &settings(EngineKind::Llama), Tokens(256)).unwrap();
    assert!(rig.time(Test::decode(129)).unwrap_err().to_string().contains(reason));
    rig.time(Test::decode(128)).unwrap();
}
