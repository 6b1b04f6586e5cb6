//! Tests of `run`: its requests, their inputs, and the checks on each reply.

use llm_dyno::EngineKind;
use llm_dyno::record::Record;
use llm_dyno::units::Sha256;
use serde_json::{Value, json};

use crate::support::{self, Sandbox};
use crate::tiny::merged;

const RUN: &str = "run -m m.gguf -t 1 -o json --no-warmup";

/// A config in the benchmark-result format, for `--config`.
pub fn config() -> Value {
    json!({
        "schema_version": "benchmark-config-1.0", "server": { "base_uri": "none" },
        "run": { "warmup_runs": 1, "measured_repetitions": 2 },
        "inputs": { "prompt_suite": "p/s.json", "model_manifest": "e/m.json" },
        "configuration": { "context_size": 512, "device": "CUDA0", "threads": 1, "kv_cache_k_type": "q8_0", "cache_ram_mib": 0 },
    })
}

/// A prompt suite in the benchmark-result format, with these keys added to its workload.
pub fn suite(workload: Value) -> Value {
    json!({
        "schema_version": "1.0", "suite_id": "trial",
        "settings": { "max_tokens": 8, "temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.0, "seed": 42, "thinking": false },
        "workload": merged(json!({ "system": "Be brief.", "user": "Count." }), workload),
    })
}

#[test]
fn a_greedy_reply_is_the_engines_own_on_both_engines() {
    let sandbox = Sandbox::new();
    sandbox.synth("mistral", "F32", "m");
    sandbox.run("quantize -m m --quant F32 --out m.gguf").exits(0);
    let flags = "--prompt hello -n 32 -r 1 -t 1 -o json";
    let prompt = sandbox.run(&format!("run -m m.gguf {flags} --dry-run")).exits(0).json();
    assert_eq!(prompt[0]["text"], "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n");

    let tokens: Vec<u32> = serde_json::from_value(prompt[0]["tokens"].clone()).unwrap();
    let mut engine = sandbox.engine("m.gguf", &support::settings(EngineKind::Llama), 256);
    let tokenizer = tokenizers::Tokenizer::from_file(sandbox.path("m/tokenizer.json")).unwrap();
    let expected = tokenizer.decode(&support::greedy(engine.as_mut(), &tokens), false).unwrap();
    for model in ["m.gguf", "m"] {
        let run = &sandbox.run(&format!("run -m {model} {flags}")).exits(0).json()[0];
        let text = run["text"].as_str().unwrap();
        assert_eq!(text.trim_end_matches('\u{FFFD}'), expected.trim_end_matches('\u{FFFD}'));
        assert_eq!(run["text_sha256"], Sha256::of(text).to_string());
        assert_eq!((&run["output_tokens"], &run["finish_reason"]), (&json!(32), &json!("length")));
        assert_eq!(run["prompt_tokens"], tokens.len());
    }
}

#[test]
fn runs_are_cold_unless_a_prefix_is_cached_and_then_give_the_same_text() {
    let sandbox = Sandbox::new();
    sandbox.synth("qwen3_5", "F32", "m.gguf");
    let run = |flags: &str| sandbox.run(&format!("{RUN} -n 8 -r 2 {flags}")).exits(0);
    let (cold, part, all) = (run(""), run("--cached-prefix 20"), run("--cached-prefix"));
    let prompt = cold.json()[0]["prompt_tokens"].as_u64().unwrap();
    assert_eq!(cold.column("cached_tokens"), [0, 0]);
    assert_eq!(part.column("cached_tokens"), [20, 20]);
    assert_eq!(all.column("cached_tokens"), [prompt - 1; 2]);
    assert_eq!(cold.column("text"), part.column("text"));

    let second = &part.json()[1];
    let seconds = second["costs"]["prefill_ns"].as_f64().unwrap() / 1e9;
    let computed = second["prefill_tok_s"].as_f64().unwrap() * seconds;
    assert!((computed - (prompt - 20) as f64).abs() < 1e-6);
}

#[test]
fn each_of_several_streams_gets_the_reply_of_its_own_seed() {
    let sandbox = Sandbox::new();
    sandbox.synth("llama", "F32", "m");
    // The strings differ in length, so that the streams end at different times. The small batch
    // splits the prompts.
    sandbox.write("s.json", json!({ "enum": ["a", "bcdefghijk", "lmnopqrstuvwxyz"] }).to_string());
    for engine in ["-e llama -b 32", "-e candle"] {
        let run = |flags: &str| {
            let common = "-t 1 -o json -r 1 --no-warmup --temp 2 --json-schema s.json";
            sandbox.run(&format!("run -m m {engine} {common} {flags}")).exits(0).json()[0].clone()
        };
        let together = run("-np 4 --seed 1");
        let streams = together["streams"].as_array().unwrap();
        assert!(
            streams.iter().any(|stream| stream["output_tokens"] != streams[0]["output_tokens"])
        );
        // The seeds of a request's streams lie 1,000,003 apart.
        for (stream, index) in streams.iter().zip(0..) {
            assert_eq!(stream["text"], run(&format!("--seed {}", 1 + index * 1_000_003))["text"]);
        }
    }
}

#[test]
fn output_under_a_schema_is_valid_or_cut_off_or_fails_the_run() {
    let sandbox = Sandbox::with_model();
    let schema = json!({
        "type": "object", "required": ["n", "tag"], "additionalProperties": false,
        "properties": { "n": { "type": "integer", "minimum": 1, "maximum": 99 }, "tag": { "enum": ["é€😀", "b"] } },
    });
    sandbox.write("s.json", schema.to_string());
    let run = |flags: &str| sandbox.run(&format!("{RUN} --json-schema s.json --temp 1 {flags}"));
    let whole = run("-r 20 -n 200").exits(0);
    assert_eq!(whole.column("schema_result"), ["valid"; 20]);
    // This vocabulary spells such characters a byte at a time.
    assert!(whole.column("text").iter().any(|text| text.as_str().unwrap().contains("é€😀")));
    assert!(whole.json()[0]["grammar_ms"].as_f64().unwrap() > 0.0);
    assert_eq!(run("-r 1 -n 3").exits(0).column("schema_result"), ["cut off"]);

    // The grammar ignores `not`, and the validator does not.
    sandbox.write("s.json", json!({ "enum": [1], "not": { "const": 1 } }).to_string());
    assert_eq!(run("-r 1").exits(1).column("schema_result"), ["invalid"]);
}

#[test]
fn a_failed_check_names_itself_and_leaves_the_statistics() {
    let sandbox = Sandbox::with_model();
    let acceptance = json!({ "expected_finish_reason": "stop", "minimum_prompt_tokens": 1, "maximum_prompt_tokens": 2 });
    sandbox.write("s.json", suite(json!({ "acceptance": acceptance })).to_string());
    let ran = sandbox.run(&format!("{RUN} --suite s.json -r 1")).exits(1);
    let run = &ran.json()[0];
    assert!(["finish reason", "prompt range"].iter().all(|name| ran.stderr.contains(name)));
    assert_eq!((&run["status"], &run["summary"]["decode_tok_s"]), (&json!("failed"), &Value::Null));
}

#[test]
fn a_config_runs_with_its_suite_its_model_and_overrides() {
    let sandbox = Sandbox::with_model();
    let context = json!({ "generator": "numbered-records-v1", "record_count": 2 });
    sandbox.write("p/s.json", suite(json!({ "synthetic_context": context })).to_string());
    sandbox.write("c/c.json", config().to_string());
    let manifest = |bytes: &[u8]| {
        let manifest = json!({
            "repository": "a/b", "repository_commit": "0".repeat(40), "filename": "m.gguf",
            "relative_local_path": "m.gguf", "sha256": Sha256::of(bytes), "size_bytes": bytes.len(),
        });
        sandbox.write("e/m.json", manifest.to_string());
    };
    manifest(b"other");
    sandbox.run("run --config c/c.json -dev none").refuses(&["does not match"]);
    manifest(&sandbox.read("m.gguf"));
    sandbox.run("run --config c/c.json").refuses(&["CUDA0"]);

    let ran = sandbox.run("run --config c/c.json -dev none -o json").exits(0);
    assert!(ran.stderr.contains("server, cache_ram_mib"), "{}", ran.stderr);
    let words = "amber cedar delta frost harbor juniper lunar meadow quartz river summit violet";
    let user = format!("Record 00001: {words}.\nRecord 00002: {words}.\n\nCount.");
    assert_eq!(ran.column("user_sha256"), [&*Sha256::of(user).to_string(); 2]);
    assert_eq!(
        (ran.column("type_k"), ran.column("seed")),
        (vec![json!("q8_0"); 2], vec![json!(42); 2])
    );

    let record = Record::read(&sandbox.files("results")[0]).unwrap();
    let warm_ups = record.series[0].runs.iter().map(|run| run.is_warm_up);
    assert_eq!(Vec::from_iter(warm_ups), [true, false, false]);
    assert!(record.rows.iter().all(|row| !row.telemetry.is_empty()));
}

#[test]
fn a_prompt_stays_as_typed_and_out_of_the_record() {
    let sandbox = Sandbox::with_model();
    sandbox.write("p.txt", "\u{FEFF}--a_secret \r\n-fa\r\n\r\n");
    let mut typed = sandbox.command(&format!("{RUN} -n 2 -r 1 -f p.txt"));
    let ran = support::Ran::from(typed.args(["--prompt", "--a_secret\n-fa"]).output().unwrap());
    assert_eq!(
        ran.exits(0).column("user_sha256"),
        [&*Sha256::of("--a_secret\n-fa").to_string(); 2]
    );
    assert!(!std::fs::read_to_string(&sandbox.files("results")[0]).unwrap().contains("secret"));
}

#[test]
fn a_request_that_cannot_run_is_refused_with_its_cause() {
    let sandbox = Sandbox::with_model();
    sandbox.synth("llama", "F32", "bare");
    sandbox.write("bare/tokenizer_config.json", "{}");
    for (name, content) in [
        ("empty.txt", " \n".to_owned()),
        ("long.txt", "1 ".repeat(2000)),
        ("t.jinja", "{% if %}".into()),
        ("cut.json", "{\"type\":".into()),
        ("odd.json", json!({ "type": "colour" }).to_string()),
        ("far.json", json!({ "$ref": "other.json" }).to_string()),
        ("twice.json", suite(json!({})).to_string().replace("\"seed\"", "\"seed\":1,\"seed\"")),
    ] {
        sandbox.write(name, content);
    }
    for (flags, cause) in [
        ("-f empty.txt", "the prompt is empty"),
        ("-f long.txt", "trained context of 2048"),
        ("-c 64", "exceed the context of 64"),
        ("--chat-template t.jinja", "chat template fails"),
        ("-m bare", "no chat template"),
        ("--json-schema cut.json", "cut.json"),
        ("--json-schema odd.json", "schema is not valid"),
        ("--json-schema far.json", "schema is not valid"),
        ("--suite odd.json", "not a prompt suite"),
        ("--suite twice.json", "duplicate field"),
        ("--top-k 5", "need --temp"),
        ("-n 0", "at least 1"),
    ] {
        sandbox.run(&format!("{RUN} {flags}")).refuses(&[cause]);
    }
    sandbox.run("run -m bare --raw -n 2 -r 1 -t 1").exits(0);
}
