//! Tests that `-hf` picks the same file, cache and server as llama.cpp, and downloads no weights
//! that cannot be used.

use serde_json::{Value, json};

use crate::mock_hub::{COMMIT, MockHub, TOKEN, WEIGHTS, connect, gguf_repository};
use crate::support::Sandbox;
use crate::tiny;

fn pulled_file(sandbox: &Sandbox, arguments: &str) -> Value {
    let pulled = sandbox.run(&format!("pull {arguments} -o json")).exits(0).json();
    pulled["manifest"]["files"][0]["path"].clone()
}

#[test]
fn the_file_is_the_one_that_llama_cpp_picks() {
    let weights = Sandbox::with_model().read("m.gguf");
    let cases: [(&[&str], &str, &str); 7] = [
        (&["m-F16.gguf", "m-Q8_0.gguf", "m-q4_k_m.gguf"], "", "m-q4_k_m.gguf"),
        (&["m-F16.gguf", "m-Q4_0.gguf", "m-Q8_0.gguf"], "", "m-Q8_0.gguf"),
        (&["a-mmproj-Q8_0.gguf", "m-Q2_K.gguf", "m-Q6_K.gguf"], "", "m-Q2_K.gguf"),
        (&["config.json", "model.safetensors", "sub/m-F16.gguf"], "", "sub/m-F16.gguf"),
        (&["1b-Q4_K_M.gguf", "3b-Q4_K_M.gguf"], "", "1b-Q4_K_M.gguf"),
        (&["1b-Q4_K_M.gguf", "3b-Q4_K_M.gguf"], ":3B", "3b-Q4_K_M.gguf"),
        (&["m-Q4_0.gguf", "m.i1-Q4_0.gguf"], ":i1-Q4_0", "m.i1-Q4_0.gguf"),
    ];
    for (names, tag, expected) in cases {
        let sandbox = Sandbox::new();
        for name in names {
            sandbox.write(&format!("repo/{name}"), &weights);
        }
        let (sandbox, _hub) = connect(sandbox, "repo");
        assert_eq!(pulled_file(&sandbox, &format!("o/r{tag}")), expected);
        // Without llm-dyno's own cache, this looks like a download that llama.cpp made.
        std::fs::remove_dir_all(sandbox.path("cache")).unwrap();
        assert_eq!(pulled_file(&sandbox, &format!("o/r{tag} --offline")), expected);
    }
}

#[test]
fn a_fallback_is_announced_and_a_named_quant_has_none() {
    let sandbox = Sandbox::with_model();
    sandbox.write("repo/m-BF16.gguf", sandbox.read("m.gguf"));
    let (sandbox, _hub) = connect(sandbox, "repo");
    assert!(sandbox.run("pull o/r").exits(0).stderr.contains("no Q4_K_M; using m-BF16.gguf"));
    sandbox.run("pull o/r:Q4_K_M").refuses(&["no Q4_K_M"]);
    sandbox.run("pull o/r:F16").refuses(&["no F16, only BF16"]);
}

#[test]
fn a_repository_without_main_gives_its_first_branch() {
    let (sandbox, hub) = gguf_repository();
    hub.state.lock().unwrap().branch = "master";
    assert_eq!(pulled_file(&sandbox, "o/r"), WEIGHTS);
    assert_eq!(sandbox.read("hf/hub/models--o--r/refs/master"), COMMIT.as_bytes());
    assert_eq!(pulled_file(&sandbox, "o/r --offline"), WEIGHTS);
    sandbox.run("pull o/r@main").refuses(&["404"]);
}

#[test]
fn llama_cache_gets_new_downloads_and_hides_no_earlier_one() {
    let (mut sandbox, hub) = gguf_repository();
    sandbox.run("pull o/r:Q8_0 --out earlier.json").exits(0);
    sandbox.variables.push(("LLAMA_CACHE", sandbox.path("llama").display().to_string()));
    let pulled = sandbox.run("pull o/r --out later.json -o json").exits(0).json();
    assert_eq!(pulled["manifest"]["origin"]["revision"], COMMIT);
    assert!(sandbox.path(&format!("llama/models--o--r/snapshots/{COMMIT}/{WEIGHTS}")).is_file());
    assert!(!sandbox.path(&format!("hf/hub/models--o--r/snapshots/{COMMIT}/{WEIGHTS}")).exists());
    sandbox.run("verify earlier.json later.json").exits(0);

    hub.requests();
    sandbox.run("pull o/r:Q8_0").exits(0);
    assert!(hub.requests().iter().all(|request| request.contains("/api/")));
    sandbox.variables.push(("LLAMA_ARG_OFFLINE", "1".into()));
    sandbox.run("pull o/r").exits(0);
    sandbox.run("pull o/r:Q8_0").exits(0);
    assert!(hub.requests().is_empty());
}

#[test]
fn an_empty_variable_counts_as_unset() {
    let (mut sandbox, _hub) = gguf_repository();
    for name in ["LLAMA_CACHE", "HF_HUB_CACHE", "MODEL_ENDPOINT"] {
        sandbox.variables.push((name, String::new()));
    }
    sandbox.run("pull o/r").exits(0);
    assert!(sandbox.path(&format!("hf/hub/models--o--r/snapshots/{COMMIT}/{WEIGHTS}")).is_file());
}

#[test]
fn model_endpoint_is_asked_and_gets_only_a_token_that_was_given_for_it() {
    let (mut sandbox, hub) = gguf_repository();
    let other = MockHub::serving(hub.state.lock().unwrap().files.clone());
    sandbox.write("hf/token", "hf_stored");
    sandbox.variables.push(("MODEL_ENDPOINT", format!("{}/", other.address)));
    sandbox.run("pull o/r").exits(0);
    let seen = other.requests().join("\n");
    assert!(seen.contains("/resolve/") && !seen.contains("authorization"), "{seen}");
    sandbox.run("pull o/r:Q8_0 -hft its_own").exits(0);
    assert!(other.requests().iter().all(|request| request.contains("bearer its_own")));
    assert!(hub.requests().is_empty());

    sandbox.variables.push(("MODEL_ENDPOINT", hub.address.clone()));
    sandbox.run("pull o/r").exits(0);
    assert!(hub.requests()[0].contains(TOKEN));
    sandbox.variables.push(("MODEL_ENDPOINT", "no address".into()));
    sandbox.run("pull o/r").refuses(&["MODEL_ENDPOINT"]);
}

/// Serves a repository of safetensors, whose tensors are wide enough for every quant.
fn checkpoint_repository() -> (Sandbox, MockHub) {
    let sandbox = Sandbox::new();
    let config = tiny::merged(tiny::config("llama"), json!({ "hidden_size": 256 }));
    sandbox.synth_from(&config, "BF16", "repo");
    connect(sandbox, "repo")
}

/// Serves one of the repository's JSON files with these keys replaced.
fn serve_changed(sandbox: &Sandbox, hub: &MockHub, file: &str, changes: Value) {
    let original = serde_json::from_slice(&sandbox.read(&format!("repo/{file}"))).unwrap();
    let changed = tiny::merged(original, changes).to_string();
    hub.state.lock().unwrap().files.insert(file.into(), changed.into_bytes());
}

/// Asserts that the command is refused without a request for the weights.
#[track_caller]
fn assert_refused_early(sandbox: &Sandbox, hub: &MockHub, command: &str, cause: &str) {
    let ran = sandbox.run(command);
    let requests = hub.requests();
    assert!(requests.iter().all(|request| !request.contains("model.safetensors ")), "{command}");
    ran.refuses(&[cause]);
}

#[test]
fn an_architecture_that_cannot_run_is_refused_before_its_weights_are_downloaded() {
    let (sandbox, hub) = checkpoint_repository();
    serve_changed(&sandbox, &hub, "config.json", json!({ "model_type": "gpt2" }));
    for command in [
        "bench -hf o/r",
        "bench -hf o/r -e llama",
        "memory -hf o/r",
        "pull o/r:Q8_0",
        "quantize -hf o/r --quant Q8_0 --out q.gguf",
    ] {
        assert_refused_early(&sandbox, &hub, command, "architecture gpt2");
    }
    // `manifest` and a plain `pull` only handle files, so they accept any architecture.
    sandbox.run("manifest -hf o/r").exits(0);
    assert_eq!(pulled_file(&sandbox, "o/r"), "model.safetensors");
}

#[test]
fn whatever_else_the_small_files_show_is_refused_as_early() {
    let (sandbox, hub) = checkpoint_repository();
    assert_refused_early(&sandbox, &hub, "bench -hf o/r:IQ1_S", "importance matrix");
    assert_refused_early(&sandbox, &hub, "bench -hf o/r:NVFP4", "NVFP4");
    assert_refused_early(&sandbox, &hub, "bench -hf o/r:Q9 -hff model.safetensors", "Q9");
    for (changes, cause) in [
        (json!({ "quantization_config": { "bits": 4 } }), "quantized safetensors"),
        (json!({ "num_key_value_heads": 3 }), "3 KV heads"),
    ] {
        serve_changed(&sandbox, &hub, "config.json", changes);
        assert_refused_early(&sandbox, &hub, "bench -hf o/r", cause);
    }
    serve_changed(&sandbox, &hub, "config.json", json!({ "hidden_act": "relu" }));
    assert_refused_early(&sandbox, &hub, "bench -hf o/r:Q8_0", "hidden_act");
    serve_changed(&sandbox, &hub, "config.json", json!({}));

    let serve_index = |shard: &str| {
        let index = json!({ "weight_map": { "model.norm.weight": shard } }).to_string();
        let files = &mut hub.state.lock().unwrap().files;
        files.insert("model.safetensors.index.json".into(), index.into_bytes());
    };
    serve_index("model.safetensors");
    assert_refused_early(&sandbox, &hub, "bench -hf o/r", "the weights lack");
    // An index that names shards which the repository lacks is stale, and must be ignored.
    serve_index("model-00001-of-00002.safetensors");

    let unknown_splitting = json!({ "pre_tokenizer": { "type": "Whitespace" } });
    serve_changed(&sandbox, &hub, "tokenizer.json", unknown_splitting);
    for command in ["bench -hf o/r:Q8_0", "quantize -hf o/r --quant Q8_0 --out q.gguf"] {
        assert_refused_early(&sandbox, &hub, command, "pre_tokenizer");
    }
    // candle measures safetensors without converting their tokenizer.
    sandbox.run("bench -hf o/r -p 4 -n 0 -r 1 -t 1").exits(0);
}
