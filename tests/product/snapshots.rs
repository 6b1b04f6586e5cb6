//! Snapshots of every table and JSON output, made from one stored record of each command.
//!
//! After an intended change, `DYNO_WRITE_SNAPSHOTS=1 scripts/test --test product snapshots` writes
//! the expected files again.

use std::path::{Path, PathBuf};

use llm_dyno::internals::outputs::{
    bench, compare, llama_bench, machine, memory, notes, profile, run, traces, tune,
};
use llm_dyno::record::{Facet, Record};
use llm_dyno::study::PlannedCache;
use serde::Serialize;

use crate::support::Sandbox;

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/snapshots")
}

/// All outputs of one record, each under a heading.
struct Snapshot {
    command: &'static str,
    record: Record,
    /// A sandbox that holds the record as `record.json`.
    sandbox: Sandbox,
    text: String,
}

impl Snapshot {
    /// Starts the snapshot of a command's record with the outputs that every record has.
    fn of(command: &'static str) -> Self {
        let path = folder().join(format!("records/{command}.json"));
        let mut sandbox = Sandbox::new();
        // These names are masked in reports, so they must not depend on who runs the test.
        for name in ["USER", "USERNAME", "LOGNAME", "SUDO_USER"] {
            sandbox.variables.push((name, "nobody".into()));
        }
        sandbox.write("record.json", std::fs::read(&path).unwrap());
        let record = Record::read(&path).unwrap();
        let mut snapshot = Self { command, record: record.clone(), sandbox, text: String::new() };
        snapshot.add("notes", notes::notes(&record).join("\n"));
        snapshot.add("warnings", notes::warnings(&record).join("\n"));
        snapshot.add("errors", notes::errors(&record).join("\n"));
        snapshot.add_command("show record.json");
        snapshot.add_command("show record.json -o json");
        let page = crate::crafted::page(&snapshot.sandbox, "record.json");
        let (_style, body) = page.split_once("</style>").unwrap();
        snapshot.add("report", body);
        snapshot
    }

    /// Appends an output under a heading.
    fn add(&mut self, heading: &str, output: impl ToString) {
        // Long numbers are rounded, because the last digits of a logarithm or a power differ
        // between systems.
        let long_number = regex::regex!(r"\d+\.\d{9,}(e-?\d+)?");
        let output = output.to_string();
        let rounded = long_number.replace_all(&output, |found: &regex::Captures| {
            format!("{:.5e}", found[0].parse::<f64>().unwrap())
        });
        self.text += &format!("===== {heading}\n{}\n\n", rounded.trim_end());
    }

    fn add_json(&mut self, heading: &str, value: impl Serialize) {
        self.add(heading, serde_json::to_string_pretty(&value).unwrap());
    }

    /// Runs llm-dyno on the record, and appends its exit code, stdout and stderr.
    fn add_command(&mut self, words: &str) {
        let ran = self.sandbox.run(words);
        self.add(words, format!("exit {:?}\n{}{}", ran.code.unwrap(), ran.stdout, ran.stderr));
    }

    /// Exports the record, and appends each file that this writes.
    fn add_export(&mut self, flags: &str) {
        self.sandbox.run(&format!("export record.json --out exported {flags}")).exits(0);
        for path in self.sandbox.files("exported") {
            let name = path.file_name().unwrap().display().to_string();
            self.add(&format!("export {flags}: {name}"), std::fs::read_to_string(&path).unwrap());
        }
        std::fs::remove_dir_all(self.sandbox.path("exported")).unwrap();
    }

    /// Compares all the outputs with the expected file, line by line.
    fn check(self) {
        let path = folder().join(format!("{}.txt", self.command));
        if std::env::var_os("DYNO_WRITE_SNAPSHOTS").is_some() {
            std::fs::write(&path, &self.text).unwrap();
        }
        let expected = std::fs::read_to_string(&path).unwrap();
        for (number, (found, expected)) in (1..).zip(self.text.lines().zip(expected.lines())) {
            assert_eq!(found, expected, "line {number} of {}", path.display());
        }
        assert_eq!(self.text.lines().count(), expected.lines().count(), "{}", path.display());
    }
}

#[test]
fn of_bench() {
    let mut snapshot = Snapshot::of("bench");
    let record = &snapshot.record.clone();
    let rows = llama_bench::rows(record);
    snapshot.add("-o md", bench::table(record));
    snapshot.add_json("-o json", &rows);
    snapshot.add("-o csv", llama_bench::csv(&rows));
    snapshot.add("-o sql", llama_bench::sql(&rows[..1]));

    let plan = [
        PlannedCache { group: 0, rows: vec![0, 1, 2, 3] },
        PlannedCache { group: 1, rows: vec![4] },
    ];
    snapshot.add("--dry-run", bench::plan_table(record, &plan));
    snapshot.add_json("--dry-run -o json, first row", &bench::plan_rows(record, &plan)[0]);
    snapshot.add_command("compare record.json record.json");
    snapshot.add_export("--to registry");
    snapshot.check();
}

#[test]
fn of_memory() {
    let mut snapshot = Snapshot::of("memory");
    snapshot.add("-o md", memory::table(&snapshot.record));
    snapshot.add_json("-o json", memory::rows(&snapshot.record));
    snapshot.check();
}

#[test]
fn of_run() {
    let mut snapshot = Snapshot::of("run");
    snapshot.add("-o md", run::text(&snapshot.record));
    snapshot.add_json("-o json", run::rows(&snapshot.record));
    snapshot.add_command("compare record.json record.json -o json");
    snapshot.add_export("--to registry");
    snapshot.add_export(&format!("--to benchmark-result --origin owner/model@{}", "a".repeat(40)));
    snapshot.add_export("--to thread-arm");
    snapshot.check();
}

#[test]
fn of_profile() {
    let mut snapshot = Snapshot::of("profile");
    let mut record = snapshot.record.clone();
    snapshot.add("-o md, side by side", profile::text(&record, &[]));
    snapshot.add_json("-o json", profile::json(&record, &[]));
    record.profiles.truncate(1);
    snapshot.add("-o md", profile::text(&record, &[]));
    snapshot.add("--by name,shape", profile::text(&record, &[Facet::Name, Facet::Shape]));
    snapshot.add("--folded", traces::folded(&profile::breakdowns(&record)));
    snapshot.add("--trace", traces::chrome(&profile::breakdowns(&record)));
    snapshot.check();
}

#[test]
fn of_compare() {
    let mut snapshot = Snapshot::of("compare");
    let findings = compare::live(&snapshot.record);
    snapshot.add("-o md", format!("{}{}", findings.text, findings.notes.join("\n")));
    snapshot.add_json("-o json --fail-if-slower 3%", findings.rows(Some(0.03)));
    snapshot.check();
}

#[test]
fn of_tune() {
    let mut snapshot = Snapshot::of("tune");
    snapshot.add("-o md", tune::text(&snapshot.record));
    snapshot.add_json("-o json", tune::json(&snapshot.record));
    snapshot.check();
}

#[test]
fn of_gpu_check() {
    let mut snapshot = Snapshot::of("gpu-check");
    snapshot.add("-o md", machine::checks_table(&snapshot.record.checks));
    snapshot.add_json("-o json", snapshot.record.checks.clone());
    snapshot.check();
}
