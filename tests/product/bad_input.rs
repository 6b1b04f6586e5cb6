//! Tests that bad input is refused before any measuring, with exit code 2 and a message that names
//! the file and the cause.

use serde_json::json;

use crate::support::Sandbox;
use crate::tiny;

#[test]
fn a_file_that_is_no_whole_model_is_named_with_the_cause() {
    let sandbox = Sandbox::with_model();
    let whole = sandbox.read("m.gguf");
    let mut unknown_architecture = whole.clone();
    let architecture = whole.windows(5).position(|window| window == b"llama").unwrap();
    unknown_architecture[architecture..][..5].copy_from_slice(b"vicun");
    let pointer = format!(
        "version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 5\n",
        "0".repeat(64)
    );
    let cases: [(&[u8], &str); 7] = [
        (b"", "empty"),
        (&whole[..whole.len() - 100], "truncated"),
        (&whole[..200], "truncated"),
        (b"\n<!DOCTYPE html><title>401</title>", "HTML"),
        (pointer.as_bytes(), "Git LFS pointer"),
        (b"Entry not found", "neither a GGUF nor"),
        (&unknown_architecture, "vicun"),
    ];
    for (content, cause) in cases {
        sandbox.write("bad.gguf", content);
        for engine in ["llama", "candle"] {
            sandbox
                .run(&format!("bench -m m.gguf,bad.gguf -e {engine}"))
                .refuses(&["bad.gguf", cause]);
        }
    }
    sandbox.run("bench -m absent.gguf").refuses(&["absent.gguf", "No such file"]);
    assert!(sandbox.files("results").is_empty());
}

#[test]
fn a_checkpoint_that_disagrees_with_its_config_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.synth("llama", "F16", "checkpoint");
    for (change, cause) in [
        (json!({ "num_hidden_layers": 3 }), "lack model.layers.2"),
        (json!({ "num_hidden_layers": 1 }), "hold model.layers.1"),
        (json!({ "intermediate_size": 64 }), "shape"),
        (json!({ "model_type": "falcon" }), "falcon"),
        (json!({ "quantization_config": { "quant_method": "awq" } }), "quantized safetensors"),
    ] {
        sandbox.write(
            "checkpoint/config.json",
            tiny::merged(tiny::config("llama"), change).to_string(),
        );
        for engine in ["llama", "candle"] {
            sandbox
                .run(&format!("bench -m checkpoint -e {engine}"))
                .refuses(&["checkpoint", cause]);
        }
    }
    let whole = sandbox.read("checkpoint/model.safetensors");
    sandbox.write("checkpoint/model.safetensors", &whole[..whole.len() / 2]);
    sandbox.run("bench -m checkpoint").refuses(&["model.safetensors", "truncated"]);
    assert!(sandbox.files("cache/models").is_empty());
}

#[test]
fn a_results_folder_that_cannot_be_written_is_found_first() {
    Sandbox::with_model()
        .run("bench -m m.gguf --results m.gguf/results")
        .refuses(&["m.gguf/results", "cannot create"]);
}

#[test]
fn a_grid_past_the_limits_is_refused_before_any_model_is_read() {
    let sandbox = Sandbox::new();
    for (flags, cause) in [
        ("-d 0-4096*2", "never advances"),
        ("-p 1-100 -d 1-100", "4096"),
        ("-t 1-64 -b 1-64 -ub 1-64 -ngl 1-64", "4096"),
        ("-d 2000000000", "16777216"),
        ("-p 0 -n 0", "nothing to measure"),
        ("-t 0", "-t must be"),
    ] {
        sandbox.run(&format!("bench -m absent.gguf {flags}")).refuses(&[cause]);
    }
}

#[test]
fn a_model_that_is_not_in_the_manifest_is_refused() {
    let sandbox = Sandbox::with_model();
    sandbox.synth("llama", "Q4_0", "other.gguf");
    sandbox.run("bench -m m.gguf --manifest m.gguf.manifest.json -p 4 -n 0 -r 1").exits(0);
    for command in ["bench", "memory"] {
        sandbox
            .run(&format!("{command} -m other.gguf --manifest m.gguf.manifest.json"))
            .refuses(&["other.gguf", "does not match"]);
    }
}

#[test]
fn a_changed_config_does_not_match_its_manifest() {
    let sandbox = Sandbox::new();
    sandbox.synth("llama", "F16", "checkpoint");
    let command = "bench -m checkpoint --manifest checkpoint.manifest.json -p 4 -n 0 -r 1";
    sandbox.run(command).exits(0);
    sandbox.write("checkpoint/config.json", tiny::config("llama").to_string());
    sandbox.run(command).refuses(&["does not match", "config.json"]);
}

#[test]
fn only_a_sweep_can_be_resumed() {
    let sandbox = Sandbox::with_model();
    sandbox.run("memory -m m.gguf").exits(0);
    sandbox
        .run(&format!("bench --resume {}", sandbox.files("results")[0].display()))
        .refuses(&["only a record of `bench`"]);
}
