//! Tests of `--llama-cpp`, on shared libraries that are made from the bundled llama.cpp.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::small_checkout::{BUNDLED_HEADER, Behaviour, SmallCheckout};
use crate::support::Sandbox;

const SHORT_BENCH: &str = "bench -m m.gguf -t 1 -p 0 -n 2 -r 1 -o json";

/// Makes a sandbox with a model, and a checkout that has been built with shared libraries.
fn with_build() -> Sandbox {
    let sandbox = Sandbox::with_model();
    let checkout = SmallCheckout::new(&sandbox);
    checkout.commit("first", Behaviour::Sound);
    checkout.build(&["-DBUILD_SHARED_LIBS=ON"]);
    sandbox
}

/// Copies the build's library into another folder, where it has no header.
fn copy_library(sandbox: &Sandbox, to: &str) {
    sandbox.write(to, sandbox.read("llama.cpp/build/bin/libllama.so"));
}

#[test]
fn a_build_is_found_from_any_path_that_a_user_has() {
    let sandbox = with_build();
    copy_library(&sandbox, "prefix/lib/libllama.so.0");
    sandbox.write("prefix/include/llama.h", fs::read(BUNDLED_HEADER).unwrap());
    sandbox.write("prefix/bin/llama-server", "#!/bin/sh\n");
    copy_library(&sandbox, "release/llama-b9000/libllama.b9000.so");
    sandbox.write("release/llama-b9000/libllama-common.so", "not the engine");

    let paths = "llama.cpp,llama.cpp/build,llama.cpp/build/bin/libllama.so,prefix,prefix/bin/llama-server,release";
    let devices = sandbox.run(&format!("devices --llama-cpp {paths} -o json")).exits(0).json();
    let builds = devices["llama_cpp"].as_array().unwrap();
    let sources = Vec::from_iter(builds.iter().map(|build| &build["layout_source"]));
    assert_eq!(
        json!(sources),
        json!(["header", "header", "header", "header", "header", "fingerprint"])
    );
    let external = |index: usize| &builds[index]["build"]["external"];
    assert!((1..6).all(|index| external(index)["name"]["sha256"] == external(0)["name"]["sha256"]));
    assert_eq!(
        (&external(5)["name"]["label"], &external(5)["number"]),
        (&json!("release"), &json!(9000))
    );
    assert!(builds[0]["lacks"]["--speculate mtp"].is_string());
}

#[test]
fn rows_name_their_build_and_get_the_same_settings_and_memory_as_on_the_bundled_one() {
    let sandbox = with_build();
    copy_library(&sandbox, "release/libllama.so");
    let flags =
        "-d 300 -ctk q8_0 -ctv q4_0 -fa 1 -ub 32 -np 2 --llama-cpp bundled,llama.cpp,release";
    let ran = sandbox.run(&format!("{SHORT_BENCH} {flags}")).exits(0);
    assert_eq!(ran.column("build_label"), ["bundled", "llama.cpp", "release"]);
    assert_eq!(ran.column("build_sha256")[1].as_str().unwrap().len(), 64);
    assert_eq!(ran.column("fill"), ["fast"; 3]);

    let record: Value =
        serde_json::from_slice(&fs::read(&sandbox.files("results")[0]).unwrap()).unwrap();
    let rows = &record["rows"];
    assert_eq!(rows[0]["effective"]["scratch_offset_bytes"], 16);
    for row in [1, 2] {
        assert_eq!(rows[row]["effective"], rows[0]["effective"]);
        assert_eq!(rows[row]["memory"], rows[0]["memory"]);
    }
    assert!(!record["builds"].to_string().contains(sandbox.path("").to_str().unwrap()));
    let shown = sandbox.run(&format!("show {}", sandbox.files("results")[0].display())).exits(0);
    assert!(shown.stdout.contains("release |"), "{}", shown.stdout);
}

#[test]
fn every_measuring_command_runs_on_the_build_of_the_environment() {
    let mut sandbox = with_build();
    sandbox.variables.push(("DYNO_LLAMA_CPP", "llama.cpp".into()));
    sandbox.write("schema.json", r#"{"enum": ["yes"]}"#);
    for command in [
        "memory -c 512",
        "run --prompt Hello -n 8 -r 1 --json-schema schema.json",
        "run --prompt Hello -n 8 -r 1 --speculate ngram",
        "profile --budget 0.1",
        "tune -p 0 -n 4 -fa 0,1 --budget 0.1",
        "compare -p 0 -n 4 -fa 0,1 -r 2 --quality -c 32 --chunks 1",
    ] {
        let ran = sandbox.run(&format!("{command} -m m.gguf -t 1 -o json")).exits(0);
        assert!(ran.stdout.contains(r#""build_label": "llama.cpp""#), "{command}: {}", ran.stdout);
    }
    sandbox.run(&format!("{SHORT_BENCH} -fitt 100")).exits(1);
    sandbox.run("run -m m.gguf --speculate mtp").refuses(&["has no --speculate mtp"]);
}

#[test]
fn a_build_that_cannot_be_trusted_gives_an_error_and_no_rate() {
    let sandbox = with_build();
    let refuses = |path: &str, words: &[&str]| {
        sandbox.run(&format!("{SHORT_BENCH} --llama-cpp {path}")).refuses(words);
    };
    sandbox.write("empty/README", "");
    refuses("empty", &["no libllama"]);
    refuses("missing", &["missing", "No such file"]);

    let header = fs::read_to_string(BUNDLED_HEADER).unwrap();
    copy_library(&sandbox, "stale/libllama.so");
    for (field, instead) in [("uint32_t n_rs_seq;", ""), ("bool check_tensors;", "bool a; bool b;")]
    {
        sandbox.write("stale/llama.h", header.replace(field, instead));
        refuses("stale", &["llama.h", "does not match"]);
    }

    // Bytes 18 and 19 of an ELF file name the architecture, and 243 is RISC-V.
    let mut for_other_cpu = sandbox.read("stale/libllama.so");
    for_other_cpu[18] = 243;
    sandbox.write("other/libllama.so", for_other_cpu);
    refuses("other", &["another CPU", "RISC-V"]);

    sandbox.write("needy/empty.c", "");
    let compile = "cc -shared empty.c -o libcudart.so && \
        cc -shared empty.c -Wl,--no-as-needed -L. -lcudart -o libllama.so && rm libcudart.so";
    assert!(
        Command::new("sh")
            .args(["-c", compile])
            .current_dir(sandbox.path("needy"))
            .status()
            .unwrap()
            .success()
    );
    refuses("needy", &["cannot be loaded", "libcudart.so"]);

    copy_library(&sandbox, "two/cuda/libllama.so");
    copy_library(&sandbox, "two/vulkan/libllama.so");
    refuses("two", &["several builds", "cuda/libllama.so, vulkan/libllama.so"]);

    // The shared library of the earlier configuration is still there.
    SmallCheckout::new(&sandbox).build(&["-DBUILD_SHARED_LIBS=OFF"]);
    refuses("llama.cpp", &["static", "-DBUILD_SHARED_LIBS=ON"]);
}

#[test]
fn an_instruction_that_the_cpu_lacks_is_named() {
    let sandbox = Sandbox::with_model();
    SmallCheckout::new(&sandbox).commit("avx", Behaviour::UsesUnknownInstruction);
    let ran = sandbox.run(&format!("{SHORT_BENCH} --llama-cpp llama.cpp@avx")).exits(1);
    assert!(ran.stderr.contains("built for another CPU"), "{}", ran.stderr);
    assert_eq!(ran.column("avg_ts"), [Value::Null]);
}

#[test]
fn set_reaches_a_field_by_its_name_and_refuses_others() {
    let sandbox = Sandbox::new();
    sandbox.synth("gemma3", "Q8_0", "m.gguf");
    let ran = sandbox.run(&format!("{SHORT_BENCH} -d 1500 -ub 32 --set swa_full=0,1")).exits(0);
    assert_eq!(ran.column("set_fields"), ["swa_full=0", "swa_full=1"]);
    let sizes = ran.column("kv_bytes");
    assert!(sizes[0].as_u64().unwrap() < sizes[1].as_u64().unwrap());
    for (setting, reason) in [
        ("mla_attn=3", "has no --set mla_attn"),
        ("n_threads=3", "use its flag"),
        ("swa_full=2", "0 or 1"),
        ("cb_eval=1", "pointer"),
    ] {
        sandbox.run(&format!("{SHORT_BENCH} --set {setting}")).refuses(&[reason]);
    }
}

#[test]
fn a_record_never_loads_a_build() {
    let sandbox = with_build();
    sandbox.run(&format!("{SHORT_BENCH} --llama-cpp llama.cpp -fa 0 -ctv q8_0,f16")).exits(1);
    sandbox.run("bench --resume").refuses(&["build llama.cpp", "repeat the whole command"]);
}

#[test]
fn commits_are_compiled_once_with_the_checkouts_own_configuration_and_leave_it_unchanged() {
    let sandbox = Sandbox::with_model();
    let checkout = SmallCheckout::new(&sandbox);
    let hash = checkout.commit("first", Behaviour::Sound);
    checkout.commit("broken", Behaviour::DoesNotCompile);
    sandbox.write("llama.cpp/build/CMakeCache.txt", "GGML_REFUSE:STRING=as configured\n");
    let before = checkout.state();
    let bench = |flags: &str| sandbox.run(&format!("{SHORT_BENCH} --llama-cpp llama.cpp@{flags}"));

    bench("first").refuses(&["first does not compile", "CMake Error"]);
    let ran = bench("first --cmake-args -DGGML_OTHER=$(touch%20x)").exits(0);
    assert_eq!(
        (ran.column("build_commit"), ran.column("build_label")),
        (vec![json!(hash)], vec![json!("first")])
    );
    assert!(ran.stderr.contains("compiling first"));
    assert!(
        !bench("first --cmake-args -DGGML_OTHER=$(touch%20x)")
            .exits(0)
            .stderr
            .contains("compiling")
    );
    bench("broken --cmake-args -DGGML_OTHER=1").refuses(&["does not compile", "no_such_function"]);
    bench("--output=x").refuses(&["no commit named"]);
    assert!(checkout.state() == before);
}

#[test]
fn a_comparison_of_builds_finds_the_slow_one_and_the_wrong_one() {
    let sandbox = Sandbox::with_model();
    let checkout = SmallCheckout::new(&sandbox);
    checkout.commit("slow", Behaviour::Slow);
    checkout.commit("wrong", Behaviour::WrongRope);
    let compare = |builds: &str| {
        sandbox.run(&format!(
            "compare -m m.gguf -t 1 -p 0 -n 8 -r 6 -o json --llama-cpp bundled,{builds}"
        ))
    };
    // With two settings, each is compared with itself on the first build.
    let slow = compare("llama.cpp@slow -fa 0,1").exits(0);
    assert_eq!(slow.column("verdict"), ["slower"; 2]);
    assert_eq!(slow.column("logits_difference"), [0.0; 2]);

    let wrong = compare("llama.cpp@wrong").exits(1);
    assert_eq!(wrong.column("logits_agree"), [false]);
    assert!(wrong.stderr.contains("the logits of wrong differ"), "{}", wrong.stderr);
}

#[test]
fn a_profile_of_two_builds_names_the_kernel_that_changed() {
    let sandbox = Sandbox::with_model();
    let checkout = SmallCheckout::new(&sandbox);
    checkout.commit("before", Behaviour::Sound);
    checkout.commit("after", Behaviour::SlowRope);
    let command =
        "profile -m m.gguf -t 1 --budget 1 -o json --llama-cpp llama.cpp@before,llama.cpp@after";
    let profile = sandbox.run(command).exits(0).json();
    let largest = &profile["changes"][0];
    assert_eq!((&largest["op"], &largest["verdict"]), (&json!("ROPE"), &json!("slower")));
    assert_eq!((&largest["baseline"], &largest["build"]), (&json!("before"), &json!("after")));
}

#[test]
fn a_commit_is_compiled_with_its_own_defaults() {
    let sandbox = Sandbox::new();
    let checkout = SmallCheckout::new(&sandbox);
    let project = String::from_utf8(sandbox.read("llama.cpp/CMakeLists.txt")).unwrap();
    for default in ["OFF", "ON"] {
        let option = format!("option(GGML_REFUSE \"\" {default})\nif(GGML_REFUSE)");
        sandbox.write("llama.cpp/CMakeLists.txt", project.replace("if(GGML_REFUSE)", &option));
        checkout.commit(default, Behaviour::Sound);
    }
    sandbox.run("devices --llama-cpp llama.cpp@OFF").exits(0);
    sandbox.run("devices --llama-cpp llama.cpp@ON").refuses(&["ON does not compile"]);
}
