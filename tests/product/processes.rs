//! Watching and signalling a command while it runs.

use std::process::{Child, Command, Stdio};
use std::time::Duration;

use llm_dyno::record::Record;

use crate::support::Sandbox;

/// Calls `attempt` until it returns a value, and panics after two and a half minutes.
#[track_caller]
pub fn wait_until<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    for _ in 0..3000 {
        if let Some(value) = attempt() {
            return value;
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    panic!("it never happened that {what}");
}

/// Reads a process's state, such as `Z` for a zombie, and its parent's id. Returns `None` if there
/// is no such process.
pub fn state_and_parent(process: u32) -> Option<(String, u32)> {
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.to_owned(), fields.next()?.parse().ok()?))
}

pub fn workers_of(parent: &Child) -> Vec<u32> {
    let mut workers = Vec::new();
    for entry in std::fs::read_dir("/proc").unwrap().flatten() {
        if let Ok(process) = entry.file_name().to_string_lossy().parse()
            && state_and_parent(process).is_some_and(|(_, its_parent)| its_parent == parent.id())
        {
            workers.push(process);
        }
    }
    workers
}

/// Sends a signal, such as `KILL`. It is no error if the process has already ended.
pub fn signal(name: &str, process: u32) {
    let kill = format!("kill -s {name} {process}");
    Command::new("sh").args(["-c", &kill]).stderr(Stdio::null()).status().unwrap();
}

/// Reads the only record in the sandbox's results folder, or returns `None` if there is none yet.
pub fn stored_record(sandbox: &Sandbox) -> Option<Record> {
    let paths = llm_dyno::internals::list_files(&sandbox.path("results")).ok()?;
    assert!(paths.len() <= 1, "{paths:?}");
    Some(Record::read(paths.first()?).unwrap())
}
