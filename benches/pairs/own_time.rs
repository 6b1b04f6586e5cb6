//! Splits the time of a command or a library call into the engine's work and llm-dyno's own.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use llm_dyno::record::Record;
use llm_dyno::units::{Nanos, Tokens};
use llm_dyno::{EngineKind, Rig, Settings, Source, Store, Test};

use crate::pairing::summary;

/// The seconds that one run of a command took.
struct CommandTime {
    total: f64,
    /// Only a command that saves a record with sensor readings has these.
    parts: Option<Parts>,
}

struct Parts {
    before_first_load: f64,
    engine: f64,
    rest: f64,
}

fn print<T>(name: &str, runs: &[T], seconds: impl Fn(&T) -> f64) {
    println!("{name}: {}", summary(runs.iter().map(seconds).collect()));
}

/// Runs llm-dyno `runs` times with these arguments, and prints where the time went.
pub fn of_command(runs: usize, arguments: &[String]) -> Result<()> {
    let mut times = Vec::new();
    for _ in 0..runs {
        times.push(time_command(arguments)?);
    }
    print("seconds", &times, |time| time.total);
    let parts_of_every_run: Option<Vec<Parts>> = times.into_iter().map(|time| time.parts).collect();
    if let Some(parts) = parts_of_every_run {
        print("ours, before the first load", &parts, |parts| parts.before_first_load);
        print("the engine's", &parts, |parts| parts.engine);
        print("all else", &parts, |parts| parts.rest);
    }
    Ok(())
}

fn time_command(arguments: &[String]) -> Result<CommandTime> {
    let folder = tempfile::tempdir()?;
    let mut command = Command::new(env!("CARGO_BIN_EXE_llm-dyno"));
    command.args(arguments).current_dir(folder.path());
    let started = Timestamp::now();
    let clock = Instant::now();
    let output = command.output()?;
    let total = clock.elapsed().as_secs_f64();
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let record = saved_record(&folder.path().join("results"))?;
    let parts = record.and_then(|record| split(&record, started, total));
    Ok(CommandTime { total, parts })
}

/// Reads the record in a results folder, if the command saved one.
fn saved_record(folder: &Path) -> Result<Option<Record>> {
    let Ok(mut files) = folder.read_dir() else { return Ok(None) };
    let Some(file) = files.next() else { return Ok(None) };
    Ok(Some(Record::read(&file?.path())?))
}

/// The sensors are read whenever an engine is loading or computing. So the first reading starts with
/// the first load, and the readings' intervals add up to the engine's time.
fn split(record: &Record, started: Timestamp, total: f64) -> Option<Parts> {
    let readings = Vec::from_iter(record.rows.iter().flat_map(|row| &row.telemetry));
    let first_load = readings.iter().map(|reading| reading.start()).min()?;
    let before_first_load = record.time_at(first_load)?.duration_since(started).as_secs_f64();
    let engine = readings.iter().map(|reading| reading.interval_ns).sum::<Nanos>().seconds();
    Some(Parts { before_first_load, engine, rest: total - before_first_load - engine })
}

/// The seconds that one use of the library took, call by call.
struct LibraryTime {
    get: f64,
    open: f64,
    decode: f64,
    /// The time that `Rig::time` spent outside the span that it reports.
    overhead: f64,
}

/// Finds, loads and times a model `runs` times, and prints how long each call took.
pub fn of_library(runs: usize, source: &Source) -> Result<()> {
    let mut times = Vec::new();
    for _ in 0..runs {
        let clock = Instant::now();
        let model = Store::default().get(source)?;
        let after_get = clock.elapsed().as_secs_f64();
        let mut rig = Rig::open(&model, &Settings::new(EngineKind::Llama), Tokens(256))?;
        let after_open = clock.elapsed().as_secs_f64();
        let decode = rig.time(Test::decode(8))?.as_secs_f64();
        let overhead = clock.elapsed().as_secs_f64() - after_open - decode;
        times.push(LibraryTime { get: after_get, open: after_open - after_get, decode, overhead });
    }
    print("Store::get", &times, |time| time.get);
    print("Rig::open", &times, |time| time.open);
    print("tg8", &times, |time| time.decode);
    print("ours, in Rig::time", &times, |time| time.overhead);
    Ok(())
}
