//! Tests of `compare` and `tune`. A verdict is asserted only where the rates are so far apart that
//! a busy machine cannot change it.

use std::rc::Rc;
use std::time::Duration;

use llm_dyno::internals::{Engine, Fake, Loader, compare_live, tune_text};
use llm_dyno::record::{Fate, Memory, Record, Row, Rules};
use llm_dyno::stats::{Ratio, Verdict};
use llm_dyno::study::{Case, CompareStudy, Runner, TuneStudy};
use llm_dyno::units::{Nanos, Tokens};
use llm_dyno::worker::Placement;
use llm_dyno::{EngineKind, Settings, Test};
use serde_json::{Value, json};

use crate::fidelity::edit_gguf;
use crate::support::Sandbox;
use crate::tiny::{config, merged};

const QUICK: &str = "-t 1 -p 0 -n 8 -r 2 -o json";

/// Loads a fake engine whose step takes 10 ms times the thread count, so more threads are slower.
/// With four threads it fails to open.
struct Slow;

impl Loader for Slow {
    fn check(&mut self) -> llm_dyno::Result<()> {
        Ok(())
    }

    fn forecast(&mut self, _: &Settings, _: Test) -> llm_dyno::Result<Option<Memory>> {
        Ok(None)
    }

    fn open(&mut self, settings: &Settings, capacity: Tokens) -> llm_dyno::Result<Box<dyn Engine>> {
        let largest = (settings.n_threads == 4).then_some(Tokens::ZERO);
        let pause = Duration::from_millis(10) * settings.n_threads;
        Fake { pause, largest, ..Fake::default() }.open(settings, capacity)
    }
}

fn slow_cases(sandbox: &Sandbox, threads: &[u32]) -> (Vec<Case>, Runner) {
    let case = |&n_threads| Case {
        model: sandbox.model("m.gguf"),
        settings: Settings { n_threads, ..Settings::new(EngineKind::Llama) },
    };
    let placement = Placement::InProcess(Rc::new(|_, _| Box::new(Slow)));
    (threads.iter().map(case).collect(), Runner { placement, ..Runner::default() })
}

/// Asserts that the ratio lies within the range of the ratios of single turns, and is above 2.
/// `fast` pauses for at most an eighth as long as `slow`, so it stays far ahead even on a busy
/// machine.
#[track_caller]
fn assert_is_ratio_of_rounds(ratio: Ratio, fast: &Row, slow: &Row) {
    let mut lowest = f64::MAX;
    let mut highest = f64::MIN;
    for (fast_turn, slow_turn) in fast.passes.concat().iter().zip(slow.passes.concat()) {
        let of_turn = slow_turn.time_ns.seconds() / fast_turn.time_ns.seconds();
        lowest = lowest.min(of_turn);
        highest = highest.max(of_turn);
    }
    assert!((lowest..=highest).contains(&ratio.value), "{ratio:?} of {lowest} to {highest}");
    assert!(ratio.value > 2.0, "{ratio:?}");
}

#[test]
fn the_ratio_is_the_variants_rate_over_the_first_and_a_failure_has_none() {
    let sandbox = Sandbox::with_model();
    let (cases, runner) = slow_cases(&sandbox, &[8, 1, 4]);
    let study = CompareStudy { rounds: Some(2), ..CompareStudy::new(vec![Test::decode(8)]) };
    let record = study.run(&cases, &runner, &[], &mut |_| {}).unwrap();
    let findings = compare_live(&record);
    assert_is_ratio_of_rounds(findings.all[0].ratio.unwrap(), &record.rows[1], &record.rows[0]);
    assert!(findings.all[1].ratio.is_none());
    assert_eq!(findings.regressions(0.03), ["#3 (threads 4) at tg8 has no rate to compare"]);

    // Both sides timed the same tokens, in turns.
    let [first, second] = [0, 1].map(|row| record.rows[row].passes.concat());
    assert!(first.iter().map(|sample| sample.tokens).eq(second.iter().map(|sample| sample.tokens)));
    assert!(first[1].at_ns > second[0].at_ns && second[1].at_ns > first[0].at_ns);
}

#[test]
fn tuning_drops_the_slow_and_the_failing_and_confirms_on_fresh_samples() {
    let sandbox = Sandbox::with_model();
    let (cases, runner) = slow_cases(&sandbox, &[16, 4, 1, 8, 1, 9]);
    let study = TuneStudy { budget: Nanos::ZERO, ..TuneStudy::new(vec![Test::decode(8)]) };
    let record = study.run(&cases[..5], &cases[5], &runner, &[]).unwrap();
    let tuning = &record.tunings[0];
    let fates = Vec::from_iter(tuning.candidates.iter().map(|candidate| candidate.fate));
    assert!(
        matches!(fates[..], [Fate::Slower(_), Fate::Failed, Fate::Finalist(5), _, Fate::SameAs(2)]),
        "{fates:?}"
    );
    let (best, defaults) = (&record.rows[5], &record.rows[tuning.defaults]);
    assert_eq!((best.settings.n_threads, defaults.settings.n_threads), (1, 9));
    assert_is_ratio_of_rounds(tuning.gain(&record).unwrap(), best, defaults);
    assert!(tune_text(&record).contains("failed: no room"));
}

#[test]
fn tune_picks_a_grid_around_the_flags_that_are_given() {
    let sandbox = Sandbox::with_model();
    let tuned =
        sandbox.run("tune -m m.gguf -t 1 -ctk q8_0 -p 256 -n 4 --budget 0 -o json").exits(0).json();
    let candidates = tuned["candidates"].as_array().unwrap();
    assert!(candidates.iter().all(|row| row["n_threads"] == 1 && row["type_k"] == "q8_0"));
    assert!(
        candidates.iter().any(|row| row["n_ubatch"] == 128)
            && candidates.iter().any(|row| row["flash_attn"] == 0)
    );
    assert_eq!(candidates.iter().filter(|row| row["standing"] == "best").count(), 2);
    assert!(tuned["best"]["avg_ts"].is_f64() && tuned["best"]["n_gen"] == 4);
    let flags = tuned["tests"][0]["llama_cpp_flags"].as_str().unwrap();
    assert!(flags.starts_with("-tb 1 -b 2048 -ub ") && flags.contains("-ctk q8_0"), "{flags}");
    assert_eq!(Record::read(&sandbox.files("results")[0]).unwrap().tunings.len(), 2);
}

#[cfg(unix)]
#[test]
fn another_binary_takes_turns_unless_its_protocol_differs() {
    use std::os::unix::fs::PermissionsExt;
    let sandbox = Sandbox::with_model();
    let with =
        |program: &str| sandbox.run(&format!("compare -m m.gguf {QUICK} --with-binary {program}"));
    let ran = with(&format!("{} -fa 0,1", env!("CARGO_BIN_EXE_llm-dyno"))).exits(0);
    let sides = |side| Vec::from_iter(ran.column(side).iter().map(|row| row["flash_attn"].clone()));
    assert!(sides("a") == [0, 1] && sides("b") == [0, 1]);
    assert!(ran.json()[0]["ratio_ci_low"].is_f64() && ran.stderr.contains("the other binary"));

    // This script passes for an older build, by changing the protocol number in the first message.
    let older =
        r#"read -r hello; { echo "$hello" | sed 's/"protocol":[0-9]*/"protocol":0/'; cat; } | "#;
    sandbox.write("old", format!("#!/bin/sh\n{older}{} worker\n", env!("CARGO_BIN_EXE_llm-dyno")));
    std::fs::set_permissions(sandbox.path("old"), PermissionsExt::from_mode(0o755)).unwrap();
    with("old").refuses(&["old", "protocol"]);
    sandbox.run(&format!("compare -m m.gguf {QUICK}")).refuses(&["nothing to compare"]);
}

#[test]
fn without_a_number_of_rounds_it_stops_at_the_first_narrow_verdict() {
    let sandbox = Sandbox::with_model();
    let deep = merged(config("llama"), json!({ "num_hidden_layers": 24 }));
    sandbox.synth_from(&deep, "Q8_0", "deep.gguf");
    let ran = sandbox.run("compare -m m.gguf,deep.gguf -t 1 -p 0 -n 8 -o json").exits(0);
    assert_eq!(ran.column("verdict"), ["slower"]);

    let record = Record::read(&sandbox.files("results")[0]).unwrap();
    let rules = record.comparison.as_ref().unwrap().rules[0];
    let rounds = record.rows[1].passes.len();
    assert!(rules.stops_early && ran.column("rounds") == [rounds]);
    for earlier in 1..rounds {
        let truncated = |row: &Row| Row { passes: row.passes[..earlier].to_vec(), ..row.clone() };
        let rules = Rules { last_round: None, ..rules };
        let ratio = rules.ratio(&truncated(&record.rows[1]), &truncated(&record.rows[0])).unwrap();
        let is_narrow = ratio.interval.is_some_and(|(low, high)| high / low <= 1.1);
        let has_verdict = ratio.verdict(rules.margin) != Verdict::Inconclusive;
        assert!(!(is_narrow && has_verdict), "it went on after round {earlier} of {rounds}");
    }
}

#[test]
fn a_spent_budget_still_allows_five_rounds() {
    let sandbox = Sandbox::with_model();
    // Without a margin, two equal sides never get the verdict `same`.
    let flags = "-t 1,1 -p 0 -n 8 --budget 0 --margin 0% -o json";
    let ran = sandbox.run(&format!("compare -m m.gguf {flags}")).exits(0);
    let rules = Record::read(&sandbox.files("results")[0]).unwrap().comparison.unwrap().rules[0];
    // Only a false alarm, which has a chance below 1 in 300, could end it sooner.
    if ran.column("verdict") == ["inconclusive"] {
        assert_eq!((ran.column("rounds"), rules.last_round), (vec![json!(5)], Some(5)));
    } else {
        assert!(ran.json()[0]["rounds"].as_u64() <= Some(5));
    }
}

#[cfg(unix)]
#[test]
fn a_gate_against_an_old_binary_fails_only_if_this_one_is_slower() {
    use std::os::unix::fs::PermissionsExt;
    let sandbox = Sandbox::with_model();
    // This script passes for a slower build: it appends 00 to each time that the worker reports.
    let slowed = r#"while read -r line; do printf '%s\n' "$line" | sed 's/\(\["decode",[0-9]*,[0-9]*\)/\100/'; done"#;
    let binary = env!("CARGO_BIN_EXE_llm-dyno");
    sandbox.write("slow", format!("#!/bin/sh\n{binary} worker | {slowed}\n"));
    std::fs::set_permissions(sandbox.path("slow"), PermissionsExt::from_mode(0o755)).unwrap();
    let gate = "compare -m m.gguf -t 1 -p 0 -n 8 -r 6 --fail-if-slower 3% -o json";

    let upgrade = sandbox.run(&format!("{gate} --baseline-binary slow --results first")).exits(0);
    assert_eq!(upgrade.column("verdict"), ["faster"]);
    let rows = Record::read(&sandbox.files("first")[0]).unwrap().rows;
    assert!(rows[0].build.is_some() && rows[1].build.is_none());
    assert_eq!(
        sandbox.run(&format!("{gate} --with-binary slow")).exits(1).column("verdict"),
        ["slower"]
    );
    sandbox
        .run(&format!("{gate} --with-binary slow --baseline-binary slow"))
        .refuses(&["--with-binary"]);
}

#[test]
fn quality_gives_both_engines_the_bos_token() {
    use candle_core::quantized::gguf_file::Value as Key;
    let sandbox = Sandbox::new();
    sandbox.synth("mistral", "F32", "plain.gguf");
    let quality = |engines: &str| {
        let flags = format!("-e {engines} --quality -c 16 --chunks 4");
        sandbox.run(&format!("compare -m m.gguf {QUICK} {flags}")).exits(0).json()[0].take()
    };
    let mut perplexities = Vec::new();
    for wants_bos in [false, true] {
        edit_gguf(&sandbox, &[("tokenizer.ggml.add_bos_token", Key::Bool(wants_bos))], &[]);
        for found in [quality("llama,candle"), quality("candle,llama")] {
            assert!(found["kl_divergence"].as_f64().unwrap() < 1e-5, "{found}");
            perplexities.push(found["perplexity"].as_f64().unwrap());
        }
    }
    // The BOS token changes the predictions, so the engines could not have agreed by both ignoring
    // it.
    assert!((perplexities[0] / perplexities[2] - 1.0).abs() > 1e-3, "{perplexities:?}");
}

#[test]
fn quality_is_perfect_against_itself_and_needs_one_vocabulary() {
    let sandbox = Sandbox::new();
    sandbox.synth("mistral", "F32", "m.gguf");
    sandbox.run("quantize -m m.gguf --quant Q4_0 --out q.gguf").exits(0);
    let compare =
        |flags: &str| sandbox.run(&format!("compare {QUICK} {flags} --quality -c 64 --chunks 3"));
    let found = compare("-m m.gguf,m.gguf,q.gguf -ub 16").exits(0).json();
    assert_eq!(
        (&found[0]["kl_divergence"], &found[0]["top_token_agreement"]),
        (&json!(0.0), &json!(1.0))
    );
    assert_eq!(
        (&found[0]["perplexity"], &found[0]["scored_tokens"]),
        (&found[0]["a"]["perplexity"], &json!(3 * 31))
    );
    let divergence = |found: &Value| found["kl_divergence"].as_f64().unwrap();
    assert!(divergence(&found[1]) > 1e-4);
    // candle is fed one token at a time, and must still score the same positions as llama.cpp.
    assert!(divergence(&compare("-m m.gguf -e llama,candle").exits(0).json()[0]) < 1e-5);

    sandbox.synth_from(&merged(config("mistral"), json!({ "vocab_size": 640 })), "F32", "v.gguf");
    compare("-m m.gguf,v.gguf").refuses(&["v.gguf", "vocabulary"]);
    sandbox.write("t.txt", "Too short.");
    sandbox
        .run(&format!("compare -m m.gguf,q.gguf {QUICK} --quality t.txt"))
        .refuses(&["fewer than"]);
}

#[test]
fn saved_rows_are_matched_by_model_and_settings_and_gate_a_regression() {
    let sandbox = Sandbox::with_model();
    let row = |threads: u32, rate: f64, more: Value| {
        let samples = [0.999, 1.0, 1.001, 1.0, 1.0].map(|noise| noise * rate);
        let row = json!({
            "build_commit": "a", "model_type": "x|y", "model_size": 9, "model_n_params": 9, "n_threads": threads,
            "flash_attn": true, "n_gpu_layers": 99, "n_prompt": 0, "n_gen": 8, "avg_ts": rate, "samples_ts": samples,
        });
        merged(row, more)
    };
    let newer = json!({ "build_commit": "b", "flash_attn": 1, "n_gpu_layers": -1, "n_depth": 0 });
    sandbox
        .write("a.json", json!([row(1, 100.0, json!({})), row(2, 200.0, json!({}))]).to_string());
    sandbox.write(
        "b.jsonl",
        format!("{}\r\n{}\r\n", row(2, 190.0, newer.clone()), row(1, 100.0, newer)),
    );
    let ran = sandbox.run("compare a.json b.jsonl --drift 1% -o json").exits(0);
    assert_eq!(ran.column("verdict"), ["slower", "same"]);
    assert!((ran.json()[0]["ratio"].as_f64().unwrap() - 0.95).abs() < 1e-9);
    assert!(ran.stderr.contains("build_commit") && ran.stderr.contains("drift"));
    assert!(
        sandbox
            .run("compare a.json b.jsonl --drift 1% --fail-if-slower 3%")
            .exits(1)
            .stdout
            .contains(r"x\|y")
    );
    sandbox.run("compare a.json b.jsonl --drift 1% --fail-if-slower 6%").exits(0);

    sandbox.write("c.json", json!([row(1, 100.0, json!({}))]).to_string());
    assert!(
        sandbox
            .run("compare a.json c.json --fail-if-slower 3%")
            .exits(1)
            .stderr
            .contains("lacks 1")
    );
    sandbox.write("c.json", json!([row(3, 1.0, json!({}))]).to_string());
    sandbox
        .run("compare a.json c.json --fail-if-slower 3%")
        .refuses(&["no row of c.json", "n_threads"]);
    sandbox.write("c.json", "[]");
    sandbox.run("compare a.json c.json").refuses(&["no rows"]);
    sandbox.run("compare a.json config.json").refuses(&["config.json", "not a speed result"]);

    let printed = sandbox.run(&format!("bench -m m.gguf {QUICK} --results r")).exits(0).stdout;
    sandbox.write("d.json", printed);
    let record = sandbox.files("r")[0].display().to_string();
    assert_eq!(
        sandbox.run(&format!("compare {record} d.json -o json")).exits(0).column("ratio"),
        [1.0]
    );
}
