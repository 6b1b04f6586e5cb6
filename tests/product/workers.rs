//! Killing workers and their parent in the middle of a sweep.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use llm_dyno::record::{Record, Status};

use crate::support::{Ran, Sandbox};

/// Three rows, with a pause in each to be caught in.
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

fn state_and_parent(process: &str) -> Option<(String, u32)> {
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.to_owned(), fields.next()?.parse().ok()?))
}

fn worker_of(parent: &Child) -> String {
    let mut processes = std::fs::read_dir("/proc")
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    processes
        .find(|process| state_and_parent(process).is_some_and(|(_, of)| of == parent.id()))
        .unwrap()
}

fn signal(name: &str, process: impl std::fmt::Display) {
    assert!(
        Command::new("sh")
            .args(["-c", &format!("kill -s {name} {process}")])
            .status()
            .unwrap()
            .success()
    );
}

fn stored(sandbox: &Sandbox) -> Record {
    let [path] = &llm_dyno::internals::list_files(&sandbox.path("results")).unwrap()[..] else {
        panic!("one record")
    };
    Record::read(path).unwrap()
}

#[test]
fn a_killed_worker_costs_one_row() {
    let sandbox = Sandbox::with_model();
    let parent = start(&sandbox);
    signal("KILL", worker_of(&parent));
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
    assert!(stored(&sandbox).is_finished());
}

#[test]
fn a_killed_parent_takes_its_worker_along_and_loses_no_row() {
    let sandbox = Sandbox::with_model();
    let mut parent = start(&sandbox);
    let worker = worker_of(&parent);
    parent.kill().unwrap();
    parent.wait().unwrap();
    let has_ended = |_| {
        std::thread::sleep(std::time::Duration::from_millis(20));
        state_and_parent(&worker).is_none_or(|(state, _)| state == "Z")
    };
    assert!((0..3000).any(has_ended), "the worker lives on");
    assert_eq!(stored(&sandbox).rows[0].status, Status::Ok);
    assert_eq!(sandbox.run(&format!("{SWEEP} --resume")).exits(0).column("status"), ["ok"; 3]);
}
