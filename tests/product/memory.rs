//! Tests that the memory which is reported is what the engine really allocates, at each row's own
//! context size.

use llm_dyno::EngineKind;
use llm_dyno::internals::loader;
use llm_dyno::units::{Bytes, Tokens};
use serde_json::json;

use crate::support::{Sandbox, settings};
use crate::tiny::{self, CANDLE_FAMILIES};

#[test]
fn the_shape_of_smollm2_has_its_known_cache_sizes() {
    let sandbox = Sandbox::new();
    let shape = json!({ "num_hidden_layers": 30, "hidden_size": 192, "num_attention_heads": 3, "num_key_value_heads": 3 });
    sandbox.synth_from(&tiny::merged(tiny::config("llama"), shape), "Q4_0", "m.gguf");
    let ran = sandbox.run("memory -m m.gguf -c 8192 -ctk f16,q8_0 -ctv f16,q8_0 -o json").exits(0);
    assert_eq!(ran.column("kv_bytes"), [188_743_680, 144_506_880, 144_506_880, 100_270_080]);
    assert_eq!(ran.column("kv_bytes_per_token")[0], 23_040);
}

#[test]
fn a_forecast_equals_the_real_allocation() {
    for family in ["llama", "gemma3", "gpt_oss", "nemotron_h_moe", "qwen3_5"] {
        let sandbox = Sandbox::new();
        sandbox.synth(family, "Q4_0", "m.gguf");
        let settings = settings(EngineKind::Llama);
        let forecast = loader(&sandbox.model("m.gguf"), EngineKind::Llama)
            .forecast(&settings, llm_dyno::Test::prefill(3000));
        let forecast = forecast.unwrap().unwrap();
        let real = sandbox.engine("m.gguf", &settings, 3000).memory().unwrap().unwrap();
        let parts = |memory: &llm_dyno::record::Memory| {
            Vec::from_iter(
                memory
                    .devices
                    .iter()
                    .map(|device| (device.kv_bytes, device.recurrent_bytes, device.compute_bytes)),
            )
        };
        assert_eq!(parts(&forecast), parts(&real), "{family}");
        assert_eq!(real.n_ctx, Tokens(3072));

        // A cell is one token in one layer: two KV heads of 32 values, in K and V, at two bytes
        // each. A full layer has 3072 cells, and a sliding-window layer 768. A recurrent layer
        // holds three earlier inputs of its convolution and a state matrix, at four bytes a value.
        let cell = 2 * 32 * 2 * 2;
        let (kv, recurrent) = match family {
            "llama" => (2 * 3072 * cell, 0),
            "gemma3" => ((3072 + 768) * cell / 2, 0),
            "gpt_oss" => ((3072 + 768) * cell, 0),
            "nemotron_h_moe" => (3072 * cell, 4 * (3 * 384 + 256 * 32)),
            _ => (3072 * 2 * cell, 4 * (3 * 256 + 128 * 32)),
        };
        assert_eq!(
            (real.kv_bytes(), real.devices[0].recurrent_bytes),
            (Some(Bytes(kv)), Some(Bytes(recurrent))),
            "{family}"
        );
    }
}

#[test]
fn a_rows_memory_does_not_depend_on_the_other_rows() {
    let sandbox = Sandbox::with_model();
    for engine in ["llama", "candle"] {
        let first_row = |depths: &str| {
            let ran = sandbox
                .run(&format!(
                    "bench -m m.gguf -e {engine} -p 0 -n 4 -r 1 -t 1 -d {depths} -o json"
                ))
                .exits(0);
            (ran.column("kv_bytes")[0].as_u64().unwrap(), ran.column("compute_bytes")[0].clone())
        };
        assert_eq!(first_row("100"), first_row("100,1000"), "{engine}");
    }
}

#[test]
fn candles_cache_is_counted_from_its_allocations() {
    for family in CANDLE_FAMILIES {
        let sandbox = Sandbox::new();
        sandbox.synth(family, "F32", "checkpoint");
        let ran = sandbox.run("memory -m checkpoint -c 40 -t 1 -o json").exits(0);
        // A cell is one token in one layer: two KV heads of 32 values, in K and V, in f32.
        let cell = 2 * 32 * 2 * 4;
        let expected = match family {
            "qwen3" => 2 * 40 * 2 * cell,
            // Gemma 3 allocates the whole trained context and the whole window in advance.
            "gemma3" => (2048 + tiny::WINDOW) * cell / 2,
            _ => 2 * 40 * cell,
        };
        assert_eq!(ran.column("kv_bytes"), [expected], "{family}");
        assert_eq!(ran.column("repacked_bytes"), [0], "{family}");
    }
}

#[test]
fn the_largest_context_fits_the_budget_and_the_next_does_not() {
    let sandbox = Sandbox::new();
    sandbox.synth("llama", "Q4_0", "m.gguf");
    let sized = sandbox.run("memory -m m.gguf -c 1024 -o json").exits(0);
    let bytes = |field| sized.column(field)[0].as_u64().unwrap();
    let total = bytes("total_bytes") + bytes("repacked_bytes");
    let largest = |budget: u64| sandbox.run(&format!("memory -m m.gguf --budget {budget} -o json"));
    assert_eq!(largest(total).exits(0).column("n_ctx"), [1024]);
    assert_eq!(largest(total - 1).exits(0).column("n_ctx"), [768]);
    assert!(largest(1000).exits(1).stderr.contains("no context fits"));
}

#[test]
#[cfg(target_os = "linux")]
fn resident_memory_grows_by_the_cache() {
    let ran = Sandbox::with_model()
        .run("memory -m m.gguf -c 256,131072 -ub 16 --resident -t 1 -o json")
        .exits(0);
    let growth =
        |field| ran.column(field)[1].as_u64().unwrap() - ran.column(field)[0].as_u64().unwrap();
    assert!(growth("resident_bytes") >= growth("kv_bytes"), "{}", ran.stdout);
}

#[test]
#[cfg(target_os = "linux")]
fn what_must_be_resident_is_what_a_real_process_holds() {
    let sandbox = Sandbox::new();
    for (name, layers) in [("small.gguf", 1), ("large.gguf", 9)] {
        let shape =
            json!({ "num_hidden_layers": layers, "hidden_size": 1024, "intermediate_size": 4096 });
        sandbox.synth_from(&tiny::merged(tiny::config("llama"), shape), "Q4_K_M", name);
    }
    // The difference between two models leaves out the program's own memory.
    for flags in ["", "-mmp 0", "--repack 0", "-e candle"] {
        let command =
            format!("memory -m small.gguf,large.gguf -c 16 --resident -t 1 {flags} -o json");
        let ran = sandbox.run(&command).exits(0);
        let growth =
            |field| ran.column(field)[1].as_f64().unwrap() - ran.column(field)[0].as_f64().unwrap();
        let share = growth("required_bytes") / growth("resident_bytes");
        assert!((0.9..1.1).contains(&share), "{flags}: {}", ran.stdout);
    }
}

#[test]
fn a_model_that_was_seen_before_is_sized_alike_without_its_vocabulary() {
    for family in tiny::CANDLE_FAMILIES.iter().chain(&tiny::OTHER_FAMILIES) {
        let sandbox = Sandbox::new();
        sandbox.synth(family, "Q4_0", "m.gguf");
        let [first, second] =
            [(); 2].map(|()| sandbox.run("memory -m m.gguf -c 600 -o json -v").exits(0));
        assert_eq!(first.json(), second.json(), "{family}");
        // llama.cpp logs "dummy tokens" when it is told to skip the vocabulary.
        assert_eq!([first, second].map(|ran| ran.stderr.contains("dummy tokens")), [false, true]);
    }
}
