//! Tells our own time from the engine's.

use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use llm_dyno::record::Record;
use llm_dyno::units::{Nanos, Tokens};
use llm_dyno::{EngineKind, Rig, Settings, Source, Store, Test};

use super::summary;

fn print<const N: usize>(names: [&str; N], runs: Vec<[Option<f64>; N]>) {
    for (index, name) in names.into_iter().enumerate() {
        if let Some(seconds) = runs.iter().map(|run| run[index]).collect() {
            println!("{name}: {}", summary(seconds));
        }
    }
}

/// The sensors' readings cover all that an engine does, from its first load on.
pub fn of_command(runs: usize, words: &[String]) -> Result<()> {
    let run = |_| {
        let folder = tempfile::tempdir()?;
        let mut command = Command::new(env!("CARGO_BIN_EXE_llm-dyno"));
        command.args(words).current_dir(folder.path());
        let (started, clock) = (jiff::Timestamp::now(), Instant::now());
        let output = command.output()?;
        let whole = clock.elapsed().as_secs_f64();
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

        let stored = folder.path().join("results").read_dir().into_iter().flatten().next();
        let record = stored.map(|file| anyhow::Ok(Record::read(&file?.path())?)).transpose()?;
        let readings = || record.iter().flat_map(|it| &it.rows).flat_map(|row| &row.telemetry);
        let first = readings().map(|reading| reading.start()).min();
        let first = first.and_then(|first| record.as_ref()?.time_at(first));
        let before = first.map(|first| first.duration_since(started).as_secs_f64());
        let engine = before.map(|_| readings().map(|it| it.interval_ns).sum::<Nanos>().seconds());
        Ok([Some(whole), before, engine, before.zip(engine).map(|it| whole - it.0 - it.1)])
    };
    let names = ["seconds", "ours, before the first load", "the engine's", "all else"];
    print(names, (0..runs).map(run).collect::<Result<_>>()?);
    Ok(())
}

pub fn of_library(runs: usize, source: &Source) -> Result<()> {
    let run = |_| {
        let clock = Instant::now();
        let model = Store::default().get(source)?;
        let found = clock.elapsed();
        let mut rig = Rig::open(&model, &Settings::new(EngineKind::Llama), Tokens(256))?;
        let loaded = clock.elapsed();
        let timed = rig.time(Test::decode(8))?;
        let times = [found, loaded - found, timed, clock.elapsed() - loaded - timed];
        Ok(times.map(|time| Some(time.as_secs_f64())))
    };
    let names = ["Store::get", "Rig::open", "tg8", "ours, in Rig::time"];
    print(names, (0..runs).map(run).collect::<Result<_>>()?);
    Ok(())
}
