//! Rewinding and fast fill, on every kind of llama.cpp cache.

use llm_dyno::record::{CacheType, Switch};
use llm_dyno::units::Tokens;
use llm_dyno::{EngineKind, Settings};

use crate::support::{Sandbox, distance, logits, settings, tokens};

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
