//! Tests of `--llama-cpp` on two real releases that are a year apart, from conda-forge.
//! `scripts/test-builds` installs them and runs these tests.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::support::Sandbox;
use crate::tiny;

const OLD: &str = "b5649";
const NEW: &str = "b9222";

fn prefix(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("DYNO_TEST_BUILDS").expect("scripts/test-builds sets it"))
        .join(name)
}

/// Makes a sandbox with a model, and with both builds under their names.
fn with_builds() -> Sandbox {
    let sandbox = Sandbox::with_model();
    for name in [OLD, NEW] {
        std::os::unix::fs::symlink(prefix(name), sandbox.path(name)).unwrap();
    }
    sandbox
}

/// Makes a folder like a release archive's: a build's libraries, without a header.
fn copy_libraries(sandbox: &Sandbox, name: &str, folder: &str) {
    std::fs::create_dir(sandbox.path(folder)).unwrap();
    for entry in prefix(name).join("lib").read_dir().unwrap().map(Result::unwrap) {
        let copy = sandbox.path(folder).join(entry.file_name());
        let file = entry.file_name().into_string().unwrap();
        if file.starts_with("libllama.so") || file.starts_with("libggml") {
            std::fs::copy(entry.path(), copy).unwrap();
        } else {
            std::os::unix::fs::symlink(entry.path(), copy).unwrap();
        }
    }
}

#[test]
#[ignore = "needs scripts/test-builds"]
fn settings_are_read_back_with_and_without_a_header() {
    let sandbox = with_builds();
    copy_libraries(&sandbox, OLD, "old");
    copy_libraries(&sandbox, NEW, "new");
    let flags = "-t 1 -p 0 -n 2 -r 1 -d 0,512 -ub 64 -fa 1 -ctk q8_0 -ctv q4_0 -mmp 0 -o json";
    let command = format!("bench -m m.gguf {flags} --llama-cpp bundled,{OLD},{NEW},old,new");
    let ran = sandbox.run(&command).exits(0);
    assert_eq!(json!(ran.column("build_number")[2..6]), json!([5649, 5649, 9222, 9222]));
    assert_eq!(ran.column("flash_attn"), [1; 10]);
    let (sizes, fills) = (ran.column("kv_bytes"), ran.column("fill"));
    for deep_row in [3, 5, 7, 9] {
        assert_eq!(fills[deep_row], "fast");
        // The old build tells its sizes only in its log, to a hundredth of a MiB.
        assert!(sizes[deep_row].as_u64().unwrap().abs_diff(sizes[1].as_u64().unwrap()) < 5300);
    }
}

#[test]
#[ignore = "needs scripts/test-builds"]
fn a_setting_that_a_build_lacks_fails_only_its_rows() {
    let sandbox = with_builds();
    let command =
        format!("bench -m m.gguf -p 0 -n 2 -r 1 --no-host 1 -o json --llama-cpp {OLD},{NEW}");
    let errors = sandbox.run(&command).exits(1).column("error");
    assert_eq!(
        errors,
        [json!("this llama.cpp build has no --no-host: it lacks no_host"), Value::Null]
    );
}

#[test]
#[ignore = "needs scripts/test-builds"]
fn the_header_of_the_other_release_is_refused() {
    let sandbox = with_builds();
    for (library, header) in [(OLD, NEW), (NEW, OLD)] {
        let folder = format!("mixed-{library}");
        copy_libraries(&sandbox, library, &folder);
        sandbox.write(
            &format!("{folder}/llama.h"),
            sandbox.read(&format!("{header}/include/llama.h")),
        );
        sandbox.run(&format!("bench -m m.gguf --llama-cpp {folder}")).refuses(&["does not match"]);
    }
}

#[test]
#[ignore = "needs scripts/test-builds"]
fn they_compute_and_profile_as_the_bundled_build_does() {
    let sandbox = with_builds();
    // The old release gives every sixth layer of a Gemma 3 full attention, and crashes without one.
    let six_layers = json!({ "num_hidden_layers": 6, "sliding_window_pattern": 6 });
    sandbox.synth_from(&tiny::merged(tiny::config("gemma3"), six_layers), "Q8_0", "window.gguf");
    let builds = format!("-t 1 -o json --llama-cpp bundled,{OLD},{NEW}");
    let compared =
        sandbox.run(&format!("compare -m m.gguf,window.gguf -p 0 -n 4 -d 200 -r 2 {builds}"));
    assert_eq!(compared.exits(0).column("logits_agree"), [true; 4]);

    for build in [OLD, NEW] {
        let command =
            format!("profile -m m.gguf -t 1 --budget 0.1 --by op -o json --llama-cpp {build}");
        let profile = sandbox.run(&command).exits(0).json();
        let kernels = profile["kernels"].as_array().unwrap();
        let rope = kernels.iter().find(|kernel| kernel["op"] == "ROPE").unwrap();
        // Each of the two layers rotates its queries and its keys.
        assert_eq!((&rope["calls"], &profile["method"]), (&json!(4), &json!("ticks")), "{build}");
    }
}
