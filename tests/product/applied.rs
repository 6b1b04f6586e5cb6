//! Tests that a record says what llama.cpp really did with its threads, its weights and its scratch
//! buffer, and not only what was asked of it.

use std::process::Command;

use llm_dyno::units::Tokens;
use llm_dyno::{EngineKind, Rig, Test};
use serde_json::Value;

use crate::support::{Ran, Sandbox, settings};

const QUICK: &str = "bench -m m.gguf -p 0 -n 2 -r 1 --no-warmup -o json";

/// Runs `sh -c "SHELL_LINE llm-dyno WORDS"`, so that the shell can set limits first.
fn run_after(sandbox: &Sandbox, shell_line: &str, words: &str) -> Ran {
    let dyno = sandbox.command(words);
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("{shell_line} \"$@\""), "sh"]).arg(dyno.get_program());
    shell.args(dyno.get_args()).current_dir(sandbox.path(""));
    shell.envs(dyno.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell.output().unwrap().into()
}

/// The text of the first row's warning of this kind, if it has one.
fn evidence(ran: &Ran, kind: &str) -> Option<String> {
    let warnings = ran.column("warnings").remove(0);
    let warning = warnings.as_array().unwrap().iter().find(|warning| warning["kind"] == kind)?;
    Some(warning["evidence"].as_str().unwrap().to_owned())
}

/// Lists the CPUs that the calling thread may run on.
fn own_cpus() -> Vec<usize> {
    let status = procfs::process::Process::new_with_root(
        std::fs::canonicalize("/proc/thread-self").unwrap(),
    );
    let ranges = status.unwrap().status().unwrap().cpus_allowed_list.unwrap();
    ranges.into_iter().flat_map(|(first, last)| first as usize..=last as usize).collect()
}

/// Writes the hex mask for `-C` that holds only this CPU.
fn mask(cpu: usize) -> String {
    format!("0x{:x}{}", 1 << (cpu % 4), "0".repeat(cpu / 4))
}

#[test]
fn a_mask_with_cpus_that_we_cannot_use_is_refused() {
    let sandbox = Sandbox::with_model();
    let first = own_cpus()[0];
    sandbox
        .run(&format!("{QUICK} -t 2 -C {} --cpu-strict 1", mask(511)))
        .refuses(&["-C", "CPU 511"]);
    run_after(
        &sandbox,
        &format!("exec taskset -c {first}"),
        &format!("{QUICK} -C {}", mask(first + 1)),
    )
    .refuses(&[&format!("CPU {}", first + 1), &format!("only CPU {first}")]);
}

#[test]
fn more_threads_than_the_mask_has_cpus_raise_a_warning() {
    let mut sandbox = Sandbox::with_model();
    // Threads that spin while they wait would make this slow.
    sandbox.variables.push(("OMP_WAIT_POLICY", "passive".into()));
    let run = |threads| sandbox.run(&format!("{QUICK} -t {threads} -C {}", mask(own_cpus()[0])));
    assert!(evidence(&run(2).exits(0), "too-many-threads").unwrap().contains("2 threads"));
    assert_eq!(evidence(&run(1).exits(0), "too-many-threads"), None);
}

#[test]
fn a_mask_holds_for_a_single_thread_and_only_for_its_own_rig() {
    let sandbox = Sandbox::with_model();
    let (model, all) = (sandbox.model("m.gguf"), own_cpus());
    let last = vec![all[all.len() - 1]];
    let mut masked = settings(EngineKind::Llama);
    masked.scheduling.cpus = last.clone();
    let mut free = Rig::open(&model, &settings(EngineKind::Llama), Tokens(8)).unwrap();
    let mut pinned = Rig::open(&model, &masked, Tokens(8)).unwrap();
    for _ in 0..2 {
        free.time(Test::decode(1)).unwrap();
        assert_eq!(own_cpus(), all);
        pinned.time(Test::decode(1)).unwrap();
        assert_eq!(own_cpus(), last);
    }
    drop(pinned);
    assert_eq!(own_cpus(), all);
}

#[test]
fn settings_that_llama_cpp_ignores_are_named() {
    let mut sandbox = Sandbox::with_model();
    assert_eq!(evidence(&sandbox.run(&format!("{QUICK} -t 1")).exits(0), "not-applied"), None);

    sandbox.variables.push(("OMP_THREAD_LIMIT", "1".into()));
    let ran = sandbox.run(&format!("{QUICK} -t 2 --poll 0 --cpu-strict 1 --numa isolate")).exits(0);
    let named = evidence(&ran, "not-applied").unwrap();
    for flag in ["-t was", "--poll was", "--cpu-strict was"] {
        assert!(named.contains(flag), "{named}");
    }
    let has_one_node = !std::path::Path::new("/sys/devices/system/node/node1").exists();
    assert_eq!(named.contains("--numa was"), has_one_node);
    assert_eq!(ran.column("n_threads"), [1]);
}

#[test]
fn weights_that_could_not_be_locked_are_not_reported_as_locked() {
    // `ulimit -l 0` does not bind root, so as root the command also drops the capability to lock
    // memory, where `setpriv` works.
    let line = "ulimit -l 0; without='setpriv --bounding-set -ipc_lock'; \
        [ $(id -u) = 0 ] && $without true || without=; exec $without";
    let ran =
        run_after(&Sandbox::with_model(), line, &format!("{QUICK} -t 1 -lm mmap+mlock,mlock"))
            .exits(0);
    assert_eq!(ran.column("load_mode"), ["mmap", "none"]);
    assert!(evidence(&ran, "not-applied").unwrap().contains("ulimit -l"));
}

#[test]
fn a_limit_on_the_address_space_is_named() {
    let sandbox = Sandbox::with_model();
    let run = |kibibytes: u32, depth: u32| {
        run_after(
            &sandbox,
            &format!("ulimit -v {kibibytes}; exec"),
            &format!("{QUICK} -t 1 -d {depth}"),
        )
    };
    // This cache takes 2 GB, and llama.cpp reports that it cannot allocate it.
    let ran = run(1_000_000, 4_000_000);
    assert!(ran.code != Some(0) && ran.stderr.contains("ulimit -v"), "{ran:?}");

    // Lower the limit until a small run fails. llama.cpp then aborts instead of reporting an error.
    let mut runs = (0..=30).rev().map(|step| run(step * 10_000, 0));
    let ran = runs.find(|ran| ran.code != Some(0)).unwrap();
    assert!(ran.stderr.contains("ulimit -v"), "{ran:?}");
}

#[test]
fn the_scratch_buffer_is_where_llama_bench_usually_has_it() {
    let sandbox = Sandbox::with_model();
    sandbox.run(&format!("{QUICK} -t 1")).exits(0);
    let record = std::fs::read(&sandbox.files("results")[0]).unwrap();
    let record: Value = serde_json::from_slice(&record).unwrap();
    assert_eq!(record["rows"][0]["effective"]["scratch_offset_bytes"], 16);

    let rig = Rig::open(&sandbox.model("m.gguf"), &settings(EngineKind::Llama), Tokens(8)).unwrap();
    assert_eq!(serde_json::json!(rig.effective())["scratch_offset_bytes"], 16);
}

#[test]
fn a_program_that_links_the_library_keeps_its_own_array_allocator() {
    for program in [std::env::current_exe().unwrap(), env!("CARGO_BIN_EXE_llm-dyno").into()] {
        let symbols = Command::new("nm").arg("--undefined-only").arg(&program).output().unwrap();
        // `_Znam` is the mangled name of `operator new[]`. It is an undefined symbol as long as it
        // comes from the C++ library, and not from us.
        assert!(Ran::from(symbols).exits(0).stdout.contains(" _Znam"), "{}", program.display());
    }
}
