//! Tests of rewinding and fast fill on every kind of llama.cpp cache, and of the sizes of candle's
//! caches.

use llm_dyno::record::{CacheType, Switch};
use llm_dyno::units::Tokens;
use llm_dyno::{EngineKind, Settings};

use crate::support::{Sandbox, distance, logits, settings, tokens};
use crate::tiny::{self, CANDLE_FAMILIES, WINDOW};

/// These cover each kind of cache: plain (llama), sliding-window (gemma3 and gpt_oss), hybrid with
/// a recurrent state (nemotron_h), and hybrid with multi-dimensional rope positions (qwen3_5).
const FAMILIES: [&str; 5] = ["llama", "gemma3", "gpt_oss", "nemotron_h", "qwen3_5"];

/// Calls `check` with a sandbox that holds `m.gguf`, for each family and layout of the cache.
fn for_every_cache(check: impl Fn(&Sandbox, &Settings, &str)) {
    // A sliding window's cache is a ring buffer. A small batch keeps it at 256 cells, so that the
    // tests make it wrap around.
    let base = Settings { n_ubatch: Tokens(64), ..settings(EngineKind::Llama) };
    let layouts = [
        ("flash attention", Settings { flash_attn: Switch::On, ..base.clone() }),
        ("transposed V", Settings { flash_attn: Switch::Off, ..base.clone() }),
        (
            "q8_0",
            Settings {
                type_k: Some(CacheType::Q8_0),
                type_v: Some(CacheType::Q8_0),
                ..base.clone()
            },
        ),
        ("two sequences", Settings { n_parallel: 2, ..base }),
    ];
    for family in FAMILIES {
        let sandbox = Sandbox::new();
        sandbox.synth(family, "F32", "m.gguf");
        for (layout, settings) in &layouts {
            check(&sandbox, settings, &format!("{family}, {layout}"));
        }
    }
}

#[test]
fn logits_after_a_rewind_are_those_of_a_fresh_fill() {
    for_every_cache(|sandbox, settings, kind| {
        let in_each_sequence = |tokens: &[u32]| tokens.repeat(settings.n_parallel as usize);
        for depth in [30, 700] {
            let mut engine = sandbox.engine("m.gguf", settings, 1400);
            engine.feed(&in_each_sequence(&tokens(depth))).unwrap();
            engine.mark().unwrap();
            let fresh = logits(engine.as_mut(), &in_each_sequence(&[11]));
            // These 600 tokens overwrite the whole ring buffer.
            let moved_on =
                logits(engine.as_mut(), &in_each_sequence(&[vec![99; 600], vec![11]].concat()));
            engine.rewind().unwrap();
            assert_eq!(engine.position().unwrap(), Tokens(depth), "{kind}");
            let gap = distance(&logits(engine.as_mut(), &in_each_sequence(&[11])), &fresh);
            // A ring buffer that has wrapped around is restored with its cells rotated. Attention
            // then sums in another order, and rounds differently.
            let is_rotated =
                depth > 256 && (kind.starts_with("gemma3") || kind.starts_with("gpt_oss"));
            assert!(gap <= if is_rotated { 1e-3 } else { 0.0 }, "{kind} at {depth}: {gap}");
            assert!(distance(&moved_on, &fresh) > 0.02, "{kind}: the cache has no effect");
        }
    });
}

#[test]
fn a_fast_fill_keeps_its_computed_tokens_and_reaches_any_depth() {
    for_every_cache(|sandbox, settings, kind| {
        let in_each_sequence = |tokens: &[u32]| tokens.repeat(settings.n_parallel as usize);
        let mut engine = sandbox.engine("m.gguf", settings, 5100);
        engine.feed(&in_each_sequence(&tokens(64))).unwrap();
        let computed = logits(engine.as_mut(), &in_each_sequence(&[11]));
        engine.fill_fast(&tokens(64), Tokens(64)).unwrap();
        let gap = distance(&logits(engine.as_mut(), &in_each_sequence(&[11])), &computed);
        assert!(gap < 5e-3, "{kind}: {gap}");

        engine.fill_fast(&tokens(64), Tokens(5000)).unwrap();
        engine.mark().unwrap();
        let deep = logits(engine.as_mut(), &in_each_sequence(&tokens(70)));
        assert_eq!(engine.position().unwrap(), Tokens(5070), "{kind}");
        engine.rewind().unwrap();
        assert!(
            distance(&logits(engine.as_mut(), &in_each_sequence(&tokens(70))), &deep) == 0.0,
            "{kind}"
        );
    });
}

/// The size of candle's cache for a tiny model after a prompt and some decode steps, worked out by
/// hand.
fn candle_cache_bytes(family: &str, model: &str, prompt: u32, steps: u32) -> u32 {
    // A token takes two layers of K and V, each with two heads of 32 values in f32.
    let token = 2 * 2 * 2 * 32 * 4;
    let trained = 2048;
    match (family, model) {
        // Gemma 3 has one KV head. One layer allocates the whole trained context in advance, and
        // the other its whole window.
        ("gemma3", _) => (trained + WINDOW) * token / 4,
        ("phi3", "m.gguf") => trained * token,
        // Qwen3's heads have 64 values. As a GGUF it keeps one cache for the prompt, and a second
        // one with 4096 positions for the decode steps.
        ("qwen3", "m.gguf") => (prompt + 4096) * 2 * token,
        ("qwen3", _) => (prompt + steps) * 2 * token,
        _ => (prompt + steps) * token,
    }
}

#[test]
fn candle_reports_the_size_of_each_cache_at_every_depth() {
    for family in CANDLE_FAMILIES {
        let sandbox = Sandbox::new();
        sandbox.synth(family, "F32", "checkpoint");
        sandbox.synth(family, "Q8_0", "m.gguf");
        let (models, depths) = match family {
            "gemma3" => (&["checkpoint"][..], [0, 16, 40]),
            _ => (&["checkpoint", "m.gguf"][..], [0, 128, 600]),
        };
        for model in models {
            let list = depths.map(|depth| depth.to_string()).join(",");
            let command =
                format!("bench -m {model} -e candle -p 8 -n 4 -d {list} -r 2 -t 1 -o json");
            let rows = sandbox.run(&command).exits(0).json();
            assert_eq!(rows.as_array().unwrap().len(), 6);
            for row in rows.as_array().unwrap() {
                let count = |field: &str| row[field].as_u64().unwrap() as u32;
                let (prompt, steps) = (count("n_depth") + count("n_prompt"), count("n_gen"));
                let expected = candle_cache_bytes(family, model, prompt, steps);
                assert_eq!(row["kv_bytes"], expected, "{family} {model}: {prompt} and {steps}");
            }
            let ran =
                sandbox.run(&format!("memory -m {model} -e candle -c 40 -t 1 -o json")).exits(0);
            let expected = candle_cache_bytes(family, model, 40, 0);
            assert_eq!(ran.column("kv_bytes"), [expected], "{family} {model}");
        }
    }
}

#[derive(Debug, PartialEq)]
struct Sizes {
    weights: u64,
    cache: u64,
}

#[test]
fn a_cache_that_has_grown_changes_neither_the_weights_nor_a_shallower_row() {
    let sandbox = Sandbox::new();
    let small = serde_json::json!({ "max_position_embeddings": 8192, "head_dim": 32, "num_attention_heads": 1, "num_key_value_heads": 1 });
    sandbox.synth_from(&tiny::merged(tiny::config("qwen3"), small), "Q8_0", "m.gguf");
    let mut engine = sandbox.engine("m.gguf", &settings(EngineKind::Candle), 4100);
    let [before, deep, after] = [8, 4100, 8].map(|length| {
        engine.feed(&tokens(length)).unwrap();
        let device = engine.memory().unwrap().unwrap().devices.remove(0);
        Sizes { weights: device.weights_bytes.unwrap().0, cache: device.kv_bytes.unwrap().0 }
    });
    // A token has two layers of K and V, each with 32 values in f32. The cache for decode steps has
    // doubled from 4096 positions, and the prompt's own cache is held beside it.
    let token = 2 * 2 * 32 * 4;
    assert_eq!(deep, Sizes { weights: before.weights, cache: (4100 + 8192) * token });
    assert_eq!(after, before);
}
