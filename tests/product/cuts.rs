//! Tests that a model which `synth --layers` cut down to fewer layers says so in every output, and
//! is never taken for the full model.

use serde_json::{Value, json};

use crate::crafted::page;
use crate::support::Sandbox;
use crate::tiny;

const CUT: &str = "2 of 8 layers";
const QUICK: &str = "-p 0 -n 4 -t 1";

fn with_config() -> Sandbox {
    let sandbox = Sandbox::new();
    let config = tiny::merged(tiny::config("llama"), json!({ "num_hidden_layers": 8 }));
    sandbox.write("config.json", config.to_string());
    sandbox
}

/// The name under which the table of `memory` shows a model.
fn label(sandbox: &Sandbox, model: &str) -> String {
    let table = sandbox.run(&format!("memory -m {model} -c 16 -t 1")).exits(0).stdout;
    table.lines().last().unwrap().split('|').nth(1).unwrap().trim().to_owned()
}

#[test]
fn every_output_names_the_cut() {
    let sandbox = with_config();
    let made = sandbox.run("synth config.json --layers 2 --quant Q8_0 --out m.gguf").exits(0);
    assert!(made.stdout.contains(CUT) && made.stderr.contains("not the real model's"), "{made:?}");
    // The cut is recorded in the GGUF itself, so it must be known without the manifest.
    std::fs::remove_file(sandbox.path("m.gguf.manifest.json")).unwrap();

    let bench = format!("bench {QUICK} -r 1");
    let commands = [
        (bench.clone(), &["md", "json", "jsonl", "csv", "sql"][..]),
        ("memory --budget 1GiB".into(), &["md", "json"]),
        ("run -n 4 -r 1 -t 1".into(), &["md", "json"]),
        ("profile --budget 0 -t 1".into(), &["md", "json"]),
        (format!("compare {QUICK} -fa 0,1 -r 2"), &["md", "json"]),
        (format!("tune {QUICK} --budget 0"), &["md", "json"]),
    ];
    for (command, formats) in commands {
        let folder = command.split(' ').next().unwrap();
        for format in formats {
            let ran = sandbox
                .run(&format!("{command} -m m.gguf -o {format} --results {folder}"))
                .exits(0);
            assert!(ran.stdout.contains(CUT), "{command} -o {format}: {}", ran.stdout);
            assert!(ran.stderr.contains("not the real model's"), "{command}: {}", ran.stderr);
            if folder == "bench" && *format != "sql" {
                sandbox.write("printed", &ran.stdout);
                assert_eq!(sandbox.run("show printed -o json").exits(0).column("layer_cut"), [CUT]);
            }
        }
        let record = sandbox.files(folder)[0].display().to_string();
        assert!(sandbox.run(&format!("show {record}")).exits(0).stdout.contains(CUT), "{command}");
        assert!(page(&sandbox, &record).contains(CUT), "{command}");
    }

    let mut record: Value =
        serde_json::from_slice(&std::fs::read(&sandbox.files("run")[0]).unwrap()).unwrap();
    record["dyno_commit"] = "1".repeat(40).into();
    sandbox.write("run.json", record.to_string());
    let compared = sandbox.run("compare run.json run.json").exits(0).stdout;
    assert!(compared.lines().nth(2).unwrap().contains(CUT), "{compared}");
    for target in ["registry", "benchmark-result", "thread-arm"] {
        let command = format!("export run.json --to {target} --origin a/b@{}", "1".repeat(40));
        let paths = sandbox.run(&command).exits(0).stdout;
        let shown =
            sandbox.run(&format!("show {} -o json", paths.lines().last().unwrap())).exits(0);
        assert_eq!(shown.column("layer_cut"), [CUT], "{target}");
    }
}

#[test]
fn a_cut_stays_one_when_it_is_converted_quantized_or_cut_again() {
    let sandbox = with_config();
    sandbox.run("synth config.json --layers 2 --format safetensors --out folder").exits(0);
    sandbox.run("quantize -m folder --quant F16 --out f16.gguf").exits(0);
    let quantized = sandbox.run("quantize -m f16.gguf --quant Q8_0 --out q8.gguf").exits(0);
    assert!(quantized.stderr.contains(CUT), "{}", quantized.stderr);
    sandbox.run("synth folder --layers 1 --out one.gguf").exits(0);
    sandbox.run("synth config.json --layers 8 --out whole.gguf").exits(0);
    for name in ["folder", "f16.gguf", "q8.gguf"] {
        std::fs::remove_file(sandbox.path(&format!("{name}.manifest.json"))).unwrap();
        assert_eq!(label(&sandbox, name), format!("{name} (synthetic, {CUT})"));
    }
    assert_eq!(label(&sandbox, "one.gguf"), "one.gguf (synthetic, 1 of 8 layers)");
    assert_eq!(label(&sandbox, "whole.gguf"), "whole.gguf (synthetic)");
}

#[test]
fn keeping_every_layer_is_no_cut_even_away_from_the_config() {
    let sandbox = with_config();
    sandbox.run("synth config.json --layers 8 --out made/whole.gguf").exits(0);
    assert_eq!(label(&sandbox, "made/whole.gguf"), "whole.gguf (synthetic)");
}

#[test]
fn a_cut_that_only_its_manifest_tells_of_is_marked_too() {
    let sandbox = with_config();
    let config = sandbox.read("config.json");
    sandbox.synth("llama", "F16", "old.gguf");
    sandbox.write("config.json", &config);
    let mut manifest: Value =
        serde_json::from_slice(&sandbox.read("old.gguf.manifest.json")).unwrap();
    manifest["lineage"]["layers"] = 2.into();
    manifest["lineage"]["config_sha256"] = json!(llm_dyno::units::Sha256::of(&config));
    sandbox.write("old.gguf.manifest.json", manifest.to_string());
    sandbox.run("quantize -m old.gguf --quant Q8_0 --out made/q8.gguf").exits(0);
    assert_eq!(label(&sandbox, "old.gguf"), format!("old.gguf (synthetic, {CUT})"));
    assert_eq!(label(&sandbox, "made/q8.gguf"), format!("q8.gguf (synthetic, {CUT})"));

    std::fs::remove_file(sandbox.path("config.json")).unwrap();
    assert!(label(&sandbox, "old.gguf").contains("2 of an unknown number of layers"));
    // The manifest no longer applies once the file has other contents.
    std::fs::copy(sandbox.path("made/q8.gguf"), sandbox.path("old.gguf")).unwrap();
    assert_eq!(label(&sandbox, "old.gguf"), "old.gguf (synthetic)");
}
