//! Tests of killing a worker or its parent in the middle of a sweep.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use llm_dyno::record::Status;

use crate::processes::{signal, state_and_parent, stored_record, wait_until, workers_of};
use crate::support::{Ran, Sandbox};

/// A sweep of three rows. The pause before each gives a test time to send its signal.
const SWEEP: &str = "bench -m m.gguf -p 0 -n 8 -d 0,200,400 -t 1 -r 1 --delay 1 --progress -o json";

/// Starts the sweep, and returns once its first row has finished.
fn start(sandbox: &Sandbox) -> Child {
    let mut parent =
        sandbox.command(SWEEP).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(parent.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert!(line.starts_with("row 1"), "{line}");
    parent
}

#[test]
fn a_killed_worker_costs_one_row() {
    let sandbox = Sandbox::with_model();
    let parent = start(&sandbox);
    signal("KILL", workers_of(&parent)[0]);
    let ran = Ran::from(parent.wait_with_output().unwrap()).exits(1);
    let failed: Vec<_> = ran.column("error").into_iter().filter(|error| !error.is_null()).collect();
    assert!(failed.len() == 1 && failed[0].as_str().unwrap().contains("SIGKILL"), "{failed:?}");
    assert_eq!(ran.column("status").len(), 3);
    assert_eq!(sandbox.run("bench --resume -o json").exits(0).column("status"), ["ok"; 3]);
}

#[test]
fn a_model_that_is_written_to_gives_no_more_rows() {
    let sandbox = Sandbox::with_model();
    let parent = start(&sandbox);
    let mut model = std::fs::File::options().append(true).open(sandbox.path("m.gguf")).unwrap();
    std::io::Write::write_all(&mut model, b"x").unwrap();
    let ran = Ran::from(parent.wait_with_output().unwrap()).exits(1);
    assert!(ran.column("error")[2].as_str().unwrap().contains("changed after it was hashed"));
}

#[test]
fn ctrl_c_prints_what_there_is_and_resume_does_the_rest() {
    let sandbox = Sandbox::with_model();
    let parent = start(&sandbox);
    signal("INT", parent.id());
    let before = Ran::from(parent.wait_with_output().unwrap()).exits(130);
    assert!(before.column("status").len() < 3);

    sandbox.run(&format!("{SWEEP} -fa 0 --resume")).refuses(&["no unfinished sweep"]);
    let after = sandbox.run("bench --resume -o json").exits(0);
    assert_eq!(after.column("status"), ["ok"; 3]);
    assert_eq!(after.column("samples_ns")[0], before.column("samples_ns")[0]);
    assert!(stored_record(&sandbox).unwrap().is_finished());
}

#[test]
fn a_killed_parent_takes_its_worker_along_and_loses_no_row() {
    let sandbox = Sandbox::with_model();
    let mut parent = start(&sandbox);
    let worker = workers_of(&parent)[0];
    parent.kill().unwrap();
    parent.wait().unwrap();
    wait_until("the worker ends", || {
        state_and_parent(worker).is_none_or(|(state, _)| state == "Z").then_some(())
    });
    assert_eq!(stored_record(&sandbox).unwrap().rows[0].status, Status::Ok);
    assert_eq!(sandbox.run(&format!("{SWEEP} --resume")).exits(0).column("status"), ["ok"; 3]);
}

#[test]
#[cfg(target_os = "linux")]
fn opening_candle_leaves_the_environment_of_a_threaded_program_alone() {
    // Other tests set candle's variables, so this one runs itself again in a process of its own.
    let Some(model) = std::env::var_os("MODEL") else {
        let sandbox = Sandbox::with_model();
        let mut alone = std::process::Command::new(std::env::current_exe().unwrap());
        alone.arg("opening_candle_leaves").env("MODEL", sandbox.path("m.gguf"));
        let ran =
            crate::support::Ran::from(alone.env_remove("RAYON_NUM_THREADS").output().unwrap());
        return assert!(ran.stdout.contains("1 passed"), "{ran:?}");
    };
    std::thread::spawn(std::thread::park);
    let model = llm_dyno::Store::default().get(&llm_dyno::Source::Path(model.into())).unwrap();
    let settings = llm_dyno::Settings {
        n_threads: 999,
        ..llm_dyno::Settings::new(llm_dyno::EngineKind::Candle)
    };
    let error = llm_dyno::Rig::open(&model, &settings, llm_dyno::units::Tokens(8)).err().unwrap();
    assert!(error.to_string().contains("RAYON_NUM_THREADS=999"), "{error}");
    assert_eq!(std::env::var_os("RAYON_NUM_THREADS"), None);
}
