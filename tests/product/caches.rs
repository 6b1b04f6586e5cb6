//! Rewinding and fast fill on every kind of llama.cpp cache, and the sizes of candle's caches.

use llm_dyno::record::{CacheType, Switch};
use llm_dyno::units::Tokens;
use llm_dyno::{EngineKind, Settings};

use crate::support::{Sandbox, distance, logits, settings, tokens};
use crate::tiny::{self, CANDLE_FAMILIES, WINDOW};

/// Plain, sliding-window, hybrid, and hybrid with spatial positions.
const FAMILIES: [&str; 5] = ["llama", "gemma3", "gpt_oss", "nemotron_h", "qwen3_5"];

/// Calls `check` with a sandbox that holds `m.gguf`, for each family and layout of the cache.
fn for_every_cache(check: impl Fn(&Sandbox, &Settings, &str)) {
    // A small batch keeps a window's ring at 256 cells, so that it wraps.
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
        layouts.iter().for_each(|(layout, settings)| {
            check(&sandbox, settings, &format!("{family}, {layout}"))
        });
    }
}

#[test]
fn logits_after_a_rewind_are_those_of_a_fresh_fill() {
    for_every_cache(|sandbox, settings, kind| {
        let each = |tokens: &[u32]| tokens.repeat(settings.n_parallel as usize);
        for depth in [30, 700] {
            let mut engine = sandbox.engine("m.gguf", settings, 1400);
            engine.feed(&each(&tokens(depth))).unwrap();
            engine.mark().unwrap();
            let fresh = logits(engine.as_mut(), &each(&[11]));
            // Enough to overwrite a whole ring.
            let moved_on = logits(engine.as_mut(), &each(&[vec![99; 600], vec![11]].concat()));
            engine.rewind().unwrap();
            assert_eq!(engine.position().unwrap(), Tokens(depth), "{kind}");
            let gap = distance(&logits(engine.as_mut(), &each(&[11])), &fresh);
            // A ring that has wrapped comes back rotated, which changes the order of a sum.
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
        let each = |tokens: &[u32]| tokens.repeat(settings.n_parallel as usize);
        let mut engine = sandbox.engine("m.gguf", settings, 5100);
        engine.feed(&each(&tokens(64))).unwrap();
        let computed = logits(engine.as_mut(), &each(&[11]));
        engine.fill_fast(&tokens(64), Tokens(64)).unwrap();
        let gap = distance(&logits(engine.as_mut(), &each(&[11])), &computed);
        assert!(gap < 5e-3, "{kind}: {gap}");

        engine.fill_fast(&tokens(64), Tokens(5000)).unwrap();
        engine.mark().unwrap();
        let deep = logits(engine.as_mut(), &each(&tokens(70)));
        assert_eq!(engine.position().unwrap(), Tokens(5070), "{kind}");
        engine.rewind().unwrap();
        assert!(distance(&logits(engine.as_mut(), &each(&tokens(70))), &deep) == 0.0, "{kind}");
    });
}

/// What candle's cache of a tiny model holds after a prompt and some steps, worked out by hand.
fn candle_cache_bytes(family: &str, model: &str, prompt: u32, steps: u32) -> u32 {
    // Two layers, with K and V of two heads of 32 values in f32.
    let token = 2 * 2 * 2 * 32 * 4;
    let trained = 2048;
    match (family, model) {
        // One KV head. One layer allocates the trained context ahead, and the other its window.
        ("gemma3", _) => (trained + WINDOW) * token / 4,
        ("phi3", "m.gguf") => trained * token,
        // Its heads have 64 values. The prompt is held a second time, in the steps' own cache.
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

#[test]
fn a_cache_that_has_grown_changes_neither_the_weights_nor_a_shallower_row() {
    let sandbox = Sandbox::new();
    let small = serde_json::json!({ "max_position_embeddings": 8192, "head_dim": 32, "num_attention_heads": 1, "num_key_value_heads": 1 });
    sandbox.synth_from(&tiny::merged(tiny::config("qwen3"), small), "Q8_0", "m.gguf");
    let mut engine = sandbox.engine("m.gguf", &settings(EngineKind::Candle), 4100);
    let [before, deep, after] = [8, 4100, 8].map(|length| {
        engine.feed(&tokens(length)).unwrap();
        let device = engine.memory().unwrap().unwrap().devices.remove(0);
        (device.weights_bytes.unwrap().0, device.kv_bytes.unwrap().0)
    });
    let token = 2 * 2 * 32 * 4;
    assert_eq!(deep, (before.0, (4100 + 8192) * token));
    assert_eq!(after, before);
}
