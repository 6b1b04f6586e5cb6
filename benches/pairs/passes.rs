//! Runs llama-bench or llm-dyno as a `Program`, and finds out when each of its passes ran. Neither
//! program knows that it was stopped in between, so the time that it was stopped is subtracted
//! here.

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

/// How much later than an event a program is expected to take that event's timestamp, at most.
const LATENESS: Duration = Duration::from_millis(2);

/// One repetition of a test.
pub struct Pass {
    /// When the pass began and ended, by the wall clock.
    pub span: Range<Timestamp>,
    pub tokens: u32,
    /// The part of `span` in which the program was not stopped.
    pub time: Duration,
}

/// A running llama-bench. One process runs all tests, so that it computes each depth only once.
pub struct LlamaBench {
    pub program: Program,
    /// When each pass began. With `--progress`, llama-bench prints a line just after starting its
    /// clock, and a thread of ours notes when that line arrives.
    starts: Arc<Mutex<Vec<Timestamp>>>,
    /// The file that receives llama-bench's JSON.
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
        // llama-bench's prefill is faster when its scratch buffer happens to start on a cache line,
        // which depends on its command line. With this threshold glibc gets the buffer from mmap,
        // so it always has its most common alignment, which is also the one that llm-dyno uses.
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

    /// Returns a function that tells whether the pass with this index has begun. The passes of all
    /// tests are numbered together, from 0.
    pub fn has_begun(&self, pass: usize) -> impl Fn() -> bool + use<> {
        let starts = self.starts.clone();
        move || starts.lock().expect("no holder panics").len() > pass
    }

    /// Lets llama-bench run to its end, and returns the passes of each test.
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

/// A running llm-dyno. It gets a single test, because it would interleave several tests, and they
/// could then not be matched with the other program's.
pub struct Dyno {
    pub program: Program,
    results: TempDir,
}

impl Dyno {
    pub fn start(path: &Path, flags: &[String]) -> Result<Self> {
        let results = tempfile::tempdir()?;
        let mut command = Command::new(path);
        // Its stderr is discarded, because being stopped makes it print several warnings.
        command.arg("bench").args(flags).arg("--results").arg(results.path());
        command.stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self { program: Program::start(&mut command)?, results })
    }

    /// Lets llm-dyno run to its end, and returns the passes in its record.
    pub fn finish(&mut self) -> Result<Vec<Pass>> {
        self.program.run_until(|| false)?;
        let file = self.results.path().read_dir()?.next().context("llm-dyno saved no record")??;
        let record = Record::read(&file.path())?;
        let [row] = &record.rows[..] else { anyhow::bail!("the flags must give one row") };

        let turns = &self.program.turns;
        let mut passes = Vec::new();
        let mut samples = 0;
        let mut misplaced = 0;
        for stored in &row.passes {
            let mut pass: Option<Pass> = None;
            for sample in stored {
                // llm-dyno's main process timestamps a sample when its worker reports it. If both
                // were stopped in between, that timestamp is a whole turn late. A late timestamp
                // always lies at the start of a turn, so all samples that end there are skipped.
                let end =
                    record.time_at(sample.at_ns).context("a sample's time is out of range")?;
                if turns.began_near(end, LATENESS) {
                    continue;
                }
                let span = end - Duration::from_nanos(sample.time_ns.0)..end;
                samples += 1;
                // A sample cannot really begin or end while the program is stopped.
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
            if let Some(pass) = pass {
                passes.push(pass);
            }
        }
        // A few misplaced samples are timing noise. Many mean that the two clocks disagree.
        ensure!(
            misplaced <= 1 + samples / 5,
            "{misplaced} of {samples} samples begin or end while llm-dyno was stopped, \
             so the record's clock does not agree with ours"
        );
        Ok(passes)
    }
}
