//! Tests that speculative decoding changes only the time of a reply, and never its text.

use serde_json::{Value, json};

use crate::support::Sandbox;
use crate::tiny::{config, merged};

const RUN: &str = "run -m m.gguf -t 1 -o json -r 2 --no-warmup -n 96";

fn count(run: &Value, field: &str) -> u64 {
    run[field].as_u64().unwrap()
}

/// Asserts that the text equals that of plain decoding, or first differs where two tokens nearly
/// tie.
#[track_caller]
fn assert_same_text(run: &Value) {
    let is_near_tie = run["first_difference_logit_gap"].as_f64().is_some_and(|gap| gap < 0.01);
    assert!(run["text_identical"] == true || is_near_tie, "{run:#}");
}

#[test]
fn rejected_drafts_leave_no_trace_in_any_kind_of_cache() {
    for family in ["llama", "gemma3", "qwen3_5", "nemotron_h"] {
        let sandbox = Sandbox::new();
        sandbox.synth(family, "F32", "m.gguf");
        // A sampled reply depends on every logit, and often rejects a greedy draft.
        let exact = "--temp 1 --top-k 3 -ctk f32 -ctv f32 -fa 0";
        let flags = format!("{RUN} {exact} --speculate draft,ngram --draft-model m.gguf");
        let ran = sandbox.run(&flags).exits(0);
        assert_eq!(ran.column("speculate"), ["draft", "draft", "ngram", "ngram"]);
        let runs = ran.json();
        assert_eq!(ran.column("text_identical"), [true; 4], "{family}");
        let (drafted, accepted) =
            (count(&runs[0], "drafted_tokens"), count(&runs[0], "accepted_tokens"));
        assert!(0 < accepted && accepted < drafted, "{family}: {accepted} of {drafted}");
        assert_eq!(runs[0]["acceptance_meaningless"], true);
        assert!(runs[0]["speedup_ci_low"].is_f64());
    }
}

#[test]
fn a_model_that_drafts_for_itself_is_right() {
    for family in ["mistral", "qwen3_5"] {
        let sandbox = Sandbox::new();
        sandbox.synth(family, "F32", "m.gguf");
        let runs =
            sandbox.run(&format!("{RUN} --draft-model m.gguf --cached-prefix 9")).exits(0).json();
        assert!(runs[1]["draft_acceptance_rate"].as_f64().unwrap() > 0.95, "{family}");
    }
}

#[test]
fn ngram_drafts_are_accepted_by_a_model_that_repeats_itself() {
    // With random weights and the embeddings as the output head, each token predicts itself.
    let runs = Sandbox::with_model().run(&format!("{RUN} --speculate ngram")).exits(0).json();
    assert_same_text(&runs[0]);
    assert!(count(&runs[0], "accepted_tokens") > 48);
}

#[test]
fn mtp_heads_draft_in_hybrid_models() {
    for family in ["qwen3_5", "nemotron_h_moe"] {
        let sandbox = Sandbox::new();
        sandbox.synth(family, "F32", "m.gguf");
        for run in
            sandbox.run(&format!("{RUN} --speculate mtp -b 32")).exits(0).json().as_array().unwrap()
        {
            assert_same_text(run);
            assert!(count(run, "drafted_tokens") >= count(run, "output_tokens"), "{family}");
        }
    }
}

#[test]
fn speculation_that_cannot_work_is_refused() {
    let sandbox = Sandbox::with_model();
    sandbox.synth_from(&merged(config("llama"), json!({ "vocab_size": 1024 })), "Q8_0", "d.gguf");
    for (flags, causes) in [
        ("--speculate mtp", &["m.gguf", "no MTP heads"][..]),
        ("--draft-model d.gguf", &["d.gguf", "vocabulary"]),
        ("--speculate draft", &["--draft-model"]),
        ("--speculate ngram -e candle", &["-e llama"]),
        ("--speculate ngram -np 2", &["one stream"]),
    ] {
        sandbox.run(&format!("{RUN} {flags}")).refuses(causes);
    }
}
