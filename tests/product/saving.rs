//! Tests that results reach the user when the record cannot be saved, and that a saved record can
//! be resumed.

use std::process::{Command, Stdio};

use crate::processes::{signal, stored_record, wait_until};
use crate::support::{Ran, Sandbox};

/// Simulates a full disk, by running a command that can write no file larger than `blocks` times
/// 512 bytes.
fn run_with_file_limit(sandbox: &Sandbox, blocks: u32, words: &str) -> Ran {
    let direct = sandbox.command(words);
    let mut limited = Command::new("sh");
    limited.args(["-c", &format!("ulimit -f {blocks} && exec \"$0\" \"$@\"")]);
    limited.arg(direct.get_program()).args(direct.get_args()).current_dir(sandbox.path(""));
    for (name, value) in direct.get_envs() {
        if let Some(value) = value {
            limited.env(name, value);
        }
    }
    limited.env("TMPDIR", sandbox.path("")).output().unwrap().into()
}

#[test]
fn a_disk_that_is_full_from_the_start_is_refused_before_anything_is_measured() {
    let sandbox = Sandbox::with_model();
    for command in ["bench", "compare -fa 0,1", "tune", "profile", "run", "memory"] {
        // With one block, the folder takes a small file, but no record.
        for blocks in [0, 1] {
            run_with_file_limit(&sandbox, blocks, &format!("{command} -m m.gguf -t 1"))
                .refuses(&["cannot write", "results"]);
        }
    }
}

#[test]
fn a_disk_that_fills_up_costs_no_printed_row_and_fails_the_command() {
    let sandbox = Sandbox::with_model();
    // The empty record fits, and the samples of any one row do not.
    let sweep = "bench -m m.gguf -t 1 -p 0 -n 16 -d 0,100,200 -r 100 -o json";
    let ran = run_with_file_limit(&sandbox, 60, sweep).exits(2);
    assert_eq!(ran.column("status"), ["ok"; 3]);
    assert!(ran.stderr.contains("measuring goes on") && ran.stderr.contains("error: cannot write"));

    let ran = run_with_file_limit(&sandbox, 60, &format!("{sweep} -oe csv")).exits(2);
    assert_eq!(ran.column("status"), ["ok"; 3]);
    assert!(ran.stderr.contains("error: cannot write") && ran.stderr.contains("avg_ts"));

    let comparison = "compare -m m.gguf -t 1 -fa 0,1 -p 0 -n 8 -r 20 -o json";
    assert_eq!(run_with_file_limit(&sandbox, 60, comparison).exits(2).column("rounds"), [20]);
}

#[test]
fn a_record_that_its_folder_no_longer_takes_goes_to_the_temporary_folder() {
    let sandbox = Sandbox::with_model();
    std::fs::create_dir(sandbox.path("tmp")).unwrap();
    let mut command = sandbox.command("bench -m m.gguf -t 1 -p 0 -n 512 -r 100000 -oe jsonl");
    command.env("TMPDIR", sandbox.path("tmp")).stdout(Stdio::piped()).stderr(Stdio::piped());
    let parent = command.spawn().unwrap();
    wait_until("a pass is saved", || {
        stored_record(&sandbox).filter(|record| !record.rows[0].passes.is_empty())
    });
    // The command is stopped meanwhile, so that it cannot create the folder again.
    signal("STOP", parent.id());
    wait_until("a file takes the folder's place", || {
        let _ = std::fs::remove_dir_all(sandbox.path("results"));
        std::fs::write(sandbox.path("results"), "").ok()
    });
    signal("CONT", parent.id());
    signal("INT", parent.id());

    let ran = Ran::from(parent.wait_with_output().unwrap()).exits(2);
    let [rescued] = &sandbox.files("tmp")[..] else { panic!("{ran:?}") };
    assert!(ran.stderr.contains(&format!("record: {}", rescued.display())), "{ran:?}");
    assert!(!llm_dyno::record::Record::read(rescued).unwrap().rows[0].passes.is_empty());
}

/// Marks the only row of the only record as unfinished, and returns the record's path. `command`
/// replaces the command that the record says it came from.
fn leave_unfinished(sandbox: &Sandbox, command: Option<&str>) -> String {
    let path = sandbox.files("results").pop().unwrap().display().to_string();
    let mut record: serde_json::Value = serde_json::from_slice(&sandbox.read(&path)).unwrap();
    record["rows"][0]["status"] = "pending".into();
    if let Some(command) = command {
        record["command"] = serde_json::json!([command]);
    }
    sandbox.write(&path, record.to_string());
    path
}

#[test]
fn a_bare_resume_finds_a_model_whose_path_holds_the_users_name() {
    let mut sandbox = Sandbox::new();
    sandbox.variables.push(("USER", "ada".into()));
    sandbox.synth("llama", "Q8_0", "ada/models/ada-q8.gguf");
    sandbox.run("bench -m ada/models/ada-q8.gguf -t 1 -p 0 -n 4 -r 1").exits(0);
    let path = leave_unfinished(&sandbox, None);
    assert_eq!(sandbox.run("bench --resume -o json").exits(0).column("status"), ["ok"]);
    let stored = String::from_utf8(sandbox.read(&path)).unwrap();
    assert!(stored.contains("USER/models/USER-q8.gguf") && !stored.contains("ada/"));
}

#[test]
fn resume_leaves_the_record_of_gpu_check_alone() {
    let sandbox = Sandbox::with_model();
    sandbox.run("bench -m m.gguf -t 1 -p 0 -n 4 -r 1").exits(0);
    let path = leave_unfinished(&sandbox, Some("gpu-check"));
    sandbox.run("bench --resume").refuses(&["no unfinished sweep"]);
    sandbox.run(&format!("bench --resume {path}")).refuses(&["only a record of `bench`"]);
}
