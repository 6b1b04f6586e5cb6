//! Tests of `synth` and `quantize`.

use llm_dyno::model::Quant;
use serde_json::{Value, json};

use crate::support::Sandbox;
use crate::tiny::{self, CANDLE_FAMILIES, OTHER_FAMILIES};

const DECODE: &str = "-p 8 -n 2 -r 1 -t 1 --no-warmup -o json";

/// A tiny config whose tensors are wide enough for K-quants, which have blocks of 256 values.
fn wide(family: &str) -> Value {
    tiny::merged(tiny::config(family), json!({ "hidden_size": 256, "num_hidden_layers": 4 }))
}

#[test]
fn every_family_decodes_and_says_that_it_is_synthetic() {
    let sandbox = Sandbox::new();
    for family in CANDLE_FAMILIES.iter().chain(&OTHER_FAMILIES) {
        sandbox.synth(family, "Q4_K_M", &format!("{family}.gguf"));
        let ran = sandbox.run(&format!("bench -m {family}.gguf {DECODE}")).exits(0);
        assert!(ran.column("model_type")[0].as_str().unwrap().contains("synthetic"));
        let has_experts = tiny::config(family).get("num_experts_per_tok").is_some();
        assert_eq!(ran.column("input")[0], if has_experts { "text" } else { "random" });
    }
}

#[test]
fn every_quant_decodes() {
    let sandbox = Sandbox::new();
    let config = tiny::merged(wide("llama"), json!({ "num_hidden_layers": 1 }));
    for quant in Quant::ALL {
        sandbox.synth_from(&config, &quant.to_string(), &format!("{quant}.gguf"));
        let ran = sandbox.run(&format!("bench -m {quant}.gguf {DECODE}")).exits(0);
        if [Quant::MXFP4, Quant::NVFP4].contains(quant) {
            assert!(ran.column("weight_types")[0].as_str().unwrap().contains("fp4"));
        }
    }
}

#[test]
fn synth_gives_each_tensor_the_type_that_the_quantizer_does() {
    for (family, quant) in [
        ("llama", "Q4_K_M"),
        ("qwen2", "Q3_K_M"),
        ("mixtral", "MXFP4"),
        ("nemotron_h_moe", "Q5_K_M"),
        ("qwen3_5", "Q4_K_M"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.synth_from(&wide(family), "F16", "f16.gguf");
        sandbox.synth_from(&wide(family), quant, "direct.gguf");
        sandbox.run(&format!("quantize -m f16.gguf --quant {quant} --out quantized.gguf")).exits(0);
        let types = |name: &str| {
            let manifest = sandbox.run(&format!("manifest {name} --tensors")).exits(0).json();
            let tensors = manifest["files"][0]["tensors"].as_array().unwrap();
            let name_and_type = |tensor: &Value| format!("{} {}", tensor["name"], tensor["type"]);
            Vec::from_iter(tensors.iter().map(name_and_type))
        };
        assert_eq!(types("direct.gguf"), types("quantized.gguf"), "{family}");
    }
}

#[test]
fn a_seed_decides_the_weights() {
    let sandbox = Sandbox::with_model();
    sandbox.run("synth config.json --quant Q8_0 --out same.gguf").exits(0);
    sandbox.run("synth config.json --quant Q8_0 --seed 1 --out other.gguf").exits(0);
    assert!(
        sandbox.read("m.gguf") == sandbox.read("same.gguf")
            && sandbox.read("m.gguf") != sandbox.read("other.gguf")
    );
}

#[test]
fn shortening_keeps_every_kind_of_layer() {
    let sandbox = Sandbox::new();
    let long = json!({ "hybrid_override_pattern": "MEMEM*EM", "num_hidden_layers": 8 });
    sandbox.write("config.json", tiny::merged(tiny::config("nemotron_h_moe"), long).to_string());
    sandbox.run("synth config.json --layers 3 --out m.gguf").exits(0);
    let manifest = sandbox.run("manifest m.gguf --tensors").exits(0).stdout;
    for name in ["blk.0.ssm_in", "blk.1.ffn_up_exps", "blk.2.attn_q", "blk.3.nextn"] {
        assert!(manifest.contains(name), "{name}");
    }
    assert!(!manifest.contains("blk.4"));
    sandbox.run(&format!("bench -m m.gguf {DECODE}")).exits(0);
    sandbox.run("synth config.json --layers 2 --out n.gguf").refuses(&["every kind"]);
}

#[test]
fn a_config_that_cannot_be_built_says_what_it_lacks() {
    let sandbox = Sandbox::new();
    for (change, cause) in [
        (json!({ "model_type": "deepseek_v3" }), "layout of deepseek_v3"),
        (json!({ "hidden_size": null }), "lacks hidden_size"),
        (json!({ "num_key_value_heads": 3 }), "3 KV heads"),
        (json!({ "hidden_size": 1 << 23, "intermediate_size": 1 << 24 }), "not enough disk space"),
    ] {
        sandbox.write("config.json", tiny::merged(tiny::config("llama"), change).to_string());
        sandbox.run("synth config.json --out out/m.gguf").refuses(&[cause]);
        assert!(sandbox.files("out").is_empty());
    }
}

#[test]
fn quantizing_gives_one_hash_on_any_thread_count_and_can_be_rebuilt() {
    let sandbox = Sandbox::new();
    sandbox.synth_from(&wide("llama"), "BF16", "checkpoint");
    sandbox.run("quantize -m checkpoint --quant Q4_K_M -t 1 --out made/one.gguf").exits(0);
    sandbox.run("quantize -m checkpoint --quant Q4_K_M -t 2 --out two.gguf").exits(0);
    assert!(sandbox.read("made/one.gguf") == sandbox.read("two.gguf"));

    let rebuilt = sandbox.run("verify made/one.gguf.manifest.json --rebuild -o json").exits(0);
    assert_eq!(rebuilt.column("detail").pop().unwrap(), "rebuilt from its source");
    let manifest = String::from_utf8(sandbox.read("two.gguf.manifest.json")).unwrap();
    sandbox.write("two.gguf.manifest.json", manifest.replace("Q4_K_M", "Q4_K_S"));
    let rebuilt = sandbox.run("verify two.gguf.manifest.json --rebuild -o json").exits(1);
    assert_eq!(rebuilt.column("status").pop().unwrap(), "mismatch");
}

#[test]
fn an_importance_matrix_is_needed_and_used() {
    let sandbox = Sandbox::new();
    sandbox.synth_from(
        &tiny::merged(wide("llama"), json!({ "num_hidden_layers": 1 })),
        "F16",
        "m.gguf",
    );
    sandbox
        .run("quantize -m m.gguf --quant IQ2_XXS --out none.gguf")
        .refuses(&["m.gguf", "IQ2_XXS"]);
    let weights = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_gate", "ffn_down"];
    for period in [1u32, 7] {
        // This is llama-imatrix's older .dat format. After the number of entries, each entry has the
        // length of its name, the name, a count of calls, the number of values, and the values.
        let mut dat = 7u32.to_le_bytes().to_vec();
        for name in weights.map(|weight| format!("blk.0.{weight}.weight")) {
            dat.extend((name.len() as u32).to_le_bytes());
            dat.extend(name.as_bytes());
            dat.extend(1u32.to_le_bytes());
            dat.extend(256u32.to_le_bytes());
            dat.extend((0..256).flat_map(|column| (1.0 + (column % period) as f32).to_le_bytes()));
        }
        sandbox.write("imatrix.dat", dat);
        sandbox
            .run(&format!(
                "quantize -m m.gguf --quant IQ2_XXS --imatrix imatrix.dat --out {period}.gguf"
            ))
            .exits(0);
    }
    assert!(sandbox.read("1.gguf") != sandbox.read("7.gguf"));
    sandbox
        .run("quantize -m m.gguf --quant Q4_0 --imatrix config.json --out x.gguf")
        .refuses(&["config.json", "importance matrix"]);
}

#[test]
fn a_forced_type_is_used_if_the_rows_suit_it() {
    let sandbox = Sandbox::new();
    sandbox.synth("mistral", "F16", "m.gguf");
    let command = "quantize -m m.gguf --quant Q4_0 --out q.gguf --token-embedding-type";
    sandbox.run(&format!("{command} q6_k")).refuses(&["multiples of 256"]);
    sandbox.run(&format!("{command} q5_1")).exits(0);
    assert!(sandbox.run("manifest q.gguf --tensors").exits(0).stdout.contains("q5_1"));
}

#[test]
fn nothing_is_overwritten_unasked_and_an_input_never() {
    let sandbox = Sandbox::new();
    sandbox.synth("llama", "F16", "m.gguf");
    let source = sandbox.read("m.gguf");
    sandbox.write("taken.gguf", "precious");
    for command in ["quantize -m m.gguf --quant Q8_0", "synth config.json", "manifest m.gguf"] {
        sandbox.run(&format!("{command} --out taken.gguf")).refuses(&["taken.gguf", "--force"]);
    }
    for command in [
        "quantize -m m.gguf --quant Q8_0 --out ./m.gguf",
        "synth config.json --out config.json",
        "manifest m.gguf --out m.gguf",
    ] {
        sandbox.run(&format!("{command} --force")).refuses(&["overwrite an input"]);
    }
    sandbox
        .run("synth config.json --format safetensors --out m.gguf --force")
        .refuses(&["need a folder"]);
    sandbox.run("verify m.gguf.manifest.json").exits(0);
    assert!(sandbox.read("taken.gguf") == b"precious" && sandbox.read("m.gguf") == source);
    sandbox.run("quantize -m m.gguf --quant Q8_0 --out taken.gguf --force").exits(0);
    sandbox.run("verify taken.gguf.manifest.json").exits(0);
}

#[test]
fn a_kill_at_any_moment_leaves_no_false_model_and_the_next_run_succeeds() {
    let sandbox = Sandbox::new();
    sandbox.synth_from(&wide("llama"), "BF16", "checkpoint");
    for command in [
        "synth config.json --quant Q4_K_M --out out/m.gguf",
        "quantize -m checkpoint --quant Q4_K_M --out out/m.gguf",
    ] {
        for millis in [5, 20, 40, 70, 110, 160, 250] {
            let mut child = sandbox
                .command(command)
                .stdout(std::process::Stdio::null())
                .stderr(std::process::Stdio::null())
                .spawn()
                .unwrap();
            std::thread::sleep(std::time::Duration::from_millis(millis));
            child.kill().unwrap();
            child.wait().unwrap();
            if sandbox.path("out/m.gguf").exists() {
                sandbox.run("verify out/m.gguf.manifest.json").exits(0);
            }
            sandbox.run(command).exits(0);
            assert_eq!(
                sandbox.files("out"),
                ["out/m.gguf", "out/m.gguf.manifest.json"].map(|name| sandbox.path(name))
            );
            std::fs::remove_dir_all(sandbox.path("out")).unwrap();
        }
    }
}
