//! Tests of llama.cpp's Vulkan back end on lavapipe, Mesa's Vulkan device in software. It is slow, but
//! it is asynchronous and has buffers of its own, as a GPU does. `scripts/test-builds` runs these.

use std::path::PathBuf;

use llm_dyno::record::Record;
use serde_json::{Value, json};

use crate::support::Sandbox;

/// Makes a sandbox whose commands run on the Vulkan device, with a tiny model of this family.
fn on_vulkan(family: &str) -> Sandbox {
    let builds =
        PathBuf::from(std::env::var_os("DYNO_TEST_BUILDS").expect("scripts/test-builds sets it"));
    let mut sandbox = Sandbox::new();
    sandbox.synth(family, "Q8_0", "m.gguf");
    let path = |name: &str| builds.join(name).display().to_string();
    sandbox.variables.extend([
        ("DYNO_LLAMA_CPP", if cfg!(feature = "vulkan") { "bundled".into() } else { path("b9222") }),
        ("VK_DRIVER_FILES", path("lavapipe/share/vulkan/icd.d/lvp_icd.x86_64.json")),
        // llama.cpp ignores a device in software unless it is named.
        ("GGML_VK_VISIBLE_DEVICES", "0".into()),
    ]);
    sandbox
}

const SHORT_BENCH: &str = "bench -m m.gguf -t 1 -p 0 -n 2 -r 1 -o json";

#[test]
#[ignore = "needs scripts/test-builds"]
fn rows_name_the_devices_that_compute_and_their_bytes() {
    let sandbox = on_vulkan("qwen3_moe");
    let full = sandbox.run(SHORT_BENCH).exits(0).json()[0].take();
    assert_eq!((&full["backends"], &full["gpu_layers"]), (&json!("Vulkan"), &json!(3)));
    let gpu = &full["placement"][1];
    assert_eq!((&gpu["device"], &gpu["cache_bytes"]), (&json!("Vulkan0"), &full["kv_bytes"]));
    assert!(
        gpu["description"].as_str().unwrap().contains("llvmpipe")
            && gpu["weights_bytes"].as_u64() > Some(0)
    );

    for flags in ["-ngl 2", "-ncmoe 1", "-nkvo 1", "-ot attn_q=CPU"] {
        let ran = sandbox.run(&format!("{SHORT_BENCH} {flags}")).exits(0);
        assert_eq!(ran.column("backends"), ["Vulkan,CPU"], "{flags}");
    }
    assert_eq!(
        sandbox.run(&format!("{SHORT_BENCH} -dev none")).exits(0).column("backends"),
        ["CPU"]
    );
}

/// Without the wait for the device before the clock is read, a sample would cover only the queueing
/// of its work. The device's time would then pass between the samples.
#[test]
#[ignore = "needs scripts/test-builds"]
fn samples_include_the_devices_work() {
    let sandbox = on_vulkan("llama");
    sandbox.run("bench -m m.gguf -t 1 -p 256 -n 0 -r 9 --telemetry 0").exits(0);
    let record = Record::read(&sandbox.files("results")[0]).unwrap();
    let samples = Vec::from_iter(record.rows[0].passes.iter().flatten());
    let shares = samples
        .windows(2)
        .map(|it| it[1].time_ns.seconds() / (it[1].at_ns - it[0].at_ns).seconds());
    let mut shares = Vec::from_iter(shares);
    shares.sort_by(f64::total_cmp);
    let median = shares[shares.len() / 2];
    assert!(median > 0.7, "the samples cover {median} of the time");
}

#[test]
#[ignore = "needs scripts/test-builds"]
fn the_other_measuring_commands_run() {
    let sandbox = on_vulkan("llama");
    let json = |command: &str| sandbox.run(&format!("{command} -m m.gguf -o json")).exits(0).json();
    assert_eq!(json("memory --budget Vulkan0=8MiB")[0]["devices"][1]["device"], "Vulkan0");
    assert_eq!(json("profile --budget 0.1")["method"], "synchronized");
    let replies = json("run --prompt Hello -n 8 -r 1 --speculate none,ngram");
    assert!(replies.as_array().unwrap().iter().all(|reply| reply["status"] == "ok"));
    assert_ne!(json("tune -p 0 -n 4 --budget 0.1"), Value::Null);
}
