//! Tests of which kernels `profile` lists, and of the bytes and operations that it counts for them.

use llm_dyno::EngineKind;
use llm_dyno::internals::Matmul;
use llm_dyno::record::Record;
use llm_dyno::units::{Bytes, Tokens};
use serde_json::Value;

use crate::support::Sandbox;
use crate::tiny;

/// The step whose kernels are listed comes after five others, so it attends to six cache cells
/// beyond the depth.
const CELLS: u64 = 6;

fn profile(sandbox: &Sandbox, flags: &str) -> Value {
    sandbox.run(&format!("profile -m m.gguf -t 1 --budget 0 -o json {flags}")).exits(0).json()
}

pub fn kernels(profile: &Value) -> impl Iterator<Item = &Value> {
    profile["kernels"].as_array().unwrap().iter()
}

/// Sums `figure` over the kernels whose fields have all the `wanted` values.
fn sum(profile: &Value, figure: &str, wanted: &[(&str, &str)]) -> u64 {
    let matching =
        kernels(profile).filter(|kernel| wanted.iter().all(|(key, value)| kernel[key] == *value));
    matching.filter_map(|kernel| kernel[figure].as_u64()).sum()
}

/// The bytes that this many weights take in Q8_0, which stores 32 weights in 34 bytes.
fn q8(weights: u64) -> u64 {
    weights / 32 * 34
}

#[test]
fn a_dense_step_reads_its_weights_one_embedding_and_its_cache() {
    let sandbox = Sandbox::new();
    sandbox.synth("mistral", "Q8_0", "m.gguf");
    let found = profile(&sandbox, "-d 300 -fa 1");
    // Each of two layers has the matrices Q, K, V and O, and three for feed-forward. The last term is
    // the output head.
    let matrices = 2 * (128 * (128 + 64 + 64 + 128) + 3 * 128 * 256) + 512 * 128;
    // There are two norms in each layer and one before the head, all in f32.
    let norms = 5 * 128 * 4;
    // A cell has two layers of K and V, each with 64 values in f16.
    let cache = 2 * 2 * 64 * 2 * (300 + CELLS);
    assert_eq!(found["bytes"], q8(matrices) + q8(128) + norms + cache);
    assert_eq!(sum(&found, "operations", &[("op", "MUL_MAT")]), 2 * matrices);
    assert_eq!(sum(&found, "operations", &[("op", "FLASH_ATTN_EXT")]), 2 * 4 * 128 * (300 + CELLS));
    assert_eq!(sum(&found, "calls", &[("op", "RMS_NORM+MUL")]), 5);
    assert_eq!(sum(&found, "bytes", &[("role", "feed-forward")]), 2 * (q8(3 * 128 * 256) + 512));
    assert_eq!(sum(&found, "calls", &[("role", "outside")]), 2);

    // Without flash attention, the cache is read up to the next multiple of 256.
    assert_eq!(sum(&profile(&sandbox, "-d 300 -fa 0"), "bytes", &[("type", "f16")]), 512 * 512);
}

#[test]
fn only_chosen_experts_and_a_windows_cells_are_counted() {
    let sandbox = Sandbox::new();
    sandbox.synth("qwen3_moe", "Q8_0", "m.gguf");
    let experts = |flags| {
        sum(&profile(&sandbox, flags), "bytes", &[("op", "MUL_MAT_ID"), ("role", "experts")])
    };
    let one_in_each_layer = 2 * q8(3 * 128 * 64);
    assert_eq!(experts(""), 2 * one_in_each_layer);
    // A prompt uses all 8 experts of the first layer. The last layer computes only the last token,
    // and so uses 2.
    assert_eq!(experts("-p 256"), (8 + 2) * one_in_each_layer / 2);

    sandbox.synth("gemma3", "Q8_0", "g.gguf");
    std::fs::rename(sandbox.path("g.gguf"), sandbox.path("m.gguf")).unwrap();
    let cells = u64::from(tiny::WINDOW) + 300 + CELLS;
    assert_eq!(
        sum(&profile(&sandbox, "-d 300 -fa 1"), "bytes", &[("op", "FLASH_ATTN_EXT")]),
        cells * 2 * 32 * 2
    );
}

#[test]
fn each_layer_of_a_hybrid_has_its_own_role() {
    for (family, expected) in [
        ("nemotron_h", &["0 recurrent", "1 feed-forward", "2 attention", "3 feed-forward"][..]),
        ("qwen3_5", &["0 feed-forward", "0 recurrent", "1 attention", "1 feed-forward"]),
    ] {
        let sandbox = Sandbox::new();
        sandbox.synth(family, "Q8_0", "m.gguf");
        let found = profile(&sandbox, "--by layer,role");
        let parts = kernels(&found).filter_map(|kernel| {
            Some(format!("{} {}", kernel["layer"].as_u64()?, kernel["role"].as_str()?))
        });
        assert_eq!(Vec::from_iter(std::collections::BTreeSet::from_iter(parts)), expected);
    }
}

#[test]
fn a_prompt_of_several_graphs_and_an_unfused_step_are_listed_whole() {
    let mut sandbox = Sandbox::with_model();
    assert_eq!(
        sum(&profile(&sandbox, "-p 100 -ub 32"), "calls", &[("op", "(before the graph)")]),
        4
    );
    sandbox.variables.push(("GGML_CPU_DISABLE_FUSION", "1".into()));
    assert_eq!(sum(&profile(&sandbox, ""), "calls", &[("op", "RMS_NORM")]), 5);
}

#[test]
fn both_engines_matmuls_line_up_and_the_traces_cover_the_whole_step() {
    let sandbox = Sandbox::with_model();
    let llama = profile(&sandbox, "-e llama,candle --by op,name --trace t.json --folded f.txt");
    let candle = &llama["others"][0];
    for name in ["attn_k", "attn_output", "ffn_down", "token_embd"] {
        let bytes = |profile| sum(profile, "bytes", &[("op", "MUL_MAT"), ("name", name)]);
        assert!(bytes(&llama) > 0 && bytes(&llama) == bytes(candle), "{name}");
    }
    assert!(sum(candle, "calls", &[("op", "(no span)")]) > 0);
    assert!(!llama["differences"].as_array().unwrap().is_empty());

    let observed = llama["observed_ns"].as_f64().unwrap() + candle["observed_ns"].as_f64().unwrap();
    let stacks = String::from_utf8(sandbox.read("f.txt")).unwrap();
    let folded: f64 =
        stacks.lines().map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap()).sum();
    let trace: Value = serde_json::from_slice(&sandbox.read("t.json")).unwrap();
    let slices = trace["traceEvents"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|event| event["args"]["op"].is_string());
    let traced: f64 = slices.map(|slice| 1e3 * slice["dur"].as_f64().unwrap()).sum();
    assert!((folded - observed).abs() < 200.0 && (traced - observed).abs() < 200.0);
    assert_eq!(Record::read(&sandbox.files("results")[0]).unwrap().profiles.len(), 2);
    sandbox.run("profile -m m.gguf --trace t.json").refuses(&["t.json", "--force"]);
}

#[test]
fn a_matmul_by_itself_computes_what_plain_arithmetic_does() {
    for weight_type in ["q4_0", "q4_k", "f32"] {
        let (tokens, working_set) = (Tokens(5), Bytes(1 << 20));
        let matmul = Matmul {
            engine: EngineKind::Llama,
            weight_type: weight_type.into(),
            columns: 256,
            rows: 96,
            tokens,
            working_set,
        };
        // Opening makes that check.
        assert!(matmul.open().is_ok());
        assert_eq!(Matmul { columns: 96, ..matmul }.bytes().is_err(), weight_type == "q4_k");
    }
}
