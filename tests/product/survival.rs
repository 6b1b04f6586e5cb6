//! Tests that however a measuring command ends, the work that it has finished is in a record that
//! `show` opens.

use std::fs::File;
use std::process::{Child, Stdio};

use llm_dyno::record::{Record, Status};

use crate::processes::{signal, stored_record, wait_until, workers_of};
use crate::support::{Ran, Sandbox};

struct MeasuringCommand {
    name: &'static str,
    /// Flags with which the command soon ends by itself.
    short: &'static str,
    /// Flags with which the command runs for long enough to be stopped.
    long: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    Signal(&'static str),
    KilledWorker,
    ClosedPipe,
    FullStdout,
}

const ENDINGS: [Ending; 6] = [
    Ending::Signal("TERM"),
    Ending::Signal("INT"),
    Ending::Signal("KILL"),
    Ending::KilledWorker,
    Ending::ClosedPipe,
    Ending::FullStdout,
];

fn has_passes(record: &Record) -> bool {
    record.rows.iter().any(|row| !row.passes.is_empty())
}

fn start(sandbox: &Sandbox, name: &str, flags: &str, stdout: Stdio) -> Child {
    let mut command = sandbox.command(&format!("{name} -m m.gguf -t 1 {flags}"));
    command.stdout(stdout).stderr(Stdio::piped()).spawn().unwrap()
}

/// Runs the command and brings about the ending. For a signal or a killed worker, it also returns
/// the record as it was on disk just before.
fn end(sandbox: &Sandbox, command: &MeasuringCommand, ending: Ending) -> (Ran, Option<Record>) {
    let mut before = None;
    let mut parent = match ending {
        Ending::ClosedPipe => start(sandbox, command.name, command.short, Stdio::piped()),
        Ending::FullStdout => {
            let full = File::options().write(true).open("/dev/full").unwrap();
            start(sandbox, command.name, command.short, full.into())
        }
        Ending::Signal(_) | Ending::KilledWorker => {
            let parent = start(sandbox, command.name, command.long, Stdio::piped());
            before =
                Some(wait_until("a pass is saved", || stored_record(sandbox).filter(has_passes)));
            parent
        }
    };
    match ending {
        Ending::Signal(name) => signal(name, parent.id()),
        Ending::ClosedPipe => drop(parent.stdout.take()),
        Ending::FullStdout => {}
        Ending::KilledWorker => {
            // Killing a worker just as its round ends fails no row, so this may take several tries.
            wait_until("a row fails", || {
                if let Some(&worker) = workers_of(&parent).first() {
                    signal("KILL", worker);
                }
                stored_record(sandbox).filter(Record::has_failures)
            });
            signal("INT", parent.id());
        }
    }
    (parent.wait_with_output().unwrap().into(), before)
}

fn keeps_what_it_has_finished(command: &MeasuringCommand) {
    for ending in ENDINGS {
        let sandbox = Sandbox::with_model();
        let (ran, before) = end(&sandbox, command, ending);
        let context = format!("{} after {ending:?}: {ran:?}", command.name);
        let record = stored_record(&sandbox).unwrap_or_else(|| panic!("no record: {context}"));

        match ending {
            Ending::Signal("TERM") => assert_eq!(ran.code, Some(143), "{context}"),
            Ending::Signal("INT") => assert_eq!(ran.code, Some(130), "{context}"),
            Ending::Signal(_) => assert_eq!(ran.code, None, "{context}"),
            Ending::KilledWorker => assert!(ran.stderr.contains("SIGKILL"), "{context}"),
            Ending::ClosedPipe => assert_eq!(ran.code, Some(0), "{context}"),
            Ending::FullStdout => {
                assert_eq!(ran.code, Some(2), "{context}");
                // The table goes to stderr instead.
                assert!(ran.stderr.contains("| ---") && ran.stderr.contains("stdout"), "{context}");
            }
        }
        assert!(has_passes(&record), "{context}");
        match before {
            None => assert!(record.rows.iter().all(|row| row.status == Status::Ok), "{context}"),
            Some(before) => {
                for (earlier, later) in before.rows.iter().zip(&record.rows) {
                    assert!(
                        later.passes.concat().starts_with(&earlier.passes.concat()),
                        "{context}"
                    );
                    assert!(
                        earlier.status != Status::Ok || later.status == Status::Ok,
                        "{context}"
                    );
                }
                assert!(record.rows.len() >= before.rows.len(), "{context}");
            }
        }

        let path = llm_dyno::internals::list_files(&sandbox.path("results")).unwrap().remove(0);
        let shown = sandbox.run(&format!("show {} -o json", path.display())).exits(0);
        let has_rate = shown.column("decode_tok_s").iter().any(|rate| rate.is_f64())
            || shown.column("prefill_tok_s").iter().any(|rate| rate.is_f64());
        // A failed row shows no rate, and every row may have failed.
        assert!(has_rate || ending == Ending::KilledWorker, "{context}: {shown:?}");
        sandbox.run(&format!("report {}", path.display())).exits(0);
    }
}

#[test]
fn bench() {
    keeps_what_it_has_finished(&MeasuringCommand {
        name: "bench",
        short: "-p 8 -n 8 -r 2",
        long: "-p 512 -n 512 -r 100000",
    });
}

#[test]
fn compare() {
    keeps_what_it_has_finished(&MeasuringCommand {
        name: "compare",
        short: "-fa 0,1 -p 0 -n 8 -r 2",
        long: "-fa 0,1 -p 0 -n 8 -r 1000",
    });
}

#[test]
fn tune() {
    keeps_what_it_has_finished(&MeasuringCommand {
        name: "tune",
        short: "-fa 0,1 -p 0 -n 8 --budget 0",
        long: "-fa 0,1 -p 0 -n 8 --budget 1000",
    });
}

#[test]
fn profile() {
    keeps_what_it_has_finished(&MeasuringCommand {
        name: "profile",
        short: "--budget 0",
        long: "-p 512 -d 0,1024,2048 --budget 1000",
    });
}

#[test]
fn run() {
    keeps_what_it_has_finished(&MeasuringCommand {
        name: "run",
        short: "--prompt Hello -n 8 -r 2",
        long: "--prompt Hello -n 64 -r 2000 --speculate none,ngram --delay 0.02",
    });
}
