//! Runs llama-bench or llm-dyno, and finds when each pass ran and for how long it was not stopped.

use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use llm_dyno::Test;
use llm_dyno::record::Record;
use serde::Deserialize;
use tempfile::{NamedTempFile, TempDir};

use crate::program::Program;

/// The most by which a program's note of a moment is expected to follow that moment.
const LATENESS: Duration = Duration::from_millis(2);

/// One run through a test.
pub struct Pass {
    pub span: Range<Timestamp>,
    pub tokens: u32,
    /// Without the time in which the program was stopped.
    pub time: Duration,
}

/// llama-bench, running all tests in one process, so that it computes each depth only once.
pub struct LlamaBench {
    pub program: Program,
    /// When each pass began. `--progress` prints a line just after the clock is read.
    starts: Arc<Mutex<Vec<Timestamp>>>,
    output: NamedTempFile,
}

#[derive(Deserialize)]
struct LlamaBenchRow {
    #[serde(flatten)]
    test: Test,
    samples_ns: Vec<u64>,
}

impl LlamaBench {
    pub fn start(path: &Path, flags: &[String]) -> Result<Self> {
        let output = NamedTempFile::new()?;
        let mut command = Command::new(path);
        command.args(flags).args(["--progress", "-o", "json"]);
        // Left to itself, its scratch buffer starts on a cache line with some command lines, and its
        // prefill is then faster. This has glibc map that buffer, which puts it at its usual place.
        command.env("MALLOC_MMAP_THRESHOLD_", "524288");
        let mut program = Program::start(command.stdout(output.reopen()?).stderr(Stdio::piped()))?;

        let log = BufReader::new(program.take_stderr().context("stderr is piped")?);
        let starts = Arc::new(Mutex::new(Vec::new()));
        let found = starts.clone();
        std::thread::spawn(move || {
            for line in log.lines().map_while(Result::ok) {
                if line.contains(": prompt run ") || line.contains(": generation run ") {
                    found.lock().expect("no holder panics").push(Timestamp::now());
                } else if line.contains("error") {
                    eprintln!("{line}");
                }
            }
        });
        Ok(Self { program, starts, output })
    }

    /// Tells whether the pass of this number has begun. They are counted from 0, over all tests.
    pub fn has_begun(&self, pass: usize) -> impl Fn() -> bool + use<> {
        let starts = self.starts.clone();
        move || starts.lock().expect("no holder panics").len() > pass
    }

    /// Lets it finish, and gives the passes of each test.
    pub fn finish(mut self, tests: &[Test]) -> Result<Vec<Vec<Pass>>> {
        self.program.run_until(|| false)?;
        let rows: Vec<LlamaBenchRow> = serde_json::from_slice(&std::fs::read(&self.output)?)?;
        ensure!(rows.iter().map(|row| &row.test).eq(tests), "llama-bench ran other tests");

        let mut starts = self.starts.lock().expect("no holder panics").clone().into_iter();
        let mut all = Vec::new();
        for row in rows {
            let mut passes = Vec::new();
            for &nanos in &row.samples_ns {
                let start = starts.next().context("llama-bench did not announce a pass")?;
                let span = start..start + Duration::from_nanos(nanos);
                let time = self.program.turns.running_time(&span);
                passes.push(Pass { span, tokens: row.test.length().0, time });
            }
            all.push(passes);
        }
        Ok(all)
    }
}

/// An llm-dyno running one test, since the rows of a sweep would take turns among themselves.
pub struct Dyno {
    pub program: Program,
    results: TempDir,
}

impl Dyno {
    pub fn start(path: &Path, flags: &[String]) -> Result<Self> {
        let results = tempfile::tempdir()?;
        let mut command = Command::new(path);
        // Its warnings are left out, since being stopped raises several.
        command.arg("bench").args(flags).arg("--results").arg(results.path());
        command.stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self { program: Program::start(&mut command)?, results })
    }

    /// Lets it finish, and gives its passes.
    pub fn finish(&mut self) -> Result<Vec<Pass>> {
        self.program.run_until(|| false)?;
        let file = self.results.path().read_dir()?.next().context("llm-dyno saved no record")??;
        let record = Record::read(&file.path())?;
        let [row] = &record.rows[..] else { anyhow::bail!("the flags must give one row") };

        let turns = &self.program.turns;
        let (mut passes, mut samples, mut misplaced) = (Vec::new(), 0, 0);
        for stored in &row.passes {
            let mut pass: Option<Pass> = None;
            for sample in stored {
                // The parent notes the end when the worker reports it. If both were stopped in between,
                // the note is a whole turn late, and is among those made just as a turn began.
                let end =
                    record.time_at(sample.at_ns).context("a sample's time is out of range")?;
                if turns.began_near(end, LATENESS) {
                    continue;
                }
                let span = end - Duration::from_nanos(sample.time_ns.0)..end;
                samples += 1;
                if !turns.ran_near(span.start, LATENESS) || !turns.ran_near(end, LATENESS) {
                    misplaced += 1;
                    continue;
                }
                let time = turns.running_time(&span);
                let pass = pass.get_or_insert(Pass { span, tokens: 0, time: Duration::ZERO });
                pass.span.end = end;
                pass.tokens += sample.tokens.0;
                pass.time += time;
            }
            passes.extend(pass);
        }
        ensure!(
            misplaced <= 1 + samples / 5,
            "{misplaced} of {samples} samples begin or end while llm-dyno was stopped, \
             so the record's clock does not agree with ours"
        );
        Ok(passes)
    }
}
