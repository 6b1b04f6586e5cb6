//! Tests that candle on a safetensors checkpoint and llama.cpp on our GGUF of it compute the same.

use candle_core::Device;
use llm_dyno::internals::{Engine, loader};
use llm_dyno::record::{CacheType, Switch};
use llm_dyno::units::Tokens;
use llm_dyno::{EngineKind, Settings, Store};
use serde_json::{Value, json};

use crate::support::{Sandbox, distance, greedy, logits, settings, tokens};
use crate::tiny::{self, CANDLE_FAMILIES};

const VARIED_TEXT: &str = "Hello,  world! It's 12345.67 °C\n\n\tdef f(x): return x**2  # naïve café 東京 🙂\r\n<|im_start|>I'LL go...   ";

/// Settings with which llama.cpp rounds nothing to f16, so that it can be compared closely with
/// candle.
pub fn exact() -> Settings {
    Settings {
        flash_attn: Switch::Off,
        type_k: Some(CacheType::F32),
        type_v: Some(CacheType::F32),
        ..settings(EngineKind::Llama)
    }
}

fn assert_engines_agree(config: &Value) {
    let sandbox = Sandbox::new();
    sandbox.synth_from(config, "BF16", "checkpoint");
    sandbox.run("quantize -m checkpoint --quant F32 --out m.gguf").exits(0);
    let mut candle = sandbox.engine("checkpoint", &settings(EngineKind::Candle), 64);
    let mut llama = sandbox.engine("m.gguf", &exact(), 64);
    for fed in [&tokens(40)[..], &[5], &[300]] {
        let gap = distance(&logits(candle.as_mut(), fed), &logits(llama.as_mut(), fed));
        assert!(gap < 1e-3, "{gap} for {config}");
    }
    assert_eq!(candle.tokenize(VARIED_TEXT).unwrap(), llama.tokenize(VARIED_TEXT).unwrap());
}

#[test]
fn logits_agree_for_every_family() {
    for family in CANDLE_FAMILIES {
        assert_engines_agree(&tiny::config(family));
    }
}

#[test]
fn logits_agree_with_llama_3_rope_scaling() {
    let scaling = json!({ "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64 });
    assert_engines_agree(&tiny::merged(tiny::config("llama"), json!({ "rope_scaling": scaling })));
}

#[test]
fn candle_gives_its_first_logits_again_after_a_reset_and_after_a_rewind() {
    for family in CANDLE_FAMILIES {
        let sandbox = Sandbox::new();
        sandbox.synth(family, "F32", "checkpoint");
        sandbox.run("quantize -m checkpoint --quant F32 --out m.gguf").exits(0);
        let mut firsts = Vec::new();
        let names =
            if family == "gemma3" { &["checkpoint"][..] } else { &["checkpoint", "m.gguf"] };
        for name in names {
            let mut engine = sandbox.engine(name, &settings(EngineKind::Candle), 64);
            let run = |engine: &mut dyn Engine| {
                if engine.position().unwrap() == Tokens::ZERO {
                    engine.feed(&tokens(20)).unwrap();
                    engine.mark().unwrap();
                }
                [logits(engine, &[7]), logits(engine, &[9])].concat()
            };
            let first = run(engine.as_mut());
            engine.rewind().unwrap();
            logits(engine.as_mut(), &[400]);
            engine.rewind().unwrap();
            assert_eq!(run(engine.as_mut()), first, "{family} {name} after a rewind");
            engine.clear().unwrap();
            assert_eq!(run(engine.as_mut()), first, "{family} {name} after a reset");
            firsts.push(first);
        }
        if let [checkpoint, gguf] = &firsts[..] {
            let gap = distance(checkpoint, gguf);
            assert!(gap < 1e-3, "{family}: {gap}");
        }
    }
}

#[test]
fn shards_convert_to_the_same_bytes_and_the_template_comes_along() {
    let sandbox = Sandbox::new();
    sandbox.synth("qwen2", "BF16", "checkpoint");
    sandbox.run("quantize -m checkpoint --quant F16 --out whole.gguf").exits(0);

    let single = sandbox.path("checkpoint/model.safetensors");
    let mut index = json!({});
    let tensors = Vec::from_iter(candle_core::safetensors::load(&single, &Device::Cpu).unwrap());
    for (half, number) in tensors.chunks(tensors.len().div_ceil(2)).zip(1..) {
        let shard = format!("model-0000{number}-of-00002.safetensors");
        for (name, _) in half {
            index[name] = json!(shard);
        }
        candle_core::safetensors::save(
            &half.iter().cloned().collect(),
            single.with_file_name(shard),
        )
        .unwrap();
    }
    std::fs::remove_file(single).unwrap();
    sandbox.write(
        "checkpoint/model.safetensors.index.json",
        json!({ "weight_map": index }).to_string(),
    );
    sandbox.run("quantize -m checkpoint --quant F16 --out sharded.gguf").exits(0);

    assert!(sandbox.read("whole.gguf") == sandbox.read("sharded.gguf"));
    assert!(
        String::from_utf8_lossy(&sandbox.read("whole.gguf"))
            .contains("{% if add_generation_prompt %}")
    );
    sandbox.run("bench -m checkpoint -p 4 -n 0 -r 1 -t 1").exits(0);
}

#[test]
fn a_sentencepiece_tokenizer_splits_alike_on_both_engines() {
    let sandbox = Sandbox::new();
    sandbox.synth("mistral", "F32", "checkpoint");
    let merges = [
        ["▁", "w"],
        ["l", "l"],
        ["e", "l"],
        ["o", "r"],
        ["▁w", "or"],
        ["e", "ll"],
        ["▁", "H"],
        ["l", "d"],
    ];
    let mut pieces = Vec::from(["<unk>", "<s>", "</s>"].map(String::from));
    pieces.extend((0..256).map(|byte| format!("<0x{byte:02X}>")));
    pieces.extend(merges.map(|pair| pair.concat()));
    pieces.extend("▁Helowrd".chars().map(String::from));
    let vocabulary: serde_json::Map<_, _> =
        pieces.into_iter().zip((0..).map(|id: u32| json!(id))).collect();
    let normalizers = json!([{ "type": "Prepend", "prepend": "▁" }, { "type": "Replace", "pattern": { "String": " " }, "content": "▁" }]);
    let model = json!({ "type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": true, "unk_token": "<unk>" });
    sandbox.write(
        "checkpoint/tokenizer.json",
        json!({ "normalizer": { "type": "Sequence", "normalizers": normalizers }, "model": model })
            .to_string(),
    );
    sandbox.run("quantize -m checkpoint --quant F32 --out m.gguf").exits(0);

    let split = |name, settings| sandbox.engine(name, &settings, 8).tokenize(VARIED_TEXT).unwrap();
    assert_eq!(split("m.gguf", exact()), split("checkpoint", settings(EngineKind::Candle)));
}

#[test]
#[ignore = "downloads SmolLM2-135M-Instruct"]
fn the_real_model_gives_the_same_greedy_tokens_on_both_engines() {
    let store = Store::default();
    let checkpoint = store.get(&"hf:HuggingFaceTB/SmolLM2-135M-Instruct".parse().unwrap()).unwrap();
    let [candle, llama] = [EngineKind::Candle, EngineKind::Llama].map(|kind| {
        let model = store.for_engine(&checkpoint, kind).unwrap();
        let mut engine = loader(&model, kind).open(&settings(kind), Tokens(256)).unwrap();
        let prompt = engine
            .tokenize("<|im_start|>user\nWhy is the sea salty?<|im_end|>\n<|im_start|>assistant\n")
            .unwrap();
        let long_text = include_str!("../../src/measure/input.txt");
        (
            greedy(engine.as_mut(), &prompt),
            engine.tokenize(&format!("{VARIED_TEXT}{long_text}")).unwrap(),
        )
    });
    assert_eq!(candle, llama);
}
