//! Tests that an engine either computes the model that its files describe, or refuses it and names
//! the cause.

use std::collections::BTreeMap;
use std::fs::File;

use candle_core::quantized::gguf_file::{self, Content, Value as Key};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Device, Tensor};
use llm_dyno::EngineKind;
use serde_json::{Value, json};

use crate::conversion::exact;
use crate::support::{Sandbox, distance, logits, settings, tokens};
use crate::tiny::{self, WINDOW};

const BENCH: &str = "-p 4 -n 0 -r 1 -t 1";
const GGUF_FAMILIES: [&str; 4] = ["llama", "qwen2", "qwen3", "phi3"];

/// Copies `plain.gguf` to `m.gguf`, with these metadata keys set and these one-dimensional tensors
/// added.
pub fn edit_gguf(sandbox: &Sandbox, keys: &[(&str, Key)], vectors: &[(&str, Vec<f32>)]) {
    let mut file = File::open(sandbox.path("plain.gguf")).unwrap();
    let content = Content::read(&mut file).unwrap();
    let mut metadata = BTreeMap::from_iter(content.metadata.iter().map(|(k, v)| (k.as_str(), v)));
    metadata.extend(keys.iter().map(|(key, value)| (*key, value)));
    let mut tensors = Vec::new();
    for name in content.tensor_infos.keys() {
        tensors.push((name.as_str(), content.tensor(&mut file, name, &Device::Cpu).unwrap()));
    }
    for (name, values) in vectors {
        let vector = Tensor::new(values.as_slice(), &Device::Cpu).unwrap();
        tensors.push((name, QTensor::quantize(&vector, GgmlDType::F32).unwrap()));
    }
    let tensors = Vec::from_iter(tensors.iter().map(|(name, tensor)| (*name, tensor)));
    let mut copy = File::create(sandbox.path("m.gguf")).unwrap();
    gguf_file::write(&mut copy, &Vec::from_iter(metadata), &tensors).unwrap();
}

fn text(text: &str) -> Key {
    Key::String(text.into())
}

/// Returns the logits after a prompt of `length` tokens, followed by those after each of two decode
/// steps.
fn logits_of(sandbox: &Sandbox, model: &str, kind: EngineKind, length: u32) -> Vec<f32> {
    let settings = if kind == EngineKind::Llama { exact() } else { settings(kind) };
    let mut engine = sandbox.engine(model, &settings, length + 2);
    [&tokens(length)[..], &[5], &[300]].map(|fed| logits(engine.as_mut(), fed)).concat()
}

/// The largest difference between the logits of candle on `model` and of llama.cpp on `m.gguf`.
fn gap_between_engines(sandbox: &Sandbox, model: &str, length: u32) -> f32 {
    let candle = logits_of(sandbox, model, EngineKind::Candle, length);
    distance(&candle, &logits_of(sandbox, "m.gguf", EngineKind::Llama, length))
}

fn checkpoint_with(family: &str, change: Value) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.synth_from(&tiny::merged(tiny::config(family), change), "F32", "checkpoint");
    sandbox
}

#[test]
fn candle_applies_the_rope_freqs_and_linear_scaling_of_a_llama_gguf() {
    let sandbox = Sandbox::new();
    sandbox.synth("llama", "F32", "plain.gguf");
    let plain = logits_of(&sandbox, "plain.gguf", EngineKind::Candle, 100);
    let freqs = [("rope_freqs.weight", Vec::from_iter((0..16).map(|pair| 1.0 + pair as f32)))];
    let factor = ("llama.rope.scaling.factor", Key::F32(8.0));
    let linear = [("llama.rope.scaling.type", text("linear")), factor.clone()];
    for (keys, vectors) in [
        (&[][..], &freqs[..]),
        (&linear, &[]),
        (&linear, &freqs),
        (&[factor], &[]),
        (&[("llama.rope.scale_linear", Key::F32(4.0))], &[]),
    ] {
        edit_gguf(&sandbox, keys, vectors);
        let gap = gap_between_engines(&sandbox, "m.gguf", 100);
        assert!(gap < 1e-3, "{gap} for {keys:?}, {vectors:?}");
        let effect = distance(&plain, &logits_of(&sandbox, "m.gguf", EngineKind::Candle, 100));
        assert!(effect > 0.02, "{effect} for {keys:?}, {vectors:?}");
    }
}

#[test]
fn a_quantized_llama_3_runs_on_both_engines_alike() {
    let scaling = json!({ "rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32 });
    let sandbox = checkpoint_with("llama", json!({ "rope_scaling": scaling }));
    sandbox.run("quantize -m checkpoint --quant Q8_0 --out m.gguf").exits(0);
    let command =
        "compare -m m.gguf -e llama,candle -p 4 -n 0 -r 2 -t 1 --quality -c 128 --chunks 2 -o json";
    let divergence = sandbox.run(command).exits(0).column("kl_divergence")[0].as_f64().unwrap();
    assert!(divergence < 2e-4, "{divergence}");
}

#[test]
fn every_gguf_family_agrees_deep_in_its_context_with_either_kind_of_head() {
    for family in GGUF_FAMILIES {
        for (is_tied, length) in [(true, 40), (false, 2500)] {
            let change = json!({ "tie_word_embeddings": is_tied, "max_position_embeddings": 4096 });
            let sandbox = Sandbox::new();
            sandbox.synth_from(&tiny::merged(tiny::config(family), change), "F32", "m.gguf");
            let gap = gap_between_engines(&sandbox, "m.gguf", length);
            assert!(gap < 1e-3, "{gap} for {family} after {length} tokens");
        }
    }
}

#[test]
fn keys_that_change_nothing_are_accepted() {
    for family in GGUF_FAMILIES {
        let sandbox = Sandbox::new();
        sandbox.synth(family, "F32", "plain.gguf");
        let keys = [
            ("rope.scaling.type", text("none")),
            ("rope.scaling.factor", Key::F32(8.0)),
            ("rope.scaling.attn_factor", Key::F32(1.0)),
            ("rope.scaling.original_context_length", Key::U32(16)),
            ("attention.causal", Key::Bool(true)),
            ("attention.sliding_window", Key::U32(8)),
            ("expert_count", Key::U32(0)),
        ];
        let keys = keys.map(|(key, value)| (format!("{family}.{key}"), value));
        edit_gguf(
            &sandbox,
            &keys.each_ref().map(|(key, value)| (key.as_str(), value.clone())),
            &[],
        );
        let gap = gap_between_engines(&sandbox, "m.gguf", 40);
        assert!(gap < 1e-3, "{gap} for {family}");
    }
}

#[test]
fn candle_refuses_each_key_and_tensor_of_a_gguf_that_it_would_ignore() {
    for family in GGUF_FAMILIES {
        let sandbox = Sandbox::new();
        sandbox.synth(family, "Q8_0", "plain.gguf");
        let refuses = |name: &str| {
            sandbox.run(&format!("bench -m m.gguf -e candle {BENCH}")).refuses(&["candle", name]);
        };
        let full_key = |key: &str| format!("{family}.{key}");

        let mut keys = vec![
            ("rope.scaling.attn_factor", Key::F32(1.2)),
            ("rope.dimension_count", Key::U32(16)),
            ("attention.value_length", Key::U32(16)),
            ("attention.causal", Key::Bool(false)),
            ("nextn_predict_layers", Key::U32(1)),
            ("a_key_of_next_year", Key::U32(1)),
        ];
        if family != "llama" {
            keys.push(("rope.scaling.factor", Key::F32(8.0)));
            keys.push(("rope.scale_linear", Key::F32(8.0)));
        }
        if family == "phi3" {
            keys.push(("rope.freq_base", Key::F32(250_000.0)));
        }
        for (key, value) in keys {
            edit_gguf(&sandbox, &[(&full_key(key), value)], &[]);
            refuses(&full_key(key));
        }
        let (kind, factor) = (full_key("rope.scaling.type"), full_key("rope.scaling.factor"));
        edit_gguf(&sandbox, &[(&kind, text("yarn")), (&factor, Key::F32(4.0))], &[]);
        refuses("yarn");

        let mut tensors = vec![
            ("blk.1.attn_output.bias", 128),
            ("blk.0.ffn_down.bias", 128),
            ("blk.0.ffn_down.scale", 1),
            ("output.bias", 512),
            ("rope_factors_short.weight", 16),
        ];
        tensors.push(if family == "qwen2" {
            ("rope_freqs.weight", 16)
        } else {
            ("blk.0.attn_q.bias", 128)
        });
        for (name, length) in tensors {
            edit_gguf(&sandbox, &[], &[(name, vec![0.5; length])]);
            refuses(name);
        }
    }
}

#[test]
fn candle_refuses_a_gemma3_gguf_and_says_what_works() {
    let sandbox = Sandbox::new();
    sandbox.synth("gemma3", "Q8_0", "m.gguf");
    let ran = sandbox.run(&format!("bench -m m.gguf -e candle {BENCH}"));
    ran.refuses(&["gemma3", "GELU", "-e llama", "safetensors"]);
}

#[test]
fn candle_applies_what_it_can_of_a_config() {
    let llama3 = json!({ "type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64 });
    for (family, change) in [
        ("llama", json!({ "rope_scaling": { "type": "linear", "factor": 8.0 } })),
        ("llama", json!({ "rope_scaling": llama3 })),
        ("llama", json!({ "rope_scaling": { "rope_type": "default" }, "sliding_window": 8 })),
        ("mistral", json!({ "head_dim": 64, "sliding_window": 42, "use_flash_attn": true })),
        ("phi3", json!({ "partial_rotary_factor": 0.75, "rope_theta": 250_000.0 })),
        ("gemma3", json!({ "final_logit_softcapping": 2.0 })),
    ] {
        let sandbox = checkpoint_with(family, change.clone());
        sandbox.run("quantize -m checkpoint --quant F32 --out m.gguf").exits(0);
        let gap = gap_between_engines(&sandbox, "checkpoint", 40);
        assert!(gap < 1e-3, "{gap} for {family} with {change}");
    }
}

#[test]
fn candle_refuses_each_key_of_a_config_that_it_would_ignore() {
    let linear = json!({ "rope_type": "linear", "factor": 8.0 });
    let yarn = json!({ "rope_type": "yarn", "factor": 4.0 });
    let longrope = json!({ "type": "longrope", "short_factor": vec![1.5; 16], "long_factor": vec![4.0; 16], "original_max_position_embeddings": 64 });
    for (family, key, value) in [
        ("llama", "attention_bias", json!(true)),
        ("llama", "mlp_bias", json!(true)),
        ("llama", "hidden_act", json!("gelu")),
        ("llama", "head_dim", json!(64)),
        ("llama", "partial_rotary_factor", json!(0.5)),
        ("llama", "rope_scaling", yarn.clone()),
        ("mistral", "attention_bias", json!(true)),
        ("mistral", "rope_scaling", yarn.clone()),
        ("qwen2", "rope_scaling", yarn.clone()),
        ("qwen2", "mlp_bias", json!(true)),
        ("qwen3", "rope_scaling", yarn),
        ("qwen3", "is_causal", json!(false)),
        ("gemma3", "rope_scaling", linear),
        ("gemma3", "query_pre_attn_scalar", json!(8)),
        ("gemma3", "tie_word_embeddings", json!(false)),
        ("gemma3", "use_bidirectional_attention", json!(true)),
        ("phi3", "rope_scaling", longrope),
    ] {
        let sandbox = checkpoint_with(family, json!({ key: value }));
        sandbox.run(&format!("bench -m checkpoint -e candle {BENCH}")).refuses(&["candle", key]);
    }
}

#[test]
fn conversion_refuses_each_key_that_llama_cpp_would_ignore() {
    let yarn = json!({ "rope_type": "yarn", "factor": 4.0, "attention_factor": 1.0 });
    for (family, key, value) in [
        ("llama", "hidden_act", json!("gelu")),
        ("qwen2", "hidden_act", json!("relu")),
        ("qwen3", "rope_scaling", yarn),
        ("gemma3", "hidden_activation", json!("silu")),
        ("gemma3", "query_pre_attn_scalar", json!(8)),
        ("gemma3", "attn_logit_softcapping", json!(50.0)),
        ("gemma3", "use_bidirectional_attention", json!(true)),
    ] {
        let sandbox = checkpoint_with(family, json!({ key: value }));
        sandbox.run("quantize -m checkpoint --quant F16 --out m.gguf").refuses(&["llama.cpp", key]);
    }
}

#[test]
fn candle_runs_up_to_a_sliding_window_that_it_would_not_keep_to() {
    for family in ["mistral", "phi3"] {
        let sandbox = checkpoint_with(family, json!({ "sliding_window": WINDOW }));
        let bench = |depth: u32| {
            sandbox.run(&format!("bench -m checkpoint -p 0 -n 4 -r 1 -t 1 -d {depth}"))
        };
        bench(WINDOW - 4).exits(0);
        bench(WINDOW - 3).refuses(&["candle", "sliding_window"]);
    }
}

#[test]
fn candles_gemma3_passes_its_window_only_a_token_at_a_time() {
    let sandbox = checkpoint_with("gemma3", json!({}));
    sandbox.run("quantize -m checkpoint --quant F32 --out m.gguf").exits(0);
    let gap = gap_between_engines(&sandbox, "checkpoint", WINDOW);
    assert!(gap < 1e-3, "{gap}");

    let bench = |flags: String| sandbox.run(&format!("bench -m checkpoint -r 1 -t 1 {flags}"));
    let past = WINDOW + 1;
    bench(format!("-p 0 -n 8 -d {WINDOW}")).exits(0);
    bench(format!("-p {past} -n 0")).refuses(&["candle", "sliding_window", "-ub 1"]);
    bench(format!("-p 0 -n 8 -d {past}")).refuses(&["candle", "sliding_window"]);
    bench(format!("-p 0 -n 8 -d {past} -ub 1")).exits(0);
}
